// Padding follows trtcompile/artifact/padding.py.
#include "call.h"

#include "../cuda.h"

namespace trtcompile::model {

/// Has an engine write straight into the caller's memory, unless the output is to be cut.
class Call::EngineCaller : public Caller {
 public:
  EngineCaller(Call& call, Value* outputs, const std::vector<std::optional<size_t>>& destinations)
      : call_(call), outputs_(outputs), destinations_(destinations) {}

  void* output(size_t index, const Shape& shape, DType dtype) override {
    const std::optional<size_t> destination = destinations_[index];
    const auto is_its = [&](const auto& cut) { return cut.first->output == destination; };
    const bool is_final =
        destination && std::none_of(call_.cuts_.begin(), call_.cuts_.end(), is_its);
    const View view =
        is_final ? call_.callers_memory(*destination, shape, dtype) : call_.temporary(shape, dtype);
    if (is_final) call_.is_delivered_[*destination] = true;
    outputs_[index] = view;
    return view.data();
  }
  void* capture_scratch(size_t bytes) override { return call_.caller_.capture_scratch(bytes); }
  void guard_capture(const std::function<void()>& capture) override {
    call_.caller_.guard_capture(capture);
  }
  void warn(const std::string& message) override { call_.caller_.warn(message); }

 private:
  Call& call_;
  Value* outputs_;
  const std::vector<std::optional<size_t>>& destinations_;
};

Call::Call(const Route& route, Temporaries& temporaries, Caller& caller, Stream stream,
           bool is_capturing)
    : route_(route),
      temporaries_(temporaries),
      caller_(caller),
      stream_(stream),
      is_capturing_(is_capturing),
      is_delivered_(route.variant->saved.program.num_outputs()) {
  if (route.shapes == route.bucket) return;
  for (const Cut& cut : route.variant->saved.cuts) {
    const Number size = cut.size.evaluate(route.shapes);
    if (size.real() != cut.size.evaluate(route.bucket).real()) cuts_.emplace_back(&cut, size);
  }
}

void Call::run(const Input* inputs, std::vector<Output>& outputs) {
  const Variant& variant = *route_.variant;
  std::vector<Value> values;
  values.reserve(route_.shapes.size() + variant.buffers.size());
  for (size_t i = 0; i < route_.shapes.size(); ++i) values.push_back(padded(i, inputs[i]));
  std::vector<std::pair<size_t, View>> written;
  for (size_t i : variant.saved.mutated_inputs) {
    if (!(route_.shapes[i] == route_.bucket[i])) written.emplace_back(i, as_tensor(values[i]));
  }
  values.insert(values.end(), variant.buffers.begin(), variant.buffers.end());

  variant.saved.program.run(values, variant.constants, *this);

  for (const auto& [i, view] : written) {
    const auto& [data, shape, dtype] = inputs[i];
    View(data, shape, dtype).copy_from(view.corner(shape), stream_);
  }
  for (const auto& [cut, size] : cuts_) {
    Value& value = values[cut->output];
    value = cut->axis ? Value(as_tensor(value).slice(*cut->axis, 0, size.integer())) : size;
  }
  for (size_t i = 0; i < values.size(); ++i) outputs.push_back(deliver(i, values[i]));
}

void Call::rehearse() {
  const SavedVariant& saved = route_.variant->saved;
  std::vector<Input> inputs;
  // The model keeps its temporaries for good. An input that it writes to may be a whole KV cache.
  std::vector<DeviceTensor> written;
  for (size_t i = 0; i < route_.shapes.size(); ++i) {
    const Shape& shape = route_.shapes[i];
    const DType dtype = saved.table.inputs()[i].dtype;
    inputs.push_back({nullptr, shape, dtype});
    if (dtype == DType::kInteger) continue;
    const bool is_written = std::count(saved.mutated_inputs.begin(), saved.mutated_inputs.end(), i);
    const View zeros = is_written ? written.emplace_back(shape, dtype, temporaries_.device).view
                                  : temporary(shape, dtype);
    zeros.fill(0, stream_);
    inputs.back().data = zeros.data();
  }
  std::vector<Output> outputs;
  run(inputs.data(), outputs);
  cuda::synchronize(stream_);
}

Value Call::padded(size_t index, const Input& input) {
  const Table& table = route_.variant->saved.table;
  const Shape& bucket = route_.bucket[index];
  const DType dtype = table.inputs()[index].dtype;
  if (dtype == DType::kInteger) return Number(bucket[0]);
  const bool is_number = input.dtype == DType::kInteger;
  if (!is_number && input.shape == bucket) return View(input.data, bucket, dtype);
  const View whole = temporary(bucket, dtype);
  whole.fill(is_number ? Number(input.shape[0]) : table.buckets[index].pad_value, stream_);
  if (!is_number) whole.corner(input.shape).copy_from({input.data, input.shape, dtype}, stream_);
  return whole;
}

View Call::temporary(const Shape& shape, DType dtype) {
  const size_t bytes = checked_bytes(shape, dtype);
  if (bytes == 0) return {nullptr, shape, dtype};
  // The caller replays its graph whenever it likes, so that cannot share our memory.
  if (is_capturing_) return {caller_.capture_scratch(bytes), shape, dtype};
  std::vector<DeviceBuffer>& buffers = temporaries_.buffers;
  if (buffers.size() == num_temporaries_) buffers.emplace_back();
  DeviceBuffer& buffer = buffers[num_temporaries_++];
  if (buffer.size() < bytes) buffer = DeviceBuffer(bytes, temporaries_.device);
  return {buffer.data(), shape, dtype};
}

void Call::run_engine(size_t number, const std::vector<Value>& values, Value* outputs,
                      const std::vector<std::optional<size_t>>& destinations) {
  Engine& engine = *route_.variant->engines[number];
  std::vector<Input> inputs;
  inputs.reserve(values.size());
  for (const Value& value : values) {
    if (const View* view = std::get_if<View>(&value)) {
      void* data = view->is_bindable() ? view->data() : dense_copy(*view).data();
      inputs.push_back({data, view->shape(), view->dtype()});
    } else {
      inputs.push_back(Input::integer(as_number(value).integer()));
    }
  }
  EngineCaller caller(*this, outputs, destinations);
  engine.run(inputs, caller, stream_, static_cast<int>(route_.profile));
  for (size_t index = 0; index < destinations.size(); ++index) {
    const std::optional<size_t> updates = engine.spec().outputs[index].updates;
    if (!updates) continue;
    const View& updated = as_tensor(outputs[index] = values[*updates]);
    const auto& [data, shape, dtype] = inputs[*updates];
    if (data != updated.data()) updated.copy_from({data, shape, dtype}, stream_);
  }
}

View Call::callers_memory(size_t output, const Shape& shape, DType dtype) {
  const size_t bytes = checked_bytes(shape, dtype);
  void* data = caller_.output(output, shape, dtype);
  if (bytes && !data) throw Error("Output " + std::to_string(output) + " was given no memory.");
  return {data, shape, dtype};
}

Output Call::deliver(size_t index, const Value& result) {
  const View* view = std::get_if<View>(&result);
  if (!view) {
    const Number* number = std::get_if<Number>(&result);
    return {{nullptr, {}, DType::kInteger}, number ? std::optional(number->real()) : std::nullopt};
  }
  View target = *view;
  if (!is_delivered_[index]) {
    target = callers_memory(index, view->shape(), view->dtype());
    target.copy_from(*view, stream_);
  }
  return {{target.data(), target.shape(), target.dtype()}, std::nullopt};
}

}  // namespace trtcompile::model
