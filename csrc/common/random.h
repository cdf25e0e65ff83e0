// Counter-based random bits, a pure function of a 64-bit key and a 64-bit index. Written over lanes.
#pragma once

#include "common/codec.h"

namespace fp8::FP8_VARIANT {

// Keys that differ in one bit must give unrelated streams.
FP8_SHARED uint64_t mixed_key(uint64_t key) {
  for (int round = 0; round < 2; ++round) {
    key = key * 0x9E3779B97F4A7C15ull + 1;
    key ^= key >> 32;
  }
  return key;
}

// 16 bits for each kind of state that is rounded.
struct Noise {
  U master, second_moment, fp8;
};

// Noise for the indices `first + offset`, with a key from mixed_key.
FP8_LANES Noise noise_at(uint64_t key, int64_t first, U offset) {
  const U low = offset + uint32_t(first);
  const uint32_t salt = uint32_t(first >> 32) * 0x85EBCA6Bu + uint32_t(key >> 32);
  const U salts = (U)(low < offset ? splat(int32_t(salt + 0x85EBCA6Bu)) : splat(int32_t(salt)));
  U x = low * 0x9E3779B1u + uint32_t(key);
  x = (x ^ (x >> 16) ^ salts) * 0x7FEB352Du;
  x ^= x >> 15;
  const U product = x * 0x846CA68Bu;
  return {product >> 16, (product ^ (product >> 16)) & 0xFFFF, (x * 0xC2B2AE35u) >> 16};
}

}  // namespace fp8::FP8_VARIANT
