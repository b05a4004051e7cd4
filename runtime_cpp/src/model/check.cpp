// Makes up a check's inputs and judges its outputs, as trtcompile/artifact/checks.py does.
#include "check.h"

#include <cmath>
#include <cstring>

#include "elements.h"
#include "view.h"

namespace trtcompile::model {
namespace {

uint32_t hashed(size_t index, size_t input) {
  auto bits = static_cast<uint32_t>(index + (input + 1) * 0x9E3779B9);
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 16) * 0x45D9F3B;
  return bits ^ bits >> 16;
}

struct Collector : Caller {
  Collector(size_t count, int device) : tensors(count), memory(count), device(device) {}

  void* output(size_t index, const Shape& shape, DType dtype) override {
    memory[index] = DeviceBuffer(checked_bytes(shape, dtype), device);
    tensors[index] = {memory[index].data(), shape, dtype};
    return memory[index].data();
  }

  std::vector<Input> tensors;
  std::vector<DeviceBuffer> memory;
  int device;
};

/// 0 where the elements are equal, and infinite where integers or non-finite values differ.
double relative_error(Number actual, Number expected, double scale) {
  if (!expected.is_real()) return actual.integer() == expected.integer() ? 0 : INFINITY;
  if (actual.real() == expected.real()) return 0;
  const double error =
      std::abs(actual.real() - expected.real()) / std::max(std::abs(expected.real()), scale);
  return std::isnan(error) ? INFINITY : error;
}

}  // namespace

Check::Check(const Json& data, const Table& table, size_t num_outputs)
    : profile_(data["profile"].index(table.size())), shapes_(table.read_shapes(data["shapes"])) {
  require(table.holds(shapes_, profile_), "a check does not fit its engine");
  for (const Json& entry : data["fills"].items(shapes_.size())) {
    const std::vector<Json> x = entry.items(3);
    const Fill fill{x[0].text(), Number::read(x[1]), Number::read(x[2])};
    require(fill.kind == "uniform" || fill.kind == "integers" || fill.kind == "counting" ||
                fill.kind == "padded",
            "a check has an unknown kind of input");
    require(fill.low.real() <= fill.high.real(), "a check's input has no valid range");
    fills_.push_back(fill);
  }
  for (const Json& output : data["outputs"].items(num_outputs)) {
    const std::vector<Json> tolerance = output["tolerance"].items(3);
    Excerpt excerpt{read_shape(output["shape"]),
                    {},
                    tolerance[0].real(),
                    tolerance[1].real(),
                    tolerance[2].real()};
    const std::vector<Json> positions = output["positions"].items();
    for (const Json& value : output["values"].items(positions.size())) {
      const size_t position = positions[excerpt.values.size()].index(excerpt.shape.elements());
      excerpt.values.emplace_back(position, Number::read(value));
    }
    excerpts_.push_back(std::move(excerpt));
  }
}

Number Check::Fill::element(size_t index, size_t input, size_t row_length) const {
  const size_t column = index % row_length;
  if (kind == "counting") return static_cast<int64_t>(column);
  if (kind == "padded") return index / row_length % 2 == 0 || column < row_length - row_length / 4;
  const uint32_t bits = hashed(index, input);
  const double span = high.real() - low.real();
  if (kind == "integers") {
    const uint64_t count = span < 0x1p32 ? static_cast<uint64_t>(span) + 1 : uint64_t{1} << 32;
    return static_cast<int64_t>(bits % count + to_element(low, DType::kInt64));
  }
  const auto single = [](double x) {
    return from_element(to_element(Number::of_real(x), DType::kFloat32), DType::kFloat32).real();
  };
  return Number::of_real(single(single((bits >> 8) * single(span / 0x1p24)) + single(low.real())));
}

std::optional<std::string> Check::violation(Engine& engine, int device) const {
  const EngineSpec& spec = engine.spec();
  Collector given(shapes_.size(), device), results(excerpts_.size(), device);
  for (size_t input = 0; input < shapes_.size(); ++input) {
    const Shape& shape = shapes_[input];
    const DType dtype = spec.table.inputs()[input].dtype;
    given.tensors[input] = {nullptr, shape, dtype};
    if (dtype == DType::kInteger) continue;
    given.output(input, shape, dtype);
    const size_t size = element_size(dtype), row_length = shape.rank() ? shape.end()[-1] : 1;
    std::string host(given.memory[input].size(), '\0');
    for (size_t index = 0; index * size < host.size(); ++index) {
      const uint64_t bits = to_element(fills_[input].element(index, input, row_length), dtype);
      std::memcpy(&host[index * size], &bits, size);
    }
    given.memory[input].upload(host.data());
  }
  engine.run(given.tensors, results, nullptr, static_cast<int>(profile_));
  for (size_t output = 0; output < excerpts_.size(); ++output) {
    const std::optional<size_t> updates = spec.outputs[output].updates;
    const Collector& owner = updates ? given : results;
    const size_t index = updates.value_or(output);
    if (const auto found = excerpts_[output].violation(owner.tensors[index], owner.memory[index])) {
      return "on inputs of " + describe(shapes_) + " it gives " + *found;
    }
  }
  return std::nullopt;
}

std::optional<std::string> Check::Excerpt::violation(const Input& output,
                                                     const DeviceBuffer& memory) const {
  if (!(output.shape == shape)) {
    return "the shape " + to_string(output.shape) + " instead of " + to_string(shape);
  }
  if (values.empty()) return std::nullopt;
  std::string host(memory.size(), '\0');
  memory.download(host.data());
  const DType dtype = output.dtype;
  size_t wrong = 0;
  double squares = 0;
  for (const auto& [position, value] : values) {
    uint64_t bits = 0;
    std::memcpy(&bits, &host[position * element_size(dtype)], element_size(dtype));
    const Number expected = from_element(to_element(value, dtype), dtype);
    const double error = relative_error(from_element(bits, dtype), expected, scale);
    if (error <= relative) {
      squares += error * error;
    } else {
      ++wrong;
    }
  }
  const auto count = static_cast<double>(values.size());
  if (wrong > std::floor(outliers * count)) {
    return "other values in " + std::to_string(wrong) + " of " + std::to_string(values.size()) +
           " elements";
  }
  // Rounding reaches the limit in a few elements at most, and not in all of them.
  const double typical = std::sqrt(squares / count);
  if (typical > relative * (0.25 + 1 / std::sqrt(count))) {
    return "a typical relative error of " + std::to_string(typical);
  }
  return std::nullopt;
}

}  // namespace trtcompile::model
