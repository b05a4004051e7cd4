// The profiles of a model, a variant or an engine, with their conditions and buckets.
#pragma once

#include "formula.h"

namespace trtcompile::model {

using Shapes = std::vector<Shape>;

Shape read_shape(const Json& sizes);

struct Condition {
  Formula holds;
  std::string text;
};

struct Buckets {
  /// Each axis that is padded, and its sizes in ascending order.
  std::vector<std::pair<size_t, std::vector<int64_t>>> axes;
  Number pad_value;
};

class Table {
 public:
  explicit Table(const Json& data);

  const std::vector<InputSpec>& inputs() const { return ranges.inputs(); }
  size_t size() const { return names.size(); }
  /// Throws unless there is a shape of the right rank for each input.
  Shapes read_shapes(const Json& data) const;

  // These take shapes of the right ranks.
  bool holds(const Shapes& shapes, size_t profile) const;
  bool accepts(const Shapes& shapes, size_t profile) const;
  /// How many hold before the first that does not.
  size_t conditions_met(const Shapes& shapes) const;
  void check_conditions(const Shapes& shapes) const;
  /// The smallest bucket that holds these shapes; or they, if the model cannot take that.
  Shapes padded(const Shapes& shapes, size_t profile) const;

  std::vector<std::string> names;
  /// By profile.
  std::vector<Shapes> optima;
  ProfileTable ranges;
  /// By input.
  std::vector<Buckets> buckets;
  std::vector<Condition> conditions;
};

/// For messages, as in "(1, 8), (3,)".
std::string describe(const Shapes& shapes);

}  // namespace trtcompile::model
