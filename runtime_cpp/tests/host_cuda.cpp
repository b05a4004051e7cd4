// Stands in for src/cuda.cpp. Work runs at once, unless a graph is recording it.
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cuda.h"
#include "host_device.h"
#include "trtcompile/errors.h"

namespace {

using Work = std::vector<std::function<void()>>;

std::string trace;
Work* recording = nullptr;

/// Stands for the size of the GPU's memory.
constexpr size_t kLargestAllocation = 256 << 20;

}  // namespace

void host_device::note(const std::string& word) { trace += (trace.empty() ? "" : " ") + word; }

void host_device::enqueue(const std::function<void()>& work) {
  note(recording ? "capture" : "enqueue");
  recording ? recording->push_back(work) : work();
}

std::string host_device::take_trace() { return std::exchange(trace, ""); }

namespace trtcompile::cuda {

Context primary_context(int) { return nullptr; }
OnDevice::OnDevice(Context) {}
OnDevice::~OnDevice() {}
OutsideCapture::OutsideCapture() : mode_(0) {}
OutsideCapture::~OutsideCapture() {}
void clean_up(Context, const std::function<void()>& release) noexcept { release(); }

bool is_default(Stream stream) { return !stream; }
bool is_capturing(Stream stream) { return stream == host_device::kCapturing; }
bool is_green(Stream stream) { return stream == host_device::kGreen; }
void synchronize(Stream) {}

void copy(void* target, const void* source, size_t bytes, Stream) {
  if (bytes) std::memmove(target, source, bytes);
}
void copy_to_device(void* to, const void* from, size_t bytes, Stream) { copy(to, from, bytes, {}); }
void copy_to_host(void* to, const void* from, size_t bytes, Stream) { copy(to, from, bytes, {}); }
void copy_rows(void* target, size_t target_pitch, const void* source, size_t source_pitch,
               size_t width, size_t rows, Stream) {
  if (width > target_pitch || width > source_pitch) std::abort();  // the driver would refuse
  for (size_t row = 0; row < rows; ++row) {
    copy(static_cast<char*>(target) + row * target_pitch,
         static_cast<const char*>(source) + row * source_pitch, width, {});
  }
}
void fill(void* target, uint64_t bits, size_t size, size_t count, Stream) {
  for (size_t i = 0; i < count; ++i) copy(static_cast<char*>(target) + i * size, &bits, size, {});
}
void clear_word(void* target, Stream) { std::memset(target, 0, sizeof(uint32_t)); }

Handle allocate(Context, size_t bytes) {
  void* address = nullptr;
  if (bytes > kLargestAllocation || posix_memalign(&address, kAlignment, bytes))
    throw TensorRTError("Out of memory.");
  return Handle(address, std::free);
}
Handle create_stream(Context) { return std::make_shared<char>(); }

Fence::Fence(Context) {}
void Fence::mark(Stream stream) { marked_ = stream; }
void Fence::wait(Stream stream) {
  if (stream != marked_) host_device::note("wait");
}
void Fence::synchronize() const {}

Graph::Graph(Context, Stream, const std::function<void()>& enqueue) {
  if (host_device::refuse_captures) throw TensorRTError("Refused.");
  const auto work = std::make_shared<Work>();
  recording = work.get();
  enqueue();
  recording = nullptr;
  executable_ = work;
}

void Graph::launch(Stream) const {
  host_device::note("launch");
  for (const auto& step : *static_cast<Work*>(executable_.get())) step();
}

}  // namespace trtcompile::cuda
