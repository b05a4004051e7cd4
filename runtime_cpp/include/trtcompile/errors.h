// The exceptions that the runtime throws. An engine stays usable after each of them.
#pragma once

#include <stdexcept>

namespace trtcompile {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A profile is malformed or unknown, or a shape fits none.
struct ProfileError : Error {
  using Error::Error;
};

/// TensorRT or the CUDA driver is missing, or refused a call.
struct TensorRTError : Error {
  using Error::Error;
};

/// TensorRT could not deserialize a plan.
struct PlanError : TensorRTError {
  using TensorRTError::TensorRTError;
};

}  // namespace trtcompile
