// Sizes and names of shapes and dtypes.
#include "trtcompile/tensor.h"

#include <functional>
#include <iterator>
#include <numeric>

#include "trtcompile/errors.h"

namespace trtcompile {
namespace {

struct Traits {
  const char* name;
  size_t bytes;
};

const Traits& traits(DType dtype) {
  static constexpr Traits kTraits[] = {
      {"integer", 0}, {"float32", 4}, {"float16", 2},       {"int8", 1},     {"int32", 4},
      {"bool", 1},    {"uint8", 1},   {"float8_e4m3fn", 1}, {"bfloat16", 2}, {"int64", 8}};
  const size_t index = static_cast<size_t>(dtype) + 1;
  if (index >= std::size(kTraits)) {
    throw Error("TensorRT's dtype " + std::to_string(static_cast<int>(dtype)) +
                " is not supported as an input or output.");
  }
  return kTraits[index];
}

}  // namespace

Shape::Shape(const int64_t* sizes, size_t rank) : rank_(rank) {
  if (rank > kMaxRank) {
    throw ProfileError("A tensor has rank " + std::to_string(rank) +
                       ", but TensorRT allows at most " + std::to_string(kMaxRank) + ".");
  }
  std::copy_n(sizes, rank, sizes_);
}

size_t Shape::elements() const {
  return std::accumulate(begin(), end(), size_t{1}, std::multiplies<size_t>());
}

size_t byte_size(const Shape& shape, DType dtype) { return shape.elements() * traits(dtype).bytes; }

std::string to_string(DType dtype) { return traits(dtype).name; }

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (shape.rank() == 1 ? ",)" : ")");
}

}  // namespace trtcompile
