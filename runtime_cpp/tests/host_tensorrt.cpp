// Stands in for src/tensorrt.cpp, with the one plan that host_device.h describes.
#include <cstring>
#include <map>

#include "host_device.h"
#include "tensorrt.h"
#include "trtcompile/errors.h"

namespace trtcompile::tensorrt {

struct Object {
  Shape shape;
  int64_t n;
  std::map<std::string, void*> addresses;
  size_t scratch_bytes;
};

void Destroy::operator()(Object* object) const {
  delete object;
  --host_device::live_contexts;
}
void load(const std::string&) {}

void Context::set_profile(int profile, Stream) {
  host_device::note("context" + std::to_string(profile));
}
void Context::set_nvtx_verbosity(int) {}
void Context::set_input_shape(const std::string& name, const Shape& shape) {
  if (name == "x") handle_->shape = shape;
  if (name == "size:0") handle_->n = shape[0];
}
Shape Context::output_shape(const std::string& name) const {
  return name == "y" ? handle_->shape : Shape{1};
}
void Context::set_address(const std::string& name, const void* address) {
  if (!address) throw TensorRTError("No address for " + name);
  handle_->addresses[name] = const_cast<void*>(address);
}
void Context::set_scratch(void* address, size_t bytes) {
  set_address("scratch", address);
  handle_->scratch_bytes = bytes;
}

void Context::enqueue(const std::string&, Stream stream, std::vector<Stream> aux) {
  if (aux.size() != 1) throw TensorRTError("Enqueued without an auxiliary stream.");
  if (!stream) throw TensorRTError("Enqueued on the default stream.");
  const auto step = [bound = *handle_] {
    const auto floats = [&](const char* name) {
      return static_cast<float*>(bound.addresses.at(name));
    };
    std::memset(floats("scratch"), 0xff, bound.scratch_bytes);
    const auto on_host = bound.addresses.find("n");
    const int64_t n =
        on_host == bound.addresses.end() ? bound.n : *static_cast<int64_t*>(on_host->second);
    for (size_t i = 0; i < bound.shape.elements(); ++i) floats("y")[i] = floats("x")[i] * n;
    *floats("new_count") = *floats("count") + 1;
  };
  host_device::enqueue(step);
}

Engine::Engine(std::string_view, bool, std::string_view) {}
std::string Engine::name() const { return host_device::network_name; }
int Engine::num_profiles() const { return host_device::num_profiles; }
int Engine::num_aux_streams() const { return 1; }
int Engine::profiling_verbosity() const { return 0; }
size_t Engine::scratch_bytes(int profile) const { return profile == 1 ? 100000 : 1000; }
bool Engine::limit_weights(size_t bytes) { return bytes < host_device::kWeightBytes; }
std::string Engine::kernels() const { return "kernels"; }
void Engine::add_kernels(std::string_view) const {}
Context Engine::create_context() const {
  ++host_device::live_contexts;
  return Context(Handle(new Object()));
}

std::vector<Binding> Engine::bindings() const {
  return {{"x", DType::kFloat32, true, false},
          host_device::shape_tensors ? Binding{"n", DType::kInt64, true, true}
                                     : Binding{"size:0", DType::kInt64, true, false, 2},
          {"count", DType::kFloat32, true, false},
          {"y", DType::kFloat32, false, false},
          {"new_count", DType::kFloat32, false, false}};
}

ShapeRange Engine::range(const Binding& input, int profile) const {
  if (profile == 2 && input.name == "x") return {{3}, {3}};
  if (profile == 2 && input.name == "size:0") return {{2, 0}, {2, 0}};
  if (input.name == "x") return profile == 0 ? ShapeRange{{0}, {4}} : ShapeRange{{2}, {64}};
  if (input.name == "size:0") return {{1, 0}, {9, 0}};
  return {{1}, {input.name == "n" ? 9 : 1}};
}

std::optional<std::string> Engine::aliased_input(const std::string& output) const {
  return output == "new_count" ? std::optional<std::string>("count") : std::nullopt;
}

}  // namespace trtcompile::tensorrt
