// Profile selection, and the messages for inputs that it rejects.
#include "trtcompile/profiles.h"

#include <functional>
#include <set>
#include <utility>

#include "trtcompile/errors.h"

namespace trtcompile {

ProfileTable::ProfileTable(int num_profiles, std::vector<InputSpec> inputs)
    : num_profiles_(num_profiles), inputs_(std::move(inputs)) {
  if (num_profiles < 1) throw ProfileError("A table needs at least one profile.");
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const auto& [name, dtype, ranges] = inputs_[index];
    if (ranges.size() != static_cast<size_t>(num_profiles)) {
      throw ProfileError("input '" + name + "' has " + std::to_string(ranges.size()) +
                         " ranges for " + std::to_string(num_profiles) + " profiles.");
    }
    const Shape& first = ranges[0].min;
    const size_t rank = dtype == DType::kInteger ? 1 : first.rank();
    for (const auto& [min, max] : ranges) {
      if (min.rank() != rank || max.rank() != rank ||
          !std::equal(min.begin(), min.end(), max.begin(), std::less_equal<>())) {
        throw ProfileError("input '" + name + "' has the range " + to_string(min) + ".." +
                           to_string(max) + ", but needs min <= max, both of rank " +
                           std::to_string(rank) + ".");
      }
    }
    for (size_t axis = 0; axis < rank; ++axis) {
      const bool fixed = std::all_of(ranges.begin(), ranges.end(), [&](const ShapeRange& range) {
        return range.min[axis] == first[axis] && range.max[axis] == first[axis];
      });
      (fixed ? static_axes_ : dynamic_axes_).push_back({index, axis});
    }
  }
}

void ProfileTable::check_index(int profile) const {
  if (profile < 0 || profile >= num_profiles_) {
    throw ProfileError("There is no profile " + std::to_string(profile) + ". Choose from 0.." +
                       std::to_string(num_profiles_ - 1) + ".");
  }
}

std::vector<Input> ProfileTable::in_order(const std::vector<NamedInput>& named) const {
  const auto refusal = [&](const char* problem, std::string_view name) {
    std::string known;
    for (const InputSpec& spec : inputs_) known += (known.empty() ? "" : ", ") + spec.name;
    return Error("The call " + std::string(problem) + " input '" + std::string(name) +
                 "'. The inputs are (" + known + ").");
  };
  std::vector<Input> ordered(inputs_.size());
  std::vector<bool> is_given(inputs_.size());
  for (const auto& [name, value] : named) {
    size_t index = 0;
    while (index < inputs_.size() && inputs_[index].name != name) ++index;
    if (index == inputs_.size()) throw refusal("has the unknown", name);
    if (is_given[index]) throw refusal("repeats", name);
    ordered[index] = value;
    is_given[index] = true;
  }
  for (size_t index = 0; index < inputs_.size(); ++index) {
    if (!is_given[index]) throw refusal("lacks", inputs_[index].name);
  }
  return ordered;
}

int ProfileTable::select(const Input* inputs, size_t count, int pinned) const {
  if (pinned != kAuto) check_index(pinned);
  check_kinds(inputs, count);
  for (Axis where : static_axes_) {
    if (!fits(inputs, where, 0)) {
      throw ProfileError(given(inputs, where.input) + ", but axis " + std::to_string(where.axis) +
                         " is " + allowed(where, 0) +
                         " in every profile. Give that axis a range and compile again.");
    }
  }
  for (int profile = 0; profile < num_profiles_; ++profile) {
    if ((pinned == kAuto || pinned == profile) &&
        std::all_of(dynamic_axes_.begin(), dynamic_axes_.end(),
                    [&](Axis where) { return fits(inputs, where, profile); })) {
      return profile;
    }
  }
  throw ProfileError(explain_no_fit(inputs, pinned));
}

void ProfileTable::check_kinds(const Input* inputs, size_t count) const {
  if (count != inputs_.size()) {
    throw Error("Expected " + std::to_string(inputs_.size()) + " inputs, but got " +
                std::to_string(count) + ".");
  }
  for (size_t index = 0; index < count; ++index) {
    const InputSpec& spec = inputs_[index];
    if (inputs[index].dtype != spec.dtype) {
      throw Error("input '" + spec.name + "' has dtype " + to_string(inputs[index].dtype) +
                  ", but the model takes " + to_string(spec.dtype) +
                  ". Convert it, or compile with that dtype.");
    }
    if (const size_t rank = spec.ranges[0].min.rank(); inputs[index].shape.rank() != rank) {
      throw ProfileError(given(inputs, index) + ", but the model takes rank " +
                         std::to_string(rank) + ".");
    }
  }
}

bool ProfileTable::fits(const Input* inputs, Axis where, int profile) const {
  const ShapeRange& range = inputs_[where.input].ranges[profile];
  const int64_t size = inputs[where.input].shape[where.axis];
  return range.min[where.axis] <= size && size <= range.max[where.axis];
}

std::string ProfileTable::allowed(Axis where, int profile) const {
  const ShapeRange& range = inputs_[where.input].ranges[profile];
  const int64_t min = range.min[where.axis], max = range.max[where.axis];
  return min == max ? std::to_string(min)
                    : "in " + std::to_string(min) + ".." + std::to_string(max);
}

std::string ProfileTable::given(const Input* inputs, size_t index) const {
  const Input& input = inputs[index];
  return "input '" + inputs_[index].name + "' " +
         (input.dtype == DType::kInteger ? "is " + std::to_string(input.shape[0])
                                         : "has shape " + to_string(input.shape));
}

std::string ProfileTable::explain_no_fit(const Input* inputs, int pinned) const {
  std::set<size_t> blamed;
  std::string rows;
  bool some_fit = false;
  for (int profile = 0; profile < num_profiles_; ++profile) {
    std::string needs;
    for (Axis where : dynamic_axes_) {
      if (fits(inputs, where, profile)) continue;
      const InputSpec& spec = inputs_[where.input];
      blamed.insert(where.input);
      needs += (needs.empty() ? "'" : ", '") + spec.name + "' ";
      if (spec.dtype != DType::kInteger) needs += "axis " + std::to_string(where.axis) + " ";
      needs += "must be " + allowed(where, profile);
    }
    some_fit |= needs.empty();
    rows += "  " + std::to_string(profile) + "  " + (needs.empty() ? "fits" : needs) + "\n";
  }
  std::string text;
  for (size_t index : blamed) text += (text.empty() ? "" : " and ") + given(inputs, index);
  text += pinned == kAuto ? ", which fits no profile"
                          : ", which is outside the pinned profile " + std::to_string(pinned);
  return text + ".\n" + rows +
         (some_fit ? "Pin a profile that fits, or select by shape."
                   : "Widen a profile's min_shape or max_shape and compile again.");
}

}  // namespace trtcompile
