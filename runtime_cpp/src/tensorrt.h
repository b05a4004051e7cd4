// TensorRT's runtime objects as ordinary classes. A call that fails throws.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trtcompile/profiles.h"

namespace trtcompile::tensorrt {

struct Object;
struct Destroy {
  void operator()(Object* object) const;
};
using Handle = std::unique_ptr<Object, Destroy>;

/// Loads the library, once: after the first success the path is ignored.
void load(const std::string& path);

/// Of the loaded library, as in "TensorRT-RTX 1.6.1".
std::string release();

/// Throws unless this value of getInferLibVersion() has the layout that these classes assume.
void check_version(int32_t version);

class Context {
 public:
  explicit Context(Handle handle) : handle_(std::move(handle)) {}

  void set_profile(int profile, Stream stream);
  void set_nvtx_verbosity(int verbosity);
  void set_input_shape(const std::string& name, const Shape& shape);
  Shape output_shape(const std::string& name) const;
  void set_address(const std::string& name, const void* address);
  void set_scratch(void* address, size_t bytes);
  /// TensorRT runs parallel branches on the `aux` streams, and joins them to `stream` again.
  void enqueue(const std::string& engine_name, Stream stream, std::vector<Stream> aux);

 private:
  Handle handle_;
};

/// An input or output, as the plan describes it.
struct Binding {
  std::string name;
  DType dtype;
  bool is_input;
  bool on_host;
  int rank = 0;
};

/// A deserialized plan. Its contexts must be destroyed before it.
class Engine {
 public:
  Engine(std::string_view plan, bool specialize_kernels, std::string_view kernels);

  /// That of the network that it was built from.
  std::string name() const;
  int num_profiles() const;
  int num_aux_streams() const;
  int profiling_verbosity() const;
  size_t scratch_bytes(int profile) const;
  /// Must precede every context, and adds to the scratch. Returns whether weights are streamed.
  bool limit_weights(size_t bytes);
  std::vector<Binding> bindings() const;
  /// The shapes that a profile allows of an input, or the values if it is on the host.
  ShapeRange range(const Binding& input, int profile) const;
  /// The input that this output overwrites.
  std::optional<std::string> aliased_input(const std::string& output) const;
  std::string kernels() const;
  /// Merges them into the cache. Those of another GPU or version are refused.
  void add_kernels(std::string_view kernels) const;

  /// A context on profile 0, without scratch memory.
  Context create_context() const;

 private:
  Handle runtime_, engine_, kernels_, config_;  // each outlives those after it
};

}  // namespace trtcompile::tensorrt
