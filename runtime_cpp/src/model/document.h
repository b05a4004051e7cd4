// A saved model as checked, plain data. Reading it needs neither a GPU nor TensorRT.
#pragma once

#include "check.h"
#include "container.h"
#include "program.h"
#include "table.h"
#include "trtcompile/model.h"

namespace trtcompile::model {

// A string_view here points into the file.

struct SavedTensor {
  DType dtype;
  /// As the bytes have it.
  Shape stored_shape;
  /// The permutation from that to the tensor's own axes.
  std::vector<int64_t> axes;
  std::string_view bytes;
};

struct SavedEngine {
  std::string_view plan;
  Options options;
  std::vector<Check> checks;
};

/// A size of an output that follows a padded axis. With no axis, the output is that size.
struct Cut {
  size_t output;
  std::optional<size_t> axis;
  Formula size;
};

/// One program with its engines, and the calls that it serves.
struct SavedVariant {
  Table table;
  /// The declared profile behind each of the table's.
  std::vector<size_t> profiles;
  std::vector<SavedEngine> engines;
  /// Indices among the document's.
  std::vector<size_t> buffers;
  Program program;
  std::vector<SavedTensor> constants = {};
  std::vector<size_t> mutated_inputs = {};
  std::vector<std::pair<size_t, Shapes>> prepared = {};
  std::vector<Cut> cuts = {};
};

struct Document {
  Table table;
  std::vector<std::string> output_names = {};
  /// As in "TensorRT-RTX 1.6.1.120".
  std::string built_by = {};
  bool auto_select_profiles = true, refuse_new_shapes = false;
  std::vector<std::pair<std::string, SavedTensor>> buffers = {};
  std::vector<SavedVariant> variants = {};
};

/// Throws FileError or UnsupportedModel.
Document read_document(const File& file, const ModelOptions& options);

}  // namespace trtcompile::model
