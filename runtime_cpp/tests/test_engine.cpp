// When an engine enqueues, captures and replays, and what it binds each time.
#include <numeric>
#include <thread>

#include "check.h"
#include "host_device.h"
#include "padding.h"
#include "plan.h"
#include "staging.h"
#include "trtcompile/engine.h"

using namespace trtcompile;
using namespace host_device;

namespace {

float* floats(const DeviceBuffer& buffer) { return reinterpret_cast<float*>(buffer.data()); }

struct Client : Caller {
  explicit Client(Engine& engine) : engine(engine) { *floats(count) = 0; }

  void* output(size_t index, const Shape& shape, DType dtype) override {
    CHECK(index == 0);
    y = DeviceBuffer(byte_size(shape, dtype));
    return y.size() ? y.data() : nullptr;
  }
  void* capture_scratch(size_t bytes) override { return (scratch = DeviceBuffer(bytes)).data(); }
  void warn(const std::string& message) override { warnings += message; }

  /// Runs on new values and checks the results.
  int run(int64_t size, int64_t n = 2, Stream stream = kSide, int profile = kAuto) {
    const DeviceBuffer x(size * sizeof(float));
    const float before = *floats(count);
    std::iota(floats(x), floats(x) + size, before);
    const int used =
        engine.run({{size ? x.data() : nullptr, {size}}, Input::integer(n), {count.data(), {1}}},
                   *this, stream, profile);
    CHECK(y.size() == x.size() && *floats(count) == before + 1);
    for (int64_t i = 0; i < size; ++i) CHECK(floats(y)[i] == floats(x)[i] * n);
    return used;
  }

  std::string trace(int64_t size, int64_t n = 2, Stream stream = kSide) {
    take_trace();
    run(size, n, stream);
    return take_trace();
  }

  void warm_up(int64_t size, int64_t n = 2) {
    for (int call = 0; call < 2; ++call) run(size, n);
  }

