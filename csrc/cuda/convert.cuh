// Conversions that have an instruction on some GPUs. The others, and the emulator, use common/codec.h.
#pragma once

#include "cuda/runtime.cuh"
// The shared arithmetic needs the lane types first.
#include "common/codec.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define FP8_HARDWARE_CONVERSION
#endif

namespace fp8::cuda {

// From the low 16 bits.
FP8_LANES F from_half(U bits) {
#ifdef __CUDA_ARCH__
  F x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(uint16_t(bits)));
  return x;
#else
  return decode_code<Half>(I(bits & 0xFFFF));
#endif
}

// Rounded to nearest, `low` in the low half.
FP8_LANES U bfloat_pair(F low, F high) {
#ifdef __CUDA_ARCH__
  U pair;  // the instruction's first source goes to the high half
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return U(nearest_bfloat(low)) | U(nearest_bfloat(high)) << 16;
#endif
}

// Code `i` of the four in a word.
FP8_LANES F from_e5m2(U word, int i) { return from_half((word >> 8 * i & 0xFF) << 8); }

FP8_LANES F from_e4m3(U word, int i) {
#ifdef FP8_HARDWARE_CONVERSION
  U halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(word >> 16 * (i / 2))));
  return from_half(halves >> 16 * (i % 2));
#else
  return decode_code<E4M3>(I(word >> 8 * i & 0xFF));
#endif
}

// Two values as two codes, `low` in the low byte. All that lies beyond the range saturates, Inf too.
template <class Fmt>
FP8_LANES U encode_pair(F low, F high) {
#ifdef FP8_HARDWARE_CONVERSION
  uint16_t pair;  // the instruction's first source goes to the high byte
  if constexpr (Fmt::kMantissa == 3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  const auto code = [](F x) {
    return U(x != x ? Fmt::kNanCode : nearest_code<Fmt>(lesser(magnitude(x), Fmt::kMax)) | sign_code<Fmt>(x));
  };
  return code(low) | code(high) << 8;
#endif
}

// Four values times `inverse_scale` as a word of codes.
template <class Fmt>
FP8_LANES U encode_word(F a, F b, F c, F d, F inverse_scale, I& clipped) {
  const F sa = a * inverse_scale, sb = b * inverse_scale, sc = c * inverse_scale, sd = d * inverse_scale;
  if (greater(greater(magnitude(sa), magnitude(sb)), greater(magnitude(sc), magnitude(sd))) <= Fmt::kMax)
    return encode_pair<Fmt>(sa, sb) | encode_pair<Fmt>(sc, sd) << 16;
  // The instruction would turn Inf into a finite number, and counts nothing.
  U word = 0;
#pragma unroll 1
  for (int i = 0; i < 4; ++i, a = b, b = c, c = d)
    word |= U(encode_nearest<Fmt>(a, inverse_scale, clipped)) << 8 * i;
  return word;
}

}  // namespace fp8::cuda
