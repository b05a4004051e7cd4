// CUDA memory for ExecuTorch, whose wheel for the CPU has no allocator for it.
#include <executorch/runtime/core/device_allocator.h>

#include <map>
#include <mutex>
#include <utility>

#include "../src/cuda.h"
#include "guarded.h"
#include "stream.h"
#include "trtcompile/memory.h"

namespace trtcompile::executorch {
namespace {

using et::etensor::DeviceIndex;

class Allocator final : public et::DeviceAllocator {
 public:
  et::Result<void*> allocate(size_t bytes, DeviceIndex device, size_t alignment) override {
    if (alignment > kAlignment) return et::Error::InvalidArgument;
    DeviceBuffer buffer;
    if (guarded([&] { buffer = DeviceBuffer(bytes, std::max<int>(device, 0)); }) != et::Error::Ok) {
      return et::Error::MemoryAllocationFailed;
    }
    std::lock_guard lock(mutex_);
    return buffers_.emplace(buffer.data(), buffer).first->first;
  }

  void deallocate(void* address, DeviceIndex) override {
    std::lock_guard lock(mutex_);
    buffers_.erase(address);
  }

  et::Error copy_host_to_device(void* to, const void* from, size_t bytes, DeviceIndex i) override {
    return finish(i, [&] { cuda::copy_to_device(to, from, bytes, current_stream); });
  }

  et::Error copy_device_to_host(void* to, const void* from, size_t bytes, DeviceIndex i) override {
    return finish(i, [&] { cuda::copy_to_host(to, from, bytes, current_stream); });
  }

  et::etensor::DeviceType device_type() const override { return et::etensor::DeviceType::CUDA; }

 private:
  template <class Copy>
  static et::Error finish(DeviceIndex device, Copy copy) {
    return guarded([&] {
      cuda::OnDevice on_device(cuda::primary_context(std::max<int>(device, 0)));
      copy();
      cuda::synchronize(current_stream);
    });
  }

  std::mutex mutex_;
  std::map<void*, DeviceBuffer> buffers_;
};

}  // namespace

OnStream::OnStream(Stream stream) : before_(std::exchange(current_stream, stream)) {}

OnStream::~OnStream() { current_stream = before_; }

void provide_cuda_allocator() {
  static et::DeviceAllocator* const ours = [] {
    auto* allocator = new Allocator;  // never freed, since ExecuTorch cannot forget it
    if (!et::get_device_allocator(allocator->device_type())) {
      et::register_device_allocator(allocator);
    }
    return allocator;
  }();
  static_cast<void>(ours);
}

}  // namespace trtcompile::executorch
