// Reads a table. Its rules are those of trtcompile/profiles/table.py.
#include "table.h"

#include "elements.h"
#include "trtcompile/errors.h"

namespace trtcompile::model {
namespace {

/// Leaves room to subtract one size from another.
constexpr int64_t kSizeLimit = int64_t{1} << 62;

std::vector<std::string> read_profile_names(const Json& data) {
  std::vector<std::string> names;
  for (const Json& name : data.items()) names.push_back(name.is_null() ? "" : name.text());
  require(!names.empty(), "it has no profile");
  return names;
}

ProfileTable read_ranges(const Json& data, std::vector<Shapes>& optima) {
  std::vector<InputSpec> inputs;
  for (const Json& input : data.items()) {
    const std::optional<Json> dtype = input.find("dtype");
    InputSpec spec{input["name"].text(), dtype ? read_dtype(*dtype) : DType::kInteger, {}};
    for (const Json& shape : input["ranges"].items(optima.size())) {
      const std::vector<Json> axes = dtype ? shape.items() : shape.items(1);
      const size_t rank = spec.ranges.empty() ? axes.size() : spec.ranges[0].min.rank();
      require(rank == axes.size() && rank <= Shape::kMaxRank, "an input has no valid rank");
      int64_t min[Shape::kMaxRank], opt[Shape::kMaxRank], max[Shape::kMaxRank];
      for (size_t i = 0; i < rank; ++i) {
        const std::vector<Json> sizes = axes[i].items(3);
        min[i] = sizes[0].integer();
        opt[i] = sizes[1].integer();
        max[i] = sizes[2].integer();
        require((dtype ? 0 : -kSizeLimit) <= min[i] && min[i] <= opt[i] && opt[i] <= max[i] &&
                    max[i] < kSizeLimit,
                "an input has no valid range");
      }
      optima[spec.ranges.size()].emplace_back(opt, rank);
      spec.ranges.push_back({{min, rank}, {max, rank}});
    }
    inputs.push_back(std::move(spec));
  }
  return ProfileTable(static_cast<int>(optima.size()), std::move(inputs));
}

Buckets read_buckets(const Json& data, const InputSpec& spec) {
  Buckets buckets{{}, Number::read(data["pad_value"])};
  for (const Json& entry : data["axes"].items()) {
    const std::vector<Json> pair = entry.items(2);
    const size_t axis = pair[0].index(spec.ranges[0].min.rank());
    std::vector<int64_t> sizes;
    for (const Json& size : pair[1].items()) sizes.push_back(size.integer());
    std::sort(sizes.begin(), sizes.end());
    for (const ShapeRange& range : spec.ranges) {
      require(!sizes.empty() && sizes.back() >= range.max[axis],
              "an axis's buckets do not reach its maximum");
    }
    buckets.axes.emplace_back(axis, std::move(sizes));
  }
  return buckets;
}

}  // namespace

Shape read_shape(const Json& data) {
  std::vector<int64_t> sizes;
  for (const Json& size : data.items()) sizes.push_back(size.integer());
  require(sizes.size() <= Shape::kMaxRank, "a shape has too many axes");
  return Shape(sizes.data(), sizes.size());
}

Table::Table(const Json& data)
    : names(read_profile_names(data["profiles"])),
      optima(names.size()),
      ranges(read_ranges(data["inputs"], optima)) {
  for (const Json& input : data["inputs"].items()) {
    const std::optional<Json> given = input.find("buckets");
    buckets.push_back(given ? read_buckets(*given, inputs()[buckets.size()]) : Buckets());
  }
  for (const Json& condition : data["conditions"].items()) {
    conditions.push_back({Formula(condition["holds"], inputs()), condition["text"].text()});
  }
}

Shapes Table::read_shapes(const Json& data) const {
  Shapes shapes;
  for (const Json& shape : data.items(inputs().size())) {
    const size_t rank = inputs()[shapes.size()].ranges[0].min.rank();
    require(shapes.emplace_back(read_shape(shape)).rank() == rank, "a shape has the wrong rank");
  }
  return shapes;
}

bool Table::holds(const Shapes& shapes, size_t profile) const {
  for (size_t index = 0; index < shapes.size(); ++index) {
    const auto& [min, max] = inputs()[index].ranges[profile];
    for (size_t axis = 0; axis < min.rank(); ++axis) {
      if (shapes[index][axis] < min[axis] || shapes[index][axis] > max[axis]) return false;
    }
  }
  return true;
}

bool Table::accepts(const Shapes& shapes, size_t profile) const {
  return holds(shapes, profile) && conditions_met(shapes) == conditions.size();
}

size_t Table::conditions_met(const Shapes& shapes) const {
  size_t met = 0;
  while (met < conditions.size() && conditions[met].holds.evaluate(shapes)) ++met;
  return met;
}

void Table::check_conditions(const Shapes& shapes) const {
  if (const size_t met = conditions_met(shapes); met < conditions.size()) {
    throw ProfileError("The inputs have the shapes " + describe(shapes) + ", but the model needs " +
                       conditions[met].text + ".");
  }
}

Shapes Table::padded(const Shapes& shapes, size_t profile) const {
  Shapes grown = shapes;
  for (size_t index = 0; index < shapes.size(); ++index) {
    int64_t sizes[Shape::kMaxRank];
    std::copy(shapes[index].begin(), shapes[index].end(), sizes);
    for (const auto& [axis, ladder] : buckets[index].axes) {
      sizes[axis] = std::min(*std::lower_bound(ladder.begin(), ladder.end(), sizes[axis]),
                             inputs()[index].ranges[profile].max[axis]);
    }
    grown[index] = Shape(sizes, shapes[index].rank());
  }
  return grown == shapes || accepts(grown, profile) ? grown : shapes;
}

std::string describe(const Shapes& shapes) {
  std::string text;
  for (const Shape& shape : shapes) text += (text.empty() ? "" : ", ") + to_string(shape);
  return text;
}

}  // namespace trtcompile::model
