// Loads a model onto a device, and keeps what its calls share.
#include "trtcompile/model.h"

#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "../cuda.h"
#include "../tensorrt.h"
#include "call.h"
#include "routing.h"

namespace trtcompile {

using model::Route;
using model::Shapes;
using model::Variant;
using model::View;

namespace {

/// Only the release that built a plan can run it, whatever its build number.
void require_library(const std::string& built_by, const std::string& file_name) {
  const bool is_rtx = built_by.rfind("TensorRT-RTX ", 0) == 0;
  tensorrt::load(is_rtx ? kTensorRTLibrary : kStandardTensorRTLibrary);
  const std::string ours = tensorrt::release();
  if ((built_by + ".").rfind(ours + ".", 0) != 0) {
    throw VersionError(file_name + " was built by " + built_by +
                       ", and only that version can run it, but this is " + ours +
                       ". Install that version, or compile the model again.");
  }
}

model::Document checked_document(const model::File& file, const ModelOptions& options) {
  model::Document document = model::read_document(file, options);
  const auto has_engines = [](const auto& variant) { return !variant.engines.empty(); };
  if (std::any_of(document.variants.begin(), document.variants.end(), has_engines)) {
    require_library(document.built_by, file.name);
  }
  return document;
}

void upload(const model::SavedTensor& saved, const View& target, int device) {
  model::DeviceTensor stored(saved.stored_shape, saved.dtype, device);
  stored.memory.upload(saved.bytes.data());
  target.copy_from(stored.view.permute(saved.axes), nullptr);
  cuda::synchronize(nullptr);
}

double elements(const Shapes& shapes) {
  double total = 0;
  for (const Shape& shape : shapes) total += static_cast<double>(shape.elements());
  return total;
}

}  // namespace

class Model::State {
 public:
  State(const model::File& file, const ModelOptions& options)
      : document(checked_document(file, options)),
        output_names(std::make_shared<std::vector<std::string>>(document.output_names)),
        workspace(options.workspace ? *options.workspace : Workspace()),
        device(workspace.device()),
        context(cuda::primary_context(device)),
        pin(document.auto_select_profiles ? kAuto : 0),
        temporaries_{device, {}} {
    cuda::OnDevice on_device(context);
    cuda::OutsideCapture outside_capture;
    fence_.emplace(context);
    for (auto& [name, saved] : document.buffers) {
      buffers.push_back(hold(saved));
      // A KV cache starts as zeros, which are not worth keeping.
      const bool is_zero = saved.bytes.find_first_not_of('\0') == saved.bytes.npos;
      first_values_.emplace_back(is_zero ? std::string_view() : saved.bytes);
    }
    for (model::SavedVariant& saved : std::exchange(document.variants, {})) {
      Variant& variant = variants.emplace_back(Variant{std::move(saved)});
      for (const auto& x : variant.saved.engines) {
        variant.engines.push_back(std::make_unique<Engine>(x.plan, workspace, x.options));
      }
      for (const auto& x : variant.saved.constants) variant.constants.push_back(hold(x));
      for (size_t index : variant.saved.buffers) variant.buffers.push_back(buffers[index]);
    }
  }

  Route route(const Input* inputs, size_t count, int profile) {
    return find_route(document.table, variants, inputs, count,
                      profile == kAuto ? pin.load() : profile);
  }

  void run(const Route& route, const Input* inputs, std::vector<Output>& outputs, Caller& caller,
           Stream stream) {
    check_memory(route, inputs);
    std::lock_guard lock(mutex);
    refuse_if_failed(*route.variant, route.profile);
    if (document.refuse_new_shapes && !prepared_.count(key(route))) {
      throw ProfileError("refuse_new_shapes is set, and the shapes " +
                         model::describe(route.bucket) +
                         " have not been prepared. Call warm_up(), and pass it each shape that is "
                         "no bucket and no optimum.");
    }
    cuda::OnDevice on_device(context);
    const bool is_capturing = cuda::is_capturing(stream);
    model::Call call(route, temporaries_, caller, stream, is_capturing);
    if (is_capturing) return call.run(inputs, outputs);
    // Calls on other streams use the same buffers and temporaries.
    fence_->wait(stream);
    try {
      call.run(inputs, outputs);
    } catch (const std::exception&) {
      fence_->mark(stream);  // part of the call may be in flight
      throw;
    }
    if (call.has_temporaries() || !buffers.empty()) fence_->mark(stream);
  }

