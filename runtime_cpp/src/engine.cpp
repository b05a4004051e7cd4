// Enqueues a new shape, and replays a CUDA graph for one that repeats.
#include "trtcompile/engine.h"

#include <atomic>
#include <cstdio>
#include <set>
#include <utility>

#include "lru_cache.h"
#include "padding.h"
#include "plan.h"
#include "staging.h"
#include "workspace.h"

namespace trtcompile {
namespace {

/// A graph's inputs and outputs are copied. Past this size, that costs more than the graph saves.
constexpr size_t kMaxStagedBytes = 64 << 20;

struct Replay {
  cuda::Graph graph;
  Lease lease;
  DeviceBuffer scratch, staging;
  std::vector<Staged> inputs, outputs;
};

/// What is remembered of a set of input shapes that repeats.
struct Seen {
  bool settled = false;  // a capture was tried, or ruled out
  std::optional<Replay> replay;
};

void check_address(const char* role, const std::string& name, const void* address) {
  if (!address || reinterpret_cast<uintptr_t>(address) % kAlignment) {
    throw Error(std::string(role) + " '" + name + "' needs device memory aligned to " +
                std::to_string(kAlignment) + " bytes.");
  }
}

}  // namespace

class Engine::State {
 public:
  State(std::string_view plan_bytes, std::shared_ptr<Workspace::State> shared,
        const Options& options)
      : workspace(std::move(shared)),
        plan(plan_bytes, options, workspace->context),
        nvtx_verbosity(plan.engine().profiling_verbosity()),
        spec_(plan.spec()),
        use_graphs_(options.max_cuda_graphs > 0 && !plan.why_no_graph()),
        once_(options.max_cuda_graphs),
        seen_(options.max_cuda_graphs),
        in_place_(spec_.table.inputs().size()) {
    for (const OutputSpec& output : spec_.outputs) {
      if (output.updates) in_place_[*output.updates] = true;
      in_place_.push_back(output.updates.has_value());
    }
  }

  struct Call {
    const Input* inputs;
    size_t count;
    Caller& caller;
    Stream stream;
    int profile;  // the plan's
  };

  /// The declared profile that serves these inputs. `given` are the same before any padding.
  int admit(const Input* inputs, const Input* given, size_t count, int profile) {
    profile = spec_.table.select(inputs, count, profile == kAuto ? pin.load() : profile);
    for (size_t index = 0; index < count; ++index) {
      if (byte_size(given[index].shape, given[index].dtype)) {
        check_address("input", spec_.table.inputs()[index].name, given[index].data);
      }
    }
    last_profile.store(profile, std::memory_order_relaxed);
    return profile;
  }

  void run(const Call& call) {
    std::lock_guard lock(workspace->mutex);
    cuda::OnDevice on_device(workspace->context);
    if (cuda::is_capturing(call.stream)) {
      if (const char* problem = plan.why_no_graph()) {
        throw TensorRTError("A CUDA graph of " + spec_.name + " " + problem +
                            ", or do not capture it.");
      }
      // The caller replays this whenever it likes, so it cannot share our scratch.
      void* scratch = call.caller.capture_scratch(plan.scratch_bytes(call.profile));
      check_address("the scratch of", spec_.name, scratch);
      enqueue(call, static_cast<std::byte*>(scratch), call.stream);
      leases[call.stream].insert(plan.context(call.profile, workspace->stream.get()).lease);
      return;
    }
    in_turn(call.stream, [&] { launch(call); });
  }

  /// The call has the padded shapes, and `given` those of its memory.
  bool replay_padded(const Call& call, const Input* given, const Padding& padding) {
    std::lock_guard lock(workspace->mutex);
    cuda::OnDevice on_device(workspace->context);
    if (cuda::is_capturing(call.stream) || cuda::is_green(call.stream)) return false;
    const Seen* seen = seen_.find(key(call));
    if (!seen || !seen->replay) return false;
    std::vector<Staged> inputs = seen->replay->inputs, outputs = seen->replay->outputs;
    for (const Padding::Grown& grown : padding.inputs) {
      Staged* input = find_staged(inputs, grown.input);
      if (!input || !input->narrow(given[grown.input].shape)) return false;
      input->fill = grown.bits;
    }
    for (const Padding::Cut& cut : padding.cuts) {
      Staged* output = find_staged(outputs, cut.output);
      if (!output || !output->narrow(cut.axis, cut.size)) return false;
    }
    in_turn(call.stream, [&] { replay(call, seen->replay->graph, inputs, outputs); });
    return true;
  }

  const std::shared_ptr<Workspace::State> workspace;
  LoadedPlan plan;
  std::atomic<int> nvtx_verbosity, pin{kAuto}, last_profile{0};
  std::atomic<size_t> replays{0};
  std::map<Stream, std::set<Lease>> leases;  // for the graphs that callers captured

