// Device buffers and workspaces.
#include "workspace.h"

namespace trtcompile {

DeviceBuffer::DeviceBuffer(size_t bytes, int device)
    : context_(cuda::primary_context(device)), size_(bytes) {
  cuda::OnDevice on_device(context_);
  memory_ = cuda::allocate(context_, bytes);
}

void DeviceBuffer::upload(const void* source, Stream stream) {
  if (!memory_) return;
  cuda::OnDevice on_device(context_);
  cuda::copy_to_device(data(), source, size_, stream);
  cuda::synchronize(stream);
}

void DeviceBuffer::download(void* target, Stream stream) const {
  if (!memory_) return;
  cuda::OnDevice on_device(context_);
  cuda::copy_to_host(target, data(), size_, stream);
  cuda::synchronize(stream);
}

Workspace::Workspace(int device) {
  const cuda::Context context = cuda::primary_context(device);
  cuda::OnDevice on_device(context);
  state_ = std::make_shared<State>(device, context);
}

int Workspace::device() const { return state_->device; }

size_t Workspace::bytes() const {
  std::lock_guard lock(state_->mutex);
  size_t total = 0;
  for (const auto& [memory, size] : state_->made) total += memory.expired() ? 0 : size;
  return total;
}

DeviceBuffer Workspace::State::allocate(size_t bytes) {
  DeviceBuffer buffer(bytes, device);
  made.emplace_back(buffer.memory_, bytes);
  return buffer;
}

DeviceBuffer Workspace::State::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_ = allocate(bytes);
  return scratch_;
}

DeviceBuffer Workspace::State::staging(size_t bytes) {
  if (staging_.size() < bytes) {
    size_t rounded = kAlignment;
    while (rounded < bytes) rounded *= 2;
    staging_ = allocate(rounded);
  }
  return staging_;
}

}  // namespace trtcompile
