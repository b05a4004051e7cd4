// Pads a call and cuts its outputs within the copies that a replay makes anyway.
#pragma once

#include "trtcompile/engine.h"

namespace trtcompile {

/// How a call is smaller than the shapes that the engine runs it at.
struct Padding {
  /// An input that grows to `shape`, at the end of each axis. The low bytes of `bits` fill it.
  struct Grown {
    size_t input;
    Shape shape;
    uint64_t bits;
  };
  /// An output of which the caller gets only the first `size` elements along an axis.
  struct Cut {
    size_t output, axis;
    int64_t size;
  };
  std::vector<Grown> inputs;
  std::vector<Cut> cuts;

  /// Launches the CUDA graph of the padded shapes. Returns false and runs nothing if there is no
  /// such graph yet, or if a tensor would take several copies.
  bool replay(Engine& engine, const Input* given, size_t count, Caller& caller, Stream stream,
              int profile = kAuto) const;
};

}  // namespace trtcompile
