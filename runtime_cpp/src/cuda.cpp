// Calls into the CUDA driver, which is loaded on first use.
#include "cuda.h"

#include "shared_library.h"

namespace trtcompile::cuda {
namespace {

constexpr unsigned kStreamNonBlocking = 1, kEventWithoutTiming = 2;
constexpr int kCaptureRelaxed = 2, kInvalidValue = 1;
constexpr uintptr_t kPerThreadStream = 2;  // 0 and 1 both name the legacy default stream

const SharedLibrary& library() {
  static const auto* loaded =
      new SharedLibrary("libcuda.so.1", "Install an NVIDIA driver for CUDA 12.4 or later.");
  return *loaded;
}

[[noreturn]] void fail(const char* function, int status) {
  const char* name = nullptr;
  library().function<int(int, const char**)>("cuGetErrorName")(status, &name);
  throw TensorRTError("The CUDA driver reported " +
                      (name ? name : "error " + std::to_string(status)) + " in " + function + ".");
}

/// A driver function. Calling it checks its status.
template <class... Arguments>
struct Function {
  explicit Function(const char* symbol)
      : name(symbol), unchecked(library().function<int(Arguments...)>(symbol)) {}

  void operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...)) fail(name, status);
  }

  const char* name;
  int (*unchecked)(Arguments...);
};

/// CUDA_MEMCPY2D, between two places on the device.
struct RowCopy {
  struct Side {
    Side(const void* address, size_t pitch) : device(address), pitch(pitch) {}
    size_t x = 0, y = 0;
    int memory_type = 2;
    const void *host = nullptr, *device, *array = nullptr;
    size_t pitch;
  } source, target;
  size_t width, rows;
};
static_assert(sizeof(RowCopy) == 128);

// Handles and device addresses are all pointer-sized, and enums are ints.
struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<Context*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Function<Context*> current_context{"cuCtxGetCurrent"};
  Function<Context> push_context{"cuCtxPushCurrent_v2"};
  Function<Context*> pop_context{"cuCtxPopCurrent_v2"};

  Function<void**, size_t> allocate{"cuMemAlloc_v2"};
  Function<void*> free{"cuMemFree_v2"};
  Function<void*, const void*, size_t, Stream> copy{"cuMemcpyDtoDAsync_v2"};
  Function<void*, const void*, size_t, Stream> copy_to_device{"cuMemcpyHtoDAsync_v2"};
  Function<void*, const void*, size_t, Stream> copy_to_host{"cuMemcpyDtoHAsync_v2"};
  Function<const RowCopy*, Stream> copy_rows{"cuMemcpy2DAsync_v2"};
  Function<void*, unsigned char, size_t, Stream> fill_bytes{"cuMemsetD8Async"};
  Function<void*, unsigned short, size_t, Stream> fill_halves{"cuMemsetD16Async"};
  Function<void*, unsigned, size_t, Stream> fill_words{"cuMemsetD32Async"};
  Function<void*, size_t, unsigned, size_t, size_t, Stream> fill_rows{"cuMemsetD2D32Async"};

  Function<Stream*, unsigned> create_stream{"cuStreamCreate"};
  Function<Stream> destroy_stream{"cuStreamDestroy_v2"};
  Function<Stream> synchronize_stream{"cuStreamSynchronize"};
  Function<Stream, void**> green_context{"cuStreamGetGreenCtx"};

  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
  Function<void*, Stream> record_event{"cuEventRecord"};
  Function<Stream, void*, unsigned> wait_for_event{"cuStreamWaitEvent"};
  Function<void*> synchronize_event{"cuEventSynchronize"};

  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<Stream, int*> capture_status{"cuStreamIsCapturing"};
  Function<Stream, int> begin_capture{"cuStreamBeginCapture_v2"};
  Function<Stream, void**> end_capture{"cuStreamEndCapture"};
  Function<void*> destroy_graph{"cuGraphDestroy"};
  Function<void**, void*, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  Function<void*, Stream> launch{"cuGraphLaunch"};
  Function<void*> destroy_executable{"cuGraphExecDestroy"};
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

Handle own(Context context, void* handle, const Function<void*>& destroy) {
  return Handle(handle, [context, destroy](void* owned) {
    if (owned) clean_up(context, [&] { destroy(owned); });
  });
}

}  // namespace

Context primary_context(int device) {
  driver().init(0);
  int handle = 0;
  driver().get_device(&handle, device);
  Context context = nullptr;
  driver().retain_primary_context(&context, handle);  // for good, as the CUDA runtime does
  return context;
}

OnDevice::OnDevice(Context context) {
  Context current = nullptr;
  driver().current_context(&current);
  pushed_ = current != context;
  if (pushed_) driver().push_context(context);
}

