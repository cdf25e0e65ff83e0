// The random bits of one chunk, and the rounding of masters by them.
#pragma once

#include "cuda/chunk.cuh"
// The shared arithmetic needs the lane types first.
#include "common/random.h"

namespace fp8::cuda {

// For 8 indices from `index` on, which lie in one run or, rarely, in two.
struct ChunkNoise {
  NoiseRun first, second;
  int position;
};

FP8_LANES ChunkNoise chunk_noise(uint64_t key, int64_t index, Stream stream) {
  const NoiseRun first = noise_run(key, index, stream);
  const int position = int(index % kSegment);
  return {first, position + kChunk > kSegment ? noise_run(key, index + kChunk, stream) : first, position};
}

// 16 bits.
FP8_LANES U noise_at(const ChunkNoise& noise, int i) {
  const NoiseRun run = noise.position + i < kSegment ? noise.first : noise.second;
  return quadratic(run, U((noise.position + i) % kSegment)) >> 16;
}

// Rounds value i of a chunk of masters to what will be stored, and returns its code.
template <DType MasterDType>
FP8_LANES U round_master(F& master, const ChunkNoise& noise, int i) {
  if (MasterDType == kF32) return U(as_int(master));
  if (MasterDType == kF16) {
    const U code = U(encode_stochastic<Half>(master, noise_at(noise, i)));
    master = from_half(code);
    return code;
  }
  const U code = U(encode_stochastic<BFloat>(master, noise_at(noise, i)));
  master = as_float(I(code << 16));
  return code;
}

}  // namespace fp8::cuda