 private:
  /// Puts work on the stream after all that the workspace has had, and before all that follows.
  template <class Work>
  void in_turn(Stream stream, Work work) {
    workspace->fence.wait(stream);
    try {
      work();
    } catch (const std::exception&) {
      workspace->fence.mark(stream);  // part of the call may be in flight
      throw;
    }
    workspace->fence.mark(stream);
  }

  void launch(const Call& call) {
    Seen* seen = use_graphs_ && !cuda::is_green(call.stream) ? remember(call) : nullptr;
    if (seen && seen->replay) {
      return replay(call, seen->replay->graph, seen->replay->inputs, seen->replay->outputs);
    }

    if (plan.is_due_for_renewal(call.profile)) {
      cuda::OutsideCapture outside_capture;
      workspace->fence.mark(call.stream);
      workspace->fence.synchronize();
      plan.renew(call.profile, workspace->stream.get());
    }
    const DeviceBuffer scratch = workspace->scratch(plan.scratch_bytes(call.profile));
    // On a default stream TensorRT would synchronize, so take a detour through our own.
    const Stream enqueue_stream =
        cuda::is_default(call.stream) ? workspace->stream.get() : call.stream;
    std::vector<Input> tensors = enqueue(call, scratch.data(), enqueue_stream);
    if (!seen || seen->settled || !has_work(call, tensors)) return;
    try {
      call.caller.guard_capture([&] {
        seen->settled = true;
        seen->replay = capture(call, std::move(tensors), scratch);
      });
    } catch (const TensorRTError& error) {
      call.caller.warn(spec_.name + " runs this shape without a CUDA graph: " + error.what());
    }
  }

  const std::vector<int64_t>& key(const Call& call) {
    key_.assign(1, call.profile);
    for (size_t index = 0; index < call.count; ++index) {
      const Input& input = call.inputs[index];
      key_.insert(key_.end(), input.shape.begin(), input.shape.end());
      if (in_place_[index]) key_.push_back(reinterpret_cast<intptr_t>(input.data));
    }
    return key_;
  }

  /// Null for a new shape. Those are kept apart, so that one that never repeats evicts no graph.
  Seen* remember(const Call& call) {
    if (Seen* seen = seen_.find(key(call))) return seen;
    bool& is_first = once_[key_];
    is_first = !is_first;  // so a shape whose graph was evicted starts afresh
    return is_first ? nullptr : &seen_[key_];
  }

  void replay(const Call& call, const cuda::Graph& graph, const std::vector<Staged>& inputs,
              const std::vector<Staged>& outputs) {
    for (const Staged& input : inputs) input.write(call.inputs[input.index].data, call.stream);
    graph.launch(call.stream);
    replays.fetch_add(1, std::memory_order_relaxed);
    // All that follows overlaps with the GPU's work.
    for (const Staged& output : outputs) {
      output.read(allocate(call, output.index, output.part()), call.stream);
    }
  }

  /// Runs TensorRT on the caller's own memory, and returns the inputs and outputs that it bound.
  std::vector<Input> enqueue(const Call& call, std::byte* scratch, Stream enqueue_stream) {
    cuda::OutsideCapture outside_capture;  // TensorRT allocates, and loads kernels
    Context& context = plan.context(call.profile, workspace->stream.get());
    context.handle.set_nvtx_verbosity(nvtx_verbosity);
    const std::vector<Shape> shapes = plan.set_shapes(context, call.inputs);
    std::vector<Input> tensors(call.inputs, call.inputs + call.count);
    for (size_t index = 0; index < shapes.size(); ++index) {
      const OutputSpec& output = spec_.outputs[index];
      tensors.push_back(output.updates ? call.inputs[*output.updates]
                                       : Input{allocate(call, index, shapes[index]), shapes[index],
                                               output.dtype});
    }
    if (!has_work(call, tensors)) return tensors;
    hand_over(call.stream, enqueue_stream);
    try {
      // TensorRT-RTX 1.6 may read an input while the kernel that writes it is still running.
      cuda::clear_word(scratch, enqueue_stream);
      plan.enqueue(context, tensors, scratch, enqueue_stream);
    } catch (const std::exception&) {
      hand_over(enqueue_stream, call.stream);
      throw;
    }
    hand_over(enqueue_stream, call.stream);
    return tensors;
  }

  /// A run with only empty outputs would do nothing but wait for kernels to compile.
  static bool has_work(const Call& call, const std::vector<Input>& tensors) {
    for (size_t index = call.count; index < tensors.size(); ++index) {
      if (tensors[index].shape.elements()) return true;
    }
    return false;
  }

  void hand_over(Stream source, Stream target) {
    if (source == target) return;
    workspace->fence.mark(source);
    workspace->fence.wait(target);
  }

  void* allocate(const Call& call, size_t index, const Shape& shape) {
    const OutputSpec& output = spec_.outputs[index];
    void* address = call.caller.output(index, shape, output.dtype);
    if (shape.elements()) check_address("output", output.name, address);
    return address;
  }

  /// Records the call that was just enqueued again, this time on staging memory.
  std::optional<Replay> capture(const Call& call, std::vector<Input> tensors,
                                const DeviceBuffer& scratch) {
    size_t total = 0;
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (!in_place_[index])
        total += aligned(byte_size(tensors[index].shape, tensors[index].dtype));
    }
    if (total > kMaxStagedBytes) return std::nullopt;

