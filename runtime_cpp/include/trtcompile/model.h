// Runs a whole model from the file that trtcompile.save wrote. Link trtcompile::model.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trtcompile/engine.h"

namespace trtcompile {

/// Those that are not set take the values in the file.
struct ModelOptions {
  /// The device, and scratch memory to share. By default a new one on device 0.
  std::optional<Workspace> workspace;
  /// How many shapes of each engine keep a CUDA graph. With 0, every call is enqueued.
  std::optional<size_t> max_cuda_graphs;
  std::optional<bool> specialize_kernels;
  /// Makes a call throw if its shapes have not been warmed up, and so would wait for kernels.
  std::optional<bool> refuse_new_shapes;
  /// As in Options. The engines share it in proportion to their sizes.
  std::optional<size_t> weight_budget = std::nullopt;
};

/// A dense tensor on the device. With DType::kInteger it is a `number`, or else such as None.
struct Output : Input {
  std::optional<double> number;
};

/// The results of the latest call that it was given to. Each thread needs its own.
class Outputs : public Caller {
 public:
  size_t size() const { return values_.size(); }
  const Output& operator[](size_t index) const;
  const Output& operator[](std::string_view name) const;

  /// Waits for the call, and copies a tensor to the host. T must have the size of an element.
  template <class T>
  std::vector<T> download(const Output& output) const {
    std::vector<T> elements(output.data ? output.shape.elements() : 0);
    download(output, elements.data(), elements.size() * sizeof(T));
    return elements;
  }
  void download(const Output& output, void* target, size_t bytes) const;

  /// Reuses the memory of earlier calls, unless that is an input now. Override it to use your own.
  void* output(size_t index, const Shape& shape, DType dtype) override;

 private:
  friend class Model;
  void prepare(std::shared_ptr<const std::vector<std::string>> names,
               const std::vector<Input>& inputs, int device, void* context, Stream stream);

  std::shared_ptr<const std::vector<std::string>> names_;
  std::vector<Output> values_;
  std::vector<std::array<DeviceBuffer, 2>> memory_;
  int device_ = 0;
  void* context_ = nullptr;
  Stream stream_ = nullptr;
};

/// Every method may be called from several threads, whose calls take turns.
class Model {
 public:
  /// Throws FileError, VersionError or UnsupportedModel before it touches the GPU.
  explicit Model(const std::string& path, const ModelOptions& options = {});
  /// From the bytes of a file that has no data file. They are not needed afterwards.
  static Model from_bytes(std::string_view bytes, const ModelOptions& options = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  /// Puts one call on the stream, and returns the profile that serves it: `profile` if given,
  /// else the pinned one, else the first that fits. Input::integer may stand for a 0-d tensor.
  int run(const std::vector<NamedInput>& inputs, Outputs& outputs, Stream stream = nullptr,
          int profile = kAuto);
  /// With the inputs in the order of inputs().
  int run(const Input* inputs, size_t count, Outputs& outputs, Stream stream = nullptr,
          int profile = kAuto);

  /// Runs check() once. Then prepares each bucket or optimum, and each of `calls`, which holds a
  /// shape for every input. No buffer changes.
  void warm_up(const std::vector<std::vector<Shape>>& calls = {});
  /// Compares the engines with the results that the file carries, and returns how many calls that
  /// took. If one differs this throws Mismatch, and so do later calls on that profile.
  size_t check();

  const std::vector<InputSpec>& inputs() const;
  /// Keys, fields and positions joined by dots, as in "hidden_states.0". A lone one is "output".
  const std::vector<std::string>& output_names() const;

  /// By index. A profile with no name has an empty one.
  const std::vector<std::string>& profile_names() const;
  int profile_index(std::string_view name) const;
  /// Pins a profile for all threads. kAuto selects by shape again.
  void set_active_profile(int index);

  /// The buffers that calls change, such as a KV cache. Their addresses never do.
  std::vector<NamedInput> buffers() const;
  /// Gives them the values in the file again, after the calls so far.
  void reset_buffers();

  /// How many times an engine has launched a CUDA graph.
  size_t replays() const;

 private:
  class State;
  explicit Model(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace trtcompile
