// One delegate of a .pte file: a saved model, and how ExecuTorch's values map to its own.
#pragma once

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/named_data_map.h>

#include "guarded.h"
#include "stream.h"
#include "trtcompile/model.h"

namespace trtcompile::executorch {

class Delegate final : Outputs {
 public:
  /// `header` is what trtcompile/integrations/executorch/backend.py wrote.
  Delegate(std::string_view header, const et::NamedDataMap* data, const ModelOptions& options);

  Model& model() { return *model_; }
  /// `values` holds the inputs and then the outputs. It waits for the GPU if one is on the host.
  void run(et::Span<et::EValue*> values, int profile);

 private:
  /// An argument of the delegate by its index, or else an int that is always the same.
  struct Source {
    bool is_argument;
    int64_t value;
  };

  void* output(size_t index, const Shape& shape, DType dtype) override;
  Input input(size_t index, et::EValue& value);
  ::executorch::aten::Tensor tensor(et::EValue& value);
  ::executorch::aten::Tensor resized(size_t target, const Shape& shape, DType dtype);

  std::optional<Model> model_;
  int device_;
  void* context_;
  size_t num_arguments_ = 0;
  std::vector<Source> sources_;  // by input of the model
  std::vector<size_t> results_;  // by output of the delegate, that of the model
  std::vector<DeviceBuffer> uploads_;

  // Of the call in progress.
  et::Span<et::EValue*> values_;
  bool touches_host_ = false;
};

}  // namespace trtcompile::executorch
