// Moving tokens to their experts and back, and the experts' weighted activation.
#include "cuda/produce.cuh"

namespace fp8::cuda {
namespace {

constexpr int kWeighedRows = kThreads / 32;  // a warp takes a row

FP8_SHARED Matrix picked_shape(const PickArgs& a) {
  return {nullptr, nullptr, a.out.first.dtype, a.rows, a.out.first.cols, 1, 1};
}

__global__ void __launch_bounds__(kThreads) pick_kernel(const __grid_constant__ PickArgs a) {
  const Place at = place_in_group(picked_shape(a), blockIdx.x), within = {0, at.col, at.count};
  Chunk total = {};
  for (int64_t k = 0; k < a.count && at.count; ++k) {
    const int64_t pick = a.picks[at.row * a.count + k];
    if (pick >= 0) add_chunk(total, load_chunk(row_at(a.x, pick), within));
  }
  const Matrix row = row_at(a.out, at.row);
  if (row.dtype != kE4M3) return store_chunk(as_floats(row), within, total);
  const F scale = as_float(scale_bits<E4M3>(group_max<kSegmentThreads>(chunk_amax(total))));
  if (leads_segment(at)) row.scale[at.col / kSegment] = scale;
  I clipped = 0;
  store_encoded<E4M3>(row, within, total, scale, clipped);
}

FP8_LANES Chunk produced(const Producer& p, const Place& at) {
  return produce_chunk(p, at, load_floats(p.input, input_place(p, at)), {});
}

// `forward` is `weigh.from` without its upstream.
struct WeighLaunch {
  WeighArgs weigh;
  Producer forward;
};

__global__ void __launch_bounds__(kThreads) weigh_kernel(const __grid_constant__ WeighLaunch both) {
  const WeighArgs& a = both.weigh;
  const int64_t row = int64_t(blockIdx.x) * kWeighedRows + threadIdx.x / 32, first = threadIdx.x % 32 * kChunk;
  const F weight = row < a.out.rows ? a.weights[row] : 0.0f;
  for (int64_t col = first; col < a.out.cols; col += 32 * kChunk) {
    const Place at = place_at(a.out, row, col);
    Chunk x = produced(a.from, at);
    FP8_EACH (i, kChunk) x.v[i] *= weight;
    store_chunk(as_floats(a.out), at, x);
  }
  if (!a.weight_grads) return;
  F sum = 0.0f;
  for (int64_t col = first; col < a.from.upstream.cols; col += 32 * kChunk) {
    const Place at = place_at(a.from.upstream, row, col);
    const Chunk x = produced(both.forward, at), upstream = load_floats(a.from.upstream, at);
    FP8_EACH (i, kChunk) sum += x.v[i] * upstream.v[i];
  }
  sum = warp_sum(sum);
  if (row < a.out.rows && threadIdx.x % 32 == 0) a.weight_grads[row] = sum;
}

}  // namespace

FP8_KERNEL(pick_rows)(const PickArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(pick_kernel, group_count(picked_shape(a)), kThreads, a);
  return queue.error();
}

FP8_KERNEL(weigh_activation)(const WeighArgs& a, const Context& context) {
  WeighLaunch both = {a, a.from};
  both.forward.upstream.data = nullptr;
  Queue queue(context);
  queue.launch(weigh_kernel, ceil_div(a.out.rows, kWeighedRows), kThreads, both);
  return queue.error();
}

}  // namespace fp8::cuda
