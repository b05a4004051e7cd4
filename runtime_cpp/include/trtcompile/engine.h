// Runs a TensorRT plan: a context for each profile, and a CUDA graph for each shape that repeats.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trtcompile/errors.h"
#include "trtcompile/memory.h"
#include "trtcompile/profiles.h"
#include "trtcompile/tensor.h"

namespace trtcompile {

inline constexpr const char* kTensorRTLibrary = "libtensorrt_rtx.so.1";
inline constexpr const char* kStandardTensorRTLibrary = "libnvinfer.so.11";

/// Loads TensorRT, unless it is loaded already. Without this call the first engine asks the
/// loader for kTensorRTLibrary. Throws if the library is missing or of an unknown version.
void load_tensorrt(const std::string& path = kTensorRTLibrary);

struct OutputSpec {
  std::string name;
  DType dtype;
  /// The index of the input that the engine updates in place; that input is then the output.
  std::optional<size_t> updates;
};

/// An engine's inputs and outputs, in the order of a call, by their names in the plan.
struct EngineSpec {
  std::string name;
  ProfileTable table;
  std::vector<OutputSpec> outputs;
};

struct Options {
  /// The declared ranges. By default the plan's own, which may be wider.
  std::optional<EngineSpec> spec;
  /// How many shapes keep a CUDA graph. With 0, every call is enqueued.
  size_t max_cuda_graphs = 64;
  /// Compiles kernels for each new shape, which stalls that call and speeds up later ones.
  bool specialize_kernels = true;
  /// An earlier result of Engine::kernels(). A stale one is ignored.
  std::string_view kernels;
  /// With `spec`: the inputs' shapes in each of the plan's further profiles, which hold one shape
  /// each. A call at such a shape runs there, but counts as its declared profile's.
  std::vector<std::vector<Shape>> fixed_shapes = {};
  /// For a plan that was compiled with stream_weights, the most bytes of weights to keep on the
  /// GPU. If that is not all of them, calls wait for the GPU and use no CUDA graph.
  std::optional<size_t> weight_budget = std::nullopt;
};

/// What a call needs from whoever makes it. These must not call into the same workspace.
class Caller {
 public:
  virtual ~Caller() = default;

  /// Aligned device memory for an output, usable on the call's stream. It is asked for after the
  /// graph is launched, so that allocating overlaps the GPU's work; never for an in-place output.
  virtual void* output(size_t index, const Shape& shape, DType dtype) = 0;

  /// Aligned device memory that lives as long as the graph that the caller is capturing. Only a
  /// call inside such a capture asks for it. By default this throws.
  virtual void* capture_scratch(size_t bytes);

  /// Calls `capture`, which records a CUDA graph. Meanwhile no thread may synchronize the device.
  /// An override can keep them from it, or return without the call: a later run then asks again.
  virtual void guard_capture(const std::function<void()>& capture) { capture(); }

  /// Told when a shape has to run without a CUDA graph. By default this prints to stderr.
  virtual void warn(const std::string& message);
};

/// Keeps the execution contexts that a CUDA graph was captured from, while their engine lives.
using Lease = std::shared_ptr<const void>;

/// Every method may be called from several threads.
class Engine {
 public:
  /// The plan's bytes are not needed afterwards.
  explicit Engine(std::string_view plan, Workspace workspace = Workspace(),
                  const Options& options = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  /// Waits for the work in flight.
  ~Engine();

  /// Puts one call on the stream, and returns the profile that serves it: `profile` if given,
  /// else the pinned one, else the first that fits.
  int run(const Input* inputs, size_t count, Caller& caller, Stream stream = nullptr,
          int profile = kAuto);
  int run(const std::vector<Input>& inputs, Caller& caller, Stream stream = nullptr,
          int profile = kAuto) {
    return run(inputs.data(), inputs.size(), caller, stream, profile);
  }

  /// With the inputs by their names in spec(), in any order.
  int run_named(const std::vector<NamedInput>& inputs, Caller& caller, Stream stream = nullptr,
                int profile = kAuto) {
    return run(spec().table.in_order(inputs), caller, stream, profile);
  }

  /// Hands over the leases of the graphs that callers have captured on this stream. Drop the result
  /// with those graphs. Leases that nobody takes last as long as the engine.
  Lease take_leases(Stream stream);

  const EngineSpec& spec() const;
  int num_optimization_profiles() const;

  /// Pins a profile for all threads, which turns selection off.
  void set_active_profile(int index);
  /// The pinned profile, or else the one used last.
  int active_profile_index() const;
  bool auto_select_profiles() const;
  /// Turning selection off pins the active profile.
  void set_auto_select_profiles(bool enabled);

  /// How many calls have launched a CUDA graph.
  size_t replays() const;

  /// A value of TensorRT's ProfilingVerbosity, for calls from now on.
  int nvtx_verbosity() const;
  void set_nvtx_verbosity(int verbosity);

  /// TensorRT-RTX's cache of the kernels compiled so far.
  std::string kernels() const;
  /// Takes in what kernels() gave for the same plan elsewhere. Stale ones are ignored.
  void add_kernels(std::string_view kernels);

 private:
  friend struct Padding;
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace trtcompile
