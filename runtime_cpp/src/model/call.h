// One call of a variant: pads the inputs, runs the program, and cuts the outputs.
#pragma once

#include <map>

#include "document.h"

namespace trtcompile::model {

/// A dense tensor that owns its memory.
struct DeviceTensor {
  DeviceTensor(const Shape& shape, DType dtype, int device)
      : memory(checked_bytes(shape, dtype), device), view(memory.data(), shape, dtype) {}

  DeviceBuffer memory;
  View view;
};

/// A variant on a device. The file that `saved` pointed into is gone.
struct Variant {
  SavedVariant saved;
  std::vector<std::unique_ptr<Engine>> engines = {};
  std::vector<View> buffers = {}, constants = {};
  /// What is wrong with each profile that has failed a check.
  std::map<size_t, std::string> failures = {};
};

/// All that follows from a call's shapes and profile.
struct Route {
  Variant* variant;
  /// Among the variant's own.
  size_t profile;
  Shapes shapes, bucket;
};

/// The memory for a call's temporary tensors, which the next call reuses.
struct Temporaries {
  int device;
  std::vector<DeviceBuffer> buffers;
};

/// The device must be current. `inputs` have the route's shapes, and may be 0-d tensors' numbers.
class Call final : Machine {
 public:
  Call(const Route& route, Temporaries& temporaries, Caller& caller, Stream stream,
       bool is_capturing);

  void run(const Input* inputs, std::vector<Output>& outputs);
  /// On zeros, which are safe as any index or position.
  void rehearse();
  bool has_temporaries() const { return num_temporaries_ > 0; }

 private:
  class EngineCaller;

  Stream stream() const override { return stream_; }
  View temporary(const Shape& shape, DType dtype) override;
  void run_engine(size_t engine, const std::vector<Value>& inputs, Value* outputs,
                  const std::vector<std::optional<size_t>>& destinations) override;

  Value padded(size_t index, const Input& input);
  View callers_memory(size_t output, const Shape& shape, DType dtype);
  Output deliver(size_t index, const Value& result);

  const Route& route_;
  Temporaries& temporaries_;
  Caller& caller_;
  const Stream stream_;
  const bool is_capturing_;
  size_t num_temporaries_ = 0;
  /// The cuts that change a size, with that size.
  std::vector<std::pair<const Cut*, Number>> cuts_;
  /// By output: whether an engine has written it to the caller's memory.
  std::vector<bool> is_delivered_;
};

}  // namespace trtcompile::model
