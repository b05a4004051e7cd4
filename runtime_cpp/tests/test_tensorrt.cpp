// Loads the real library, whose path is the argument, and makes the calls that need no GPU.
#include "check.h"
#include "tensorrt.h"
#include "trtcompile/engine.h"

using namespace trtcompile;

int main(int argc, char** argv) {
  for (int32_t known : {10601, 10701, 110000, 110401}) tensorrt::check_version(known);
  CHECK_THROWS(TensorRTError, "this library is 1.4.0", tensorrt::check_version(10400));
  CHECK_THROWS(TensorRTError, "this library is 1.8.0", tensorrt::check_version(10800));
  CHECK_THROWS(TensorRTError, "this library is 10.6.1", tensorrt::check_version(100601));

  CHECK_THROWS(TensorRTError, "Could not load ./missing.so", load_tensorrt("./missing.so"));
  CHECK_THROWS(TensorRTError, "has no function getInferLibVersion", load_tensorrt("libm.so.6"));
  load_tensorrt(argc > 1 ? argv[1] : kTensorRTLibrary);
  CHECK(tensorrt::release().rfind("TensorRT-RTX 1.", 0) == 0);

  // The cause comes through the logger, and each failure destroys the runtime that it created.
  CHECK_THROWS(PlanError, "TensorRT could not deserialize it: IRuntime::deserializeCudaEngine",
               tensorrt::Engine(std::string(4096, 'x'), true, ""));
  CHECK_THROWS(PlanError, "TensorRT could not deserialize it: ", tensorrt::Engine("", true, ""));

  CHECK_THROWS(TensorRTError, "driver", Workspace(1 << 20));  // no driver, or no such device
}