  size_t check() {
    size_t count = 0;
    for (Variant& variant : variants) {
      std::map<size_t, std::string> failures;
      for (size_t index = 0; index < variant.engines.size(); ++index) {
        Engine& engine = *variant.engines[index];
        for (const model::Check& saved : variant.saved.engines[index].checks) {
          if (const auto problem = saved.violation(engine, device)) {
            failures.emplace(saved.profile(), engine.spec().name + " " + *problem);
          }
          ++count;
        }
      }
      variant.failures = std::move(failures);
    }
    is_checked_ = true;
    refuse_if_any_failed();
    return count;
  }

  void warm_up(std::vector<Route> routes, Outputs& outputs) {
    if (!is_checked_) check();
    refuse_if_any_failed();
    for (Variant& variant : variants) {
      for (const auto& [profile, shapes] : variant.saved.prepared) {
        routes.push_back({&variant, profile, shapes, shapes});
      }
    }
    // The largest comes first, since each graph keeps the scratch that it was captured with.
    std::stable_sort(routes.begin(), routes.end(), [](const Route& a, const Route& b) {
      return elements(a.bucket) > elements(b.bucket);
    });
    cuda::OnDevice on_device(context);
    fence_->synchronize();
    // A graph is tied to the buffers' addresses, so run on the real ones and restore them after.
    std::vector<model::DeviceTensor> kept;
    for (const View& x : buffers) {
      kept.emplace_back(x.shape(), x.dtype(), device).view.copy_from(x, nullptr);
    }
    const auto restore = [&] {
      for (size_t i = 0; i < kept.size(); ++i) buffers[i].copy_from(kept[i].view, nullptr);
      cuda::synchronize(nullptr);
    };
    try {
      for (const Route& route : routes) {
        for (int call = 0; call < 2; ++call) {  // the second captures the CUDA graphs
          model::Call(route, temporaries_, outputs, nullptr, false).rehearse();
        }
        if (document.refuse_new_shapes) prepared_.insert(key(route));
      }
    } catch (const std::exception&) {
      restore();
      throw;
    }
    restore();
  }

  void reset_buffers() {
    cuda::OnDevice on_device(context);
    fence_->synchronize();
    for (size_t index = 0; index < buffers.size(); ++index) {
      model::SavedTensor saved = document.buffers[index].second;
      saved.bytes = first_values_[index];
      if (saved.bytes.empty()) {
        buffers[index].fill(0, nullptr);
      } else {
        upload(saved, buffers[index], device);
      }
    }
    cuda::synchronize(nullptr);
  }

  model::Document document;  // without its variants
  const std::shared_ptr<const std::vector<std::string>> output_names;
  const Workspace workspace;
  const int device;
  const cuda::Context context;
  std::atomic<int> pin;
  std::vector<View> buffers;
  std::vector<Variant> variants;
  /// Guards the temporaries, the fence and the results of checks.
  std::mutex mutex;

 private:
  View hold(const model::SavedTensor& saved) {
    const Shape shape = View(nullptr, saved.stored_shape, saved.dtype).permute(saved.axes).shape();
    const View view = held_.emplace_back(shape, saved.dtype, device).view;
    upload(saved, view, device);
    return view;
  }

  void refuse_if_failed(const Variant& variant, size_t profile) const {
    if (const auto found = variant.failures.find(profile); found != variant.failures.end()) {
      throw Mismatch("The model failed its check on this GPU, and does not serve profile " +
                     std::to_string(variant.saved.profiles[profile]) + ": " + found->second +
                     ". Compile the model on this GPU, which repairs such faults.");
    }
  }

