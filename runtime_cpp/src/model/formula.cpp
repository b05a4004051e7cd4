// The functions that formulas and programs may apply to sizes.
#include "formula.h"

#include <cmath>

#include "trtcompile/errors.h"

namespace trtcompile::model {
namespace {

constexpr int kMaxFormulaDepth = 256;

void defined_if(bool holds) {
  if (!holds) throw ProfileError("The model's arithmetic on sizes has no result for these shapes.");
}

bool any_real(const Number* x) { return x[0].is_real() || x[1].is_real(); }

Number whole(double value) {
  defined_if(std::abs(value) < 0x1p63);
  return static_cast<int64_t>(value);
}

Number sum(const Number* x) {
  if (any_real(x)) return Number::of_real(x[0].real() + x[1].real());
  int64_t result;
  defined_if(!__builtin_add_overflow(x[0].integer(), x[1].integer(), &result));
  return result;
}

int64_t times(int64_t a, int64_t b) {
  int64_t result;
  defined_if(!__builtin_mul_overflow(a, b, &result));
  return result;
}

Number product(const Number* x) {
  if (any_real(x)) return Number::of_real(x[0].real() * x[1].real());
  return times(x[0].integer(), x[1].integer());
}

/// Rounded down, so that the remainder has the sign of the divisor.
std::pair<Number, Number> divmod(const Number* x) {
  defined_if(bool(x[1]));
  if (any_real(x)) {
    const double a = x[0].real(), b = x[1].real();
    double rest = std::fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return {Number::of_real(std::round((a - rest) / b)), Number::of_real(rest)};
  }
  const int64_t a = x[0].integer(), b = x[1].integer();
  if (b == -1) return {times(a, -1), 0};
  const bool went_up = a % b != 0 && (a % b < 0) != (b < 0);
  return {a / b - went_up, a % b + (went_up ? b : 0)};
}

Number quotient(const Number* x) {
  defined_if(bool(x[1]));
  return Number::of_real(x[0].real() / x[1].real());
}

Number power(const Number* x) {
  if (any_real(x) || x[1].integer() < 0) {
    const double result = std::pow(x[0].real(), x[1].real());
    defined_if(std::isfinite(result));
    return Number::of_real(result);
  }
  int64_t result = 1, base = x[0].integer();
  for (int64_t exponent = x[1].integer(); exponent; exponent /= 2) {
    if (exponent % 2) result = times(result, base);
    if (exponent > 1) base = times(base, base);
  }
  return result;
}

Number magnitude(const Number* x) {
  if (x->is_real()) return Number::of_real(std::abs(x->real()));
  return times(x->integer(), x->integer() < 0 ? -1 : 1);
}

bool less(Number a, Number b) {
  return a.is_real() || b.is_real() ? a.real() < b.real() : a.integer() < b.integer();
}

bool equal(const Number* x) {
  return any_real(x) ? x[0].real() == x[1].real() : x[0].integer() == x[1].integer();
}

/// Torch's min and max give a float if either operand is one.
Number pick(const Number* x, bool second) {
  return any_real(x) ? Number::of_real(x[second].real()) : x[second];
}

Number rounded(const Number* x, double (*round)(double)) {
  return x->is_real() ? whole(round(x->real())) : *x;
}

Number real_function(const Number* x, double (*function)(double)) {
  const double result = function(x->real());
  defined_if(std::isfinite(result));
  return Number::of_real(result);
}

using X = const Number*;
constexpr Function kFunctions[] = {
    {"add", 2, sum},
    {"mul", 2, product},
    {"floordiv", 2, [](X x) { return divmod(x).first; }},
    {"mod", 2, [](X x) { return divmod(x).second; }},
    {"truediv", 2, quotient},
    {"pow", 2, power},
    {"abs", 1, magnitude},
    {"and_", 2, [](X x) { return Number(x[0].integer() & x[1].integer()); }},
    {"or_", 2, [](X x) { return Number(x[0].integer() | x[1].integer()); }},
    {"eq", 2, [](X x) { return Number(equal(x)); }},
    {"ne", 2, [](X x) { return Number(!equal(x)); }},
    {"lt", 2, [](X x) { return Number(less(x[0], x[1])); }},
    {"le", 2, [](X x) { return Number(less(x[0], x[1]) || equal(x)); }},
    {"gt", 2, [](X x) { return Number(less(x[1], x[0])); }},
    {"ge", 2, [](X x) { return Number(less(x[1], x[0]) || equal(x)); }},
    {"floor", 1, [](X x) { return rounded(x, std::floor); }},
    {"ceil", 1, [](X x) { return rounded(x, std::ceil); }},
    {"trunc", 1, [](X x) { return rounded(x, std::trunc); }},
    {"round", 1, [](X x) { return rounded(x, std::nearbyint); }},
    {"sqrt", 1, [](X x) { return real_function(x, std::sqrt); }},
    {"log2", 1, [](X x) { return real_function(x, std::log2); }},
    {"min", 2, [](X x) { return pick(x, less(x[1], x[0])); }},
    {"max", 2, [](X x) { return pick(x, less(x[0], x[1])); }},
    {"float", 1, [](X x) { return Number::of_real(x->real()); }},
    {"not", 1, [](X x) { return Number(!x[0]); }},
    {"where", 3, [](X x) { return x[0] ? x[1] : x[2]; }},
};

}  // namespace

Number Number::of_real(double value) {
  Number number;
  number.real_ = value;
  number.is_real_ = true;
  return number;
}

std::optional<Number> Number::from(const Json& value) {
  if (value.is_boolean()) return Number(value.boolean());
  if (value.is_integer()) return Number(value.integer());
  if (value.is_real()) return of_real(value.real());
  if (!value.is_object() || !value.find("float")) return std::nullopt;
  const std::string name = value["float"].text();
  require(name == "inf" || name == "-inf" || name == "nan", "a float has an unknown name");
  return of_real(name == "nan" ? NAN : name == "inf" ? INFINITY : -INFINITY);
}

Number Number::read(const Json& value) {
  const std::optional<Number> number = from(value);
  require(number.has_value(), "a number is missing");
  return *number;
}

int64_t Number::integer() const {
  defined_if(!is_real_);
  return integer_;
}

const Function* find_function(std::string_view name) {
  for (const Function& function : kFunctions) {
    if (name == function.name) return &function;
  }
  return nullptr;
}

Formula::Formula(const Json& data, const std::vector<InputSpec>& inputs, int depth) {
  if (!data.is_array()) {
    number_ = Number::read(data);
    return;
  }
  const std::vector<Json> items = data.items();
  require(!items.empty() && depth < kMaxFormulaDepth, "a formula is empty or too deep");
  if (items[0].text() == "size") {
    input_ = data.items(3)[1].index(inputs.size());
    axis_ = items[2].index(inputs[input_].ranges[0].min.rank());
    return;
  }
  function_ = find_function(items[0].text());
  require(function_ && function_->arity == items.size() - 1, "a formula has an unknown function");
  for (size_t i = 1; i < items.size(); ++i) operands_.emplace_back(items[i], inputs, depth + 1);
}

Number Formula::evaluate(const std::vector<Shape>& shapes) const {
  if (!function_) return number_ ? *number_ : Number(shapes[input_][axis_]);
  Number operands[kMaxArity];
  for (size_t i = 0; i < operands_.size(); ++i) operands[i] = operands_[i].evaluate(shapes);
  return function_->apply(operands);
}

}  // namespace trtcompile::model