OnDevice::~OnDevice() {
  Context popped = nullptr;
  if (pushed_) driver().pop_context.unchecked(&popped);
}

OutsideCapture::OutsideCapture() : mode_(kCaptureRelaxed) {
  driver().exchange_capture_mode(&mode_);
}

OutsideCapture::~OutsideCapture() { driver().exchange_capture_mode.unchecked(&mode_); }

void clean_up(Context context, const std::function<void()>& release) noexcept {
  try {
    OnDevice on_device(context);
    OutsideCapture outside_capture;
    release();
  } catch (const TensorRTError&) {
    // The context is lost, and what it owned with it.
  }
}

bool is_default(Stream stream) { return reinterpret_cast<uintptr_t>(stream) <= kPerThreadStream; }

bool is_capturing(Stream stream) {
  int status = 0;
  if (stream) driver().capture_status(stream, &status);  // the default stream cannot be captured
  return status != 0;
}

bool is_green(Stream stream) {
  void* green = nullptr;
  if (!is_default(stream)) driver().green_context(stream, &green);
  return green != nullptr;
}

void synchronize(Stream stream) { driver().synchronize_stream(stream); }

void copy(void* target, const void* source, size_t bytes, Stream stream) {
  if (bytes) driver().copy(target, source, bytes, stream);
}

void copy_to_device(void* target, const void* source, size_t bytes, Stream stream) {
  if (bytes) driver().copy_to_device(target, source, bytes, stream);
}

void copy_to_host(void* target, const void* source, size_t bytes, Stream stream) {
  if (bytes) driver().copy_to_host(target, source, bytes, stream);
}

void copy_rows(void* target, size_t target_pitch, const void* source, size_t source_pitch,
               size_t width, size_t rows, Stream stream) {
  const RowCopy all{{source, source_pitch}, {target, target_pitch}, width, rows};
  const int status = driver().copy_rows.unchecked(&all, stream);
  if (status == 0) return;
  if (status != kInvalidValue) fail(driver().copy_rows.name, status);
  // The driver may refuse a pitch that it did not choose itself.
  for (size_t row = 0; row < rows; ++row) {
    copy(static_cast<char*>(target) + row * target_pitch,
         static_cast<const char*>(source) + row * source_pitch, width, stream);
  }
}

void fill(void* target, uint64_t bits, size_t element_size, size_t count, Stream stream) {
  if (element_size == 1) return driver().fill_bytes(target, bits, count, stream);
  if (element_size == 2) return driver().fill_halves(target, bits, count, stream);
  const uint32_t low = bits, high = bits >> 32;
  driver().fill_words(target, low, count * element_size / 4, stream);
  if (element_size == 8 && high != low) {
    driver().fill_rows(static_cast<char*>(target) + 4, 8, high, 1, count, stream);
  }
}

void clear_word(void* target, Stream stream) { driver().fill_words(target, 0, 1, stream); }

Handle allocate(Context context, size_t bytes) {
  OutsideCapture outside_capture;
  void* address = nullptr;
  driver().allocate(&address, std::max(bytes, kAlignment));
  return own(context, address, driver().free);
}

Handle create_stream(Context context) {
  Stream stream = nullptr;
  driver().create_stream(&stream, kStreamNonBlocking);
  return own(context, stream, driver().destroy_stream);
}

Fence::Fence(Context context) {
  void* event = nullptr;
  driver().create_event(&event, kEventWithoutTiming);
  event_ = own(context, event, driver().destroy_event);
}

void Fence::mark(Stream stream) {
  driver().record_event(event_.get(), stream);
  marked_ = stream;
}

void Fence::wait(Stream stream) {
  if (stream != marked_ || reinterpret_cast<uintptr_t>(stream) == kPerThreadStream) {
    driver().wait_for_event(stream, event_.get(), 0);
  }
}

void Fence::synchronize() const { driver().synchronize_event(event_.get()); }

Graph::Graph(Context context, Stream stream, const std::function<void()>& enqueue) {
  void* recorded = nullptr;
  driver().begin_capture(stream, kCaptureRelaxed);
  try {
    enqueue();
  } catch (...) {
    driver().end_capture.unchecked(stream, &recorded);
    if (recorded) driver().destroy_graph.unchecked(recorded);
    throw;
  }
  driver().end_capture(stream, &recorded);
  const Handle graph = own(context, recorded, driver().destroy_graph);
  void* executable = nullptr;
  driver().instantiate(&executable, graph.get(), 0);
  executable_ = own(context, executable, driver().destroy_executable);
}

void Graph::launch(Stream stream) const { driver().launch(executable_.get(), stream); }

}  // namespace trtcompile::cuda
