// Device memory: a buffer for programs without the CUDA SDK, and what engines share.
#pragma once

#include <memory>

#include "trtcompile/tensor.h"

namespace trtcompile {

/// Aligned device memory. Copies of a buffer refer to the same memory, and the last one frees it.
class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  explicit DeviceBuffer(size_t bytes, int device = 0);

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  size_t size() const { return size_; }

  /// These copy size() bytes after the stream's earlier work, and return when that is done.
  void upload(const void* source, Stream stream = nullptr);
  void download(void* target, Stream stream = nullptr) const;

 private:
  friend class Workspace;
  void* context_ = nullptr;
  std::shared_ptr<void> memory_;
  size_t size_ = 0;
};

/// Scratch and staging memory on one device. Engines given copies of one workspace share its
/// memory and take turns on the GPU; engines with separate workspaces can overlap.
class Workspace {
 public:
  explicit Workspace(int device = 0);

  int device() const;
  /// How much it holds, with the older buffers that CUDA graphs still use.
  size_t bytes() const;

 private:
  friend class Engine;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace trtcompile
