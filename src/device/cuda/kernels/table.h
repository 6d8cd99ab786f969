#pragma once

#include <cstddef>

#include <cuda.h>

#include "device/cuda/runtime.h"

namespace stoker::cuda {

constexpr int kSlabColumns = 64;

// Pages of row-major 16-bit numbers in GPU memory, from which kernels fetch slabs of 64 columns.
struct Table {
  CUtensorMap map;  // The same for Hopper's copy engine, which wants it among the kernel's arguments.
  const void* data;
  int rows;
  int columns;
  size_t page_stride;  // In bytes; 0 where there is a single page.
};

Table make_table(const Queue& queue, const void* data, int rows, int columns, int rows_per_fetch,
                 size_t page_stride = 0);

}  // namespace stoker::cuda
