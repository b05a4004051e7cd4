// Does to an ExecuTorch Module what tests/integrations/test_executorch.py asks for.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>

#include "cuda.h"
#include "trtcompile/executorch.h"
#include "wire.h"

namespace et = executorch::runtime;
using executorch::aten::Device;
using executorch::aten::DeviceType;
using executorch::aten::ScalarType;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using trtcompile::DType;
using trtcompile::executorch::kBackend;

namespace {

const Wire wire{stdin, stdout};

void must(et::Error status) {
  if (status != et::Error::Ok) throw std::runtime_error(et::to_string(status));
}

/// An int stands for itself, a bool tensor for a bool, and any other for a string.
std::vector<et::BackendOption> as_options(const Named& given) {
  std::vector<et::BackendOption> options;
  for (const auto& [name, x] : given) {
    et::BackendOption& option = options.emplace_back();
    name.copy(option.key, sizeof option.key - 1);
    if (x.dtype == DType::kInteger) {
      option.value = static_cast<int>(x.shape[0]);
    } else if (x.dtype == DType::kBool) {
      option.value = x.bytes[0] != 0;
    } else {
      auto& text = option.value.emplace<2>();
      x.bytes.copy(text.data(), text.size() - 1);
    }
  }
  return options;
}

struct Session {
  std::unique_ptr<Module> module;

  /// `paths` is that of the .pte file, and on a second line that of the .ptd file.
  void open(const std::string& paths, std::vector<et::BackendOption> options) {
    const size_t end = paths.find('\n');
    module = end == paths.npos
                 ? std::make_unique<Module>(paths)
                 : std::make_unique<Module>(paths.substr(0, end), paths.substr(end + 1));
    et::LoadBackendOptionsMap by_backend;
    must(by_backend.set_options(kBackend, {options.data(), options.size()}));
    must(module->load(by_backend));
    must(module->load_forward());
  }

  /// On the GPU, it also runs on a stream of its own. Outputs are named by where they were.
  Named run(bool on_gpu, Named given) {
    const trtcompile::cuda::Context context = trtcompile::cuda::primary_context(0);
    trtcompile::cuda::OnDevice on_device(context);
    const auto stream = on_gpu ? trtcompile::cuda::create_stream(context) : nullptr;
    const trtcompile::executorch::OnStream on_stream(stream.get());
    std::vector<TensorPtr> tensors;
    std::vector<et::EValue> inputs;
    for (auto& [name, x] : given) {
      const ScalarType type = x.dtype == DType::kInt64 ? ScalarType::Long : ScalarType::Float;
      TensorPtr tensor =
          executorch::extension::from_blob(x.bytes.data(), {x.shape.begin(), x.shape.end()}, type);
      if (on_gpu)
        tensor = executorch::extension::clone_tensor_ptr_to(tensor, Device(DeviceType::CUDA));
      inputs.emplace_back(*tensors.emplace_back(tensor));
    }
    const auto results = module->forward(inputs);
    must(results.error());
    Named reply;
    for (const et::EValue& value : *results) {
      TensorPtr x = executorch::extension::make_tensor_ptr(value.toTensor());
      const bool is_cpu = x->device().is_cpu();
      if (!is_cpu) x = executorch::extension::clone_tensor_ptr_to(x, Device(DeviceType::CPU));
      const std::vector<int64_t> sizes(x->sizes().begin(), x->sizes().end());
      const DType dtype = x->scalar_type() == ScalarType::Long ? DType::kInt64 : DType::kFloat32;
      reply.push_back(
          {(is_cpu ? "host" : "gpu") + std::to_string(reply.size()),
           {dtype, {sizes.data(), sizes.size()}, {x->const_data_ptr<char>(), x->nbytes()}}});
    }
    return reply;
  }

  Named answer(const std::string& command, const std::string& word, const Named& given) {
    if (command == "run") return run(word == "gpu", given);
    std::vector<et::BackendOption> options = as_options(given);
    command == "open" ? open(word, options)
                      : must(et::set_option(kBackend, {options.data(), options.size()}));
    return {};
  }
};

}  // namespace

int main() {
  trtcompile::executorch::provide_cuda_allocator();
  for (Session session; wire.has_more();) {
    try {
      answer_next(wire, session);
    } catch (const std::runtime_error& error) {
      wire << std::string(error.what());
    }
  }
}
