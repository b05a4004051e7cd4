// Interprets the document that docs/file-format.md specifies.
#include "document.h"

#include "elements.h"

namespace trtcompile::model {
namespace {

constexpr int kMaxStructureDepth = 128;

/// A document with no `variants` has the keys of one itself.
std::vector<Json> variants_of(const Json& document) {
  const std::vector<Json> listed = document.items_of("variants");
  return listed.empty() ? std::vector<Json>{document} : listed;
}

void refuse_what_needs_torch(const File& file) {
  std::vector<std::string> found;
  const auto note = [&](const std::string& what) {
    if (std::find(found.begin(), found.end(), what) == found.end()) found.push_back(what);
  };
  const auto note_tensor = [&](const Json& tensor, const Json& axes) {
    const std::optional<Json> dtype = tensor.find("dtype");
    if (dtype && !find_dtype(dtype->text())) note("a " + dtype->text() + " tensor");
    if (const size_t rank = axes.items().size(); rank > Shape::kMaxRank) {
      note("a tensor of rank " + std::to_string(rank));
    }
  };
  if (const auto weights = file.document.find("weights");
      weights && (*weights)["absent"].boolean()) {
    note("the weights that it was saved without");
  }
  for (const Json& variant : variants_of(file.document)) {
    for (const Json& step : variant["program"]["steps"].items()) {
      if (const auto name = Program::needs_torch(step)) note(*name);
      if (const auto tensor = step.find("tensor")) note_tensor(*tensor, (*tensor)["shape"]);
    }
  }
  for (const Json& input : file.document["table"]["inputs"].items()) {
    for (const Json& shape : input["ranges"].items()) note_tensor(input, shape);
  }
  for (const Json& x : file.document["state"].items()) {
    note_tensor(x["tensor"], x["tensor"]["shape"]);
  }
  if (found.empty()) return;
  std::string listed;
  for (const std::string& what : found) listed += (listed.empty() ? "" : ", ") + what;
  throw UnsupportedModel(file.name + " needs PyTorch for " + listed +
                         ". Load it in Python, or see why with `trtcompile inspect`.");
}

void name_leaves(const Json& structure, const std::string& path, std::vector<std::string>& names,
                 int depth = 0) {
  if (structure.is_null()) return names.push_back(depth ? path : "output");
  require(depth < kMaxStructureDepth, "its result is nested too deeply");
  const std::vector<Json> children = structure["children"].items();
  std::optional<Json> labels = structure.find("keys");
  if (!labels) labels = structure.find("fields");
  const std::vector<Json> keys = labels ? labels->items(children.size()) : std::vector<Json>();
  for (size_t i = 0; i < children.size(); ++i) {
    std::string key = std::to_string(labels && keys[i].is_integer() ? keys[i].integer() : i);
    if (labels && keys[i].is_text()) key = keys[i].text();
    name_leaves(children[i], depth ? path + "." + key : key, names, depth + 1);
  }
}

class Reader {
 public:
  Reader(const File& file, const ModelOptions& given)
      : file_(file),
        root_(file.document),
        engines_(root_["engines"].items()),
        is_used_(file.parts.size()),
        document_{Table(root_["table"])} {
    const Json saved = root_["options"];
    const auto flag = [&](const char* name, bool otherwise) {
      return saved.find(name) ? saved[name].boolean() : otherwise;
    };
    if (const auto count = saved.find("max_cuda_graphs")) {
      options_.max_cuda_graphs = count->index(INT64_MAX);
    }
    if (!flag("cuda_graphs", true)) options_.max_cuda_graphs = 0;
    options_.max_cuda_graphs = given.max_cuda_graphs.value_or(options_.max_cuda_graphs);
    options_.specialize_kernels =
        given.specialize_kernels.value_or(flag("specialize_kernels", true));
    document_.auto_select_profiles = flag("auto_select_profiles", true);
    document_.refuse_new_shapes =
        given.refuse_new_shapes.value_or(flag("refuse_new_shapes", false));
    if ((options_.weight_budget = given.weight_budget) && !flag("stream_weights", false)) {
      throw UnsupportedModel(
          file.name +
          " cannot keep to a weight_budget. Compile the model with stream_weights=True.");
    }
    for (const Json& x : engines_)
      plan_bytes_ += file.parts[x["plan"].index(file.parts.size())].size();
  }

  Document read() && {
    document_.built_by = root_["versions"]["tensorrt"].text();
    name_leaves(root_["signature"]["output"], "", document_.output_names);
    for (const Json& entry : root_["state"].items()) {
      document_.buffers.emplace_back(entry["name"].text(), tensor(entry["tensor"]));
    }
    const bool is_whole = root_.items_of("variants").empty();
    for (const Json& x : variants_of(root_)) document_.variants.push_back(variant(x, is_whole));
    return std::move(document_);
  }

 private:
  /// No part is used twice, which bounds the memory of a model by the size of its file.
  std::string_view part(const Json& number) {
    const size_t index = number.index(file_.parts.size());
    require(!is_used_[index], "a part is used twice");
    is_used_[index] = true;
    return file_.parts[index];
  }

  SavedTensor tensor(const Json& data) {
    const Shape shape = read_shape(data["shape"]);
    std::vector<int64_t> sizes, axes(shape.rank(), -1);
    for (const Json& entry : data["order"].items(shape.rank())) {
      const size_t axis = entry.index(shape.rank());
      require(axes[axis] < 0, "a tensor's order names an axis twice");
      axes[axis] = static_cast<int64_t>(sizes.size());
      sizes.push_back(shape[axis]);
    }
    const SavedTensor saved{
        read_dtype(data["dtype"]), {sizes.data(), sizes.size()}, axes, part(data["part"])};
    require(checked_bytes(shape, saved.dtype) == saved.bytes.size(),
            "a tensor's shape does not match its bytes");
    return saved;
  }

