// Muon's passes before and after the orthogonalization: the momentum's update, and the master's.
#include "cpu/stochastic.h"
// The shared arithmetic needs the lane types first.
#include "common/muon.h"

namespace fp8::FP8_VARIANT {
namespace {

uint8_t& exponent_at(const MomentumArgs& a, int64_t row, int64_t col) {
  return a.exponents[row * segments_per_row(a.grad) + col / kSegment];
}

void read_codes(const MomentumArgs& a, int64_t row, int64_t col, int length, float* ms) {
  alignas(64) char spare[kSegment];
  const char* codes = static_cast<char*>(padded(address(a.momentum, row, col), length, 1, spare));
  const float scale = float_of(exponent_at(a, row, col) << 23);
  FP8_EACH_VECTOR (i) store(ms + i, decode_momentum(widen(load_signed_bytes(codes + i)), scale));
}

void write_codes(const MomentumArgs& a, int64_t row, int64_t col, int length, const float* ms) {
  alignas(64) char codes[kSegment];
  const int32_t exponent = momentum_exponent(max_lane(segment_peak(ms)));
  const float inverse = 1.0f / float_of(exponent << 23);
  const SegmentNoise<false> noise(a.key, row * a.grad.cols + col, kFp8Noise);
  FP8_EACH_VECTOR (i) store_bytes(codes + i, encode_momentum(load<F>(ms + i), inverse, noise.at(i)));
  memcpy(address(a.momentum, row, col), codes, length);
  exponent_at(a, row, col) = uint8_t(exponent);
}

void advance_segment(const MomentumArgs& a, int64_t row, int64_t col, int length) {
  alignas(64) float scratch[kSegment], ms[kSegment], directions[kSegment];
  const float* grads = read_segment(a.grad, row, col, length, scratch);
  a.exponents ? read_codes(a, row, col, length, ms) : read_into(a.momentum, row, col, length, ms);
  FP8_EACH_VECTOR (i) {
    F m = load<F>(ms + i);
    store(directions + i, advance(a, load<F>(grads + i), m));
    store(ms + i, m);
  }
  a.exponents ? write_codes(a, row, col, length, ms) : write_segment(a.momentum, row, col, length, ms);
  write_segment(a.direction, row, col, length, directions);
}

// Returns the peak of the stored masters.
I descend_segment(const DescentArgs& a, int64_t row, int64_t col, int length) {
  alignas(64) float scratch[kSegment], masters[kSegment];
  const float* updates = read_segment(a.update, row, col, length, scratch);
  read_into(a.master, row, col, length, masters);
  FP8_EACH_VECTOR (i) store(masters + i, descended(a, load<F>(masters + i), load<F>(updates + i)));
  if (a.master.dtype == kF32) {
    write_segment(a.master, row, col, length, masters);
  } else {
    alignas(64) char codes[2 * kSegment];
    const SegmentNoise<false> noise(a.key, a.first_index + row * a.full_cols + col, kMasterNoise);
    a.master.dtype == kF16 ? round_to<Half>(masters, noise, codes) : round_to<BFloat>(masters, noise, codes);
    memcpy(address(a.master, row, col), codes, 2 * length);
  }
  const float* stored = read_segment(a.master, row, col, length, scratch);
  if (a.weight.data) write_segment(a.weight, row, col, length, stored);
  return segment_peak(stored);
}

}  // namespace

FP8_KERNEL(advance_momentum)(const MomentumArgs& args, const Context& context) {
  MomentumArgs a = args;
  a.key = mixed_key(a.key);
  parallel_for(context, segment_count(a.grad), kSegmentsPerTask / 2, [&](int64_t first, int64_t last) {
    for_segments(a.grad, first, last,
                 [&](int64_t row, int64_t col, int length) { advance_segment(a, row, col, length); });
  });
  return nullptr;
}

FP8_KERNEL(descend)(const DescentArgs& args, const Context& context) {
  DescentArgs a = args;
  a.key = mixed_key(a.key);
  parallel_for(context, segment_count(a.master), kSegmentsPerTask / 2, [&](int64_t first, int64_t last) {
    I peak = {};
    for_segments(a.master, first, last, [&](int64_t row, int64_t col, int length) {
      peak = greater(peak, descend_segment(a, row, col, length));
    });
    if (a.amax) atomic_raise(a.amax, max_lane(peak));
  });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
