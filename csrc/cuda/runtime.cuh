// Launching, the scalar lane types, and reductions within a warp.
#pragma once

#include <cuda_runtime.h>

#include "common/backend.h"

#define FP8_LANES static __device__ __forceinline__

namespace fp8::cuda {

using F = float;
using I = int32_t;
using U = uint32_t;

FP8_LANES F as_float(I x) { return __int_as_float(x); }
FP8_LANES I as_int(F x) { return __float_as_int(x); }
FP8_LANES I splat(int32_t x) { return x; }
FP8_LANES I lesser(I a, I b) { return a < b ? a : b; }
FP8_LANES I greater(I a, I b) { return a > b ? a : b; }
FP8_LANES F square_root(F x) { return __fsqrt_rn(x); }

// The maximum over each group of `Width` neighbouring threads. The whole warp must call it.
template <int Width>
FP8_LANES I group_max(I x) {
#pragma unroll
  for (int distance = Width / 2; distance > 0; distance /= 2)
    x = greater(x, __shfl_xor_sync(0xFFFFFFFFu, x, distance));
  return x;
}

// The whole warp must call it, and all of it gets the same bits.
FP8_LANES F warp_sum(F x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    x += as_float(__shfl_xor_sync(0xFFFFFFFFu, as_int(x), distance));
  return x;
}

// Raises a non-negative float to the given bits. Looking first spares nearly all of the atomics.
FP8_LANES void atomic_raise(float* target, I bits) {
  int* word = reinterpret_cast<int*>(target);
  if (*static_cast<volatile int*>(word) < bits) atomicMax(word, bits);
}

// The whole warp must call it.
FP8_LANES void warp_raise(float* target, I bits) {
  bits = group_max<32>(bits);
  if (threadIdx.x % 32 == 0) atomic_raise(target, bits);
}

FP8_LANES void count_clipped(int64_t* counter, I clipped) {
  if (counter && clipped)
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), (unsigned long long)clipped);
}

// Queues work on the caller's stream, with the caller's device current. It stops at the first error.
class Queue {
 public:
  explicit Queue(const Context& context) : stream_(static_cast<cudaStream_t>(context.stream)) {
    status_ = cudaGetDevice(&previous_);
    switched_ = status_ == cudaSuccess && previous_ != context.device;
    if (switched_) status_ = cudaSetDevice(int(context.device));
  }
  ~Queue() {
    if (switched_) cudaSetDevice(previous_);
  }

  template <class Args>
  void launch(void (*kernel)(Args), int64_t blocks, int threads, Args args) {
    void* pointers[] = {&args};
    if (status_ == cudaSuccess && blocks > INT32_MAX) status_ = cudaErrorInvalidConfiguration;
    if (status_ != cudaSuccess) return;
    // CUDA 12.1 cannot deduce the function type.
    status_ =
        cudaLaunchKernel<void(Args)>(kernel, dim3(unsigned(blocks)), dim3(threads), pointers, 0, stream_);
  }

  void zero_scales(const Matrix& m) {
    if (status_ == cudaSuccess && m.data)
      status_ = cudaMemsetAsync(m.scale, 0, scale_count(m) * sizeof(float), stream_);
  }

  const char* error() const { return status_ == cudaSuccess ? nullptr : cudaGetErrorString(status_); }

 private:
  cudaStream_t stream_;
  cudaError_t status_;
  int previous_ = 0;
  bool switched_;
};

}  // namespace fp8::cuda
