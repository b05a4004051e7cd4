// The part of DLPack 1.3's binary interface that lends out a tensor's view and the current stream.
#pragma once

#include <cstdint>

namespace trtcompile::dlpack {

inline constexpr int32_t kCuda = 2;

enum Kind : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kFloat8E4M3 = 10 };

struct View {
  void* data;
  int32_t device_type, device_index;
  int32_t rank;
  Kind kind;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;
};

/// What a tensor class publishes as __dlpack_c_exchange_api__. On failure a function sets a Python
/// exception and returns nonzero.
struct Exchange {
  uint32_t major, minor;
  const void* older_version;
  void (*not_needed[3])();
  int (*view)(void* tensor, View* result);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** result);
};

}  // namespace trtcompile::dlpack
