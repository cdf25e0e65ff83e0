// Accumulating gradients in FP8, and the sum of their squares.
#include "cpu/stochastic.h"

namespace fp8::FP8_VARIANT {
namespace {

void accumulate_range(const AccumulateArgs& a, int64_t first, int64_t last) {
  alignas(64) float scratch[kSegment], total[kSegment];
  alignas(64) char codes[kSegment];
  const uint64_t key = mixed_key(a.key);
  for_segments(a.acc, first, last, [&](int64_t row, int64_t col, int length) {
    prefetch_ahead(address(a.x, row, col), element_size(a.x.dtype));
    const float* values = read_segment(a.x, row, col, length, scratch);
    if (!a.overwrite) {
      read_segment(a.acc, row, col, length, total);
      for (int i = 0; i < kSegment; i += kLanes) store(total + i, load<F>(total + i) + load<F>(values + i));
      values = total;
    }
    const float scale = float_of(scale_bits<E4M3>(max_lane(segment_peak(values)))), inverse = 1.0f / scale;
    FP8_EACH_VECTOR (i) store(total + i, load<F>(values + i) * inverse);
    round_to<E4M3>(total, SegmentNoise<false>(key, row * a.acc.cols + col, kFp8Noise), codes);
    *scale_at(a.acc, row, col) = scale;
    memcpy(address(a.acc, row, col), codes, length);
  });
}

double range_squares(const Matrix& x, int64_t first, int64_t last) {
  constexpr int kDoubles = kLanes / 2, kChains = 4;
  alignas(64) float scratch[kSegment];
  D sums[kChains] = {};
  for_segments(x, first, last, [&](int64_t row, int64_t col, int length) {
    prefetch_ahead(address(x, row, col), element_size(x.dtype));
    const float* values = read_segment(x, row, col, length, scratch);
    for (int i = 0; i < kSegment; i += kChains * kDoubles) {
      for (int chain = 0; chain < kChains; ++chain) {
        const D value = load_doubles(values + i + chain * kDoubles);
        sums[chain] += value * value;
      }
    }
  });
  double total = 0.0;
  for (const D& sum : sums)
    for (int lane = 0; lane < kDoubles; ++lane) total += sum[lane];
  return total;
}

}  // namespace

FP8_KERNEL(accumulate)(const AccumulateArgs& args, const Context& context) {
  AccumulateArgs a = args;
  flatten_if_possible(a.acc, a.x);
  parallel_for(context, segment_count(a.acc), kSegmentsPerTask,
               [&](int64_t first, int64_t last) { accumulate_range(a, first, last); });
  return nullptr;
}

FP8_KERNEL(add_squares)(const SquaresArgs& a, const Context& context) {
  const Matrix* tensors = reinterpret_cast<const Matrix*>(&a + 1);
  for (int64_t t = 0; t < a.count; ++t) {
    Matrix x = tensors[t];
    flatten_if_possible(x);
    // Each range has a partial sum to itself, so threads cannot change the order of additions.
    const int64_t step = greater(kSegmentsPerTask, ceil_div(segment_count(x), kPartialSums));
    parallel_for(context, segment_count(x), step, [&](int64_t first, int64_t last) {
      a.partials[first / step] += range_squares(x, first, last);
    });
  }
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
