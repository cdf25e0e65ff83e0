// The mean and reciprocal deviation of each row, for a norm that a cast will compute.
#include "cpu/segment.h"

namespace fp8::FP8_VARIANT {
namespace {

// The mean over a row of x - center, or of its square.
template <bool Squared>
float row_moment(const Matrix& x, int64_t row, float center) {
  alignas(64) float scratch[kSegment];
  F sums[4] = {};  // separate chains, so that the additions overlap
  for (int64_t col = 0; col < x.cols; col += kSegment) {
    const int length = int(smaller(kSegment, x.cols - col));
    const float* values = read_segment(x, row, col, length, scratch);
#pragma GCC unroll 4
    for (int i = 0; i < kSegment; i += kLanes) {
      const F offset = (I)lane_numbers() + i < length ? load<F>(values + i) - center : F{};
      sums[i / kLanes % 4] += Squared ? offset * offset : offset;
    }
  }
  const F lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0.0f;
  for (int i = 0; i < kLanes; ++i) total += lanes[i];
  return total / float(x.cols);
}

}  // namespace

FP8_KERNEL(row_statistics)(const StatisticsArgs& a, const Context& context) {
  parallel_for(
      context, a.x.rows, ceil_div(kSegmentsPerTask, segments_per_row(a.x)), [&](int64_t row, int64_t last) {
        for (; row < last; ++row) {
          a.mean[row] = a.centered ? row_moment<false>(a.x, row, 0.0f) : 0.0f;
          a.rstd[row] = 1.0f / __builtin_sqrtf(row_moment<true>(a.x, row, a.mean[row]) + float(a.eps));
        }
      });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
