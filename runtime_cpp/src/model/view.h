// Strided tensors on the device. All that is done to them takes copies and fills, and no kernel.
#pragma once

#include "formula.h"

namespace trtcompile::model {

/// byte_size(), which throws where that would overflow.
size_t checked_bytes(const Shape& shape, DType dtype);

/// Each method checks its arguments, so that no view reaches outside the one that it came from.
class View {
 public:
  View() = default;
  /// Dense, in row-major order.
  View(void* data, const Shape& shape, DType dtype);

  std::byte* data() const { return data_; }
  DType dtype() const { return dtype_; }
  size_t rank() const { return rank_; }
  Shape shape() const { return Shape(sizes_, rank_); }
  size_t bytes() const { return byte_size(shape(), dtype_); }
  bool is_dense() const;
  /// Whether TensorRT can take it as it is.
  bool is_bindable() const;

  // These mean what they do in torch.
  int64_t size(int64_t axis) const;
  View slice(int64_t axis, int64_t start, int64_t end, int64_t step = 1) const;
  View select(int64_t axis, int64_t index) const;
  View squeeze(int64_t axis) const;
  View unsqueeze(int64_t axis) const;
  View transpose(int64_t first, int64_t second) const;
  View permute(const std::vector<int64_t>& axes) const;
  /// Of a dense view.
  View reshape(std::vector<int64_t> sizes) const;
  /// The start of each axis.
  View corner(const Shape& shape) const;

  /// `source` has the same shape and dtype.
  void copy_from(const View& source, Stream stream) const;
  /// Of a dense view.
  void fill(Number value, Stream stream) const;

 private:
  std::byte* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  size_t rank_ = 0;
  int64_t sizes_[Shape::kMaxRank] = {}, strides_[Shape::kMaxRank] = {};  // strides in bytes
};

}  // namespace trtcompile::model
