// Stands in for CUDA's header, so that a host compiler builds csrc/cuda unchanged. See scheduler.cpp.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another. Shared memory keeps the last block's contents, as it may on a GPU.
#define __shared__ static

// Aligned as on a GPU, so that the alignment sanitizer refuses what the hardware would.
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

void __syncthreads();
void __syncwarp();
int __shfl_xor_sync(unsigned mask, int value, int distance);

// A kernel, and its one argument.
struct Grid {
  unsigned blocks;
  unsigned threads;
  void (*call)(const Grid&);
  void (*kernel)();
  void* args;
  size_t args_bytes;
};
void emulate_grid(const Grid& grid);
// What a stream does with its work: see at_once.cpp, or the simulated GPU's kernels.cpp.
void enqueue_grid(const Grid& grid);
void enqueue_memset(void* start, int byte, size_t bytes);

// Threads only switch at barriers, so plain updates are atomic.
inline void atomicMax(int* target, int value) { *target = *target < value ? value : *target; }
template <class T>
T atomicAdd(T* target, T value) {
  return (*target += value) - value;
}
inline void __threadfence() {}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= uint8_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return word;
}

inline float __int_as_float(int bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}
inline int __float_as_int(float x) {
  int bits;
  memcpy(&bits, &x, 4);
  return bits;
}
inline float __fsqrt_rn(float x) { return sqrtf(x); }

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch configuration"; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* p, int byte, size_t size, cudaStream_t) {
  enqueue_memset(p, byte, size);
  return cudaSuccess;
}

template <class Args>
Grid grid_of(void (*kernel)(Args), unsigned blocks, unsigned threads, void* args) {
  auto call = [](const Grid& grid) {
    reinterpret_cast<void (*)(Args)>(grid.kernel)(*static_cast<Args*>(grid.args));
  };
  return {blocks, threads, call, reinterpret_cast<void (*)()>(kernel), args, sizeof(Args)};
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** args, size_t, cudaStream_t) {
  if (grid.x == 0 || block.x == 0 || block.x > 1024 || block.x % 32) return cudaErrorInvalidConfiguration;
  enqueue_grid(grid_of(kernel, grid.x, block.x, args[0]));
  return cudaSuccess;
}
