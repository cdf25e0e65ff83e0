// Conversions between FP32 and the narrow formats, as fp8/kernels/rounding.py defines them.
//
// Written over lanes. The including side defines F, I and U (FP32, int32 and uint32: scalars in CUDA,
// vectors on the CPU), as_float, as_int, splat, lesser, greater, square_root and FP8_LANES.
// "Magnitude" means the bits of |x| as an integer, which sort as the values do.
#pragma once

#include <string.h>

#include "common/backend.h"

namespace fp8::FP8_VARIANT {

constexpr int32_t kInfinity = 0x7F800000;
constexpr float kLog2E = 1.44269504f, kLowest = -3.40282347e38f;

template <int ExponentBits, int MantissaBits, int MaxCode, int InfCode, int NanCode>
struct Format {
  static constexpr int kMantissa = MantissaBits;
  static constexpr int kDropped = 23 - MantissaBits;  // FP32 mantissa bits that it lacks
  static constexpr int kSignBit = ExponentBits + MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int kMaxCode = MaxCode, kInfCode = InfCode, kNanCode = NanCode;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  static constexpr int32_t kMinNormal = kRebias + (1 << 23);        // as a magnitude
  static constexpr int32_t kMax = kRebias + (MaxCode << kDropped);  // as a magnitude
};

using E4M3 = Format<4, 3, 0x7E, 0x7F, 0x7F>;
using E5M2 = Format<5, 2, 0x7B, 0x7C, 0x7E>;
using Half = Format<5, 10, 0x7BFF, 0x7C00, 0x7E00>;
using BFloat = Format<8, 7, 0x7F7F, 0x7F80, 0x7FC0>;

// The bits of the scale for a block whose largest finite magnitude is `amax`. It never falls as amax rises,
// so parts of a block can be combined with an atomic maximum on the scale itself.
template <class Fmt>
FP8_SHARED int32_t scale_bits(int32_t amax) {
  // Both maxima are 1.75 * 2^n. The sum carries into the exponent just when the mantissa exceeds 1.75.
  const int32_t exponent = ((amax + 0x1FFFFF) >> 23) - ((Fmt::kMax >> 23) - 127);
  return (exponent < 1 ? 1 : exponent) << 23;
}

FP8_LANES I magnitude(F x) { return as_int(x) & 0x7FFFFFFF; }

FP8_LANES I finite_magnitude(F x) {
  const I m = magnitude(x);
  return m < kInfinity ? m : splat(0);
}

template <class Fmt>
FP8_LANES I sign_code(F x) {
  return (I)((U)as_int(x) >> 31 << Fmt::kSignBit);
}

// The code nearest to a magnitude that is within range, ties to even.
template <class Fmt>
FP8_LANES I nearest_code(I m) {
  // The addend's last place is the format's spacing at m. So the FP32 adder does the rounding, subnormals
  // included, and leaves the number of steps in the sum's low bits.
  const I binade = greater(m & kInfinity, splat(Fmt::kMinNormal));
  const I addend = (I)((U)binade + (Fmt::kDropped << 23));
  const U steps = (U)as_int(as_float(m) + as_float(addend)) - (U)addend;
  return (I)(steps + (U)((binade - Fmt::kMinNormal) >> Fmt::kDropped));
}

// FP8 code of x * inverse_scale. Finite values beyond the range saturate, and are added to `clipped`.
template <class Fmt>
FP8_LANES I encode_nearest(F x, F inverse_scale, I& clipped) {
  const I m = magnitude(x);
  const I scaled = as_int(as_float(finite_magnitude(x)) * inverse_scale) & 0x7FFFFFFF;
  clipped += scaled > Fmt::kMax ? splat(1) : splat(0);
  const I code = nearest_code<Fmt>(lesser(scaled, splat(Fmt::kMax)));
  const I special = m > kInfinity ? splat(Fmt::kNanCode) : splat(Fmt::kInfCode);
  return (m < kInfinity ? code : special) | sign_code<Fmt>(x);
}

// The code of a magnitude that is within range, rounded up with probability equal to the remainder.
// `noise` has 16 bits.
template <class Fmt>
FP8_LANES I stochastic_code(I m, U noise) {
  U position = (U)m;
  if constexpr (Fmt::kRebias != 0) {
    // Halfway to the smallest normal lies in the binade below it, where a subnormal's code can be read off.
    const I halfway = (I)((U)as_int(as_float(m) + as_float(splat(Fmt::kMinNormal))) - (1 << 23));
    position = (U)greater(m, halfway) - Fmt::kRebias;
  }
  if constexpr (Fmt::kDropped >= 16) {
    return (I)((position + (noise << (Fmt::kDropped - 16))) >> Fmt::kDropped);
  } else {
    return (I)((position + (noise >> (16 - Fmt::kDropped))) >> Fmt::kDropped);
  }
}

// Finite values saturate. NaN and Inf become NaN.
template <class Fmt>
FP8_LANES I encode_stochastic(F x, U noise) {
  const I m = magnitude(x), code = stochastic_code<Fmt>(lesser(m, splat(Fmt::kMax)), noise);
  return m < kInfinity ? code | sign_code<Fmt>(x) : splat(Fmt::kNanCode);
}

// The value of a code of E4M3, E5M2 or Half, with no arithmetic on FP32 subnormals, which can be slow.
template <class Fmt>
FP8_LANES F decode_code(I code) {
  const I bare = code & ((1 << Fmt::kSignBit) - 1);
  const F normal = as_float((bare << Fmt::kDropped) + Fmt::kRebias);
  const I finite = lesser(as_int(normal), as_int(normal + normal - as_float(splat(Fmt::kMinNormal))));
  const I special =
      bare > Fmt::kMaxCode + (Fmt::kInfCode != Fmt::kNanCode) ? splat(0x7FC00000) : splat(kInfinity);
  return as_float((bare > Fmt::kMaxCode ? special : finite) | (I)((U)code >> Fmt::kSignBit << 31));
}

// Round to nearest even, overflowing to Inf.
FP8_LANES I nearest_bfloat(F x) {
  const U bits = (U)as_int(x);
  return magnitude(x) > kInfinity ? splat(BFloat::kNanCode) : (I)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

FP8_LANES I nearest_half(F x) {
  const I m = magnitude(x);
  const I code = nearest_code<Half>(lesser(m, splat(Half::kMax + (1 << Half::kDropped))));
  return (m > kInfinity ? splat(Half::kNanCode) : code) | sign_code<Half>(x);
}

}  // namespace fp8::FP8_VARIANT
