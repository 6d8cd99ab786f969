#pragma once

#include <array>
#include <compare>
#include <cstddef>

#include "blocks/batch.h"
#include "device/device.h"
#include "step/step.h"

namespace stoker {

// All that a graph freezes of a batch, so one that was captured serves every step of its shape. Padding
// counts.
struct BatchShape {
  // More sequences never count as long. They would need a second graph for each of their many shapes.
  static constexpr int kMostLongDecodes = 16;

  static BatchShape of(const Step& step);
  // For any step that only decodes, with at most so many sequences.
  static BatchShape of_decodes(int rows, bool has_long_contexts);
  static BatchShape of_texts(int rows, int sequences);  // For any step of an encoder with at most so many.

  auto operator<=>(const BatchShape&) const = default;

  int rows = 0;
  int sequences = 0;
  int decode_rows = 0;
  int most_rows = 0;
  bool decodes_long_contexts = false;  // As in AttendArgs.
  int tiles = 0;
  int outputs = 0;
  int samples = 0;
  IndexRange output_rows;
  int logged_rows = 0;
  int folding_sequences = 0;  // None or all, so that the shape does not change with what was accepted.
};

// Turns steps into batches on a device, each with one copy. That of the step before the last must have ended.
class BatchUploader {
 public:
  static size_t device_bytes(const StepLimits& limits);

  BatchUploader(Device& device, const StepLimits& limits);

  const StepLimits& limits() const { return limits_; }
  Batch upload(const Step& step, const BatchShape& shape);

 private:
  struct Arrays;

  Device& device_;
  StepLimits limits_;
  Buffer destination_;
  std::array<Buffer, 2> staging_;
};

}  // namespace stoker
