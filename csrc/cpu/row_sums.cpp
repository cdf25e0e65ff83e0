// The last step of a bias's or a gain's gradient: adding up the partial sums that another kernel wrote.
#include "cpu/segment.h"

namespace fp8::FP8_VARIANT {

FP8_KERNEL(add_row_sums)(const RowSumsArgs& a, const Context&) {
  for_columns(a.cols, [&](int64_t col, int length) {
    alignas(64) float sums[kSegment] = {};
    for (int64_t row = 0; row < a.rows; ++row)
      for (int i = 0; i < length; ++i) sums[i] += a.parts[row * a.cols + col + i];
    for (int i = 0; i < length; ++i) a.total[col + i] = a.overwrite ? sums[i] : a.total[col + i] + sums[i];
  });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
