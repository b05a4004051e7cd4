// Reads a plan's bindings, and gives them shapes and addresses.
#include "plan.h"

#include <cstdio>
#include <utility>

namespace trtcompile {
namespace {

using tensorrt::Binding;

bool is_length(const Binding& input) {
  return input.name.rfind("size:", 0) == 0 && input.rank == 2;
}

/// trtcompile names a network after the number of declared profiles, if fixed ones follow them.
int declared_profiles(const tensorrt::Engine& engine) {
  int count = 0;
  const bool named = std::sscanf(engine.name().c_str(), "trtcompile: %9d declared", &count) == 1;
  return named ? std::clamp(count, 1, engine.num_profiles()) : engine.num_profiles();
}

/// As a call gives them, so for an integer its values.
ShapeRange read_range(const tensorrt::Engine& engine, const Binding& input, int profile) {
  const ShapeRange range = engine.range(input, profile);
  return is_length(input) ? ShapeRange{{range.min[0]}, {range.max[0]}} : range;
}

std::vector<std::vector<Shape>> read_fixed_shapes(const tensorrt::Engine& engine) {
  std::vector<std::vector<Shape>> fixed;
  for (int profile = declared_profiles(engine); profile < engine.num_profiles(); ++profile) {
    std::vector<Shape>& shapes = fixed.emplace_back();
    for (const Binding& binding : engine.bindings()) {
      if (binding.is_input) shapes.push_back(read_range(engine, binding, profile).min);
    }
  }
  return fixed;
}

EngineSpec read_spec(const tensorrt::Engine& engine) {
  const int declared = declared_profiles(engine);
  std::vector<InputSpec> inputs;
  std::vector<OutputSpec> outputs;
  for (const Binding& binding : engine.bindings()) {
    if (!binding.is_input) {
      outputs.push_back({binding.name, binding.dtype, std::nullopt});
      continue;
    }
    const bool is_integer = is_length(binding) || binding.on_host;
    inputs.push_back({binding.name, is_integer ? DType::kInteger : binding.dtype, {}});
    for (int profile = 0; profile < declared; ++profile) {
      inputs.back().ranges.push_back(read_range(engine, binding, profile));
    }
  }
  for (OutputSpec& output : outputs) {
    const auto aliased = engine.aliased_input(output.name);
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (inputs[index].name == aliased) output.updates = index;
    }
  }
  return {"the engine", ProfileTable(declared, std::move(inputs)), std::move(outputs)};
}

/// An integer that is not a shape tensor enters as the length of an empty tensor of this shape.
Shape int_input_shape(const InputSpec& spec, int64_t value) {
  int64_t lowest = 0;
  for (const ShapeRange& range : spec.ranges) lowest = std::min(lowest, range.min[0]);
  return {value - lowest, 0};
}

}  // namespace

std::vector<Binding> match_bindings(const EngineSpec& spec, const std::vector<Binding>& bindings) {
  const auto mismatch = [&](const std::string& problem) {
    return TensorRTError("The plan of " + spec.name + " " + problem +
                         ". Use the plan that was built for it.");
  };
  std::vector<Binding> matched;
  const auto match = [&](const std::string& name, DType dtype, bool is_input) {
    const bool integer = dtype == DType::kInteger;
    const auto found = std::find_if(bindings.begin(), bindings.end(), [&](const Binding& binding) {
      return binding.name == name && binding.is_input == is_input &&
             binding.dtype == (integer ? DType::kInt64 : dtype) &&
             (integer ? binding.on_host || binding.rank == 2 : !binding.on_host);
    });
    if (found == bindings.end()) {
      throw mismatch("has no " + to_string(dtype) + (is_input ? " input '" : " output '") + name +
                     (integer ? "'" : "' on the GPU"));
    }
    const auto is_taken = [&](const Binding& earlier) { return earlier.name == name; };
    if (std::any_of(matched.begin(), matched.end(), is_taken)) {
      throw mismatch("has only one '" + name + "'");
    }
    matched.push_back(*found);
  };
  const auto& inputs = spec.table.inputs();
  for (const InputSpec& input : inputs) match(input.name, input.dtype, true);
  for (const auto& [name, dtype, updates] : spec.outputs) {
    match(name, dtype, false);
    if (updates && (*updates >= inputs.size() || inputs[*updates].dtype != dtype)) {
      throw mismatch("has no input " + std::to_string(*updates) + " for '" + name + "' to update");
    }
  }
  if (matched.size() != bindings.size()) {
    throw mismatch("has " + std::to_string(bindings.size()) + " inputs and outputs, not " +
                   std::to_string(matched.size()));
  }
  return matched;
}

