// Stochastic rounding of a segment: common/codec.h's, with shortcuts for the values that state mostly has.
#pragma once

#include "cpu/noise.h"

namespace fp8::FP8_VARIANT {

// Rounds values that are not negative to BF16, stores them, and leaves the rounded ones in `values`.
FP8_LANES void round_to_bfloat(float* values, const SegmentNoise& noise, char* out) {
  U largest = {};
  FP8_EACH_VECTOR (i) largest = greater(largest, load<U>(values + i));
  if (any((I)(largest > BFloat::kMax))) {
    FP8_EACH_VECTOR (i) store(values + i, encode_stochastic<BFloat>(load<F>(values + i), noise.at(i)) << 16);
  } else {
    FP8_EACH_VECTOR (i) store(values + i, (load<U>(values + i) + noise.at(i)) & 0xFFFF0000u);
  }
  for (int i = 0; i < kSegment; i += 2 * kLanes)
    store(out + 2 * i, pack(load<I>(values + i) >> 16, load<I>(values + i + kLanes) >> 16));
}

FP8_LANES H stochastic_half(F x, U noise) {
#if FP8_VECTOR_BYTES > 16
  // Within FP16's normal range, the conversion that truncates finishes the job.
  if (!any((I)((U)(magnitude(x) - Half::kMinNormal) > Half::kMax - Half::kMinNormal)))
    return truncate_to_half((F)((U)x + (noise >> (16 - Half::kDropped))));
#endif
  return narrow(encode_stochastic<Half>(x, noise));
}

FP8_LANES void round_to_e4m3(const float* values, const SegmentNoise& noise, char* out) {
  I largest = {};
  for (int i = 0; i < kSegment; i += 2 * kLanes) {
    I codes[2];
    for (int half = 0; half < 2; ++half) {
      const I m = magnitude(load<F>(values + i + half * kLanes));
      largest = greater(largest, m);
      codes[half] = stochastic_code<E4M3>(m, noise.at(i + half * kLanes));
    }
    // A saturating pack keeps the signs.
    const S signs = pack(load<I>(values + i), load<I>(values + i + kLanes));
    store_bytes(out + i, (S)((US)pack(codes[0], codes[1]) | ((US)signs >> 15 << 7)));
  }
  if (any(largest > E4M3::kMax))
    FP8_EACH_VECTOR (i) store_bytes(out + i, encode_stochastic<E4M3>(load<F>(values + i), noise.at(i)));
}

}  // namespace fp8::FP8_VARIANT
