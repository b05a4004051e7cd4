// Checks a call's inputs and selects the profile that serves it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "trtcompile/tensor.h"

namespace trtcompile {

/// In place of a profile index: take the first profile that fits.
inline constexpr int kAuto = -1;

/// The shapes that one profile allows of one input, both ends included.
struct ShapeRange {
  Shape min, max;
};

struct InputSpec {
  std::string name;
  DType dtype;
  std::vector<ShapeRange> ranges;  ///< By profile.
};

/// An input by its name, so that a call need not know the order.
struct NamedInput {
  std::string_view name;
  Input value;
};

/// What each profile allows of each input.
class ProfileTable {
 public:
  ProfileTable(int num_profiles, std::vector<InputSpec> inputs);

  int num_profiles() const { return num_profiles_; }
  const std::vector<InputSpec>& inputs() const { return inputs_; }

  /// Throws unless there is a profile with this index.
  void check_index(int profile) const;

  /// In the order of inputs(). Throws unless each of those is named once, and no other.
  std::vector<Input> in_order(const std::vector<NamedInput>& named) const;

  /// The first profile that holds the inputs, or `pinned` if it does. Allocates only to throw.
  int select(const Input* inputs, size_t count, int pinned = kAuto) const;

 private:
  struct Axis {
    size_t input, axis;
  };

  void check_kinds(const Input* inputs, size_t count) const;
  bool fits(const Input* inputs, Axis where, int profile) const;
  std::string allowed(Axis where, int profile) const;
  std::string given(const Input* inputs, size_t index) const;
  std::string explain_no_fit(const Input* inputs, int pinned) const;

  int num_profiles_;
  std::vector<InputSpec> inputs_;
  std::vector<Axis> static_axes_, dynamic_axes_;
};

}  // namespace trtcompile
