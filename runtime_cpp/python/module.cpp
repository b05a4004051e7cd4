// trtcompile._native: the C++ runtime for torch tensors, built without torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory_resource>

#include "../src/padding.h"
#include "dlpack.h"
#include "gil.h"
#include "trtcompile/engine.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace trtcompile {
namespace {

/// What the extension uses of torch. These live as long as the process.
struct Torch {
  nb::handle tensor, parameter, is_neg;
  const dlpack::Exchange* exchange;
} torch;

void import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  torch.tensor = nb::getattr(module, "Tensor").release();
  torch.parameter = nb::getattr(module.attr("nn"), "Parameter").release();
  torch.is_neg = nb::getattr(torch.tensor, "is_neg").release();
  const nb::object capsule = torch.tensor.attr("__dlpack_c_exchange_api__");
  torch.exchange = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!torch.exchange) throw nb::python_error();
  if (torch.exchange->major != 1 || !torch.exchange->view) {
    throw Error("this torch offers no DLPack 1.x tensor views");
  }
}

std::optional<DType> dtype_of(const dlpack::View& view) {
  static constexpr std::tuple<dlpack::Kind, int, DType> kKnown[] = {
      {dlpack::kFloat, 16, DType::kFloat16},       {dlpack::kFloat, 32, DType::kFloat32},
      {dlpack::kBFloat, 16, DType::kBFloat16},     {dlpack::kInt, 64, DType::kInt64},
      {dlpack::kInt, 32, DType::kInt32},           {dlpack::kInt, 8, DType::kInt8},
      {dlpack::kUInt, 8, DType::kUInt8},           {dlpack::kBool, 8, DType::kBool},
      {dlpack::kFloat8E4M3, 8, DType::kFloat8E4M3}};
  for (const auto& [kind, bits, dtype] : kKnown) {
    if (view.kind == kind && view.bits == bits && view.lanes == 1) return dtype;
  }
  return std::nullopt;
}

