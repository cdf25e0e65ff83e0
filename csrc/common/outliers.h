// Where the outlier channels' columns lie in a cast's result, and their scales. The cast has written the rest.
#pragma once

#include "common/matrix.h"

namespace fp8 {

FP8_SHARED int64_t first_appended(const CastArgs& a) { return segments_per_row(a.x) * kSegment; }

// The columns under one scale.
FP8_SHARED int64_t scale_width(const Matrix& q) {
  return q.layout != kSegments ? kRun : q.scale_cols > 1 ? kSegment : q.cols;
}

// Packed scales also exist for the rows that fill the last tile.
FP8_SHARED int64_t rows_with_scales(const Matrix& q) {
  return q.layout == kPackedRuns ? ceil_div(q.rows, kSegment) * kSegment : q.rows;
}

FP8_SHARED void set_appended_scale(const Matrix& q, int64_t row, int64_t col, int32_t bits) {
  if (q.layout != kSegments) {
    set_run_scale(q, row, col, bits);
  } else if (q.scale_cols > 1 && row % q.block_rows == 0) {
    memcpy(scale_at(q, row, col), &bits, 4);
  }
}

// The channel of a pair of columns, or -1 if they are zeros.
FP8_SHARED int64_t channel_of(const CastArgs& a, int64_t pair) {
  if (pair >= a.outliers.count) return -1;
  const int64_t channel = a.outliers.channels[pair];
  return channel >= 0 && channel < a.x.cols ? channel : -1;
}

}  // namespace fp8
