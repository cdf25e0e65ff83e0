// Moves attention's heads between the QKV matrix and their own tensors, and turns them by their positions.
#include "cpu/segment.h"

namespace fp8::FP8_VARIANT {
namespace {

void turn_head(const RotaryArgs& a, const float* angles, const Matrix& from, const Matrix& to) {
  alignas(64) float spare[4][kSegment], first[kSegment], second[kSegment];
  const Matrix table = one_row(const_cast<float*>(angles), kF32, 2 * a.pairs);
  const float sign = a.backward ? -1.0f : 1.0f;
  for_columns(a.pairs, [&](int64_t col, int length) {
    const float *xs = read_segment(from, 0, col, length, spare[0]),
                *ys = read_segment(from, 0, a.pairs + col, length, spare[1]),
                *cosines = read_segment(table, 0, col, length, spare[2]),
                *sines = read_segment(table, 0, a.pairs + col, length, spare[3]);
    FP8_EACH_VECTOR (i) {
      const F x = load<F>(xs + i), y = load<F>(ys + i), c = load<F>(cosines + i),
              s = load<F>(sines + i) * sign;
      store(first + i, x * c - y * s), store(second + i, y * c + x * s);
    }
    write_segment(to, 0, col, length, first);
    write_segment(to, 0, a.pairs + col, length, second);
  });
}

void move_heads(const RotaryArgs& a, int64_t token) {
  const DType dtype = a.joined.dtype;
  const int64_t width = a.heads.width;
  for (int64_t index = 0; index * width < a.joined.cols; ++index) {
    const Head head = head_at(a.heads, uint32_t(index));
    const Matrix joined = one_row(address(a.joined, token, index * width), dtype, width);
    const Matrix apart = one_row(head_address(a.heads, head, uint32_t(token), dtype), dtype, width);
    const Matrix &from = a.backward ? apart : joined, &to = a.backward ? joined : apart;
    const int64_t turned = head.part < 2 ? 2 * a.pairs : 0;
    if (turned) turn_head(a, a.table + token / a.heads.samples * turned, from, to);
    memcpy(address(to, 0, turned), address(from, 0, turned), (width - turned) * element_size(dtype));
  }
}

}  // namespace

FP8_KERNEL(rotary)(const RotaryArgs& a, const Context& context) {
  parallel_rows(context, a.joined, [&](int64_t token) { move_heads(a, token); });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
