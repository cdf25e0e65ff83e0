// Moving tokens to their experts and back, and the experts' weighted activation.
#include "cpu/encode.h"
#include "cpu/produce.h"

namespace fp8::FP8_VARIANT {
namespace {

void write_picked(const Matrix& row, int64_t col, int length, const float* values) {
  if (row.dtype != kE4M3) return write_segment(row, 0, col, length, values);
  alignas(64) uint8_t codes[kSegment];
  const float scale = float_of(scale_bits<E4M3>(max_lane(segment_peak(values))));
  encode_segment<E4M3>(values, UniformScale<E4M3>{scale}, codes);
  row.scale[col / kSegment] = scale;
  memcpy(address(row, 0, col), codes, length);
}

}  // namespace

FP8_KERNEL(pick_rows)(const PickArgs& a, const Context& context) {
  Matrix shape = a.out.first;
  shape.rows = a.rows;
  parallel_rows(context, shape, [&](int64_t row) {
    const int64_t* picks = a.picks + row * a.count;
    for_columns(shape.cols, [&](int64_t col, int length) {
      alignas(64) float total[kSegment] = {};
      for (int64_t k = 0; k < a.count; ++k)
        if (picks[k] >= 0) add_segment(row_at(a.x, picks[k]), 0, col, length, total);
      write_picked(row_at(a.out, row), col, length, total);
    });
  });
  return nullptr;
}

FP8_KERNEL(weigh_activation)(const WeighArgs& a, const Context& context) {
  Producer forward = a.from;
  forward.upstream.data = nullptr;
  parallel_rows(context, a.out, [&](int64_t row) {
    alignas(64) float values[kSegment], scratch[kSegment];
    for_columns(a.out.cols, [&](int64_t col, int length) {
      produce_segment(a.from, row, col, length, values);
      FP8_EACH_VECTOR (i) store(values + i, load<F>(values + i) * a.weights[row]);
      write_segment(a.out, row, col, length, values);
    });
    if (!a.weight_grads) return;
    F sum = {};
    for_columns(a.from.upstream.cols, [&](int64_t col, int length) {
      produce_segment(forward, row, col, length, values);
      const float* upstream = read_segment(a.from.upstream, row, col, length, scratch);
      FP8_EACH_VECTOR (i) sum += load<F>(values + i) * load<F>(upstream + i);
    });
    a.weight_grads[row] = sum_lanes(sum);
  });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
