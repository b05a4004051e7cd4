// Shapes, dtypes, and the inputs of a call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace trtcompile {

/// A CUstream or cudaStream_t. Null is the default stream.
using Stream = void*;

/// TensorRT requires this alignment of every tensor's address.
inline constexpr size_t kAlignment = 256;

/// Element types, with TensorRT's values.
enum class DType : int32_t {
  kInteger = -1,  ///< Not a tensor but one number on the host.
  kFloat32 = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kBool = 4,
  kUInt8 = 5,
  kFloat8E4M3 = 6,
  kBFloat16 = 7,
  kInt64 = 8,
};

/// The sizes of a tensor's axes, held without allocating.
class Shape {
 public:
  static constexpr size_t kMaxRank = 8;

  Shape() = default;
  Shape(const int64_t* sizes, size_t rank);
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.size()) {}

  size_t rank() const { return rank_; }
  int64_t operator[](size_t axis) const { return sizes_[axis]; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  size_t elements() const;

  bool operator==(const Shape& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  size_t rank_ = 0;
  int64_t sizes_[kMaxRank] = {};
};

/// One input of a call: contiguous device memory aligned to kAlignment, or an integer.
struct Input {
  void* data = nullptr;
  Shape shape;
  DType dtype = DType::kFloat32;

  /// Profiles treat an integer as one axis, whose size is its value.
  static Input integer(int64_t value) { return {nullptr, Shape({value}), DType::kInteger}; }
};

/// The device memory that a tensor takes; none for an integer.
size_t byte_size(const Shape& shape, DType dtype);

std::string to_string(DType dtype);
std::string to_string(const Shape& shape);

}  // namespace trtcompile
