// A spec is matched to a plan's bindings by name, and refused if it belongs to another plan.
#include "check.h"
#include "plan.h"

using namespace trtcompile;

int main() {
  const std::vector<tensorrt::Binding> bindings = {{"y", DType::kFloat16, false, false},
                                                   {"n", DType::kInt64, true, true},
                                                   {"x", DType::kFloat16, true, false}};
  const InputSpec x{"x", DType::kFloat16, {{{1}, {4}}}}, n{"n", DType::kInteger, {{{1}, {4}}}};
  const OutputSpec y{"y", DType::kFloat16, 0};
  const auto match = [&](std::vector<InputSpec> inputs, std::vector<OutputSpec> outputs) {
    return match_bindings({"engine_0", ProfileTable(1, inputs), outputs}, bindings);
  };

  const auto matched = match({x, n}, {y});
  CHECK(matched.size() == 3 && matched[0].name == "x" && matched[2].name == "y");
  CHECK(matched[1].on_host);

  CHECK_THROWS(TensorRTError, "has 3 inputs and outputs, not 2", match({x}, {y}));
  CHECK_THROWS(TensorRTError, "no float16 output 'x'", match({x, n}, {{"x", x.dtype, {}}}));
  CHECK_THROWS(TensorRTError, "no bool output 'y'", match({x, n}, {{"y", DType::kBool, {}}}));
  CHECK_THROWS(TensorRTError, "no int64 input 'n' on the GPU",
               match({x, {"n", DType::kInt64, n.ranges}}, {y}));
  CHECK_THROWS(TensorRTError, "no input 2 for 'y'", match({x, n}, {{"y", y.dtype, 2}}));
  CHECK_THROWS(TensorRTError, "no input 1 for 'y'", match({x, n}, {{"y", y.dtype, 1}}));

  CHECK(aligned(0) == 0 && aligned(1) == 256 && aligned(256) == 256 && aligned(257) == 512);
}
