// Arithmetic on sizes, with Python's rules for ints and floats.
#pragma once

#include "json.h"
#include "trtcompile/profiles.h"

namespace trtcompile::model {

/// A Python int or float. A bool is the int 0 or 1.
class Number {
 public:
  Number(int64_t value = 0) : integer_(value), real_(static_cast<double>(value)) {}
  static Number of_real(double value);
  /// Nothing if this value of the format is no number.
  static std::optional<Number> from(const Json& value);
  static Number read(const Json& value);

  bool is_real() const { return is_real_; }
  double real() const { return real_; }
  /// Throws for a float.
  int64_t integer() const;
  explicit operator bool() const { return real_ != 0; }

 private:
  int64_t integer_;
  double real_;
  bool is_real_ = false;
};

inline constexpr size_t kMaxArity = 3;

/// It throws where Python would, and where an int would need more than 64 bits.
struct Function {
  const char* name;
  size_t arity;
  Number (*apply)(const Number* operands);
};

/// Null if there is none of this name.
const Function* find_function(std::string_view name);

/// A number, a size of an input, or a function of formulas.
class Formula {
 public:
  Formula(const Json& data, const std::vector<InputSpec>& inputs, int depth = 0);
  /// The shapes have the ranks of the inputs that it was read for.
  Number evaluate(const std::vector<Shape>& shapes) const;

 private:
  std::optional<Number> number_;
  size_t input_ = 0, axis_ = 0;
  const Function* function_ = nullptr;
  std::vector<Formula> operands_;
};

}  // namespace trtcompile::model
