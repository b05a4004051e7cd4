// Times a model of one engine beside that bare engine, as `trtcompile extract` writes it. Both run
// on zeros, at the largest shapes of each profile, and replay a CUDA graph.
#include <trtcompile/model.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>

using namespace trtcompile;

struct Zeros {
  Zeros(const std::vector<InputSpec>& specs, int profile) {
    for (const auto& [name, dtype, ranges] : specs) {
      const std::string host(byte_size(ranges[profile].max, dtype), '\0');
      memory.emplace_back(host.size()).upload(host.data());
      inputs.push_back({memory.back().data(), ranges[profile].max, dtype});
    }
  }

  std::vector<DeviceBuffer> memory;
  std::vector<Input> inputs;
};

template <class Runner>
double microseconds(Runner& runner, const Zeros& zeros, Outputs& outputs, int profile) {
  static const DeviceBuffer nothing(0);
  const auto start = std::chrono::steady_clock::now();
  runner.run(zeros.inputs.data(), zeros.inputs.size(), outputs, nullptr, profile);
  nothing.download(nullptr);  // waits for the stream
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("Usage: call_cost MODEL.trtc ENGINE");
  Model model(argv[1]);
  std::ifstream file(argv[2], std::ios::binary);
  Engine engine(std::string(std::istreambuf_iterator<char>(file), {}));

  for (int profile = 0; profile < engine.num_optimization_profiles(); ++profile) {
    const Zeros for_model(model.inputs(), profile),
        for_engine(engine.spec().table.inputs(), profile);
    Outputs of_model, of_engine;
    std::vector<double> whole, bare;
    for (int call = 0; call < 500; ++call) {
      whole.push_back(microseconds(model, for_model, of_model, profile));
      bare.push_back(microseconds(engine, for_engine, of_engine, profile));
    }
    std::sort(whole.begin(), whole.end());
    std::sort(bare.begin(), bare.end());
    std::cout << "profile " << profile << ": median of the model " << whole[whole.size() / 2]
              << " us, of the bare engine " << bare[bare.size() / 2] << " us\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
