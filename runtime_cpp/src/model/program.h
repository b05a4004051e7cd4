// The steps between a model's inputs and its outputs: engines, sizes, views and write-backs.
#pragma once

#include <utility>
#include <variant>

#include "view.h"

namespace trtcompile::model {

/// The first alternative is None, or another constant that is no number.
using Value = std::variant<std::monostate, Number, View>;

/// What a step needs of the call in progress.
class Machine {
 public:
  virtual ~Machine() = default;
  virtual Stream stream() const = 0;
  /// Dense and aligned memory that lasts until the call's work is done.
  virtual View temporary(const Shape& shape, DType dtype) = 0;
  /// `outputs` takes one value for each output of the engine. `destinations` says, for each,
  /// which output of the model it is, if any.
  virtual void run_engine(size_t engine, const std::vector<Value>& inputs, Value* outputs,
                          const std::vector<std::optional<size_t>>& destinations) = 0;

  View dense_copy(const View& source);
};

/// An operator of torch that needs no kernel.
struct Operator;

/// What the reader of a program needs to know of its surroundings.
struct ProgramContext {
  size_t num_inputs;
  /// How many inputs and outputs each engine has.
  std::vector<std::pair<size_t, size_t>> engines;
};

class Program {
 public:
  Program(const Json& data, const ProgramContext& context);

  /// The name of what a step calls, if only PyTorch can run that.
  static std::optional<std::string> needs_torch(const Json& step);

  /// Hands over the descriptions of its tensors, in the order in which `run` takes them.
  std::vector<Json> take_constants() { return std::exchange(constants_, {}); }
  size_t num_outputs() const { return outputs_.size(); }

  /// `values` holds the inputs and then the buffers. Afterwards it holds the outputs.
  void run(std::vector<Value>& values, const std::vector<View>& constants, Machine& machine) const;

  /// A constant, a value by its slot, or a list.
  struct Argument {
    Value constant;
    std::optional<size_t> slot;
    std::vector<Argument> items;
  };

 private:
  struct Step {
    enum Kind { kEngine, kConstant, kSize, kFunction, kOperator } kind;
    std::vector<Argument> arguments;
    size_t slot;       // of its first result
    size_t index = 0;  // of the engine or the constant
    const Function* function = nullptr;
    const Operator* op = nullptr;
    std::vector<std::optional<size_t>> destinations = {};
  };
  /// The slots of what the file calls a value. An engine's is a list, which only getitem takes.
  struct Slots {
    size_t first, count;
    bool is_list;
  };

  Slots read_step(const Json& data, const std::vector<Slots>& made, const ProgramContext& context);
  static Argument read_argument(const Json& data, const std::vector<Slots>& made, int depth = 0);

  std::vector<Step> steps_;
  std::vector<Argument> outputs_;
  std::vector<Json> constants_;
  size_t num_slots_;
};

/// These throw if the value is of another kind.
const View& as_tensor(const Value& value);
Number as_number(const Value& value);

}  // namespace trtcompile::model
