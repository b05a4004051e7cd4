// The memory at which a CUDA graph reads an input or writes an output, and the copies to and from
// it.
#pragma once

#include <optional>
#include <vector>

#include "cuda.h"
#include "trtcompile/errors.h"

namespace trtcompile {

/// A dense tensor, of which the caller has all, or after `narrow` the start of each axis.
class Staged {
 public:
  Staged(size_t index, const Input& tensor)
      : index(index),
        whole_(tensor),
        part_(tensor.shape),
        width_(byte_size(tensor.shape, tensor.dtype)),
        pitch_(width_) {}

  /// Among the inputs, or among the outputs.
  size_t index;
  /// The element that fills what `write` is not given.
  std::optional<uint64_t> fill;

  const Shape& part() const { return part_; }

  /// Returns whether that part is evenly spaced rows, which one copy can take.
  bool narrow(const Shape& part) {
    const Shape& whole = whole_.shape;
    const auto fits = [](int64_t size, int64_t limit) { return 0 <= size && size <= limit; };
    if (!std::equal(part.begin(), part.end(), whole.begin(), whole.end(), fits)) {
      throw ProfileError(to_string(part) + " is no part of " + to_string(whole) + ".");
    }
    part_ = part;
    width_ = pitch_ = element_bytes();
    rows_ = 1;
    size_t outer = part.rank();
    while (outer && width_ == pitch_) {
      width_ *= part[--outer];
      pitch_ *= whole[outer];
    }
    for (size_t axis = 0; axis < outer; rows_ *= part[axis++]) {
      if (rows_ > 1 && part[axis] != whole[axis]) return false;
    }
    return true;
  }

  bool narrow(size_t axis, int64_t size) {
    if (axis >= part_.rank()) throw ProfileError(to_string(part_) + " lacks the axis to be cut.");
    int64_t sizes[Shape::kMaxRank];
    std::copy(part_.begin(), part_.end(), sizes);
    sizes[axis] = std::min(size, sizes[axis]);
    return narrow(Shape(sizes, part_.rank()));
  }

  void write(const void* source, Stream stream) const {
    if (fill && pitch_) {
      cuda::fill(whole_.data, *fill, element_bytes(), whole_.shape.elements(), stream);
    }
    copy(whole_.data, pitch_, source, width_, stream);
  }

  void read(void* target, Stream stream) const {
    copy(target, width_, whole_.data, pitch_, stream);
  }

 private:
  size_t element_bytes() const { return byte_size({}, whole_.dtype); }

  void copy(void* target, size_t target_pitch, const void* source, size_t source_pitch,
            Stream stream) const {
    if (rows_ == 1) return cuda::copy(target, source, width_, stream);
    if (!rows_ || !width_) return;
    cuda::copy_rows(target, target_pitch, source, source_pitch, width_, rows_, stream);
  }

  Input whole_;
  Shape part_;
  size_t width_, pitch_, rows_ = 1;
};

/// Null for a tensor that is updated in place, and so is not staged.
inline Staged* find_staged(std::vector<Staged>& all, size_t index) {
  for (Staged& staged : all) {
    if (staged.index == index) return &staged;
  }
  return nullptr;
}

}  // namespace trtcompile
