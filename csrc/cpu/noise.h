// The random bits of one segment.
#pragma once

#include "cpu/segment.h"
// The shared arithmetic needs the lane types first.
#include "common/random.h"

namespace fp8::FP8_VARIANT {

// For 128 indices from `index` on. They lie in two runs, or if `Aligned` in one, whose bits then stay in
// registers.
template <bool Aligned>
class SegmentNoise {
 public:
  SegmentNoise(uint64_t key, int64_t index, Stream stream) : first_(Aligned ? 0 : int(index % kSegment)) {
    for (int start = 0; start < first_ + kSegment; start += kSegment) {
      const NoiseRun run = noise_run(key, index + start, stream);
      U bits = quadratic(run, lane_numbers());
      U step = lane_numbers() * run.square * (2 * kLanes) + (kLanes * run.square + run.linear) * kLanes;
      const uint32_t growth = 2 * kLanes * kLanes * run.square;
      for (int i = 0; i < kSegment; i += kLanes, bits += step, step += growth) store(bits_ + start + i, bits);
    }
  }

  // 16 bits for each of the values [i, i + kLanes).
  U at(int i) const { return load<U>(bits_ + first_ + i) >> 16; }

 private:
  alignas(64) uint32_t bits_[2 * kSegment];
  int first_;
};

}  // namespace fp8::FP8_VARIANT
