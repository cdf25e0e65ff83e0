// The approximate arithmetic of activations and of the softmax: one instruction each, within 2 units of FP32.
#pragma once

#include "cuda/runtime.cuh"

namespace fp8::cuda {

FP8_LANES F multiply_add(F a, F b, F c) { return fmaf(a, b, c); }
FP8_LANES F absolute(F x) { return fabsf(x); }

FP8_LANES F two_to(F x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

FP8_LANES F reciprocal(F x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

}  // namespace fp8::cuda
