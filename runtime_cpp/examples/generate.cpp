// Greedy generation from a saved StaticCacheLM, which holds its own KV cache. It takes the token
// ids of a prompt, and prints those that follow.
#include <trtcompile/model.h>

#include <iostream>

using trtcompile::DType;
using trtcompile::Input;

/// Floats of any width order like their bits, read as a sign and a magnitude.
template <class Bits>
int64_t argmax(const std::vector<Bits>& floats) {
  const auto rank = [](Bits bits) {
    const int64_t sign = int64_t{1} << (8 * sizeof bits - 1);
    return bits & sign ? sign - bits : bits;
  };
  const auto is_less = [&](Bits a, Bits b) { return rank(a) < rank(b); };
  return std::max_element(floats.begin(), floats.end(), is_less) - floats.begin();
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("Usage: generate MODEL.trtc COUNT TOKEN_ID...");
  const int64_t count = std::stoll(argv[2]);
  std::vector<int64_t> tokens;
  for (int i = 3; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));

  trtcompile::Model model(argv[1]);
  const auto cache = model.buffers();  // each is [batch, heads, slots, head size]
  if (cache.empty()) throw std::runtime_error("The model has no KV cache.");
  // The engine gives no error for a write past the end.
  if (const int64_t slots = cache[0].value.shape[2]; count > slots - (argc - 3)) {
    throw std::runtime_error("The cache has only " + std::to_string(slots) + " slots.");
  }
  model.warm_up();

  trtcompile::Outputs outputs;
  trtcompile::DeviceBuffer ids;
  for (int64_t step = 0, start = 0; step < count; ++step) {
    const auto length = static_cast<int64_t>(tokens.size());
    const size_t bytes = tokens.size() * sizeof(int64_t);
    if (ids.size() != bytes) ids = trtcompile::DeviceBuffer(bytes);
    ids.upload(tokens.data());
    // The prompt selects the profile for prefill, and a single token that for decoding.
    model.run(
        {{"input_ids", {ids.data(), {1, length}, DType::kInt64}}, {"start", Input::integer(start)}},
        outputs);
    const trtcompile::Output& logits = outputs[0];
    tokens = {logits.dtype == DType::kFloat32 ? argmax(outputs.download<uint32_t>(logits))
                                              : argmax(outputs.download<uint16_t>(logits))};
    start += length;
    std::cout << tokens[0] << (step + 1 < count ? " " : "\n") << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
