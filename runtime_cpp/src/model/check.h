// A call of an engine, and a sample of PyTorch's results for it. See docs/checking.md.
#pragma once

#include "table.h"
#include "trtcompile/engine.h"

namespace trtcompile::model {

class Check {
 public:
  Check(const Json& data, const Table& table, size_t num_outputs);

  size_t profile() const { return profile_; }
  /// Runs the engine on memory of its own, and says how the results differ, if they do.
  std::optional<std::string> violation(Engine& engine, int device) const;

 private:
  struct Fill {
    std::string kind;
    Number low, high;
    Number element(size_t index, size_t input, size_t row_length) const;
  };
  struct Excerpt {
    Shape shape;
    std::vector<std::pair<size_t, Number>> values;  // by position
    double relative, scale, outliers;
    std::optional<std::string> violation(const Input& output, const DeviceBuffer& memory) const;
  };

  size_t profile_;
  Shapes shapes_;
  std::vector<Fill> fills_;
  std::vector<Excerpt> excerpts_;
};

}  // namespace trtcompile::model
