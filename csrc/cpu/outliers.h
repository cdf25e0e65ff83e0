// Appends the outlier channels' values and residuals to a cast's result.
#pragma once

#include "common/outliers.h"
#include "cpu/produce.h"

namespace fp8::FP8_VARIANT {

// One segment of a row of the source, beside what its codes stand for. Channels in ascending order read each once.
struct RoundedSegment {
  alignas(64) float exact[kSegment], rounded[kSegment];
  int64_t start = -1;

  void move_to(const ProducedCastArgs& a, int64_t row, int64_t col) {
    if (start == col - col % kSegment) return;
    start = col - col % kSegment;
    const int length = int(smaller(kSegment, a.x.cols - start));
    produce_segment(a.from, row, start, length, exact);
    read_into(a.q, row, start, length, rounded);
  }
};

static inline void append_to_row(const ProducedCastArgs& a, int64_t row) {
  const Matrix& q = a.q;
  const int64_t first = first_appended(a), width = scale_width(q);
  float scale = 0.0f;
  for (int64_t col = 0; row < q.rows && col < a.x.cols; col += width)
    if (const float own = scale_of(q, row, col); own > scale) scale = own;
  for (int64_t col = first; col < q.cols; col += width) set_appended_scale(q, row, col, bits_of(scale));
  if (row >= q.rows) return;

  memset(address(q, row, a.x.cols), 0, first - a.x.cols);
  const int residual_place = a.outliers.residual_first ? 0 : 1;
  RoundedSegment segment;
  for (int64_t col = first; col < q.cols; col += kSegment) {
    alignas(64) float pairs[kSegment] = {};
    for (int i = 0; i < kSegment; i += 2) {
      const int64_t channel = channel_of(a, (col - first + i) / 2);
      if (channel < 0) continue;
      segment.move_to(a, row, channel);
      const float value = segment.exact[channel % kSegment];
      pairs[i + residual_place] = value - segment.rounded[channel % kSegment];
      pairs[i + 1 - residual_place] = value;
    }
    encode_segment<E4M3>(pairs, UniformScale<E4M3>{scale}, reinterpret_cast<uint8_t*>(address(q, row, col)));
  }
}

// It does nothing for a cast without outlier channels.
static inline void append_outliers(ProducedCastArgs a, const Context& context) {
  if (!a.outliers.channels) return;
  a.from.saved = {};  // which the cast has written
  const int64_t step = ceil_div(kSegmentsPerTask, segments_per_row(a.q));
  parallel_for(context, rows_with_scales(a.q), step, [&](int64_t row, int64_t last) {
    for (; row < last; ++row) append_to_row(a, row);
  });
}

}  // namespace fp8::FP8_VARIANT
