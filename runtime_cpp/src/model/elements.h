// One element of a tensor, as the low bytes of an integer.
#pragma once

#include "formula.h"

namespace trtcompile::model {

/// Nothing if TensorRT lacks the dtype of this name.
std::optional<DType> find_dtype(std::string_view name);
DType read_dtype(const Json& name);

inline size_t element_size(DType dtype) { return byte_size({}, dtype); }
bool is_floating_point(DType dtype);

/// Converts as torch does: floats round to the nearest even, and ints wrap.
uint64_t to_element(Number value, DType dtype);
Number from_element(uint64_t bits, DType dtype);

}  // namespace trtcompile::model
