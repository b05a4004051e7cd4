// Converts numbers to and from the element types, some of which C++17 lacks.
#include "elements.h"

#include <cmath>

namespace trtcompile::model {
namespace {

struct FloatFormat {
  int exponent_bits, mantissa_bits;
  bool has_infinity;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t sign() const { return uint64_t{1} << (exponent_bits + mantissa_bits); }
  uint64_t nan() const { return sign() - 1; }
  /// The first pattern that is not finite.
  uint64_t limit() const { return has_infinity ? sign() - (uint64_t{1} << mantissa_bits) : nan(); }
};

std::optional<FloatFormat> float_format(DType dtype) {
  if (dtype == DType::kFloat32) return FloatFormat{8, 23, true};
  if (dtype == DType::kFloat16) return FloatFormat{5, 10, true};
  if (dtype == DType::kBFloat16) return FloatFormat{8, 7, true};
  if (dtype == DType::kFloat8E4M3) return FloatFormat{4, 3, false};
  return std::nullopt;
}

uint64_t encode_float(double value, FloatFormat format) {
  if (std::isnan(value)) return format.nan();
  const uint64_t sign = std::signbit(value) ? format.sign() : 0;
  if (std::isinf(value)) return sign | format.limit();
  const int least = 1 - format.bias(),
            exponent = std::max(value ? std::ilogb(value) : least, least);
  // With its leading 1, which carries into the exponent's bits.
  const auto mantissa = static_cast<uint64_t>(
      std::nearbyint(std::ldexp(std::abs(value), format.mantissa_bits - exponent)));
  const uint64_t bits =
      (static_cast<uint64_t>(exponent - least) << format.mantissa_bits) + mantissa;
  return sign | std::min(bits, format.limit());
}

double decode_float(uint64_t bits, FloatFormat format) {
  const double sign = bits & format.sign() ? -1 : 1;
  bits &= format.nan();
  if (bits >= format.limit()) {
    return format.has_infinity && bits == format.limit() ? sign * INFINITY : NAN;
  }
  const uint64_t above_least = std::max<uint64_t>(bits >> format.mantissa_bits, 1) - 1;
  const int exponent = static_cast<int>(above_least) + 1 - format.bias() - format.mantissa_bits;
  return sign * std::ldexp(bits - (above_least << format.mantissa_bits), exponent);
}

}  // namespace

std::optional<DType> find_dtype(std::string_view name) {
  for (int code = 0; code <= static_cast<int>(DType::kInt64); ++code) {
    if (to_string(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

DType read_dtype(const Json& name) {
  const std::optional<DType> dtype = find_dtype(name.text());
  require(dtype.has_value(), "an engine has a type that TensorRT lacks");
  return *dtype;
}

bool is_floating_point(DType dtype) { return float_format(dtype).has_value(); }

uint64_t to_element(Number value, DType dtype) {
  if (const auto format = float_format(dtype)) return encode_float(value.real(), *format);
  if (dtype == DType::kBool) return bool(value);
  if (!value.is_real()) return value.integer();
  return std::abs(value.real()) < 0x1p63 ? static_cast<int64_t>(value.real()) : 0;
}

Number from_element(uint64_t bits, DType dtype) {
  if (const auto format = float_format(dtype)) return Number::of_real(decode_float(bits, *format));
  if (dtype == DType::kInt64) return static_cast<int64_t>(bits);
  if (dtype == DType::kInt32) return static_cast<int32_t>(bits);
  if (dtype == DType::kInt8) return static_cast<int8_t>(bits);
  return static_cast<uint8_t>(bits);
}

}  // namespace trtcompile::model
