// Appends the outlier channels' values and residuals to a cast's result. A warp takes a row, and computes its few
// values again, so that the casts' own kernels need no register for them.
#include "cuda/outliers.cuh"

#include "common/outliers.h"
#include "cuda/produce.cuh"

namespace fp8::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kBlockRows = kThreads / kWarp;

FP8_LANES F load_float(const Matrix& m, int64_t row, int64_t col) {
  const char* const p = address(m, row, col);
  if (m.dtype == kF32) return *reinterpret_cast<const F*>(p);
  const U bits = *reinterpret_cast<const uint16_t*>(p);
  return m.dtype == kBF16 ? as_float(I(bits << 16)) : from_half(bits);
}

// Adding -0 changes no value, and not even the sign of a zero.
FP8_LANES F shift_of(const Producer& p, int64_t col) { return p.shift.data ? load_float(p.shift, 0, col) : -0.0f; }

// One value of a copy, a norm or an activation, as `produce_chunk` computes it.
FP8_LANES F produce_value(const Producer& p, int64_t row, int64_t col) {
  const F input = load_float(p.input, row, col);
  if (p.kind == kNorm)
    return multiply_add((input - p.mean[row]) * p.rstd[row], load_float(p.gain, 0, col), shift_of(p, col));
  const F x = input + shift_of(p, col);
  if (p.kind == kCopy) return x;
  if (!is_gated(p.kind)) return (p.kind == kGelu ? gelu(x) : gelu_tanh(x)).value;
  const int64_t beside = col + p.input.cols / 2;
  const F linear = load_float(p.input, row, beside) + shift_of(p, beside);
  return p.kind == kSwiglu ? glu<kSwiglu>(x, linear) : glu<kGeglu>(x, linear);
}

struct Pair {
  F first, second;
};

FP8_LANES Pair pair_at(const ProducedCastArgs& a, int64_t row, int64_t pair) {
  const int64_t col = channel_of(a, pair);
  if (col < 0) return {0.0f, 0.0f};
  const F value = produce_value(a.from, row, col);
  const U code = *reinterpret_cast<const uint8_t*>(address(a.q, row, col));
  const F residual = value - from_e4m3(code, 0) * scale_of(a.q, row, col);
  return a.outliers.residual_first ? Pair{residual, value} : Pair{value, residual};
}

__global__ void __launch_bounds__(kThreads, 4) append_rows(const __grid_constant__ ProducedCastArgs a) {
  const Matrix& q = a.q;
  const int64_t row = int64_t(blockIdx.x) * kBlockRows + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t first = first_appended(a), width = scale_width(q);
  I scale = 0;
  for (int64_t col = lane * width; row < q.rows && col < a.x.cols; col += kWarp * width)
    scale = greater(scale, as_int(scale_of(q, row, col)));
  scale = group_max<kWarp>(scale);
  for (int64_t col = first + lane * width; row < rows_with_scales(q) && col < q.cols; col += kWarp * width)
    set_appended_scale(q, row, col, scale);
  if (row >= q.rows) return;

  for (int64_t col = a.x.cols + lane; col < first; col += kWarp) *address(q, row, col) = 0;
  const F inverse = 1.0f / as_float(scale);
  I clipped = 0;  // which the cast itself has counted
  for (int64_t word = lane; first + 4 * word < q.cols; word += kWarp) {
    const Pair low = pair_at(a, row, 2 * word), high = pair_at(a, row, 2 * word + 1);
    const U codes = encode_word<E4M3>(low.first, low.second, high.first, high.second, inverse, clipped);
    char* const target = address(q, row, first + 4 * word);
    if (aligned(target, 4)) {
      *reinterpret_cast<U*>(target) = codes;
    } else {
      store8(target, 4, {codes, 0});
    }
  }
}

}  // namespace

void append_outliers(Queue& queue, const ProducedCastArgs& a) {
  if (a.outliers.channels) queue.launch(append_rows, ceil_div(rows_with_scales(a.q), kBlockRows), kThreads, a);
}

void append_outliers(Queue& queue, const CastArgs& a) { append_outliers(queue, as_copy(a)); }

}  // namespace fp8::cuda