bool is_contiguous(const dlpack::View& view) {
  int64_t expected = 1;
  for (int axis = view.rank - 1; view.strides && axis >= 0; --axis) {
    if (view.sizes[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.sizes[axis];
  }
  return true;
}

/// A Python value as the engine sees it, and whether TensorRT can use its memory as it is.
struct Argument {
  Input input;
  int device_type = 0, device_index = 0;
  bool dense = true;
};

/// Reads an int or a plain tensor. Subclasses may be fake or wrap another tensor, so they are not.
std::optional<Argument> read(nb::handle value) {
  if (PyLong_CheckExact(value.ptr())) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    return overflow ? std::nullopt : std::optional(Argument{Input::integer(number)});
  }
  if (!value.type().is(torch.tensor) && !value.type().is(torch.parameter)) return std::nullopt;
  dlpack::View view;
  if (torch.exchange->view(value.ptr(), &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(view);
  if (!dtype || static_cast<size_t>(view.rank) > Shape::kMaxRank) return std::nullopt;
  const Shape shape(view.sizes, view.rank);
  const uintptr_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  const bool dense =
      shape.elements() == 0 || (address && address % kAlignment == 0 && is_contiguous(view) &&
                                !torch.is_neg(value).is(Py_True));
  return Argument{{reinterpret_cast<void*>(address), shape, *dtype},
                  view.device_type,
                  view.device_index,
                  dense};
}

/// What a call needs from Python.
struct Callbacks {
  /// Functions from a shape to a new torch tensor.
  std::vector<nb::object> outputs;
  nb::object bytes;
  /// As Caller::guard_capture.
  nb::object guard_capture;
};

/// Lets torch allocate for one call. It is used without the GIL, and made and destroyed with it.
class TorchCaller : public Caller {
 public:
  explicit TorchCaller(const Callbacks& callbacks) : callbacks_(callbacks) {}

  /// Runs the engine, and returns its outputs, or None if it does not replay with this padding.
  nb::object run(Engine& engine, const std::pmr::vector<Input>& inputs, const nb::tuple& values,
                 const Padding* padding, Stream stream, int profile) {
    for (const OutputSpec& output : engine.spec().outputs) {
      outputs_.append(output.updates ? nb::handle(values[*output.updates]) : nb::handle(Py_None));
    }
    bool ran = true;
    {
      WithoutGil released;
      released_ = &released;
      if (padding) {
        ran = padding->replay(engine, inputs.data(), inputs.size(), *this, stream, profile);
      } else {
        engine.run(inputs.data(), inputs.size(), *this, stream, profile);
      }
    }
    return ran ? nb::object(outputs_) : nb::none();
  }

  void* output(size_t index, const Shape& shape, DType) override {
    return released_->with_gil([&] {
      const nb::object tensor = allocate(callbacks_.outputs[index], shape);
      outputs_[index] = tensor;
      return address_of(tensor);
    });
  }

  // Torch keeps memory that is allocated during a capture for that graph.
  void* capture_scratch(size_t bytes) override {
    return released_->with_gil([&] {
      scratch_ = allocate(callbacks_.bytes, {static_cast<int64_t>(bytes)});
      return address_of(scratch_);
    });
  }

  void guard_capture(const std::function<void()>& capture) override {
    std::exception_ptr failure;  // kept from Python, which would change its type
    released_->with_gil([&] {
      callbacks_.guard_capture(nb::cpp_function([&] {
        try {
          capture();
        } catch (...) {
          failure = std::current_exception();
        }
      }));
    });
    if (failure) std::rethrow_exception(failure);
  }

  void warn(const std::string& message) override {
    released_->with_gil([&] {
      nb::module_::import_("logging")
          .attr("getLogger")("trtcompile.runtime.executors.cpp")
          .attr("warning")(message);
    });
  }

 private:
  static nb::object allocate(nb::handle allocator, const Shape& shape) {
    const nb::object sizes = nb::steal(PyTuple_New(shape.rank()));
    if (!sizes.is_valid()) throw nb::python_error();
    for (size_t axis = 0; axis < shape.rank(); ++axis) {
      PyTuple_SetItem(sizes.ptr(), axis, nb::int_(shape[axis]).release().ptr());
    }
    return allocator(sizes);
  }

  static void* address_of(nb::handle tensor) {
    dlpack::View view;
    if (torch.exchange->view(tensor.ptr(), &view) != 0) throw nb::python_error();
    return static_cast<std::byte*>(view.data) + view.byte_offset;
  }

  const Callbacks& callbacks_;
  WithoutGil* released_ = nullptr;
  nb::list outputs_;
  nb::object scratch_;
};

class Executor {
 public:
  Executor(const nb::bytes& plan, const Workspace& workspace, const Options& options,
           Callbacks callbacks)
      : device_(workspace.device()), callbacks_(std::move(callbacks)) {
    const std::string_view bytes(plan.c_str(), plan.size());
    WithoutGil released;
    engine_.emplace(bytes, workspace, options);
  }

  ~Executor() {
    WithoutGil released;
    engine_.reset();
  }

  Engine& engine() { return *engine_; }

  /// The outputs, or None, with nothing run, if the engine cannot take the inputs as they are.
  nb::object run(nb::handle sequence, int profile, const Padding* padding) {
    const nb::tuple values(sequence);  // keeps the tensors alive while other threads run
    std::byte stack[32 * sizeof(Input)];
    std::pmr::monotonic_buffer_resource arena(stack, sizeof(stack));
    std::pmr::vector<Input> inputs(&arena);
    inputs.reserve(values.size());
    for (nb::handle value : values) {
      const std::optional<Argument> argument = read(value);
      if (!argument || !usable(*argument)) return nb::none();
      inputs.push_back(argument->input);
    }
    try {
      if (!padding) profile = engine_->spec().table.select(inputs.data(), inputs.size(), profile);
    } catch (const Error&) {
      return nb::none();
    }
    Stream stream = nullptr;
    if (torch.exchange->current_stream(dlpack::kCuda, device_, &stream) != 0) {
      throw nb::python_error();
    }
    return TorchCaller(callbacks_).run(*engine_, inputs, values, padding, stream, profile);
  }

 private:
  bool usable(const Argument& argument) const {
    return argument.input.dtype == DType::kInteger ||
           (argument.dense && argument.device_type == dlpack::kCuda &&
            argument.device_index == device_);
  }

  int device_;
  Callbacks callbacks_;
  std::optional<Engine> engine_;
};

using Sizes = std::vector<int64_t>;
using InputRow = std::tuple<std::string, int32_t, std::vector<std::pair<Sizes, Sizes>>>;
using OutputRow = std::tuple<std::string, int32_t, std::optional<size_t>>;

ProfileTable make_table(int num_profiles, const std::vector<InputRow>& rows) {
  std::vector<InputSpec> inputs;
  for (const auto& [name, dtype, ranges] : rows) {
    InputSpec& input = inputs.emplace_back(InputSpec{name, static_cast<DType>(dtype), {}});
    for (const auto& [min, max] : ranges) {
      input.ranges.push_back({Shape(min.data(), min.size()), Shape(max.data(), max.size())});
    }
  }
  return ProfileTable(num_profiles, std::move(inputs));
}

nb::object replay_padded(Executor& executor, nb::handle inputs, int profile,
                         const std::vector<std::tuple<size_t, Sizes, uint64_t>>& grown,
                         const std::vector<std::tuple<size_t, size_t, int64_t>>& cuts) {
  Padding padding;
  for (const auto& [input, sizes, bits] : grown) {
    padding.inputs.push_back({input, Shape(sizes.data(), sizes.size()), bits});
  }
  for (const auto& [output, axis, size] : cuts) padding.cuts.push_back({output, axis, size});
  return executor.run(inputs, profile, &padding);
}

/// Selects as Executor::run does, but for tensors on any device.
int select(const ProfileTable& table, const std::vector<nb::handle>& values, int pinned) {
  std::vector<Input> inputs;
  for (nb::handle value : values) {
    const std::optional<Argument> argument = read(value);
    if (!argument) throw Error("An input is neither an int nor a plain tensor of a known dtype.");
    inputs.push_back(argument->input);
  }
  return table.select(inputs.data(), inputs.size(), pinned);
}

template <class Exception>
void raise_as(nb::handle type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          PyErr_Format(static_cast<PyObject*>(python_type), "%s", error.what());
        }
      },
      type.inc_ref().ptr());
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // models often live until the interpreter ends
  import_torch();

  // Later translators are tried first.
  const nb::module_ errors = nb::module_::import_("trtcompile.errors");
  raise_as<Error>(errors.attr("TrtCompileError"));
  raise_as<ProfileError>(errors.attr("ProfileError"));
  raise_as<TensorRTError>(errors.attr("TensorRTError"));
  nb::exception<PlanError>(module, "PlanError", errors.attr("TensorRTError"));

  module.def("load_tensorrt", &load_tensorrt, "path"_a = kTensorRTLibrary);
  module.def(
      "is_bindable",
      [](nb::handle value) {
        const std::optional<Argument> argument = read(value);
        return argument && argument->dense;
      },
      "value"_a.none());

  nb::class_<ProfileTable>(module, "ProfileTable")
      .def(nb::new_(&make_table))
      .def("select", &select);

  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<int>())
      .def_prop_ro("device", &Workspace::device)
      .def_prop_ro("bytes", [](const Workspace& self) {
        WithoutGil released;
        return self.bytes();
      });

  struct Leases {
    Lease held;
  };
  nb::class_<Leases>(module, "Leases");

  nb::class_<Executor>(module, "Executor")
      .def(
          "__init__",
          [](Executor* self, const nb::bytes& plan, const Workspace& workspace,
             const std::string& name, const ProfileTable& table, const std::vector<OutputRow>& rows,
             const std::vector<std::vector<Sizes>>& fixed, size_t max_cuda_graphs,
             bool specialize_kernels, const nb::bytes& kernels, std::optional<size_t> weight_budget,
             std::vector<nb::object> new_outputs, nb::object new_bytes, nb::object guard_capture) {
            EngineSpec spec{name, table, {}};
            for (const auto& [output, dtype, updates] : rows) {
              spec.outputs.push_back({output, static_cast<DType>(dtype), updates});
            }
            Options options{std::move(spec), max_cuda_graphs, specialize_kernels,
                            std::string_view(kernels.c_str(), kernels.size())};
            options.weight_budget = weight_budget;
            for (const std::vector<Sizes>& shapes : fixed) {
              std::vector<Shape>& added = options.fixed_shapes.emplace_back();
              for (const Sizes& sizes : shapes) added.emplace_back(sizes.data(), sizes.size());
            }
            new (self)
                Executor(plan, workspace, options,
                         {std::move(new_outputs), std::move(new_bytes), std::move(guard_capture)});
          },
          "plan"_a, "workspace"_a, "name"_a, "table"_a, "outputs"_a, "fixed"_a, "max_cuda_graphs"_a,
          "specialize_kernels"_a, "kernels"_a, "weight_budget"_a.none(), "new_outputs"_a,
          "new_bytes"_a, "guard_capture"_a)
      .def("run", [](Executor& self, nb::handle inputs,
                     int profile) { return self.run(inputs, profile, nullptr); })
      .def("replay_padded", &replay_padded)
      .def("take_leases",
           [](Executor& self, uintptr_t stream) {
             WithoutGil released;
             return Leases{self.engine().take_leases(reinterpret_cast<Stream>(stream))};
           })
      .def("add_kernels",
           [](Executor& self, const nb::bytes& kernels) {
             const std::string_view bytes(kernels.c_str(), kernels.size());
             WithoutGil released;
             self.engine().add_kernels(bytes);
           })
      .def("kernels",
           [](Executor& self) {
             const std::string kernels = [&] {
               WithoutGil released;
               return self.engine().kernels();
             }();
             return nb::bytes(kernels.data(), kernels.size());
           })
      .def_prop_ro("last_profile",
                   [](Executor& self) { return self.engine().active_profile_index(); })
      .def_prop_ro("replays", [](Executor& self) { return self.engine().replays(); })
      .def_prop_rw(
          "nvtx_verbosity", [](Executor& self) { return self.engine().nvtx_verbosity(); },
          [](Executor& self, int verbosity) { self.engine().set_nvtx_verbosity(verbosity); });
}

}  // namespace
}  // namespace trtcompile

NB_MODULE(_native, module) { trtcompile::define(module); }
