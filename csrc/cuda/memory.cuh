// Accesses of 8 and 16 bytes that fall back to smaller ones at ragged edges and odd addresses.
// Only the first `bytes` are touched, which may be none; the rest read as zero.
#pragma once

#include "cuda/runtime.cuh"

namespace fp8::cuda {

FP8_LANES bool aligned(const void* p, int bytes) {
  return (reinterpret_cast<uintptr_t>(p) & (bytes - 1)) == 0;
}

// Whether a launch may use 16-byte accesses at these addresses and distances.
template <class... Words>
bool are_aligned(Words... words) {
  return (uintptr_t(words) | ...) % 16 == 0;
}

FP8_LANES uint2 load8(const char* p, int bytes) {
  if (bytes >= 8 && aligned(p, 8)) return *reinterpret_cast<const uint2*>(p);
  if (bytes >= 8 && aligned(p, 4))
    return {*reinterpret_cast<const U*>(p), *reinterpret_cast<const U*>(p + 4)};
  uint64_t bits = 0;
#pragma unroll 1
  for (int i = lesser(bytes, 8) - 1; i >= 0; --i) bits = bits << 8 | uint8_t(p[i]);
  return {U(bits), U(bits >> 32)};
}

FP8_LANES uint4 load16(const char* p, int bytes) {
  if (bytes >= 16 && aligned(p, 16)) return *reinterpret_cast<const uint4*>(p);
  uint4 v = {0, 0, 0, 0};
#pragma unroll 1
  for (int offset = 8; offset >= 0; offset -= 8) {
    const uint2 half = load8(p + offset, bytes - offset);
    v = {half.x, half.y, v.x, v.y};
  }
  return v;
}

FP8_LANES void store8(char* p, int bytes, uint2 v) {
  if (bytes >= 8 && aligned(p, 8)) {
    *reinterpret_cast<uint2*>(p) = v;
  } else if (bytes >= 8 && aligned(p, 4)) {
    *reinterpret_cast<U*>(p) = v.x;
    *reinterpret_cast<U*>(p + 4) = v.y;
  } else {
    uint64_t bits = uint64_t(v.y) << 32 | v.x;
#pragma unroll 1
    for (int i = 0; i < lesser(bytes, 8); ++i, bits >>= 8) p[i] = char(bits);
  }
}

FP8_LANES void store16(char* p, int bytes, uint4 v) {
  if (bytes >= 16 && aligned(p, 16)) {
    *reinterpret_cast<uint4*>(p) = v;
    return;
  }
#pragma unroll 1
  for (int offset = 0; offset < 16; offset += 8, v.x = v.z, v.y = v.w)
    store8(p + offset, bytes - offset, {v.x, v.y});
}

}  // namespace fp8::cuda
