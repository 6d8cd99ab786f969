#include "device/cuda/kernels/table.h"

#include <array>

#include "base/error.h"

namespace stoker::cuda {

Table make_table(const Queue& queue, const void* data, int rows, int columns, int rows_per_fetch,
                 size_t page_stride) {
  Table table{{}, data, rows, columns, page_stride};
  if (!queue.is_hopper) return table;

  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "find the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  constexpr cuuint64_t kAnyPageCount = cuuint64_t{1} << 30;
  const cuuint64_t row_bytes = columns * sizeof(uint16_t);
  const std::array<cuuint64_t, 3> extents{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows),
                                          page_stride > 0 ? kAnyPageCount : 1};
  const std::array<cuuint64_t, 2> strides{row_bytes, page_stride > 0 ? page_stride : rows * row_bytes};
  const std::array<cuuint32_t, 3> box{kSlabColumns, static_cast<cuuint32_t>(rows_per_fetch), 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  const CUresult status = encode(&table.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(),
                                 const_cast<void*>(data), extents.data(), strides.data(), box.data(),
                                 steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail("CUDA refused a tensor map of {} by {}: error {}.", rows, columns, int{status});
  return table;
}

}  // namespace stoker::cuda
