// The arithmetic of Muon's two passes, written over lanes, as fp8/kernels/muon.py defines it.
#pragma once

#include "common/random.h"

namespace fp8::FP8_VARIANT {

// From 256 to 512, the first 8 bits of FP32's mantissa count whole numbers. So around 384 they hold a code plus
// 128, and no conversion between floats and integers is needed.
constexpr int32_t kBinadeBits = 0x43800000, kMiddleBits = 0x43C00000;
constexpr int kFractionBits = 15;

// The biased exponent of the least power of two with amax / scale <= 127.
FP8_SHARED int32_t momentum_exponent(int32_t amax) {
  // 127 is 1.984375 * 2^6. The sum carries into the exponent just when the mantissa exceeds that.
  const int32_t exponent = ((amax + 0x1FFFF) >> 23) - 6;
  return exponent < 1 ? 1 : exponent;
}

// `code` has an int8 in its lowest byte.
FP8_LANES F decode_momentum(I code, float scale) {
  return (as_float((((code & 0xFF) ^ 0x80) << kFractionBits) | kBinadeBits) - 384.0f) * scale;
}

// Rounds up with probability equal to the remainder; `noise` has 16 bits. NaN and Inf become 0.
FP8_LANES I encode_momentum(F m, float inverse_scale, U noise) {
  const F finite = as_float(magnitude(m) < kInfinity ? as_int(m) : splat(0));
  const F position = finite * inverse_scale + as_float((I)(noise >> 1) | kMiddleBits);
  return ((as_int(position) >> kFractionBits) & 0xFF) ^ 0x80;
}

// Updates `m`, and returns the direction.
FP8_LANES F advance(const MomentumArgs& a, F grad, F& m) {
  grad = grad * a.grad_scale;
  m = m + (grad - m) * a.one_minus_beta;
  return m + (grad - m) * a.lookahead;
}

FP8_LANES F descended(const DescentArgs& a, F master, F update) { return master * a.decay - update * a.rate; }

}  // namespace fp8::FP8_VARIANT
