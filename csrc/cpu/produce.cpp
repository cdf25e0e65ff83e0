// Writes a produced matrix as it is, for a GEMM or a link that does not take FP8.
#include "cpu/produce.h"

namespace fp8::FP8_VARIANT {
namespace {

// Rows are walked in order, and each adds to its band's sums in memory.
void produce_band(const ProduceArgs& a, int64_t band) {
  const int64_t top = band * kSegment, bottom = smaller(top + kSegment, a.out.rows);
  const Matrix sums = shaped_like(a.out, a.from.column_sums, kF32);
  alignas(64) float values[kSegment];
  for (int64_t row = top; row < bottom; ++row) {
    for_columns(a.out.cols, [&](int64_t col, int length) {
      produce_segment(a.from, row, col, length, values);
      write_segment(a.out, row, col, length, values);
      if (!sums.data) return;
      if (row > top) add_segment(sums, band, col, length, values);
      write_segment(sums, band, col, length, values);
    });
  }
}

}  // namespace

FP8_KERNEL(produce)(const ProduceArgs& a, const Context& context) {
  const int64_t step = ceil_div(kSegmentsPerTask, kSegment * segments_per_row(a.out));
  parallel_for(context, ceil_div(a.out.rows, kSegment), step, [&](int64_t band, int64_t last) {
    for (; band < last; ++band) produce_band(a, band);
  });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
