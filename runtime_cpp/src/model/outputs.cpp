// The results of a call, and the memory that holds them.
#include "../cuda.h"
#include "trtcompile/model.h"

namespace trtcompile {

const Output& Outputs::operator[](size_t index) const {
  if (index < values_.size()) return values_[index];
  throw Error("There is no output " + std::to_string(index) + " among " +
              std::to_string(values_.size()) + ".");
}

const Output& Outputs::operator[](std::string_view name) const {
  std::string known;
  for (size_t index = 0; index < values_.size(); ++index) {
    if ((*names_)[index] == name) return values_[index];
    known += (index ? ", " : "") + (*names_)[index];
  }
  throw Error("There is no output '" + std::string(name) + "'. " +
              (known.empty() ? "Run the model first." : "Choose from " + known + "."));
}

void Outputs::download(const Output& output, void* target, size_t bytes) const {
  if (output.dtype == DType::kInteger) throw Error("The output is no tensor. Read its `number`.");
  if (const size_t size = byte_size(output.shape, output.dtype); size != bytes) {
    throw Error("The output is " + to_string(output.dtype) + " and takes " + std::to_string(size) +
                " bytes, not " + std::to_string(bytes) + ".");
  }
  cuda::OnDevice on_device(context_);
  cuda::copy_to_host(target, output.data, bytes, stream_);
  cuda::synchronize(stream_);
}

void* Outputs::output(size_t index, const Shape& shape, DType dtype) {
  if (memory_.size() <= index) memory_.resize(index + 1);
  DeviceBuffer& buffer = memory_[index][0];
  const size_t bytes = byte_size(shape, dtype);
  if (buffer.size() < bytes) buffer = DeviceBuffer(bytes, device_);
  return buffer.data();
}

void Outputs::prepare(std::shared_ptr<const std::vector<std::string>> names,
                      const std::vector<Input>& inputs, int device, void* context, Stream stream) {
  if (device != device_) memory_.clear();
  names_ = std::move(names);
  device_ = device;
  context_ = context;
  stream_ = stream;
  values_.clear();
  const auto is_input = [&](const DeviceBuffer& buffer) {
    return std::any_of(inputs.begin(), inputs.end(), [&](const Input& input) {
      const auto address = reinterpret_cast<uintptr_t>(input.data);
      return address - reinterpret_cast<uintptr_t>(buffer.data()) < buffer.size();
    });
  };
  // A call may take an output of the last one, which it must then not overwrite.
  for (auto& [current, spare] : memory_) {
    if (!is_input(current)) continue;
    if (is_input(spare)) throw Error("An input is an output of the call before the latest.");
    std::swap(current, spare);
  }
}

}  // namespace trtcompile
