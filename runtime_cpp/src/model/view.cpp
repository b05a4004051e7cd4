// Views, and copies between them as few two-dimensional copies.
#include "view.h"

#include "../cuda.h"
#include "elements.h"
#include "trtcompile/errors.h"

namespace trtcompile::model {
namespace {

void fits_if(bool holds, const char* what) {
  if (!holds) throw ProfileError(std::string("The model cannot ") + what + " at these shapes.");
}

size_t axis_among(int64_t axis, size_t count) {
  const auto signed_count = static_cast<int64_t>(count);
  fits_if(-signed_count <= axis && axis < signed_count, "find an axis");
  return axis < 0 ? axis + signed_count : axis;
}

/// An axis of a copy.
struct Run {
  int64_t size, target_stride, source_stride;
};

/// The last of `runs` gives the rows of each copy, and the others are loops.
void copy_runs(std::byte* target, const std::byte* source, size_t width, const Run* runs,
               size_t count, Stream stream) {
  if (count == 0) return cuda::copy(target, source, width, stream);
  if (count == 1) {
    return cuda::copy_rows(target, runs->target_stride, source, runs->source_stride, width,
                           runs->size, stream);
  }
  for (int64_t i = 0; i < runs->size; ++i) {
    copy_runs(target + i * runs->target_stride, source + i * runs->source_stride, width, runs + 1,
              count - 1, stream);
  }
}

}  // namespace

size_t checked_bytes(const Shape& shape, DType dtype) {
  int64_t span = element_size(dtype);  // strides treat an empty axis as one of size 1
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(span, std::max<int64_t>(size, 1), &span)) {
      throw ProfileError("No tensor can have the shape " + to_string(shape) + ".");
    }
  }
  return byte_size(shape, dtype);
}

View::View(void* data, const Shape& shape, DType dtype)
    : data_(static_cast<std::byte*>(data)), dtype_(dtype), rank_(shape.rank()) {
  checked_bytes(shape, dtype);
  int64_t stride = element_size(dtype);
  for (size_t axis = rank_; axis--;) {
    sizes_[axis] = shape[axis];
    strides_[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
}

bool View::is_dense() const {
  int64_t stride = element_size(dtype_);
  for (size_t axis = rank_; axis--; stride *= sizes_[axis]) {
    if (sizes_[axis] != 1 && strides_[axis] != stride) return bytes() == 0;
  }
  return true;
}

bool View::is_bindable() const {
  return is_dense() && reinterpret_cast<uintptr_t>(data_) % kAlignment == 0;
}

int64_t View::size(int64_t axis) const { return sizes_[axis_among(axis, rank_)]; }

View View::slice(int64_t named, int64_t start, int64_t end, int64_t step) const {
  const size_t axis = axis_among(named, rank_);
  fits_if(step > 0, "slice");
  const int64_t size = sizes_[axis];
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, start, size);
  View part = *this;
  part.sizes_[axis] = end > start ? (end - start - 1) / step + 1 : 0;
  if (part.bytes()) part.data_ += start * strides_[axis];
  if (part.sizes_[axis] > 1) part.strides_[axis] *= step;
  return part;
}

View View::select(int64_t axis, int64_t index) const {
  const auto start = static_cast<int64_t>(axis_among(index, size(axis)));
  return slice(axis, start, start + 1).squeeze(axis);
}

View View::squeeze(int64_t named) const {
  View result = *this;
  if (rank_ == 0 || size(named) != 1) return result;
  const size_t axis = axis_among(named, rank_);
  std::copy(sizes_ + axis + 1, sizes_ + rank_, result.sizes_ + axis);
  std::copy(strides_ + axis + 1, strides_ + rank_, result.strides_ + axis);
  --result.rank_;
  return result;
}

View View::unsqueeze(int64_t named) const {
  fits_if(rank_ < Shape::kMaxRank, "add an axis");
  const size_t axis = axis_among(named, rank_ + 1);
  View result = *this;
  std::copy(sizes_ + axis, sizes_ + rank_, result.sizes_ + axis + 1);
  std::copy(strides_ + axis, strides_ + rank_, result.strides_ + axis + 1);
  result.sizes_[axis] = 1;
  ++result.rank_;
  return result;
}

View View::transpose(int64_t first, int64_t second) const {
  View result = *this;
  if (rank_ == 0) return result;
  const size_t a = axis_among(first, rank_), b = axis_among(second, rank_);
  std::swap(result.sizes_[a], result.sizes_[b]);
  std::swap(result.strides_[a], result.strides_[b]);
  return result;
}

View View::permute(const std::vector<int64_t>& axes) const {
  fits_if(axes.size() == rank_, "permute");
  View result = *this;
  bool taken[Shape::kMaxRank] = {};
  for (size_t i = 0; i < rank_; ++i) {
    const size_t axis = axis_among(axes[i], rank_);
    fits_if(!taken[axis], "permute");
    taken[axis] = true;
    result.sizes_[i] = sizes_[axis];
    result.strides_[i] = strides_[axis];
  }
  return result;
}

View View::reshape(std::vector<int64_t> sizes) const {
  if (const auto free = std::find(sizes.begin(), sizes.end(), -1); free != sizes.end()) {
    *free = 1;
    const size_t rest = checked_bytes(Shape(sizes.data(), sizes.size()), dtype_);
    *free = rest ? bytes() / rest : 0;
  }
  const View result(data_, Shape(sizes.data(), sizes.size()), dtype_);
  fits_if(is_dense() && result.bytes() == bytes(), "reshape");
  return result;
}

View View::corner(const Shape& shape) const {
  View part = *this;
  for (size_t axis = 0; axis < shape.rank(); ++axis) part = part.slice(axis, 0, shape[axis]);
  return part;
}

void View::copy_from(const View& source, Stream stream) const {
  fits_if(shape() == source.shape() && dtype_ == source.dtype_, "write a result back");
  if (bytes() == 0) return;
  int64_t width = element_size(dtype_);
  Run runs[Shape::kMaxRank];
  size_t count = 0;
  for (size_t axis = rank_; axis--;) {
    const Run run{sizes_[axis], strides_[axis], source.strides_[axis]};
    if (run.size == 1) continue;
    Run* inner = count ? &runs[count - 1] : nullptr;
    if (run.target_stride == width && run.source_stride == width) {
      width *= run.size;
    } else if (inner && run.target_stride == inner->target_stride * inner->size &&
               run.source_stride == inner->source_stride * inner->size) {
      inner->size *= run.size;
    } else {
      runs[count++] = run;
    }
  }
  if (count) {
    const auto is_shorter = [](const Run& a, const Run& b) { return a.size < b.size; };
    std::swap(*std::max_element(runs, runs + count, is_shorter), runs[count - 1]);
  }
  copy_runs(data_, source.data_, width, runs, count, stream);
}

void View::fill(Number value, Stream stream) const {
  if (bytes() == 0) return;
  cuda::fill(data_, to_element(value, dtype_), element_size(dtype_), shape().elements(), stream);
}

}  // namespace trtcompile::model
