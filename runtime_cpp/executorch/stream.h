// The stream that the backend and the allocator use on this thread.
#pragma once

#include "trtcompile/executorch.h"

namespace trtcompile::executorch {

inline thread_local Stream current_stream = nullptr;

}  // namespace trtcompile::executorch