  void refuse_if_any_failed() const {
    for (const Variant& variant : variants) {
      for (const auto& failure : variant.failures) refuse_if_failed(variant, failure.first);
    }
  }

  std::vector<int64_t> key(const Route& route) const {
    std::vector<int64_t> sizes{route.variant - variants.data(), int64_t(route.profile)};
    for (const Shape& shape : route.bucket) sizes.insert(sizes.end(), shape.begin(), shape.end());
    return sizes;
  }

  std::vector<model::DeviceTensor> held_;
  std::vector<std::string> first_values_;  // by buffer; empty for zeros
  model::Temporaries temporaries_;
  std::optional<cuda::Fence> fence_;
  std::set<std::vector<int64_t>> prepared_;
  bool is_checked_ = false;
};

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}

Model::Model(const std::string& path, const ModelOptions& options)
    : Model(std::make_unique<State>(model::read_file(path), options)) {}

Model Model::from_bytes(std::string_view bytes, const ModelOptions& options) {
  return Model(std::make_unique<State>(model::read_bytes(bytes), options));
}

Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

int Model::run(const std::vector<NamedInput>& inputs, Outputs& outputs, Stream stream,
               int profile) {
  const std::vector<Input> ordered = state_->document.table.ranges.in_order(inputs);
  return run(ordered.data(), ordered.size(), outputs, stream, profile);
}

int Model::run(const Input* inputs, size_t count, Outputs& outputs, Stream stream, int profile) {
  const Route route = state_->route(inputs, count, profile);
  const std::vector<Input> given(inputs, inputs + count);  // they may be elements of `outputs`
  outputs.prepare(state_->output_names, given, state_->device, state_->context, stream);
  state_->run(route, given.data(), outputs.values_, outputs, stream);
  return static_cast<int>(route.variant->saved.profiles[route.profile]);
}

void Model::warm_up(const std::vector<std::vector<Shape>>& calls) {
  std::vector<Route> routes;
  for (const Shapes& shapes : calls) {
    std::vector<Input> described;
    for (const Shape& shape : shapes) described.push_back({nullptr, shape});
    for (size_t i = 0; i < std::min(shapes.size(), inputs().size()); ++i) {
      described[i].dtype = inputs()[i].dtype;
    }
    routes.push_back(state_->route(described.data(), described.size(), kAuto));
  }
  Outputs outputs;
  outputs.prepare(state_->output_names, {}, state_->device, state_->context, nullptr);
  std::lock_guard lock(state_->mutex);
  state_->warm_up(std::move(routes), outputs);
}

size_t Model::check() {
  std::lock_guard lock(state_->mutex);
  return state_->check();
}

const std::vector<InputSpec>& Model::inputs() const { return state_->document.table.inputs(); }

const std::vector<std::string>& Model::output_names() const { return *state_->output_names; }

const std::vector<std::string>& Model::profile_names() const {
  return state_->document.table.names;
}

int Model::profile_index(std::string_view name) const {
  std::string known;
  for (size_t index = 0; index < profile_names().size(); ++index) {
    const std::string& own = profile_names()[index];
    if (!own.empty() && own == name) return static_cast<int>(index);
    known += (index ? ", " : "") + (own.empty() ? std::to_string(index) : "'" + own + "'");
  }
  throw ProfileError("There is no profile '" + std::string(name) + "'. Choose from " + known + ".");
}

void Model::set_active_profile(int index) {
  if (index != kAuto) state_->document.table.ranges.check_index(index);
  state_->pin = index;
}

std::vector<NamedInput> Model::buffers() const {
  std::vector<NamedInput> found;
  for (const View& x : state_->buffers) {
    found.push_back(
        {state_->document.buffers[found.size()].first, {x.data(), x.shape(), x.dtype()}});
  }
  return found;
}

void Model::reset_buffers() {
  std::lock_guard lock(state_->mutex);
  state_->reset_buffers();
}

size_t Model::replays() const {
  size_t total = 0;
  for (const Variant& variant : state_->variants) {
    for (const auto& engine : variant.engines) total += engine->replays();
  }
  return total;
}

}  // namespace trtcompile
