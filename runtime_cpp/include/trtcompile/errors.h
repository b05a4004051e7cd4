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

/// A saved model is unreadable, damaged, or no file of trtcompile's.
struct FileError : Error {
  using Error::Error;
};

/// A saved model is of a newer format, or was built by another version of TensorRT.
struct VersionError : FileError {
  using FileError::FileError;
};

/// A saved model has ops that only PyTorch can run.
struct UnsupportedModel : Error {
  using Error::Error;
};

/// An engine does not give the results that were saved with it.
struct Mismatch : Error {
  using Error::Error;
};

}  // namespace trtcompile
