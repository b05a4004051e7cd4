// Moves tensors between ExecuTorch and a model, in place where they are on the GPU.
#include "delegate.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <sstream>

#include "../src/cuda.h"

namespace trtcompile::executorch {
namespace {

using ::executorch::aten::ScalarType;
using ::executorch::aten::Tensor;

DType dtype_of(const Tensor& tensor) {
  static constexpr std::pair<ScalarType, DType> kTypes[] = {
      {ScalarType::Float, DType::kFloat32},     {ScalarType::Half, DType::kFloat16},
      {ScalarType::BFloat16, DType::kBFloat16}, {ScalarType::Float8_e4m3fn, DType::kFloat8E4M3},
      {ScalarType::Long, DType::kInt64},        {ScalarType::Int, DType::kInt32},
      {ScalarType::Char, DType::kInt8},         {ScalarType::Byte, DType::kUInt8},
      {ScalarType::Bool, DType::kBool}};
  for (const auto& [theirs, ours] : kTypes) {
    if (tensor.scalar_type() == theirs) return ours;
  }
  throw Error("A tensor has a dtype that TensorRT lacks.");
}

FileError foreign() {
  return FileError("The delegate is damaged, or from another trtcompile. Export the model again.");
}

}  // namespace

Delegate::Delegate(std::string_view header, const et::NamedDataMap* data,
                   const ModelOptions& options)
    : device_(options.workspace->device()), context_(cuda::primary_context(device_)) {
  std::istringstream words{std::string(header)};
  std::string version, key;
  if (!(words >> version >> key >> num_arguments_) || version != "trtcompile-1") throw foreign();
  std::string kind;
  for (int64_t value; words >> kind >> value;) {
    if (kind == "output") {
      results_.push_back(value);
    } else if (kind == "int" || (kind == "argument" && size_t(value) < num_arguments_)) {
      sources_.push_back({kind == "argument", value});
    } else {
      throw foreign();
    }
  }
  const et::Result<et::FreeableBuffer> file =
      data ? data->get_data(key) : et::Result<et::FreeableBuffer>(et::Error::NotFound);
  if (!file.ok()) {
    throw FileError("The engines are not in the .pte file. Load it with its own .ptd file.");
  }
  model_ = Model::from_bytes({static_cast<const char*>(file->data()), file->size()}, options);
  const auto is_unknown = [&](size_t index) { return index >= model_->output_names().size(); };
  if (!words.eof() || sources_.size() != model_->inputs().size() ||
      std::any_of(results_.begin(), results_.end(), is_unknown)) {
    throw foreign();
  }
  uploads_.resize(sources_.size());
}

void Delegate::run(et::Span<et::EValue*> values, int profile) {
  if (values.size() < num_arguments_ || values.size() - num_arguments_ != results_.size()) {
    throw foreign();
  }
  values_ = values;
  touches_host_ = false;
  cuda::OnDevice on_device(context_);
  std::vector<Input> inputs;
  for (const auto& [is_argument, value] : sources_) {
    inputs.push_back(is_argument ? input(inputs.size(), *values[value]) : Input::integer(value));
  }
  model_->run(inputs.data(), inputs.size(), *this, current_stream, profile);
  for (size_t target = 0; target < results_.size(); ++target) {
    const Output& result = (*this)[results_[target]];
    const Tensor to = resized(target, result.shape, result.dtype);
    if (to.device().is_cpu()) {
      cuda::copy_to_host(to.mutable_data_ptr(), result.data, to.nbytes(), current_stream);
    } else if (to.mutable_data_ptr() != result.data) {
      cuda::copy(to.mutable_data_ptr(), result.data, to.nbytes(), current_stream);
    }
  }
  if (touches_host_) cuda::synchronize(current_stream);
}

void* Delegate::output(size_t index, const Shape& shape, DType dtype) {
  const size_t target = std::find(results_.begin(), results_.end(), index) - results_.begin();
  if (target < results_.size()) {
    const Tensor to = resized(target, shape, dtype);
    const bool is_aligned = reinterpret_cast<uintptr_t>(to.mutable_data_ptr()) % kAlignment == 0;
    if (!to.device().is_cpu() && is_aligned) return to.mutable_data_ptr();
  }
  return Outputs::output(index, shape, dtype);
}

Input Delegate::input(size_t index, et::EValue& value) {
  if (value.isInt()) return Input::integer(value.toInt());
  const Tensor given = tensor(value);
  const std::vector<int64_t> sizes(given.sizes().begin(), given.sizes().end());
  Input input{given.mutable_data_ptr(), {sizes.data(), sizes.size()}, dtype_of(given)};
  if (!given.device().is_cpu()) return input;
  DeviceBuffer& upload = uploads_[index];
  if (upload.size() < given.nbytes()) upload = DeviceBuffer(given.nbytes(), device_);
  cuda::copy_to_device(upload.data(), input.data, given.nbytes(), current_stream);
  input.data = upload.data();
  return input;
}

Tensor Delegate::tensor(et::EValue& value) {
  if (!value.isTensor()) throw foreign();
  const Tensor found = value.toTensor();
  if (!et::tensor_is_default_dim_order(found) || (found.nbytes() && !found.const_data_ptr())) {
    throw Error("A tensor of the delegate has no memory, or is not contiguous.");
  }
  if (!found.device().is_cpu() && std::max<int>(found.device_index(), 0) != device_) {
    throw Error("A tensor is on another GPU than the delegate, which is on device " +
                std::to_string(device_) + ".");
  }
  touches_host_ |= found.device().is_cpu();
  return found;
}

Tensor Delegate::resized(size_t target, const Shape& shape, DType dtype) {
  et::EValue& value = *values_[num_arguments_ + target];
  const Tensor to = tensor(value);
  const std::vector<::executorch::aten::SizesType> sizes(shape.begin(), shape.end());
  if (dtype_of(to) != dtype || !std::equal(shape.begin(), shape.end(), sizes.begin()) ||
      et::resize_tensor(to, {sizes.data(), sizes.size()}) != et::Error::Ok) {
    throw Error("The memory planned for an output cannot hold " + to_string(shape) + " of " +
                to_string(dtype) + ".");
  }
  return tensor(value);
}

}  // namespace trtcompile::executorch
