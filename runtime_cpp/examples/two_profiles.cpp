// Loads an engine with one float32 input and output, and runs it at the largest shape of each
// profile. For each it prints the profile that was selected, the output's shape, and its values.
#include <trtcompile/engine.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>

using trtcompile::DeviceBuffer;
using trtcompile::DType;
using trtcompile::Shape;

/// The engine asks for each output's memory once it knows the shape.
struct Result : trtcompile::Caller {
  void* output(size_t, const Shape& output_shape, DType dtype) override {
    shape = output_shape;
    buffer = DeviceBuffer(byte_size(shape, dtype));
    return buffer.data();
  }

  Shape shape;
  DeviceBuffer buffer;
};

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Could not open " + path + ".");
  return {std::istreambuf_iterator<char>(file), {}};
}

void run(trtcompile::Engine& engine, const Shape& shape) {
  std::vector<float> values(shape.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 7;
  DeviceBuffer input(byte_size(shape, DType::kFloat32));
  input.upload(values.data());

  Result result;
  for (int call = 0; call < 3; ++call) {  // the third replays a CUDA graph
    engine.run({{input.data(), shape, DType::kFloat32}}, result);
  }

  values.resize(result.shape.elements());
  result.buffer.download(values.data());
  std::cout << "profile " << engine.active_profile_index() << " " << to_string(result.shape) << ":";
  for (float value : values) std::cout << " " << std::setprecision(9) << value;
  std::cout << "\n";
}

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) throw std::runtime_error("Usage: two_profiles ENGINE [LIBTENSORRT]");
  const std::string plan = read_file(argv[1]);
  if (argc == 3) trtcompile::load_tensorrt(argv[2]);

  trtcompile::Engine engine(plan);
  const auto& [name, table, outputs] = engine.spec();
  if (table.inputs().size() != 1 || outputs.size() != 1 || outputs[0].dtype != DType::kFloat32) {
    throw std::runtime_error("This example needs an engine with one float32 input and output.");
  }
  for (const trtcompile::ShapeRange& range : table.inputs()[0].ranges) run(engine, range.max);
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
