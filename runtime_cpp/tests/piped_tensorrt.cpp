// Stands in for src/tensorrt.cpp. The test that started this process knows the network behind each
// plan, and evaluates it on request. TRTCOMPILE_TEST_PIPES holds the descriptors that lead there.
#include <cstring>
#include <map>

#include "host_device.h"
#include "tensorrt.h"
#include "trtcompile/errors.h"
#include "wire.h"

namespace trtcompile::tensorrt {

struct Object {
  int64_t plan, num_profiles;
  std::vector<Binding> bindings = {};
  int profile = 0;
  std::map<std::string, Shape> shapes = {};
  std::map<std::string, void*> addresses = {};
};

namespace {

const Wire& evaluator() {
  static const Wire wire = [] {
    int in = -1, out = -1;
    const char* pipes = std::getenv("TRTCOMPILE_TEST_PIPES");
    if (!pipes || std::sscanf(pipes, "%d %d", &in, &out) != 2) std::abort();
    return Wire{fdopen(in, "rb"), fdopen(out, "wb")};
  }();
  return wire;
}

template <class Failure>
void throw_if_refused() {
  if (const std::string problem = evaluator().text(); !problem.empty()) throw Failure(problem);
}

/// Without `has_values`, only the shapes of the inputs and of the outputs are exchanged.
std::map<std::string, HostTensor> evaluate(const Object& bound, bool has_values) {
  evaluator() << std::string(has_values ? "run" : "shapes") << bound.plan << bound.profile;
  for (const Binding& x : bound.bindings) {
    if (!x.is_input) continue;
    const Shape& shape = bound.shapes.at(x.name);
    std::string bytes;
    if (has_values)
      bytes.assign(static_cast<char*>(bound.addresses.at(x.name)), byte_size(shape, x.dtype));
    evaluator() << HostTensor{x.dtype, shape, bytes};
  }
  throw_if_refused<TensorRTError>();
  std::map<std::string, HostTensor> outputs;
  for (const Binding& x : bound.bindings) {
    if (!x.is_input) outputs.emplace(x.name, evaluator().tensor());
  }
  return outputs;
}

}  // namespace

void Destroy::operator()(Object* object) const { delete object; }
void load(const std::string&) {}
std::string release() { return (evaluator() << std::string("release")).text(); }

void Context::set_profile(int profile, Stream) { handle_->profile = profile; }
void Context::set_nvtx_verbosity(int) {}
void Context::set_input_shape(const std::string& name, const Shape& shape) {
  handle_->shapes[name] = shape;
}
Shape Context::output_shape(const std::string& name) const {
  return evaluate(*handle_, false).at(name).shape;
}
void Context::set_address(const std::string& name, const void* address) {
  if (!address || reinterpret_cast<uintptr_t>(address) % kAlignment) std::abort();
  handle_->addresses[name] = const_cast<void*>(address);
}
void Context::set_scratch(void*, size_t) {}

void Context::enqueue(const std::string&, Stream, std::vector<Stream>) {
  host_device::enqueue([bound = *handle_] {
    for (const auto& [name, output] : evaluate(bound, true)) {
      std::memcpy(bound.addresses.at(name), output.bytes.data(), output.bytes.size());
    }
  });
}

Engine::Engine(std::string_view plan, bool, std::string_view kernels) {
  evaluator() << std::string("load") << std::string(plan) << std::string(kernels);
  throw_if_refused<PlanError>();
  engine_.reset(new Object{evaluator().number(), evaluator().number()});
  for (int64_t left = evaluator().number(); left; --left) {
    engine_->bindings.push_back({evaluator().text(), static_cast<DType>(evaluator().number()),
                                 evaluator().number() != 0, false,
                                 static_cast<int>(evaluator().number())});
  }
}

std::string Engine::name() const { return ""; }
int Engine::num_profiles() const { return engine_->num_profiles; }
int Engine::num_aux_streams() const { return 1; }
int Engine::profiling_verbosity() const { return 0; }
size_t Engine::scratch_bytes(int) const { return 1000; }
bool Engine::limit_weights(size_t bytes) { return bytes < host_device::kWeightBytes; }
std::vector<Binding> Engine::bindings() const { return engine_->bindings; }
std::string Engine::kernels() const { return ""; }
void Engine::add_kernels(std::string_view) const {}
Context Engine::create_context() const { return Context(Handle(new Object(*engine_))); }

// Only an engine that is given no spec asks for these.
ShapeRange Engine::range(const Binding&, int) const { std::abort(); }
std::optional<std::string> Engine::aliased_input(const std::string&) const { std::abort(); }

}  // namespace trtcompile::tensorrt
