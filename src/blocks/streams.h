#pragma once

#include <cstddef>
#include <utility>

#include "base/index_range.h"
#include "device/device.h"

namespace stoker {

// A table of floats as the input of an operation that takes partial sums.
inline PartialSums sums_of(View<float> table) {
  return {.data = table.data, .rows = table.rows, .columns = table.columns};
}

// Likewise for the output of a norm.
inline PartialSums sums_of(Activations table, const DeviceSizes& device) {
  return {.data = table.data, .type = device.activation_type(), .rows = table.rows, .columns = table.columns};
}

// What flows from block to block. A norm turns the residual into `input`, a mixer or an MLP turns that into
// `output`, and the next norm adds it to the residual in passing, which saves a kernel.
class Streams {
 public:
  struct Memory {
    float* residual;  // [count, most_rows, width]
    std::byte* input;
    int count;
    int most_rows;
    int width;
    float* injection;  // [most_rows, count]
  };

  Streams(const Memory& memory, int row_count)
      : input{memory.input, 0, memory.width}, rows{0, row_count}, wanted(rows), memory_(memory) {}

  int count() const { return memory_.count; }

  // The current rows of one residual stream. Most models have just one.
  View<float> residual(int stream = 0) const {
    const size_t first = static_cast<size_t>(stream) * memory_.most_rows + rows.first;
    return {memory_.residual + first * memory_.width, rows.count, memory_.width};
  }

  ResidualStreams residuals() const {
    return {residual().data, ptrdiff_t{memory_.most_rows} * memory_.width, count(), rows.count,
            memory_.width};
  }

  // Takes `output` away, with the weights by which it is to enter each stream.
  InjectArgs take_injected_output() {
    return {residuals(),
            std::exchange(output, {}),
            {memory_.injection + ptrdiff_t{rows.first} * count(), rows.count, count()}};
  }

  // Adds `output`, if there is any, to a residual stream now, or to all if it is injected.
  void add_output(Device& device, int stream = 0) {
    if (output.data && is_injected) device.inject(take_injected_output());
    if (!output.data) return;
    const View<float> to = residual(stream);
    if (epilogue.is_empty())
      return device.copy_rows({.from = std::exchange(output, {}), .to = to, .adds = true});
    device.normalize({.residual = to,
                      .addend = std::exchange(output, {}),
                      .out = {nullptr, to.rows, to.columns},
                      .epilogue = std::exchange(epilogue, {})});
  }

  Activations input;
  PartialSums output;
  bool is_injected = false;  // A hyper-connection has said how much of `output` each stream gets.
  Epilogue epilogue;         // What is still to be done to `output`, by whoever adds it to the residual.

  // For later blocks of the same layer.
  KvPages latest_kv{};                   // Of the last attention that has stored any and sees everything.
  KvPages latest_window_kv{};            // Likewise, with a window.
  View<const float> per_layer_inputs{};  // [all rows of the batch, layers * width of each]

  IndexRange rows;  // Those of the batch that are still being computed.
  // A block with state stores it for all rows, but goes on with only these. They are fewer in the model's
  // last such block, after which no row can affect another.
  IndexRange wanted;

 private:
  Memory memory_;
};

}  // namespace stoker