  SavedEngine engine(const Json& data, size_t num_profiles) {
    const Table table(data["table"]);
    require(table.size() == num_profiles, "an engine has other profiles than the model");
    std::vector<OutputSpec> outputs;
    for (const Json& output : data["outputs"].items()) {
      outputs.push_back({output["name"].text(), read_dtype(output["dtype"]), std::nullopt});
      if (const auto updates = output.find("updates")) {
        outputs.back().updates = updates->index(table.inputs().size());
      }
    }
    SavedEngine saved{part(data["plan"]), options_, {}};
    if (auto& budget = saved.options.weight_budget; budget && *budget < plan_bytes_) {
      *budget *= static_cast<double>(saved.plan.size()) / plan_bytes_;
    }
    saved.options.spec = EngineSpec{data["name"].text(), table.ranges, outputs};
    if (const auto kernels = data.find("kernels")) saved.options.kernels = part(*kernels);
    for (const Json& shapes : data.items_of("fixed")) {
      saved.options.fixed_shapes.push_back(table.read_shapes(shapes));
    }
    for (const Json& x : data.items_of("checks"))
      saved.checks.emplace_back(x, table, outputs.size());
    return saved;
  }

  std::vector<size_t> buffers(const Json& data, bool is_whole) const {
    const auto& all = document_.buffers;
    std::vector<size_t> found;
    if (is_whole) {
      for (size_t index = 0; index < all.size(); ++index) found.push_back(index);
      return found;
    }
    for (const Json& name : data["buffers"].items()) {
      const auto is_it = [wanted = name.text()](const auto& x) { return x.first == wanted; };
      found.push_back(std::find_if(all.begin(), all.end(), is_it) - all.begin());
      require(found.back() < all.size(), "a program names a buffer that it lacks");
    }
    return found;
  }

  SavedVariant variant(const Json& data, bool is_whole) {
    const Table table(data["table"]);
    const auto &inputs = table.inputs(), &declared = document_.table.inputs();
    const auto is_alike = [](const InputSpec& a, const InputSpec& b) {
      return a.dtype == b.dtype && a.ranges[0].min.rank() == b.ranges[0].min.rank();
    };
    require(std::equal(inputs.begin(), inputs.end(), declared.begin(), declared.end(), is_alike),
            "a variant has other inputs than the model");
    std::vector<size_t> profiles, state = buffers(data, is_whole);
    for (size_t i = 0; i < table.size(); ++i) {
      profiles.push_back(
          is_whole ? i : data["profiles"].items(table.size())[i].index(document_.table.size()));
    }
    const size_t left = engines_.size() - next_engine_;
    std::vector<SavedEngine> engines;
    ProgramContext context{inputs.size() + state.size(), {}};
    for (size_t count = is_whole ? left : data["num_engines"].index(left + 1); count; --count) {
      engines.push_back(engine(engines_[next_engine_++], table.size()));
      const EngineSpec& spec = *engines.back().options.spec;
      context.engines.emplace_back(spec.table.inputs().size(), spec.outputs.size());
    }
    SavedVariant saved{table, profiles, std::move(engines), state, {data["program"], context}};
    require(saved.program.num_outputs() == document_.output_names.size(),
            "its signature and program differ in their outputs");
    for (const Json& x : saved.program.take_constants()) saved.constants.push_back(tensor(x));
    for (const Json& x : data["mutated_inputs"].items()) {
      saved.mutated_inputs.push_back(x.index(inputs.size()));
      require(inputs[saved.mutated_inputs.back()].dtype != DType::kInteger, "it writes to an int");
    }
    for (const Json& cut : data.items_of("cuts")) {
      const std::vector<Json> x = cut.items(3);
      const auto axis = x[1].is_null() ? std::nullopt : std::optional(x[1].index(Shape::kMaxRank));
      saved.cuts.push_back({x[0].index(saved.program.num_outputs()), axis, Formula(x[2], inputs)});
    }
    saved.prepared = prepared(data, table);
    return saved;
  }

  /// Format 1 has no such list, and prepares the optima.
  static std::vector<std::pair<size_t, Shapes>> prepared(const Json& data, const Table& table) {
    std::vector<std::pair<size_t, Shapes>> calls;
    for (size_t i = 0; !data.find("prepared") && i < table.size(); ++i) {
      if (table.accepts(table.optima[i], i)) calls.emplace_back(i, table.optima[i]);
    }
    for (const Json& call : data.items_of("prepared")) {
      const std::vector<Json> x = call.items(2);
      calls.emplace_back(x[0].index(table.size()), table.read_shapes(x[1]));
      require(table.accepts(calls.back().second, calls.back().first),
              "a shape to prepare lies outside its profile");
    }
    return calls;
  }

  const File& file_;
  const Json root_;
  const std::vector<Json> engines_;
  size_t next_engine_ = 0, plan_bytes_ = 0;
  std::vector<bool> is_used_;
  Options options_;
  Document document_;
};

}  // namespace

Document read_document(const File& file, const ModelOptions& options) try {
  refuse_what_needs_torch(file);
  return Reader(file, options).read();
} catch (const Malformed& problem) {
  throw malformed_file(file.name, problem);
} catch (const ProfileError& problem) {  // of a size that no tensor can have
  throw malformed_file(file.name, Malformed(problem.what()));
}

}  // namespace trtcompile::model
