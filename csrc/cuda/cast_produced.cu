// Casts that compute their values as they read, and the row statistics that a norm needs first.
#include "cuda/cast_tile.cuh"

namespace fp8::cuda {
namespace {

constexpr int kRowsPerBlock = kThreads / 32;

// The mean over a row of x - center, or of its square. The whole warp must call it.
FP8_LANES F row_moment(const Matrix& x, int64_t row, F center, bool squared) {
  F sum = 0.0f;
  for (int64_t col = threadIdx.x % 32 * kChunk; col < x.cols; col += 32 * kChunk) {
    const Place at = place_at(x, row, col);
    const Chunk chunk = load_chunk(as_floats(x), at);
    FP8_EACH (i, kChunk) {
      const F offset = i < at.count ? chunk.v[i] - center : 0.0f;
      sum += squared ? offset * offset : offset;
    }
  }
  for (int distance = 16; distance > 0; distance /= 2)
    sum += as_float(__shfl_xor_sync(0xFFFFFFFFu, as_int(sum), distance));
  return sum / F(x.cols);
}

// A warp takes a row, and reads it the second time from cache.
__global__ void __launch_bounds__(kThreads) statistics_kernel(const StatisticsArgs a) {
  const int64_t row = int64_t(blockIdx.x) * kRowsPerBlock + threadIdx.x / 32;
  const F mean = a.centered ? row_moment(a.x, row, 0.0f, false) : 0.0f;
  const F variance = row_moment(a.x, row, mean, true);
  if (row < a.x.rows && threadIdx.x % 32 == 0)
    a.mean[row] = mean, a.rstd[row] = 1.0f / square_root(variance + F(a.eps));
}

template <class Fmt>
void cast_produced_as(Queue& queue, ProducedCastArgs a) {
  if (a.scaling == kPerBand || (a.scaling == kPerTensor && !a.given)) {
    queue.zero_scales(a.q);
    queue.zero_scales(a.qt);
    queue.launch(measure_tile<Fmt, ProducedCastArgs>, tile_count(a.x), kTileThreads, a);
    if (a.scaling == kPerTensor) a.given = (a.q.data ? a.q : a.qt).scale;
  }
  queue.launch(cast_tile<Fmt, ProducedCastArgs>, tile_count(a.x), kTileThreads, a);
}

}  // namespace

FP8_KERNEL(cast_produced)(const ProducedCastArgs& a, const Context& context) {
  Queue queue(context);
  (a.q.data ? a.q : a.qt).dtype == kE4M3 ? cast_produced_as<E4M3>(queue, a)
                                         : cast_produced_as<E5M2>(queue, a);
  return queue.error();
}

FP8_KERNEL(row_statistics)(const StatisticsArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(statistics_kernel, ceil_div(a.x.rows, kRowsPerBlock), kThreads, a);
  return queue.error();
}

}  // namespace fp8::cuda