LoadedPlan::LoadedPlan(std::string_view plan, const Options& options, cuda::Context device)
    : device_(device),
      engine_(plan, options.specialize_kernels, options.kernels),
      streams_weights_(options.weight_budget && engine_.limit_weights(*options.weight_budget)),
      spec_(options.spec ? *options.spec : read_spec(engine_)),
      fixed_(options.spec ? options.fixed_shapes : read_fixed_shapes(engine_)),
      bindings_(match_bindings(spec_, engine_.bindings())),
      integers_(bindings_.size()) {
  const size_t expected = spec_.table.num_profiles() + fixed_.size();
  if (expected > static_cast<size_t>(engine_.num_profiles())) {
    throw TensorRTError("The plan of " + spec_.name + " has " +
                        std::to_string(engine_.num_profiles()) + " profiles, not " +
                        std::to_string(expected) + ". Use the plan that was built for it.");
  }
}

int LoadedPlan::plan_profile(int declared, const Input* inputs) const {
  const auto has_shape = [](const Shape& shape, const Input& input) {
    return shape == input.shape;
  };
  for (size_t index = 0; index < fixed_.size(); ++index) {
    const std::vector<Shape>& shapes = fixed_[index];
    if (std::equal(shapes.begin(), shapes.end(), inputs, inputs + spec_.table.inputs().size(),
                   has_shape)) {
      return spec_.table.num_profiles() + static_cast<int>(index);
    }
  }
  return declared;
}

const char* LoadedPlan::why_no_graph() const {
  // TensorRT-RTX 1.6 copies a shape tensor to device memory that it soon frees. A CUDA graph would
  // go on writing there, over whatever took its place.
  if (std::any_of(bindings_.begin(), bindings_.end(), [](const Binding& x) { return x.on_host; })) {
    return "would write to freed memory, because its plan takes a shape tensor. Compile it again";
  }
  return streams_weights_ ? "cannot stream weights. Raise the weight budget" : nullptr;
}

// After TensorRT's own part comes a slot for each binding, for those that bring no memory.
size_t LoadedPlan::scratch_bytes(int profile) const {
  return aligned(engine_.scratch_bytes(profile)) + kAlignment * bindings_.size();
}

Context LoadedPlan::create(int profile, Stream stream) const {
  Context created(engine_.create_context(), engine_.scratch_bytes(profile));
  created.aux_streams.resize(engine_.num_aux_streams());
  for (cuda::Handle& aux : created.aux_streams) aux = cuda::create_stream(device_);
  created.handle.set_profile(profile, stream);
  cuda::synchronize(stream);  // setting a profile may queue copies, which every stream must see
  return created;
}

Context& LoadedPlan::context(int profile, Stream stream) {
  if (!contexts_.count(profile)) contexts_.emplace(profile, create(profile, stream));
  return contexts_.at(profile);
}

bool LoadedPlan::is_due_for_renewal(int profile) const {
  const auto found = contexts_.find(profile);
  return found != contexts_.end() && found->second.shape_changes >= kMaxShapeChanges;
}

void LoadedPlan::renew(int profile, Stream stream) {
  retired_.push_back(std::exchange(contexts_.at(profile), create(profile, stream)));
  retired_.remove_if([](const Context& context) { return context.lease.use_count() == 1; });
}

std::vector<Shape> LoadedPlan::set_shapes(Context& context, const Input* inputs) {
  std::vector<int64_t> sizes;
  const std::vector<InputSpec>& specs = spec_.table.inputs();
  for (size_t index = 0; index < specs.size(); ++index) {
    const Binding& binding = bindings_[index];
    const Shape& shape = inputs[index].shape;
    sizes.insert(sizes.end(), shape.begin(), shape.end());
    if (binding.on_host) {
      context.handle.set_address(binding.name, &(integers_[index] = shape[0]));
    } else if (inputs[index].dtype == DType::kInteger) {
      context.handle.set_input_shape(binding.name, int_input_shape(specs[index], shape[0]));
    } else {
      context.handle.set_input_shape(binding.name, shape);
    }
  }
  context.shape_changes += sizes != context.sizes;
  context.sizes = std::move(sizes);
  std::vector<Shape> shapes;
  for (const OutputSpec& output : spec_.outputs) {
    shapes.push_back(context.handle.output_shape(output.name));
  }
  return shapes;
}

void LoadedPlan::enqueue(Context& context, const std::vector<Input>& tensors, std::byte* scratch,
                         Stream stream) {
  context.handle.set_scratch(scratch, context.scratch_bytes);
  for (size_t index = 0; index < bindings_.size(); ++index) {
    if (bindings_[index].on_host) continue;
    const auto& [data, shape, dtype] = tensors[index];
    std::byte* slot = scratch + aligned(context.scratch_bytes) + kAlignment * index;
    context.handle.set_address(bindings_[index].name, byte_size(shape, dtype) ? data : slot);
  }
  std::vector<Stream> aux;
  for (const cuda::Handle& each : context.aux_streams) aux.push_back(each.get());
  context.handle.enqueue(spec_.name, stream, std::move(aux));
}

}  // namespace trtcompile
