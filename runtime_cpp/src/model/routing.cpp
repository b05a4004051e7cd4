// The rules are those of trtcompile/runtime/dispatch.py.
#include "routing.h"

#include "elements.h"

namespace trtcompile::model {
namespace {

bool overlap(const Input& a, const Input& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.data),
             second = reinterpret_cast<uintptr_t>(b.data);
  const size_t a_bytes = byte_size(a.shape, a.dtype), b_bytes = byte_size(b.shape, b.dtype);
  return a_bytes && b_bytes && first < second + b_bytes && second < first + a_bytes;
}

bool stands_for_scalar(const Input& input, const InputSpec& spec) {
  if (input.dtype != DType::kInteger || input.shape.rank() != 1 || spec.ranges[0].min.rank()) {
    return false;
  }
  const int64_t value = input.shape[0];
  const Number held = from_element(to_element(value, spec.dtype), spec.dtype);
  if (!held.is_real() && held.integer() != value) {
    throw Error("input '" + spec.name + "' is " + std::to_string(value) + ", which " +
                to_string(spec.dtype) + " cannot hold.");
  }
  return true;
}

}  // namespace

Route find_route(const Table& table, std::vector<Variant>& variants, const Input* inputs,
                 size_t count, int profile) {
  std::vector<Input> described(inputs, inputs + count);
  Shapes shapes;
  shapes.reserve(count);
  for (size_t index = 0; index < std::min(count, table.inputs().size()); ++index) {
    const InputSpec& spec = table.inputs()[index];
    if (stands_for_scalar(inputs[index], spec)) described[index] = {nullptr, {}, spec.dtype};
    shapes.push_back(described[index].shape);
  }
  profile = table.ranges.select(described.data(), count, profile);
  table.check_conditions(shapes);
  const Table* closest = nullptr;
  for (Variant& variant : variants) {
    const auto& profiles = variant.saved.profiles;
    const size_t own = std::find(profiles.begin(), profiles.end(), profile) - profiles.begin();
    if (own == profiles.size()) continue;
    const Table& narrower = variant.saved.table;
    if (narrower.accepts(shapes, own)) {
      return {&variant, own, shapes, narrower.padded(shapes, own)};
    }
    // Conditions begin with the branches that led to a trace, so the closest tells most.
    const size_t met = narrower.conditions_met(shapes);
    if (met < narrower.conditions.size() && (!closest || met > closest->conditions_met(shapes))) {
      closest = &narrower;
    }
  }
  if (closest) closest->check_conditions(shapes);
  throw ProfileError("No trace of the model takes the shapes " + describe(shapes) + ".");
}

void check_memory(const Route& route, const Input* inputs) {
  const std::vector<InputSpec>& specs = route.variant->saved.table.inputs();
  for (size_t index = 0; index < specs.size(); ++index) {
    const auto& [data, shape, dtype] = inputs[index];
    if (dtype != DType::kInteger && checked_bytes(shape, dtype) && !data) {
      throw Error("input '" + specs[index].name + "' needs device memory.");
    }
  }
  for (size_t written : route.variant->saved.mutated_inputs) {
    const auto refusal = [&](const std::string& problem) {
      return Error("The model writes to input '" + specs[written].name + "', which " + problem);
    };
    if (inputs[written].dtype == DType::kInteger) throw refusal("must be a tensor.");
    for (size_t index = 0; index < specs.size(); ++index) {
      if (index != written && overlap(inputs[written], inputs[index])) {
        throw refusal("shares memory with input '" + specs[index].name + "'. Copy one of them.");
      }
    }
  }
}

}  // namespace trtcompile::model
