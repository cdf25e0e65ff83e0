// Counter-based random bits, a pure function of a 64-bit key and a 64-bit index.
//
// Each run of 128 indices draws a quadratic by a full hash, and its values are the top bits of that quadratic
// at their positions. They are uniform and uncorrelated, and on a CPU cost two additions each.
#pragma once

#include "common/codec.h"

namespace fp8::FP8_VARIANT {

// Each kind of state that is rounded has its own.
enum Stream { kMasterNoise, kSecondMomentNoise, kFp8Noise, kStreams };

// Keys that differ in one bit must give unrelated streams.
FP8_SHARED uint64_t mixed_key(uint64_t key) {
  for (int round = 0; round < 2; ++round) {
    key = key * 0x9E3779B97F4A7C15ull + 1;
    key ^= key >> 32;
  }
  return key;
}

struct NoiseRun {
  uint32_t square, linear, constant;
};

// Of the run that holds `index`, with a key from mixed_key. The hash is SplitMix64.
FP8_SHARED NoiseRun noise_run(uint64_t key, int64_t index, Stream stream) {
  uint64_t x = key + (uint64_t(index) / kSegment * kStreams + stream) * 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  x ^= x >> 31;
  return {uint32_t((x * 0x9E3779B97F4A7C15ull) >> 32), uint32_t(x >> 32), uint32_t(x)};
}

FP8_LANES U quadratic(const NoiseRun& run, U position) {
  return (position * run.square + run.linear) * position + run.constant;
}

}  // namespace fp8::FP8_VARIANT
