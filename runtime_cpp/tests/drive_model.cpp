// Does to a Model what tests/runtime/test_cpp_model.py asks for on standard input.
#include <cxxabi.h>

#include "cuda.h"
#include "host_device.h"
#include "trtcompile/model.h"
#include "wire.h"

using namespace trtcompile;

namespace {

const Wire wire{stdin, stdout};

HostTensor text_of(const std::string& text) { return {DType::kInteger, {}, text}; }

struct CapturingOutputs : Outputs {
  void* capture_scratch(size_t bytes) override { return scratch.emplace_back(bytes).data(); }
  std::vector<DeviceBuffer> scratch;
};

struct Session {
  std::optional<Model> model;
  CapturingOutputs outputs;
  Stream stream = nullptr;

  HostTensor fetched(const Input& x) {
    std::string bytes(byte_size(x.shape, x.dtype), '\0');
    cuda::OnDevice on_device(cuda::primary_context(0));
    cuda::copy_to_host(bytes.data(), x.data, bytes.size(), nullptr);
    cuda::synchronize(nullptr);
    return {x.dtype, x.shape, bytes};
  }

  /// An input named "x+" is x at an address that is not aligned, and "x<y" is the latest output y.
  Named run(const std::string& profile, const Named& given) {
    std::vector<DeviceBuffer> memory;
    std::vector<NamedInput> inputs;
    for (const auto& [label, x] : given) {
      const size_t end = label.find_first_of("+<"), offset = label.back() == '+' ? 8 : 0;
      memory.emplace_back(offset + x.bytes.size())
          .upload((std::string(offset, 0) + x.bytes).data());
      Input input{memory.back().data() + offset, x.shape, x.dtype};
      if (end != label.npos && label[end] == '<') input = outputs[label.substr(end + 1)];
      inputs.push_back({std::string_view(label).substr(0, end), input});
    }
    const int used = model->run(inputs, outputs, stream,
                                profile.empty() ? kAuto : model->profile_index(profile));
    Named reply{{"profile", text_of(std::to_string(used))}};
    for (size_t index = 0; index < outputs.size(); ++index) {
      const Output& x = outputs[index];
      HostTensor value = text_of(x.number ? std::to_string(*x.number) : "None");
      if (x.dtype != DType::kInteger) {
        value = {x.dtype, x.shape, std::string(byte_size(x.shape, x.dtype), '\0')};
        outputs.download(x, value.bytes.data(), value.bytes.size());
      }
      reply.emplace_back(model->output_names()[index], value);
    }
    for (const auto& [name, x] : inputs) {
      if (x.dtype != DType::kInteger) reply.emplace_back("input " + std::string(name), fetched(x));
    }
    return reply;
  }

  Named answer(const std::string& command, const std::string& word, const Named& given) {
    Named reply;
    if (command == "open") {
      model = Model(word);
    } else if (command == "open_with_budget") {
      ModelOptions options;
      options.weight_budget = given.at(0).second.shape[0];
      model = Model(word, options);
    } else if (command == "open_bytes") {
      model = Model::from_bytes(word);
    } else if (command == "run") {
      reply = run(word, given);
    } else if (command == "warm_up") {
      std::vector<std::vector<Shape>> calls(!given.empty());
      for (const auto& input : given) calls[0].push_back(input.second.shape);
      model->warm_up(calls);
    } else if (command == "check") {
      reply.emplace_back("count", text_of(std::to_string(model->check())));
    } else if (command == "replays") {
      reply.emplace_back("count", text_of(std::to_string(model->replays())));
    } else if (command == "pretend_to_capture") {  // only on the host
      stream = host_device::kCapturing;
      reply.emplace_back("scratch", text_of(std::to_string(outputs.scratch.size())));
    } else if (command == "pin") {
      model->set_active_profile(word.empty() ? kAuto : model->profile_index(word));
    } else if (command == "reset") {
      model->reset_buffers();
    } else if (command == "buffers") {
      for (const auto& [name, x] : model->buffers()) reply.emplace_back(name, fetched(x));
    } else {
      std::abort();
    }
    return reply;
  }
};

}  // namespace

// Any exception that is no Error ends the program, and so fails the test.
int main() {
  for (Session session; wire.has_more();) {
    try {
      answer_next(wire, session);
    } catch (const Error& error) {
      char* type = abi::__cxa_demangle(typeid(error).name(), nullptr, nullptr, nullptr);
      wire << std::string(type) + ": " + error.what();
      std::free(type);
    }
  }
}
