#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/kernels/launch.cuh"

// Tiles of 16-bit numbers in shared memory.
namespace stoker::cuda {

constexpr int kChunkBytes = 16;
constexpr int kChunkNumbers = 8;

// Aligned for the swizzle, which repeats after eight rows.
extern __shared__ __align__(1024) std::byte shared_memory[];

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Slabs of 64 columns, in which the chunks of each row are permuted by the row's number. This is the
// 128-byte swizzle that wgmma reads, and it keeps ldmatrix free of bank conflicts.
template <int Rows>
struct Tile {
  static constexpr int kRowBytes = 128;
  static constexpr int kSlabBytes = Rows * kRowBytes;

  uint32_t address;

  __device__ uint32_t chunk(int row, int index) const {
    return address + (index >> 3) * kSlabBytes + row * kRowBytes + (((index ^ row) & 7) * kChunkBytes);
  }

  // The same for wgmma, which counts in chunks and swizzles by itself. `row` is a multiple of 8.
  __device__ uint32_t operand(int row, int index) const {
    return (address & 0x3ffff) / kChunkBytes + Tile{0}.chunk(row, index) / kChunkBytes;
  }

  // From chunk(row, index) to chunk(row + rows, index ^ chunks). `rows % 8` must share no
  // bit with `row`, nor `chunks / 8` with `index / 8`. Spelled this way, one address and constants serve
  // many chunks. The compiler would keep an address for each, in registers that loads need to run ahead.
  __device__ static uint32_t moved(uint32_t first, int rows, int chunks) {
    return (first ^ (chunks ^ rows) % 8 * kChunkBytes) + chunks / 8 * kSlabBytes + rows * kRowBytes;
  }
};

__device__ inline void store_chunk(uint32_t address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y),
               "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

// Writes zeros where the source is not present.
__device__ inline void start_chunk_copy(uint32_t destination, const void* source, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(is_present ? kChunkBytes : 0)
               : "memory");
}

__device__ inline void finish_chunk_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices; lane i names row i % 8 of matrix i / 8.
__device__ inline uint4 load_matrices(uint32_t row_address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row_address)
               : "memory");
  return m;
}

// One 8 x 8 matrix, in registers.
__device__ inline uint32_t transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

__device__ inline uint4 load_matrices_transposed(uint32_t row_address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row_address)
               : "memory");
  return m;
}

}  // namespace stoker::cuda