  Engine& engine;
  DeviceBuffer y, scratch, count{sizeof(float)};
  std::string warnings;
};

Options with_graphs(size_t count) {
  Options options;
  options.max_cuda_graphs = count;
  return options;
}

void a_repeated_shape_is_replayed() {
  Engine engine("");
  Client client(engine);
  CHECK(client.trace(3) == "wait context0 enqueue");
  CHECK(client.trace(3) == "enqueue capture");
  CHECK(client.trace(3) == "launch");
  CHECK(client.trace(3, 5) == "enqueue");       // an integer is part of the shape
  CHECK(Client(engine).trace(3) == "enqueue");  // and so is the address of an in-place input
  CHECK(client.trace(64) == "context1 enqueue");
  client.warm_up(64);
  client.warm_up(0);
  for (int size : {3, 64, 0, 3}) CHECK(client.trace(size) == "launch");
}

void a_capture_that_the_caller_declines_is_offered_again() {
  struct Wary : Client {
    using Client::Client;
    void guard_capture(const std::function<void()>& capture) override {
      if (allows) capture();
    }
    bool allows = false;
  };
  Engine engine("");
  Wary client(engine);
  client.warm_up(3);
  CHECK(client.trace(3) == "enqueue");
  client.allows = true;
  CHECK(client.trace(3) == "enqueue capture");
  CHECK(client.trace(3) == "launch");
}

void a_replay_pads_and_cuts() {
  Engine engine("");
  Client client(engine);
  const DeviceBuffer x(2 * sizeof(float));
  floats(x)[0] = 5, floats(x)[1] = 6;
  const Input inputs[] = {{x.data(), {2}}, Input::integer(2), {client.count.data(), {1}}};
  Padding padding{{{0, {4}, 0x3f800000}}, {{0, 0, 3}}};  // with 1.0f, of which one is kept
  const auto replays = [&] { return padding.replay(engine, inputs, 3, client, kSide); };
  for (int call = 0; call < 2; ++call) {
    take_trace();
    CHECK(!replays() && take_trace().empty());
    client.run(4);
  }
  take_trace();
  CHECK(replays() && take_trace() == "launch" && client.y.size() == 3 * sizeof(float));
  CHECK(floats(client.y)[0] == 10 && floats(client.y)[1] == 12 && floats(client.y)[2] == 2);
  padding.cuts = {{1, 0, 1}};  // an output that is updated in place
  CHECK(!replays());
  CHECK(client.trace(4) == "launch");
}

void a_part_of_staged_memory_takes_one_copy() {
  const Shape whole{2, 3, 4};
  const DeviceBuffer memory(24 * sizeof(int64_t)), given(memory.size()), back(memory.size());
  const auto numbers = [](const DeviceBuffer& x) { return reinterpret_cast<int64_t*>(x.data()); };
  std::iota(numbers(given), numbers(given) + 24, 0);
  for (int64_t code = 0; code < 3 * 4 * 5; ++code) {
    const Shape part{code / 20, code / 5 % 4, code % 5};
    Staged staged(0, {memory.data(), whole, DType::kInt64});
    const bool is_rows = part[0] < 2 || part[1] == 3 || part[2] == 4;
    CHECK(staged.narrow(part) == is_rows);
    if (!is_rows) continue;
    staged.fill = -7;
    staged.write(given.data(), kSide);
    int64_t next = 0;
    for (int64_t i = 0; i < 24; ++i) {
      const bool is_given = i / 12 < part[0] && i / 4 % 3 < part[1] && i % 4 < part[2];
      CHECK(numbers(memory)[i] == (is_given ? next++ : -7));
    }
    std::fill_n(numbers(back), 24, -1);
    staged.read(back.data(), kSide);
    for (int64_t i = 0; i < 24; ++i) CHECK(numbers(back)[i] == (i < next ? i : -1));
  }
}

void graphs_are_bounded() {
  Engine engine("", Workspace(), with_graphs(2)), plain("", Workspace(), with_graphs(0));
  Client client(engine), plain_client(plain);
  for (int size : {1, 2, 1, 3}) client.warm_up(size);
  CHECK(client.trace(1) == "launch" && client.trace(2) == "enqueue");
  plain_client.warm_up(1);
  CHECK(plain_client.trace(1) == "enqueue");
}

void a_shape_seen_once_evicts_no_graph() {
  Engine engine("", Workspace(), with_graphs(2));
  Client client(engine);
  for (int size : {1, 2}) client.warm_up(size);
  for (int size = 3; size < 64; ++size) client.run(size);
  CHECK(client.trace(1) == "launch" && client.trace(2) == "launch" && engine.replays() == 2);
}

void a_fixed_profile_serves_its_shape_and_is_not_counted() {
  num_profiles = 3;
  CHECK(Engine("").num_optimization_profiles() == 3);  // a plan from elsewhere
  network_name = "trtcompile: 2 declared profiles";
  Engine engine("");
  Client client(engine);
  CHECK(engine.num_optimization_profiles() == 2);
  CHECK(client.trace(3) == "wait context2 enqueue" && engine.active_profile_index() == 0);
  CHECK(client.trace(3, 5) == "context0 enqueue");
  CHECK(client.run(3, 2, kSide, 1) == 1 && client.trace(3) == "launch");
  CHECK_THROWS(ProfileError, "There is no profile 2", engine.set_active_profile(2));

  Options options;
  options.spec = engine.spec();
  options.fixed_shapes = {{{3}, {2}, {1}}};
  num_profiles = 2;
  network_name = "";
  CHECK_THROWS(TensorRTError, "has 2 profiles, not 3", Engine("", Workspace(), options));
}

void scratch_is_sized_for_the_profile() {
  Engine engine("");
  Client client(engine);
  client.run(3, 2, kCapturing);
  CHECK(client.scratch.size() < 10000);
  client.run(30, 2, kCapturing);
  CHECK(client.scratch.size() > 100000);

  const Workspace workspace;
  Engine other("", workspace);
  Client caller(other);
  caller.warm_up(3);
  const size_t small = workspace.bytes();
  caller.run(30);  // the graph of 3 keeps its own scratch
  CHECK(small > 1000 && small < 10000 && workspace.bytes() > small + 100000);
}

void a_replaced_context_is_freed_once_no_graph_needs_it() {
  Engine engine("", Workspace(), with_graphs(2));
  Client client(engine);
  int calls = 0;
  const auto change_shapes = [&](const auto& between) {
    for (int change = 0; change < 2 * kMaxShapeChanges; ++change) {
      client.run(10 + calls++ % 3);  // too far apart to be remembered
      between();
    }
  };
  client.warm_up(5);
  change_shapes([&] { CHECK(client.trace(5) == "launch"); });
  CHECK(live_contexts == 2);
  for (int size : {6, 7}) client.warm_up(size);  // which evict the graph of 5
  for (int size : {1, 2}) client.warm_up(size);  // and then each other's, from another context
  change_shapes([] {});
  CHECK(live_contexts == 2);  // one for each profile

  client.run(5, 2, kCapturing);
  change_shapes([] {});
  Lease lease = engine.take_leases(kCapturing);
  change_shapes([] {});
  CHECK(live_contexts == 3);
  lease.reset();
  change_shapes([] {});
  CHECK(live_contexts == 2);
}

void one_shape_replaces_no_context() {
  Engine engine("", Workspace(), with_graphs(0));
  Client client(engine);
  client.run(3);
  for (int call = 0; call <= kMaxShapeChanges; ++call) CHECK(client.trace(3) == "enqueue");
}

void a_failed_capture_is_reported_once() {
  Engine engine("");
  Client client(engine);
  refuse_captures = true;
  client.warm_up(3);
  CHECK(client.trace(3) == "enqueue");
  refuse_captures = false;
  CHECK(client.warnings == "the engine runs this shape without a CUDA graph: Refused.");
}

void a_plan_with_a_shape_tensor_is_never_captured() {
  shape_tensors = true;
  Engine engine("");
  shape_tensors = false;
  Client client(engine);
  client.warm_up(3, 4);
  CHECK(client.trace(3, 4) == "enqueue" && client.trace(3, 5) == "enqueue");
  CHECK_THROWS(TensorRTError, "takes a shape tensor", client.run(3, 4, kCapturing));
}

void streamed_weights_are_never_captured() {
  Options options;
  options.weight_budget = host_device::kWeightBytes;
  Engine resident("", Workspace(), options);
  --*options.weight_budget;
  Engine streaming("", Workspace(), options);
  Client whole(resident), client(streaming);
  whole.warm_up(3);
  CHECK(whole.trace(3) == "launch");
  client.warm_up(3);
  CHECK(client.trace(3) == "enqueue");
  CHECK_THROWS(TensorRTError, "cannot stream weights", client.run(3, 2, kCapturing));
}

void streams_take_turns() {
  const Workspace shared;
  Engine engine("", shared), other("", shared);
  Client client(engine);
  client.warm_up(3);
  CHECK(client.trace(3, 2, kGreen) == "wait enqueue");
  CHECK(client.trace(3, 2, nullptr) == "wait launch");
  CHECK(client.trace(4, 2, nullptr) == "wait enqueue wait");  // the detour
  CHECK(client.scratch.size() == 0);
  CHECK(client.trace(3, 2, kCapturing) == "enqueue" && client.scratch.size() > 0);
  Client(other).run(3, 2, kGreen);
  CHECK(client.trace(3) == "wait launch");
}

void inputs_bind_by_name() {
  Engine engine("");
  Client client(engine);
  const DeviceBuffer memory(sizeof(float));
  *floats(memory) = 3;
  const NamedInput x{"x", {memory.data(), {1}}}, n{"size:0", Input::integer(5)};
  const NamedInput count{"count", {client.count.data(), {1}}};
  engine.run_named({count, n, x}, client);
  CHECK(*floats(client.y) == 15 && *floats(client.count) == 1);
  CHECK_THROWS(Error, "lacks input 'x'", engine.run_named({count, n}, client));
  CHECK_THROWS(Error, "repeats input 'x'", engine.run_named({count, n, x, x}, client));
  CHECK_THROWS(Error, "unknown input 'z'. The inputs are (x, size:0, count)",
               engine.run_named({{"z", x.value}}, client));
}

void pins() {
  Engine engine("");
  Client client(engine);
  CHECK(engine.num_optimization_profiles() == 2 && engine.auto_select_profiles());
  CHECK(client.run(3) == 0 && client.run(5) == 1 && engine.active_profile_index() == 1);
  engine.set_auto_select_profiles(false);
  CHECK(client.run(3) == 1 && client.run(3, 2, kSide, 0) == 0);
  engine.set_active_profile(0);
  CHECK_THROWS(ProfileError, "outside the pinned profile 0", client.run(5));
  CHECK_THROWS(ProfileError, "There is no profile -1", engine.set_active_profile(kAuto));
  CHECK(!engine.auto_select_profiles() && engine.active_profile_index() == 0);
  engine.set_auto_select_profiles(true);
  CHECK(client.run(5) == 1);
}

void declared_ranges_replace_those_of_the_plan() {
  const EngineSpec own = Engine("").spec();
  CHECK(own.table.inputs()[1].dtype == DType::kInteger && own.outputs[1].updates == 2u);
  std::vector<InputSpec> inputs = own.table.inputs();
  inputs[0].ranges[0].max = {1};
  Options options;
  options.spec = {"narrow", ProfileTable(2, inputs), own.outputs};
  Engine engine("", Workspace(), options);
  CHECK(Client(engine).run(3) == 1);
}

void bad_memory_is_refused() {
  struct Misaligned : Caller {
    void* output(size_t, const Shape&, DType) override { return buffer.data() + 4; }
    DeviceBuffer buffer{64};
  } caller;
  Engine engine("");
  std::byte* good = caller.buffer.data();
  const auto run = [&](void* x, Stream stream) {
    engine.run({{x, {2}}, Input::integer(1), {good, {1}}}, caller, stream);
  };
  CHECK_THROWS(Error, "input 'x' needs device memory", run(nullptr, kSide));
  CHECK_THROWS(Error, "input 'x' needs device memory", run(good + 4, kSide));
  CHECK_THROWS(Error, "output 'y' needs device memory", run(good, kSide));
  CHECK_THROWS(Error, "override Caller::capture_scratch", run(good, kCapturing));
  CHECK_THROWS(Error, "in 0..2", engine.set_nvtx_verbosity(3));
  CHECK(Client(engine).run(2) == 0);
}

void threads_share_an_engine() {
  Engine engine("", Workspace(), with_graphs(4));
  std::vector<std::thread> threads;
  for (int index = 0; index < 8; ++index) {
    threads.emplace_back([&engine, index] {
      Client client(engine);
      for (int call = 0; call < 500; ++call) CHECK(client.run(1 + index) == (index >= 4));
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main() {
  a_repeated_shape_is_replayed();
  a_replay_pads_and_cuts();
  a_part_of_staged_memory_takes_one_copy();
  graphs_are_bounded();
  a_shape_seen_once_evicts_no_graph();
  a_fixed_profile_serves_its_shape_and_is_not_counted();
  scratch_is_sized_for_the_profile();
  a_capture_that_the_caller_declines_is_offered_again();
  a_replaced_context_is_freed_once_no_graph_needs_it();
  one_shape_replaces_no_context();
  a_failed_capture_is_reported_once();
  a_plan_with_a_shape_tensor_is_never_captured();
  streamed_weights_are_never_captured();
  streams_take_turns();
  pins();
  inputs_bind_by_name();
  declared_ranges_replace_those_of_the_plan();
  bad_memory_is_refused();
  threads_share_an_engine();
}