    cuda::OutsideCapture outside_capture;
    const DeviceBuffer staging = workspace->staging(total);
    std::vector<Staged> inputs, outputs;
    std::byte* next = staging.data();
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (in_place_[index]) continue;
      Input& tensor = tensors[index];
      tensor.data = next;
      next += aligned(byte_size(tensor.shape, tensor.dtype));
      if (index < call.count) {
        inputs.emplace_back(index, tensor);
      } else {
        outputs.emplace_back(index - call.count, tensor);
      }
    }
    const Stream enqueue_stream = workspace->stream.get();
    Context& context = plan.context(call.profile, enqueue_stream);
    cuda::Graph graph(workspace->context, enqueue_stream,
                      [&] { plan.enqueue(context, tensors, scratch.data(), enqueue_stream); });
    return Replay{std::move(graph), context.lease,     scratch,
                  staging,          std::move(inputs), std::move(outputs)};
  }

  const EngineSpec& spec_;
  const bool use_graphs_;
  LruCache<std::vector<int64_t>, bool> once_;
  LruCache<std::vector<int64_t>, Seen> seen_;
  std::vector<int64_t> key_;    // kept between calls for its capacity
  std::vector<bool> in_place_;  // by input and then output: bound by address, not staged
};

void load_tensorrt(const std::string& path) { tensorrt::load(path); }

void* Caller::capture_scratch(size_t) {
  throw Error("To run an engine inside your own graph capture, override Caller::capture_scratch.");
}

void Caller::warn(const std::string& message) {
  std::fprintf(stderr, "trtcompile: %s\n", message.c_str());
}

Engine::Engine(std::string_view plan, Workspace workspace, const Options& options) {
  cuda::OnDevice on_device(workspace.state_->context);
  cuda::OutsideCapture outside_capture;
  state_ = std::make_unique<State>(plan, workspace.state_, options);
}

Engine::~Engine() {
  State* state = state_.release();  // left alone if CUDA is gone, which TensorRT would not survive
  cuda::clean_up(state->workspace->context, [state] {
    state->workspace->fence.synchronize();
    delete state;
  });
}

int Engine::run(const Input* inputs, size_t count, Caller& caller, Stream stream, int profile) {
  profile = state_->admit(inputs, inputs, count, profile);
  state_->run({inputs, count, caller, stream, state_->plan.plan_profile(profile, inputs)});
  return profile;
}

bool Padding::replay(Engine& engine, const Input* given, size_t count, Caller& caller,
                     Stream stream, int profile) const {
  std::vector<Input> padded(given, given + count);
  for (const Grown& grown : inputs) {
    if (grown.input >= count) throw Error("The padding names an input that the call lacks.");
    padded[grown.input].shape = grown.shape;
  }
  Engine::State& state = *engine.state_;
  profile = state.admit(padded.data(), given, count, profile);
  profile = state.plan.plan_profile(profile, padded.data());
  return state.replay_padded({padded.data(), count, caller, stream, profile}, given, *this);
}

Lease Engine::take_leases(Stream stream) {
  std::lock_guard lock(state_->workspace->mutex);
  auto taken = state_->leases.extract(stream);
  return taken ? std::make_shared<std::set<Lease>>(std::move(taken.mapped())) : nullptr;
}

const EngineSpec& Engine::spec() const { return state_->plan.spec(); }

int Engine::num_optimization_profiles() const { return spec().table.num_profiles(); }

void Engine::set_active_profile(int index) {
  spec().table.check_index(index);
  state_->pin = index;
}

int Engine::active_profile_index() const {
  const int pin = state_->pin;
  return pin == kAuto ? state_->last_profile.load() : pin;
}

bool Engine::auto_select_profiles() const { return state_->pin == kAuto; }

void Engine::set_auto_select_profiles(bool enabled) {
  state_->pin = enabled ? kAuto : active_profile_index();
}

size_t Engine::replays() const { return state_->replays; }

int Engine::nvtx_verbosity() const { return state_->nvtx_verbosity; }

void Engine::set_nvtx_verbosity(int verbosity) {
  if (verbosity < 0 || verbosity > 2) {
    throw Error("The NVTX verbosity must be in 0..2, not " + std::to_string(verbosity) + ".");
  }
  state_->nvtx_verbosity = verbosity;
}

void Engine::add_kernels(std::string_view kernels) {
  std::lock_guard lock(state_->workspace->mutex);
  cuda::OnDevice on_device(state_->workspace->context);
  cuda::OutsideCapture outside_capture;
  state_->plan.engine().add_kernels(kernels);
}

std::string Engine::kernels() const {
  std::lock_guard lock(state_->workspace->mutex);
  cuda::OnDevice on_device(state_->workspace->context);
  cuda::OutsideCapture outside_capture;
  return state_->plan.engine().kernels();
}

}  // namespace trtcompile
