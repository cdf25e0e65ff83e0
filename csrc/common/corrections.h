// A corrected message also carries, for each segment, the four largest errors that rounding left in it.
//
// A correction is 16 bits: from the top, the magnitude of the error as an E4M3 code under the segment's scale,
// its place in the segment, and its sign. So the largest words are the largest errors, and no two are equal.
#pragma once

#include "common/codec.h"

namespace fp8::FP8_VARIANT {

constexpr int kCorrectionBytes = 2 * kCorrections;  // of a segment

// An error is at most 16 times the scale, so it never saturates. That of NaN or Inf counts as zero.
FP8_LANES I correction(F error, F inverse_scale, I place) {
  const I code = nearest_code<E4M3>(as_int(as_float(finite_magnitude(error)) * inverse_scale));
  return code << 8 | place << 1 | (code > 0 ? (I)((U)as_int(error) >> 31) : splat(0));
}

FP8_SHARED int corrected_place(uint32_t word) { return word >> 1 & 0x7F; }
FP8_SHARED uint32_t correction_code(uint32_t word) { return (word >> 8 & 0x7F) | (word & 1) << 7; }

}  // namespace fp8::FP8_VARIANT
