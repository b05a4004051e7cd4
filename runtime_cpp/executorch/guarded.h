// Turns exceptions into ExecuTorch's errors.
#pragma once

#include <executorch/runtime/core/error.h>
#include <executorch/runtime/platform/log.h>

#include "trtcompile/errors.h"

namespace trtcompile::executorch {

namespace et = ::executorch::runtime;

/// ExecuTorch takes no exceptions. Their messages go to its log.
template <class Work>
et::Error guarded(Work work) noexcept {
  const auto logged = [](const std::exception& error, et::Error code) {
    ET_LOG(Error, "trtcompile: %s", error.what());
    return code;
  };
  try {
    work();
    return et::Error::Ok;
  } catch (const VersionError& error) {
    return logged(error, et::Error::DelegateInvalidCompatibility);
  } catch (const FileError& error) {
    return logged(error, et::Error::InvalidProgram);
  } catch (const TensorRTError& error) {
    return logged(error, et::Error::Internal);
  } catch (const Mismatch& error) {
    return logged(error, et::Error::InvalidState);
  } catch (const Error& error) {
    return logged(error, et::Error::InvalidArgument);
  } catch (const std::exception& error) {
    return logged(error, et::Error::Internal);
  }
}

}  // namespace trtcompile::executorch
