// Accumulating gradients in FP8, and the sum of their squares.
#include "cuda/noise.cuh"

namespace fp8::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 4) accumulate_kernel(const AccumulateArgs a) {
  const Place at = place_in_group(a.acc, blockIdx.x);
  Chunk total = load_chunk(a.x, at);
  if (!a.overwrite) {
    const Chunk old = load_chunk(a.acc, at);
    FP8_EACH (i, kChunk) total.v[i] += old.v[i];
  }
  const F scale = as_float(scale_bits<E4M3>(group_max<kSegmentThreads>(chunk_amax(total)))),
          inverse = 1.0f / scale;
  __syncwarp();  // the segment's old scale has been read by all of its threads
  if (leads_segment(at)) *scale_at(a.acc, at.row, at.col) = scale;
  U codes[kChunk];
  const ChunkNoise noise = chunk_noise(a.key, at.row * a.acc.cols + at.col, kFp8Noise);
  FP8_EACH (i, kChunk) codes[i] = U(encode_stochastic<E4M3>(total.v[i] * inverse, noise_at(noise, i)));
  store_codes(a.acc, at, codes);
}

// As many tensors as fit in the 4 KB of a launch's arguments.
struct SquaresBatch {
  static constexpr int kCapacity = 63;
  Matrix tensors[kCapacity];
  double* partials;
  int count;
};
static_assert(sizeof(SquaresBatch) <= 4096);

// Each block owns one partial sum, so the order of additions is fixed.
__global__ void __launch_bounds__(kThreads) squares_kernel(const __grid_constant__ SquaresBatch a) {
  __shared__ double sums[kThreads];
  double sum = 0.0;
  for (int t = 0; t < a.count; ++t) {
    const Matrix x = a.tensors[t];
    for (int64_t group = blockIdx.x; group < group_count(x); group += gridDim.x) {
      const Chunk chunk = load_chunk(x, place_in_group(x, group));
      FP8_EACH (i, kChunk) sum += double(chunk.v[i]) * double(chunk.v[i]);
    }
  }
  sums[threadIdx.x] = sum;
  for (U half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) a.partials[blockIdx.x] += sums[0];
}

}  // namespace

FP8_KERNEL(accumulate)(const AccumulateArgs& args, const Context& context) {
  AccumulateArgs a = args;
  a.key = mixed_key(a.key);
  flatten_if_possible(a.acc, a.x);
  Queue queue(context);
  queue.launch(accumulate_kernel, group_count(a.acc), kThreads, a);
  return queue.error();
}

FP8_KERNEL(add_squares)(const SquaresArgs& a, const Context& context) {
  const Matrix* tensors = reinterpret_cast<const Matrix*>(&a + 1);
  Queue queue(context);
  for (int64_t next = 0; next < a.count;) {
    SquaresBatch batch = {};
    batch.partials = a.partials;
    int64_t most_groups = 0;
    while (next < a.count && batch.count < SquaresBatch::kCapacity) {
      Matrix& x = batch.tensors[batch.count++] = tensors[next++];
      flatten_if_possible(x);
      if (group_count(x) > most_groups) most_groups = group_count(x);
    }
    queue.launch(squares_kernel, smaller(most_groups, kPartialSums), kThreads, batch);
  }
  return queue.error();
}

}  // namespace fp8::cuda
