// A deserialized plan and its execution contexts.
#pragma once

#include <list>
#include <map>

#include "cuda.h"
#include "tensorrt.h"
#include "trtcompile/engine.h"

namespace trtcompile {

/// A context of TensorRT-RTX 1.6 leaks host memory at each change of shape, until it is destroyed.
inline constexpr int kMaxShapeChanges = 512;

struct Context {
  Context(tensorrt::Context handle, size_t scratch_bytes)
      : handle(std::move(handle)), scratch_bytes(scratch_bytes) {}

  /// Non-blocking, unlike the auxiliary streams that TensorRT would create. While a blocking
  /// stream is being captured, work on the default stream fails in every thread.
  std::vector<cuda::Handle> aux_streams;
  tensorrt::Context handle;
  size_t scratch_bytes;  // TensorRT's own part
  /// Held beside each CUDA graph, to keep the context that it was captured from.
  Lease lease = std::make_shared<char>();
  std::vector<int64_t> sizes;  // of the latest inputs
  int shape_changes = 0;
};

/// Binds and enqueues. The caller makes the device current, and makes one call at a time.
/// A `profile` here is one of the plan's, as plan_profile() gives it.
class LoadedPlan {
 public:
  LoadedPlan(std::string_view plan, const Options& options, cuda::Context device);

  const tensorrt::Engine& engine() const { return engine_; }
  const EngineSpec& spec() const { return spec_; }
  /// TensorRT's profile for inputs that fit this declared one.
  int plan_profile(int declared, const Input* inputs) const;
  size_t scratch_bytes(int profile) const;
  /// Why no CUDA graph may hold a call, and the remedy. Null if one may.
  const char* why_no_graph() const;

  /// Each profile has a context of its own, which makes switching free. A new one is set up on
  /// `stream`, which must not be capturing.
  Context& context(int profile, Stream stream);

  bool is_due_for_renewal(int profile) const;
  /// Replaces a context, and then frees old ones with no lease. The GPU must be done with them.
  void renew(int profile, Stream stream);

  /// Tells the context the inputs' shapes, and returns those of the outputs.
  std::vector<Shape> set_shapes(Context& context, const Input* inputs);

  /// `tensors` holds the inputs and then the outputs.
  void enqueue(Context& context, const std::vector<Input>& tensors, std::byte* scratch,
               Stream stream);

 private:
  Context create(int profile, Stream stream) const;

  cuda::Context device_;
  tensorrt::Engine engine_;
  bool streams_weights_;
  EngineSpec spec_;
  std::vector<std::vector<Shape>> fixed_;
  std::vector<tensorrt::Binding> bindings_;  // the spec's inputs and then its outputs
  std::vector<int64_t> integers_;            // by binding, the memory of a shape tensor
  std::map<int, Context> contexts_;
  std::list<Context> retired_;
};

/// The plan's bindings in the order of a spec, which must agree with them.
std::vector<tensorrt::Binding> match_bindings(const EngineSpec& spec,
                                              const std::vector<tensorrt::Binding>& bindings);

constexpr size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace trtcompile
