// The two ends of a language model: the softmax of its loss, and the gradient of its embedding.
#include "cuda/chunk.cuh"
#include "cuda/math.cuh"

namespace fp8::cuda {
namespace {

constexpr int kLoads = 4;  // chunks that a thread loads before it uses the first
constexpr int kBlockColumns = kThreads * kChunk;

FP8_LANES F exponential(F x) { return two_to(x * kLog2E); }

// The logits at `col`, with -Inf in place of those that take no part.
FP8_LANES Chunk logits_of(const SoftmaxArgs& a, const RawChunk& raw, int64_t col) {
  Chunk x = values_of(raw, as_floats(a.logits).dtype);
  if (col + kChunk > a.columns)
    FP8_EACH (i, kChunk) x.v[i] = col + i < a.columns ? x.v[i] : -as_float(kInfinity);
  return x;
}

// A block takes a row. Each thread keeps a peak of its own, and scales its sum down when that rises.
__global__ void __launch_bounds__(kThreads) softmax_statistics_kernel(const SoftmaxArgs a) {
  __shared__ F peaks[kThreads], sums[kThreads];
  const int64_t row = blockIdx.x;
  F peak = kLowest, sum = 0.0f;
  for (int64_t first = threadIdx.x * kChunk; first < a.columns; first += kLoads * kBlockColumns) {
    RawChunk raw[kLoads];
    FP8_EACH (k, kLoads)
      raw[k] = load_raw(as_floats(a.logits), place_at(a.logits, row, first + k * kBlockColumns));
    FP8_EACH (k, kLoads) {
      const Chunk x = logits_of(a, raw[k], first + k * kBlockColumns);
      F raised = peak;
      FP8_EACH (i, kChunk) raised = fmaxf(raised, x.v[i]);
      sum *= exponential(peak - raised), peak = raised;
      FP8_EACH (i, kChunk) sum += exponential(x.v[i] - peak);
    }
  }
  for (U half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) peaks[threadIdx.x] = peak, sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= half) continue;
    const F other = peaks[threadIdx.x + half], raised = fmaxf(peak, other);
    sum = sum * exponential(peak - raised) + sums[threadIdx.x + half] * exponential(other - raised),
    peak = raised;
  }
  if (threadIdx.x) return;
  const int64_t label = a.labels[row] - a.first_token;
  a.peak[row] = peak, a.total[row] = sum;
  a.target[row] = label >= 0 && label < a.columns ? load_floats(a.logits, {row, label, 1}).v[0] : 0.0f;
}

// A block takes kLoads * kBlockColumns logits of one row.
__global__ void __launch_bounds__(kThreads) softmax_gradient_kernel(const SoftmaxArgs a) {
  const U per_row = U(ceil_div(a.logits.cols, kLoads * kBlockColumns));
  const int64_t row = blockIdx.x / per_row;
  const int64_t first = int64_t(blockIdx.x % per_row) * kLoads * kBlockColumns + threadIdx.x * kChunk;
  RawChunk raw[kLoads];
  FP8_EACH (k, kLoads)
    raw[k] = load_raw(as_floats(a.logits), place_at(a.logits, row, first + k * kBlockColumns));
  const int64_t label = a.labels[row] - a.first_token;
  const F peak = a.peak[row], share = 1.0f / a.total[row], upstream = a.upstream[row];
  FP8_EACH (k, kLoads) {
    const int64_t col = first + k * kBlockColumns;
    const int hot = label >= col && label < smaller(col + kChunk, a.columns) ? int(label - col) : -1;
    Chunk x = logits_of(a, raw[k], col);
    FP8_EACH (i, kChunk) x.v[i] = (exponential(x.v[i] - peak) * share - (i == hot ? 1.0f : 0.0f)) * upstream;
    store_chunk(as_floats(a.gradient), place_at(a.logits, row, col), x);
  }
}

// The first of a run of equal ids does the work of all, so the order of additions is fixed.
__global__ void __launch_bounds__(kThreads) indexed_rows_kernel(const IndexedRowsArgs a) {
  const U per_row = U(ceil_div(a.x.cols, kBlockColumns));
  const int64_t first = blockIdx.x / per_row, id = a.ids[first];
  if (id < 0 || id >= a.total.rows || (first > 0 && a.ids[first - 1] == id)) return;
  const Place at =
      place_at(a.total, id, int64_t(blockIdx.x % per_row) * kBlockColumns + threadIdx.x * kChunk);
  Chunk sum = {};
  for (int64_t next = first; next < a.x.rows && a.ids[next] == id; next += kLoads) {
    RawChunk raw[kLoads];
    FP8_EACH (k, kLoads) {
      const int64_t i = smaller(next + k, a.x.rows - 1);
      raw[k] = load_raw(as_floats(a.x), {a.order[i], at.col, i == next + k && a.ids[i] == id ? at.count : 0});
    }
    FP8_EACH (k, kLoads) add_chunk(sum, values_of(raw[k], as_floats(a.x).dtype));
  }
  add_chunk(sum, load_floats(a.total, at));
  store_chunk(as_floats(a.total), at, sum);
}

}  // namespace

FP8_KERNEL(softmax_statistics)(const SoftmaxArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(softmax_statistics_kernel, a.logits.rows, kThreads, a);
  return queue.error();
}

FP8_KERNEL(softmax_gradient)(const SoftmaxArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(softmax_gradient_kernel, a.logits.rows * ceil_div(a.logits.cols, kLoads * kBlockColumns),
               kThreads, a);
  return queue.error();
}

FP8_KERNEL(add_indexed_rows)(const IndexedRowsArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(indexed_rows_kernel, a.x.rows * ceil_div(a.x.cols, kBlockColumns), kThreads, a);
  return queue.error();
}

}  // namespace fp8::cuda
