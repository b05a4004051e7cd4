// The ExecuTorch backend. Linking trtcompile::executorch registers it.
#pragma once

#include "trtcompile/tensor.h"

namespace trtcompile::executorch {

/// For ExecuTorch's set_option() and LoadBackendOptionsMap.
inline constexpr char kBackend[] = "TrtCompileBackend";

/// While this lives, the delegates and copies that its thread runs go on `stream`.
class OnStream {
 public:
  explicit OnStream(Stream stream);
  OnStream(const OnStream&) = delete;
  OnStream& operator=(const OnStream&) = delete;
  ~OnStream();

 private:
  Stream before_;
};

/// Gives ExecuTorch an allocator for CUDA tensors, unless another backend has. Call it before
/// loading a program that keeps tensors on the GPU.
void provide_cuda_allocator();

}  // namespace trtcompile::executorch
