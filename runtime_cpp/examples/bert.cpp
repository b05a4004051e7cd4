// Runs a saved BERT on the token ids of one sentence, and prints each output. The inputs go by
// name, and the model pads them to its buckets.
#include <trtcompile/model.h>

#include <iomanip>
#include <iostream>

using trtcompile::DeviceBuffer;
using trtcompile::DType;

DeviceBuffer on_device(const std::vector<int64_t>& values) {
  DeviceBuffer buffer(values.size() * sizeof(int64_t));
  buffer.upload(values.data());
  return buffer;
}

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("Usage: bert MODEL.trtc TOKEN_ID...");
  trtcompile::Model model(argv[1]);
  model.warm_up();

  std::vector<int64_t> tokens;
  for (int i = 2; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));
  const DeviceBuffer ids = on_device(tokens);
  const DeviceBuffer mask = on_device(std::vector<int64_t>(tokens.size(), 1));
  const DeviceBuffer types = on_device(std::vector<int64_t>(tokens.size(), 0));
  const trtcompile::Shape shape{1, argc - 2};

  trtcompile::Outputs outputs;
  model.run({{"input_ids", {ids.data(), shape, DType::kInt64}},
             {"attention_mask", {mask.data(), shape, DType::kInt64}},
             {"token_type_ids", {types.data(), shape, DType::kInt64}}},
            outputs);

  for (const std::string& name : model.output_names()) {
    const trtcompile::Output& output = outputs[name];
    std::cout << name << " " << to_string(output.shape) << ":" << std::setprecision(9);
    if (output.dtype == DType::kFloat32) {
      for (float value : outputs.download<float>(output)) std::cout << " " << value;
    } else {
      std::cout << " " << to_string(output.dtype);
    }
    std::cout << "\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
