// The few CUDA driver objects that the runtime needs, each freed with its owner.
#pragma once

#include <functional>
#include <memory>

#include "trtcompile/tensor.h"

namespace trtcompile::cuda {

using Context = void*;
using Handle = std::shared_ptr<void>;

/// The context that the CUDA runtime, and so torch, uses on this device. Loads the driver.
Context primary_context(int device);

/// Makes a context current in a scope, also on a thread that has not used CUDA yet.
class OnDevice {
 public:
  explicit OnDevice(Context context);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  bool pushed_ = false;
};

/// Lets this thread allocate, free and wait in a scope without spoiling anyone's graph capture.
class OutsideCapture {
 public:
  OutsideCapture();
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture();

 private:
  int mode_;
};

/// Runs `release` with the context current, unless the driver is gone (at exit, or after a fork).
void clean_up(Context context, const std::function<void()>& release) noexcept;

// All that follows needs the context to be current.

bool is_default(Stream stream);
bool is_capturing(Stream stream);
/// Whether the stream is confined to some of the GPU's SMs, which a graph launch escapes.
bool is_green(Stream stream);
void synchronize(Stream stream);

void copy(void* target, const void* source, size_t bytes, Stream stream);
void copy_to_device(void* target, const void* source, size_t bytes, Stream stream);
void copy_to_host(void* target, const void* source, size_t bytes, Stream stream);
/// Copies `rows` runs of `width` bytes. A pitch is the distance between two, in bytes.
void copy_rows(void* target, size_t target_pitch, const void* source, size_t source_pitch,
               size_t width, size_t rows, Stream stream);
/// Sets `count` elements of 1, 2, 4 or 8 bytes to the low bytes of `bits`.
void fill(void* target, uint64_t bits, size_t element_size, size_t count, Stream stream);
/// Unlike a kernel, this lets nothing overlap the work that is before it on the stream.
void clear_word(void* target, Stream stream);

/// Device memory. The driver frees it only after the work that is in flight.
Handle allocate(Context context, size_t bytes);
Handle create_stream(Context context);

/// Orders work on one stream after the work marked on another, without blocking the host.
class Fence {
 public:
  explicit Fence(Context context);
  void mark(Stream stream);
  void wait(Stream stream);
  /// Blocks the host until the marked work is done. Any thread may call this at any time.
  void synchronize() const;

 private:
  Handle event_;
  Stream marked_ = nullptr;
};

/// The work that `enqueue` puts on a stream, recorded to be launched on any other.
class Graph {
 public:
  Graph(Context context, Stream stream, const std::function<void()>& enqueue);
  void launch(Stream stream) const;

 private:
  Handle executable_;
};

}  // namespace trtcompile::cuda
