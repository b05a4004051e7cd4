// Registers the backend with ExecuTorch, and keeps its options.
#include <executorch/runtime/backend/interface.h>

#include <map>
#include <mutex>

#include "delegate.h"

namespace trtcompile::executorch {
namespace {

using Text = std::array<char, et::kMaxOptionValueLength>;

/// The options that have been set, by name.
class Settings {
 public:
  void set(const et::BackendOption& option) {
    static const std::map<std::string, std::string> kKinds = {
        {"cuda_graphs", "bool"},      {"device", "int"},         {"max_cuda_graphs", "int"},
        {"profile", "int or string"}, {"share_scratch", "bool"}, {"specialize_kernels", "bool"},
        {"tensorrt", "string"},       {"warm_up", "bool"}};
    const std::string key(option.key, strnlen(option.key, sizeof option.key));
    if (!kKinds.count(key)) {
      std::string known;
      for (const auto& entry : kKinds) known += (known.empty() ? "" : ", ") + entry.first;
      throw Error("There is no option '" + key + "'. Choose from " + known + ".");
    }
    const int* number = std::get_if<int>(&option.value);
    const char* given = number                                       ? "int"
                        : std::holds_alternative<bool>(option.value) ? "bool"
                                                                     : "string";
    if (kKinds.at(key).find(given) == std::string::npos || (number && *number < 0)) {
      throw Error("Option '" + key + "' takes " + kKinds.at(key) + ", and nothing negative.");
    }
    values[key] = option.value;
  }

  template <class T>
  std::optional<T> get(const char* key) const {
    const auto found = values.find(key);
    const T* value = found == values.end() ? nullptr : std::get_if<T>(&found->second);
    return value ? std::optional(*value) : std::nullopt;
  }

  std::optional<std::string> text(const char* key) const {
    const std::optional<Text> value = get<Text>(key);
    if (!value) return std::nullopt;
    return std::string(value->data(), strnlen(value->data(), value->size()));
  }

  int profile(const Model& model) const {
    const std::optional<std::string> name = text("profile");
    return name && *name != "auto" ? model.profile_index(*name)
                                   : get<int>("profile").value_or(kAuto);
  }

  std::map<std::string, et::OptionValue, std::less<>> values;
};

struct Handle {
  std::shared_ptr<Workspace> workspace;
  Delegate delegate;
  /// The profile that the options of its load named. It overrides that of the process.
  std::optional<int> own_profile = std::nullopt;
};

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context,
                                       et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec> specs) const override {
    std::unique_ptr<Handle> handle;
    const et::Error status = guarded([&] { handle = load(context, *processed, specs); });
    processed->Free();
    if (status != et::Error::Ok) return status;
    return handle.release();
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* opaque,
                    et::Span<et::EValue*> values) const override {
    Handle& handle = *static_cast<Handle*>(opaque);
    return guarded([&] {
      std::unique_lock lock(mutex_);
      const int profile =
          handle.own_profile ? *handle.own_profile : settings_.profile(handle.delegate.model());
      lock.unlock();
      handle.delegate.run(values, profile);
    });
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Handle*>(handle); }

  et::Error set_option(et::BackendOptionContext&,
                       const et::Span<et::BackendOption>& options) override {
    std::lock_guard lock(mutex_);
    return guarded([&] {
      Settings changed = settings_;
      for (const et::BackendOption& option : options) changed.set(option);
      settings_ = changed;
    });
  }

  et::Error get_option(et::BackendOptionContext&, et::Span<et::BackendOption>& options) override {
    std::lock_guard lock(mutex_);
    for (et::BackendOption& option : options) {
      const auto found = settings_.values.find(option.key);
      if (found == settings_.values.end()) return et::Error::NotFound;
      option.value = found->second;
    }
    return et::Error::Ok;
  }

 private:
  std::unique_ptr<Handle> load(et::BackendInitContext& context, const et::FreeableBuffer& header,
                               et::ArrayRef<et::CompileSpec> specs) const {
    std::unique_lock lock(mutex_);
    Settings own, settings = settings_;
    lock.unlock();
    for (const et::BackendOption& option : context.runtime_specs()) {
      own.set(option);
      settings.set(option);
    }
    if (const auto path = settings.text("tensorrt")) load_tensorrt(*path);
    const int device = planned_device(specs).value_or(settings.get<int>("device").value_or(0));
    const std::shared_ptr<Workspace> workspace = settings.get<bool>("share_scratch").value_or(true)
                                                     ? shared_workspace(device)
                                                     : std::make_shared<Workspace>(device);
    ModelOptions options{*workspace, settings.get<int>("max_cuda_graphs"),
                         settings.get<bool>("specialize_kernels"), false};
    if (const auto wanted = settings.get<bool>("cuda_graphs")) {
      options.max_cuda_graphs =
          *wanted ? options.max_cuda_graphs.value_or(Options().max_cuda_graphs) : 0;
    }
    const std::string_view text(static_cast<const char*>(header.data()), header.size());
    std::unique_ptr<Handle> handle(
        new Handle{workspace, {text, context.get_named_data_map(), options}});
    Model& model = handle->delegate.model();
    if (own.values.count("profile")) handle->own_profile = own.profile(model);
    if (settings.get<bool>("warm_up").value_or(false)) model.warm_up();
    return handle;
  }

  /// The GPU on which ExecuTorch has planned the delegate's tensors, if they are not on the host.
  static std::optional<int> planned_device(et::ArrayRef<et::CompileSpec> specs) {
    for (const auto& [key, value] : specs) {
      if (std::string_view(key) != "target_device") continue;
      int index = 0;
      std::sscanf(std::string(static_cast<char*>(value.buffer), value.nbytes).c_str(), "cuda:%3d",
                  &index);
      return index;
    }
    return std::nullopt;
  }

  std::shared_ptr<Workspace> shared_workspace(int device) const {
    std::lock_guard lock(mutex_);
    std::shared_ptr<Workspace> found = workspaces_[device].lock();
    if (!found) workspaces_[device] = found = std::make_shared<Workspace>(device);
    return found;
  }

  mutable std::mutex mutex_;
  Settings settings_;
  mutable std::map<int, std::weak_ptr<Workspace>> workspaces_;
};

// Never freed: a module with static storage may be destroyed after it.
[[maybe_unused]] const et::Error registered = et::register_backend({kBackend, new Backend});

}  // namespace
}  // namespace trtcompile::executorch

/// For Python, whose ExecuTorch cannot set options. Returns 0 if the option was taken. Without
/// `text`, the value is `number`.
extern "C" int trtcompile_executorch_set_option(const char* key, const char* text, int number,
                                                bool is_bool) {
  using namespace trtcompile::executorch;
  et::BackendOption option{{}, is_bool ? et::OptionValue(number != 0) : et::OptionValue(number)};
  if (std::strlen(key) >= sizeof option.key || (text && std::strlen(text) >= sizeof(Text)))
    return 1;
  std::strcpy(option.key, key);
  if (text) std::strcpy(option.value.emplace<Text>().data(), text);
  return et::set_option(kBackend, {&option, 1}) != et::Error::Ok;
}

extern "C" void trtcompile_executorch_provide_cuda_allocator() {
  trtcompile::executorch::provide_cuda_allocator();
}
