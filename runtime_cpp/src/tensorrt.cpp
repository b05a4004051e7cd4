// All that is known of TensorRT's binary interface.
//
// The wheels ship no headers. But each method of a public object only forwards to a virtual
// function of an implementation object, so it can be called by its position in that object's
// table. NVIDIA does not promise these positions, hence check_version().
#include "tensorrt.h"

#include <utility>

#include "shared_library.h"
#include "trtcompile/engine.h"

namespace trtcompile::tensorrt {

using Table = void (*const*)();

struct Object {
  Table own;
  Table* implementation;
};

namespace {

struct Dims {
  int32_t rank;
  int64_t sizes[Shape::kMaxRank];
};

template <int Position, class Signature>
struct Method;

template <int Position, class Result, class... Arguments>
struct Method<Position, Result(Arguments...)> {
  Result operator()(const Handle& object, Arguments... arguments) const {
    Table* self = object->implementation;
    return reinterpret_cast<Result (*)(void*, Arguments...)>((*self)[Position])(self, arguments...);
  }
};

using Name = const char*;

namespace runtime {
constexpr Method<3, Object*(const void*, size_t)> deserialize;
}
namespace engine {
constexpr Method<7, Name()> name;
constexpr Method<8, int32_t()> num_profiles;
constexpr Method<13, int32_t()> profiling_verbosity;
constexpr Method<15, Dims(Name)> shape;
constexpr Method<16, DType(Name)> dtype;
constexpr Method<17, int32_t(Name)> location;
constexpr Method<19, int32_t(Name)> io_mode;
constexpr Method<25, Dims(Name, int32_t, int32_t)> profile_shape;
constexpr Method<26, int32_t()> num_bindings;
constexpr Method<27, Name(int32_t)> binding_name;
constexpr Method<29, int32_t()> num_aux_streams;
constexpr Method<38, int64_t()> streamable_bytes;
constexpr Method<40, bool(int64_t)> set_weight_budget;
constexpr Method<45, int64_t(int32_t)> scratch_bytes;
constexpr Method<46, const int64_t*(Name, int32_t, int32_t)> profile_values;
constexpr Method<47, Object*(Object*)> create_context;
constexpr Method<48, Object*()> create_config;
constexpr Method<50, Name(Name)> aliased_input;
}  // namespace engine
namespace config {
constexpr Method<3, void(int32_t)> set_allocation;
// The rest, and the cache, are RTX's alone.
constexpr Method<5, Object*()> create_cache;
constexpr Method<6, bool(Object*)> set_cache;
constexpr Method<8, void(int32_t)> set_specialization;
}  // namespace config
namespace context {
constexpr Method<16, bool(int32_t, Stream)> set_profile;
constexpr Method<20, bool(Name, const Dims*)> set_input_shape;
constexpr Method<21, Dims(Name)> shape;
constexpr Method<23, bool(Name, const void*)> set_address;
constexpr Method<36, bool(Stream)> enqueue;
constexpr Method<39, bool(int32_t)> set_nvtx_verbosity;
constexpr Method<41, void(Stream*, int32_t)> set_aux_streams;
constexpr Method<48, void(void*, int64_t)> set_scratch;
}  // namespace context
namespace cache {
constexpr Method<2, Object*()> serialize;
constexpr Method<3, bool(const void*, size_t)> deserialize;
}  // namespace cache
namespace memory {
constexpr Method<2, const char*()> data;
constexpr Method<3, size_t()> size;
}  // namespace memory

constexpr int kDeletingDestructor = 1;  // in a public object's own table
constexpr int32_t kHost = 1, kInput = 1, kMin = 0, kMax = 2, kSeverityError = 1;
constexpr int32_t kUserManagedScratch = 2, kSpecializeEagerly = 1, kSpecializeNever = 2;

/// Where the logger puts this thread's first error.
thread_local std::string* first_error = nullptr;

/// TensorRT calls these by position, so their order is fixed.
struct Logger {
  struct Interface {
    const char* kind;
    int32_t major, minor;
  };
  virtual int32_t language() const noexcept { return 0; }
  virtual Interface interface() const noexcept { return {"ILogger", 1, 0}; }
  virtual ~Logger() = default;
  virtual void log(int32_t severity, const char* message) noexcept {
    if (severity <= kSeverityError && first_error && first_error->empty()) *first_error = message;
  }
};

/// Throws if `call` returns false or TensorRT logs an error; many calls signal no other way.
template <class Failure = TensorRTError, class Call>
void checked(const std::string& action, Call call) {
  std::string error;
  std::string* outer = std::exchange(first_error, &error);
  const bool succeeded = call();
  first_error = outer;
  if (!succeeded || !error.empty()) {
    throw Failure("TensorRT could not " + action + (error.empty() ? "." : ": " + error));
  }
}

template <class Failure = TensorRTError, class Call>
Handle created(const std::string& action, Call call) {
  Handle handle;
  checked<Failure>(action, [&] {
    handle.reset(call());
    return handle != nullptr;
  });
  return handle;
}

/// The shape that `call` returns, all of whose sizes must be known.
template <class Call>
Shape resolved(const std::string& action, Call call) {
  Dims dims{};
  checked(action, [&] {
    dims = call();
    return dims.rank >= 0 &&
           std::all_of(dims.sizes, dims.sizes + dims.rank, [](int64_t size) { return size >= 0; });
  });
  return Shape(dims.sizes, dims.rank);
}

/// Of a version that check_version() takes. Only RTX compiles kernels at run time.
bool is_rtx(int32_t version) { return version < 100000; }

std::string dotted(int32_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

struct Library {
  explicit Library(const std::string& path) {
    const SharedLibrary library(
        path, "Put TensorRT on the loader's path, or give load_tensorrt() its path.");
    check_version(version = library.function<int32_t()>("getInferLibVersion")());
    create_runtime = library.function<Object*(Logger*, int32_t)>("createInferRuntime_INTERNAL");
    logger = new Logger;  // never freed, since it must outlive every runtime
  }

  int32_t version;
  Object* (*create_runtime)(Logger*, int32_t);
  Logger* logger;
};

const Library& library(const std::string& path = kTensorRTLibrary) {
  static const Library loaded(path);  // if this throws, the next call tries again
  return loaded;
}

}  // namespace

void Destroy::operator()(Object* object) const {
  reinterpret_cast<void (*)(Object*)>(object->own[kDeletingDestructor])(object);
}

void load(const std::string& path) { library(path); }

std::string release() {
  const int32_t version = library().version;
  return (is_rtx(version) ? "TensorRT-RTX " : "TensorRT ") + dotted(version);
}

void check_version(int32_t version) {
  const int32_t series = version / 100;
  if (series != 106 && series != 107 && (series < 1100 || series > 1104)) {
    throw TensorRTError(
        "The C++ runtime knows only TensorRT-RTX 1.6 and 1.7, and TensorRT 11.0 to 11.4, but this "
        "library is " +
        dotted(version) + ".");
  }
}

void Context::set_profile(int profile, Stream stream) {
  checked("create a context for profile " + std::to_string(profile),
          [&] { return context::set_profile(handle_, profile, stream); });
}

void Context::set_nvtx_verbosity(int verbosity) {
  // A level above that of the build is refused, which leaves the context at its earlier one.
  context::set_nvtx_verbosity(handle_, verbosity);
}

void Context::set_input_shape(const std::string& name, const Shape& shape) {
  Dims dims{static_cast<int32_t>(shape.rank()), {}};
  std::copy(shape.begin(), shape.end(), dims.sizes);
  checked("accept the input shapes",
          [&] { return context::set_input_shape(handle_, name.c_str(), &dims); });
}

Shape Context::output_shape(const std::string& name) const {
  return resolved("accept the input shapes", [&] { return context::shape(handle_, name.c_str()); });
}

void Context::set_address(const std::string& name, const void* address) {
  checked("bind " + name, [&] { return context::set_address(handle_, name.c_str(), address); });
}

void Context::set_scratch(void* address, size_t bytes) {
  checked("bind scratch memory", [&] {
    context::set_scratch(handle_, address, static_cast<int64_t>(bytes));
    return true;
  });
}

void Context::enqueue(const std::string& engine_name, Stream stream, std::vector<Stream> aux) {
  checked("run " + engine_name, [&] {
    if (!aux.empty()) context::set_aux_streams(handle_, aux.data(), aux.size());
    return context::enqueue(handle_, stream);
  });
}

Engine::Engine(std::string_view plan, bool specialize_kernels, std::string_view kernels) {
  const Library& loaded = library();
  runtime_ = created<PlanError>(
      "deserialize it", [&] { return loaded.create_runtime(loaded.logger, loaded.version); });
  engine_ = created<PlanError>(
      "deserialize it", [&] { return runtime::deserialize(runtime_, plan.data(), plan.size()); });
  config_ = created("create a runtime config", [&] { return engine::create_config(engine_); });
  checked("configure the engine", [&] {
    config::set_allocation(config_, kUserManagedScratch);
    return true;
  });
  if (!is_rtx(loaded.version)) return;
  kernels_ = created("create a kernel cache", [&] { return config::create_cache(config_); });
  add_kernels(kernels);
  checked("configure the engine", [&] {
    // The default strategy specializes in the background, and a graph captured meanwhile would
    // keep the generic kernels for good.
    config::set_specialization(config_, specialize_kernels ? kSpecializeEagerly : kSpecializeNever);
    return config::set_cache(config_, kernels_.get());
  });
}

std::string Engine::name() const {
  const Name name = engine::name(engine_);
  return name ? name : "";
}

int Engine::num_profiles() const { return engine::num_profiles(engine_); }

int Engine::num_aux_streams() const { return engine::num_aux_streams(engine_); }

int Engine::profiling_verbosity() const { return engine::profiling_verbosity(engine_); }

size_t Engine::scratch_bytes(int profile) const { return engine::scratch_bytes(engine_, profile); }

bool Engine::limit_weights(size_t bytes) {
  if (bytes >= static_cast<size_t>(engine::streamable_bytes(engine_))) return false;
  checked("keep to the weight budget",
          [&] { return engine::set_weight_budget(engine_, static_cast<int64_t>(bytes)); });
  return true;
}

std::vector<Binding> Engine::bindings() const {
  std::vector<Binding> found;
  for (int32_t index = 0; index < engine::num_bindings(engine_); ++index) {
    const Name name = engine::binding_name(engine_, index);
    found.push_back({name, engine::dtype(engine_, name), engine::io_mode(engine_, name) == kInput,
                     engine::location(engine_, name) == kHost, engine::shape(engine_, name).rank});
  }
  return found;
}

ShapeRange Engine::range(const Binding& input, int profile) const {
  const Name name = input.name.c_str();
  const std::string action = "read the range of " + input.name;
  if (input.on_host && (input.dtype != DType::kInt64 || engine::shape(engine_, name).rank != 0)) {
    throw Error("input '" + input.name + "' is a shape tensor, so it must be a 0-d int64.");
  }
  const auto bound = [&](int32_t which) {
    if (!input.on_host) {
      return resolved(action, [&] { return engine::profile_shape(engine_, name, profile, which); });
    }
    const int64_t* value = nullptr;
    checked(action, [&] {
      value = engine::profile_values(engine_, name, profile, which);
      return value != nullptr;
    });
    return Shape(value, 1);
  };
  return {bound(kMin), bound(kMax)};
}

std::optional<std::string> Engine::aliased_input(const std::string& output) const {
  const Name name = engine::aliased_input(engine_, output.c_str());
  return name && *name ? std::optional<std::string>(name) : std::nullopt;
}

std::string Engine::kernels() const {
  if (!kernels_) return {};
  const Handle bytes = created("save its kernels", [&] { return cache::serialize(kernels_); });
  const size_t size = memory::size(bytes);
  return size ? std::string(memory::data(bytes), size) : std::string();
}

void Engine::add_kernels(std::string_view kernels) const {
  if (kernels_ && !kernels.empty()) cache::deserialize(kernels_, kernels.data(), kernels.size());
}

Context Engine::create_context() const {
  return Context(
      created("create a context", [&] { return engine::create_context(engine_, config_.get()); }));
}

}  // namespace trtcompile::tensorrt
