// Reads and runs a program. trtcompile/artifact/format/cpp_support.py lists the same operators.
#include "program.h"

#include "trtcompile/errors.h"

namespace trtcompile::model {

/// The arguments of one step, during a call.
struct Arguments {
  const std::vector<Program::Argument>& given;
  const std::vector<Value>& slots;
  Machine& machine;

  const Value& resolve(const Program::Argument& x) const {
    return x.slot ? slots[*x.slot] : x.constant;
  }
  const View& tensor(size_t index = 0) const { return as_tensor(resolve(given[index])); }
  int64_t integer(size_t index) const { return as_number(resolve(given[index])).integer(); }
  int64_t integer(size_t index, int64_t otherwise) const {
    return index < given.size() && resolve(given[index]).index() ? integer(index) : otherwise;
  }
  std::vector<int64_t> integers(size_t index) const {
    std::vector<int64_t> found;
    for (const auto& item : given[index].items) found.push_back(as_number(resolve(item)).integer());
    return found;
  }
  View dense() const { return tensor().is_dense() ? tensor() : machine.dense_copy(tensor()); }
};

namespace {

View write_back(const Arguments& x) {
  x.tensor().copy_from(x.tensor(1), x.machine.stream());
  return x.tensor();
}

View flatten(const Arguments& x) {
  const View whole = x.tensor().rank() ? x.dense() : x.tensor().unsqueeze(0);
  const auto axis = [&](int64_t named) {
    whole.size(named);  // which checks it
    return named < 0 ? named + static_cast<int64_t>(whole.rank()) : named;
  };
  const int64_t first = axis(x.integer(1, 0)), last = axis(x.integer(2, -1));
  std::vector<int64_t> sizes;
  for (int64_t i = 0; i < static_cast<int64_t>(whole.rank()); ++i) {
    if (i <= first || i > last) sizes.push_back(1);
    sizes.back() *= whole.size(i);
  }
  return whole.reshape(sizes);
}

}  // namespace

struct Operator {
  const char* name;
  size_t required_arguments;
  View (*apply)(const Arguments&);
};

namespace {

using A = const Arguments&;
constexpr Operator kOperators[] = {
    {"aten::alias", 1, [](A x) { return x.tensor(); }},
    {"aten::clone", 1, [](A x) { return x.machine.dense_copy(x.tensor()); }},
    {"aten::copy_", 2, write_back},
    {"aten::detach", 1, [](A x) { return x.tensor(); }},
    {"aten::flatten.using_ints", 1, flatten},
    {"aten::permute", 2, [](A x) { return x.tensor().permute(x.integers(1)); }},
    {"aten::reshape", 2, [](A x) { return x.dense().reshape(x.integers(1)); }},
    {"aten::select.int", 3, [](A x) { return x.tensor().select(x.integer(1), x.integer(2)); }},
    {"aten::slice.Tensor", 1,
     [](A x) {
       return x.tensor().slice(x.integer(1, 0), x.integer(2, 0), x.integer(3, INT64_MAX),
                               x.integer(4, 1));
     }},
    {"aten::squeeze.dim", 2, [](A x) { return x.tensor().squeeze(x.integer(1)); }},
    {"aten::t", 1, [](A x) { return x.tensor().transpose(0, -1); }},
    {"aten::transpose.int", 3,
     [](A x) { return x.tensor().transpose(x.integer(1), x.integer(2)); }},
    {"aten::unsqueeze", 2, [](A x) { return x.tensor().unsqueeze(x.integer(1)); }},
};

const Operator* find_operator(const Json& step) {
  const std::string name = step["name"].text();
  const std::optional<Json> keywords = step.find("kwargs");
  // That of clone is a memory format, which changes no value.
  if (keywords && keywords->num_keys() && name != "aten::clone") return nullptr;
  for (const Operator& op : kOperators) {
    if (name == op.name) return &op;
  }
  return nullptr;
}

}  // namespace

const View& as_tensor(const Value& value) {
  if (const View* view = std::get_if<View>(&value)) return *view;
  throw FileError("The model's program lacks a tensor where it needs one. Save the model again.");
}

Number as_number(const Value& value) {
  if (const Number* number = std::get_if<Number>(&value)) return *number;
  throw FileError("The model's program lacks a number where it needs one. Save the model again.");
}

View Machine::dense_copy(const View& source) {
  const View copy = temporary(source.shape(), source.dtype());
  copy.copy_from(source, stream());
  return copy;
}

std::optional<std::string> Program::needs_torch(const Json& step) {
  const std::string kind = step["kind"].text();
  if (kind != "operator" && kind != "function") return std::nullopt;
  const std::string name = step["name"].text();
  const bool is_known = kind == "operator" ? find_operator(step) != nullptr
                                           : name == "getitem" || find_function(name);
  return is_known ? std::nullopt : std::optional(name);
}

Program::Program(const Json& data, const ProgramContext& context) : num_slots_(context.num_inputs) {
  require(data["inputs"].index(INT64_MAX) == context.num_inputs,
          "its profiles and program differ in their inputs");
  std::vector<Slots> made;
  for (size_t slot = 0; slot < num_slots_; ++slot) made.push_back({slot, 1, false});
  for (const Json& step : data["steps"].items()) made.push_back(read_step(step, made, context));
  for (const Json& output : data["output"].items()) {
    const std::optional<size_t> slot = outputs_.emplace_back(read_argument(output, made)).slot;
    for (Step& step : steps_) {
      if (slot && step.slot <= *slot && *slot < step.slot + step.destinations.size()) {
        step.destinations[*slot - step.slot] = outputs_.size() - 1;
      }
    }
  }
}

Program::Slots Program::read_step(const Json& data, const std::vector<Slots>& made,
                                  const ProgramContext& context) {
  const std::string kind = data["kind"].text();
  if (kind == "function" && data["name"].text() == "getitem") {
    const std::vector<Json> pair = data["args"].items(2);
    const Slots list = made[pair[0]["value"].index(made.size())];
    require(list.is_list, "getitem is given no engine's outputs");
    return {list.first + pair[1].index(list.count), 1, false};
  }
  Step step{Step::kSize, {}, num_slots_};
  for (const Json& x : data.items_of("args")) step.arguments.push_back(read_argument(x, made));
  const size_t given = step.arguments.size();
  Slots slots{num_slots_, 1, false};
  if (kind == "engine") {
    step.kind = Step::kEngine;
    step.index = data["engine"].index(context.engines.size());
    const auto [num_inputs, num_outputs] = context.engines[step.index];
    require(given == num_inputs, "an engine is given another number of inputs");
    step.destinations.resize(num_outputs);
    slots = {num_slots_, num_outputs, true};
  } else if (kind == "constant") {
    step.kind = Step::kConstant;
    step.index = constants_.size();
    constants_.push_back(data["tensor"]);
  } else if (kind == "function") {
    step.kind = Step::kFunction;
    step.function = find_function(data["name"].text());
    require(step.function && given == step.function->arity, "a function lacks its arguments");
  } else if (kind == "operator") {
    step.kind = Step::kOperator;
    step.op = find_operator(data);
    require(step.op && given >= step.op->required_arguments, "an operator lacks its arguments");
  } else {
    require(kind == "size" && given == 2, "a step is of an unknown kind");
  }
  steps_.push_back(std::move(step));
  num_slots_ += slots.count;
  return slots;
}

Program::Argument Program::read_argument(const Json& data, const std::vector<Slots>& made,
                                         int depth) {
  Argument argument;
  const bool is_tuple = data.is_object() && data.find("tuple");
  if (data.is_array() || is_tuple) {
    require(depth == 0, "an argument holds a list in a list");
    for (const Json& item : (is_tuple ? data["tuple"] : data).items()) {
      argument.items.push_back(read_argument(item, made, depth + 1));
    }
  } else if (const std::optional<Number> number = Number::from(data)) {
    argument.constant = *number;
  } else if (data.is_object() && data.find("value")) {
    const Slots slots = made[data["value"].index(made.size())];
    require(!slots.is_list, "an engine's outputs are used as one value");
    argument.slot = slots.first;
  }
  return argument;
}

void Program::run(std::vector<Value>& values, const std::vector<View>& constants,
                  Machine& machine) const {
  values.resize(num_slots_);
  std::vector<Value> gathered;
  const auto gather = [&](const std::vector<Argument>& arguments) {
    gathered.clear();
    gathered.reserve(arguments.size());
    for (const Argument& x : arguments) gathered.push_back(x.slot ? values[*x.slot] : x.constant);
  };
  for (const Step& step : steps_) {
    const Arguments arguments{step.arguments, values, machine};
    switch (step.kind) {
      case Step::kEngine:
        gather(step.arguments);
        machine.run_engine(step.index, gathered, values.data() + step.slot, step.destinations);
        break;
      case Step::kConstant:
        values[step.slot] = constants[step.index];
        break;
      case Step::kSize:
        values[step.slot] = Number(arguments.tensor().size(arguments.integer(1)));
        break;
      case Step::kFunction: {
        Number operands[kMaxArity];
        for (size_t i = 0; i < step.arguments.size(); ++i) {
          operands[i] = as_number(arguments.resolve(step.arguments[i]));
        }
        values[step.slot] = step.function->apply(operands);
        break;
      }
      case Step::kOperator:
        values[step.slot] = step.op->apply(arguments);
    }
  }
  gather(outputs_);
  values.assign(gathered.begin(), gathered.end());
}

}  // namespace trtcompile::model
