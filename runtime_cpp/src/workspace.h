// The inside of a workspace.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "cuda.h"
#include "trtcompile/memory.h"

namespace trtcompile {

/// Holding `mutex` and passing `fence` grants the use of all the rest. No destructor takes the
/// mutex, so an engine may be destroyed from within another's call, as a garbage collector does.
struct Workspace::State {
  State(int device, cuda::Context context)
      : device(device), context(context), fence(context), stream(cuda::create_stream(context)) {}

  // A graph keeps the buffers that it was captured with, so growing drops no graph.
  DeviceBuffer scratch(size_t bytes);
  DeviceBuffer staging(size_t bytes);

  const int device;
  const cuda::Context context;
  std::mutex mutex;
  cuda::Fence fence;
  const cuda::Handle stream;
  /// Each buffer that it has made, and its size.
  std::vector<std::pair<std::weak_ptr<void>, size_t>> made;

 private:
  DeviceBuffer allocate(size_t bytes);

  DeviceBuffer scratch_, staging_;
};

}  // namespace trtcompile
