// Stands in for src/cuda.cpp and src/tensorrt.cpp, so that the policy above them runs on a CPU.
//
// In host_tensorrt.cpp, every plan computes y = x * n for a float vector x of 0..4 (profile 0)
// or 2..64 (profile 1) elements and an integer n, and adds 1 to a one-element float `count` in
// place.
#pragma once

#include <functional>
#include <string>

#include "trtcompile/tensor.h"

namespace host_device {

inline char streams[3];
inline const trtcompile::Stream kSide = &streams[0], kGreen = &streams[1], kCapturing = &streams[2];

/// The calls that were made, as words. Reading it clears it.
std::string take_trace();
void note(const std::string& word);
/// Runs an engine's work, unless a graph is recording it.
void enqueue(const std::function<void()>& work);

inline constexpr size_t kWeightBytes = 4096;
inline bool refuse_captures = false;
/// Whether engines loaded from now on take n as a shape tensor.
inline bool shape_tensors = false;
/// With 3, the last profile is fixed at 3 elements and n = 2.
inline int num_profiles = 2;
inline std::string network_name;
inline int live_contexts = 0;

}  // namespace host_device
