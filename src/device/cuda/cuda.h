#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/units.h"
#include "device/device.h"

namespace stoker {

// What the device takes beside a model's own buffers. bench/peak_memory.py checks these.
constexpr uint64_t kCudaStartBytes = 592 * kMiB;        // On the card: an H100's context, and weight staging.
constexpr uint64_t kCudaLateBytes = 64 * kMiB;          // Later: kernels, and cuBLASLt's handle.
constexpr uint64_t kCudaGraphLayerBytes = 48 * kKiB;    // One layer's part of a graph.
constexpr uint64_t kCudaSecondStreamBytes = 64 * kMiB;  // A second stream's own weight staging.
constexpr uint64_t kCudaHostBytes = 480 * kMiB;      // In RAM: the driver's libraries, and the pinned ring.
constexpr uint64_t kCudaLateHostBytes = 176 * kMiB;  // Of that, not resident until requests come.

// The driver hands out whole blocks of this size, unless an allocation takes at most half of one.
constexpr uint64_t kCudaBlockBytes = 2 * kMiB;

constexpr int kCudaMostEncoderHeadDim = 96;

// Why this card cannot be used (CUDA not built in, no driver, no such card, too old), or nothing if it can.
std::optional<std::string> why_no_cuda(int ordinal = 0);

// Throws Error with that reason.
std::unique_ptr<Device> make_cuda_device(int ordinal = 0);

// For a card that need not be here.
const DeviceSizes& cuda_sizes();

// What a build without CUDA takes for them: the same for weights, and a little more for the workspace.
const DeviceSizes& estimated_cuda_sizes();

}  // namespace stoker
