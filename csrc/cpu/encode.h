// Encoding one segment to FP8. Each path is tried in turn, and gives up on values that it cannot handle:
// 16-bit integer arithmetic for BF16, then FP32 without special cases, then the general definition.
#pragma once

#include "cpu/segment.h"

namespace fp8::FP8_VARIANT {

// What to subtract from a BF16 magnitude to divide it by `scale` and rebias it for the format. Negative if
// that cannot work: the scale is no power of two, or so small that BF16 subnormals do not round to zero,
// or so large that Inf would land within the format's range.
template <class Fmt>
FP8_LANES int16_t exponent_offset(float scale) {
  const int32_t bits = bits_of(scale), exponent = (bits >> 23) - Fmt::kBias;
  const bool moderate = exponent > Fmt::kMantissa && exponent < 255 - (Fmt::kMaxCode >> Fmt::kMantissa);
  return (bits & 0x7FFFFF) == 0 && moderate ? int16_t(exponent << 7) : int16_t(-1);
}

template <class Fmt>
struct UniformScale {
  float scale;

  bool has_offsets() const { return exponent_offset<Fmt>(scale) >= 0; }
  S offsets(int) const { return S{} + exponent_offset<Fmt>(scale); }
  F inverses(int) const { return broadcast(1.0f / scale); }
};

template <class Fmt>
struct ColumnScales {
  alignas(64) float inverse[kSegment];
  alignas(64) int16_t offset[kSegment];
  bool usable = true;

  void set(int column, float scale) {
    inverse[column] = 1.0f / scale;
    offset[column] = exponent_offset<Fmt>(scale);
    usable &= offset[column] >= 0;
  }
  bool has_offsets() const { return usable; }
  S offsets(int i) const { return load<S>(offset + i); }
  F inverses(int i) const { return load<F>(inverse + i); }
};

// Handles values that become zero or a normal number.
template <class Fmt, class Scales>
FP8_LANES bool encode_by_shifting(const uint16_t* values, const Scales& scales, uint8_t* __restrict codes) {
  constexpr int kShift = 7 - Fmt::kMantissa;
  constexpr int16_t kLargestZero = -Fmt::kMantissa * 128, kSmallestNormal = 128;
  S highest = {};
  US above_zero = ~US{};
  for (int i = 0; i < kSegment; i += 2 * kLanes) {
    const US bits = load<US>(values + i);
    const S rebiased = (S)(bits & 0x7FFF) - scales.offsets(i);
    highest = greater(highest, rebiased);
    above_zero = lesser(above_zero, (US)rebiased - uint16_t(kLargestZero + 1));
    const US exact = (US)greater(rebiased, S{});
    const US code = (exact + uint16_t((1 << (kShift - 1)) - 1) + ((exact >> kShift) & 1)) >> kShift;
    store_bytes(codes + i, (S)(code | ((bits >> 8) & 0x80)));
  }
  const S beyond = highest > int16_t(Fmt::kMaxCode << kShift);
  return !any((I)(beyond | (S)(above_zero < uint16_t(kSmallestNormal - kLargestZero - 1))));
}

// Writes 128 codes, and returns how many values were clipped.
template <class Fmt, class T, class Scales>
FP8_LANES int encode_segment(const T* values, const Scales& scales, uint8_t* __restrict codes) {
  constexpr DType kType = sizeof(T) == 2 ? kBF16 : kF32;
  if constexpr (kType == kBF16) {
    if (scales.has_offsets() && encode_by_shifting<Fmt>(values, scales, codes)) return 0;
  }
  I highest = {};
  for (int i = 0; i < kSegment; i += kLanes) {
    const F x = load_values<kType>(values, i);
    const I scaled = magnitude(x * scales.inverses(i));
    highest = greater(highest, scaled);
    store_bytes(codes + i, nearest_code<Fmt>(scaled) | sign_code<Fmt>(x));
  }
  if (!any(highest > Fmt::kMax)) return 0;
  I clipped = {};
  for (int i = 0; i < kSegment; i += kLanes)
    store_bytes(codes + i, encode_nearest<Fmt>(load_values<kType>(values, i), scales.inverses(i), clipped));
  int total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += clipped[lane];
  return total;
}

}  // namespace fp8::FP8_VARIANT
