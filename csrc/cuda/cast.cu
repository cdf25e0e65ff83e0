// Which kernels a cast launches.
#include "cuda/cast_runs.cuh"
#include "cuda/cast_stream.cuh"
#include "cuda/cast_tile.cuh"
#include "cuda/cast_whole.cuh"
#include "cuda/outliers.cuh"

namespace fp8::cuda {
namespace {

int64_t stream_blocks(const Matrix& x) { return ceil_div(group_count(x), kInFlight); }

// As `measure_stream`, for one aligned row of BF16 in whole chunks.
template <class Fmt>
__global__ void __launch_bounds__(kThreads) measure_bfloats(const CastArgs a) {
  const uint4* const chunks = static_cast<const uint4*>(a.x.data);
  const int64_t count = a.x.cols / kChunk, stride = int64_t(gridDim.x) * kThreads;
  I amax = 0;
  for (int64_t first = int64_t(blockIdx.x) * kThreads + threadIdx.x; first < count; first += kInFlight * stride) {
    uint4 raw[kInFlight] = {};
    FP8_EACH (i, kInFlight)
      if (first + i * stride < count) raw[i] = chunks[first + i * stride];
    FP8_EACH (i, kInFlight)
      FP8_EACH (j, kChunk) amax = greater(amax, finite_magnitude(bfloat_at(raw[i], j)));
  }
  if (a.amax) warp_raise(a.amax, amax);
  if (a.q.scale) warp_raise(a.q.scale, scale_bits<Fmt>(amax));
}

template <class Fmt>
void measure_tensor(Queue& queue, Matrix x, float* scale, float* amax) {
  flatten_if_possible(x);
  CastArgs a = {};
  a.x = x, a.q.scale = scale, a.scaling = kPerTensor, a.amax = amax;
  if (x.dtype == kBF16 && x.rows == 1 && x.cols % kChunk == 0 && are_aligned(x.data))
    return queue.launch(measure_bfloats<Fmt>, smaller(stream_blocks(x), 528), kThreads, a);  // 4 on an H100's SM
  // Enough blocks to fill any GPU, and few enough that their final atomics cost nothing.
  queue.launch(measure_stream<Fmt>, smaller(stream_blocks(x), 2048), kThreads, a);
}

template <class Fmt>
void cast_as(Queue& queue, CastArgs a) {
  if (a.guess) {
    if (a.phases & kTry) measure_tensor<Fmt>(queue, a.x, &a.guess->needed, a.amax);
    if (!(a.phases & kSettle)) return;
    end_guess(queue, a);
  } else if (a.scaling == kPerTensor && !a.given) {
    const Matrix& result = a.q.data ? a.q : a.qt;
    queue.zero_scales(result);
    measure_tensor<Fmt>(queue, a.x, result.scale, a.amax);
    a.given = result.scale, a.amax = nullptr;
    if (cast_whole_tiles(queue, a)) return;
  } else if (a.scaling == kPerBand) {
    queue.zero_scales(a.q);
    queue.zero_scales(a.qt);
    if (a.qt.data) {
      queue.launch(measure_tile<Fmt, CastArgs>, tile_count(a.x), kTileThreads, a);
    } else {
      queue.launch(measure_stream<Fmt>, stream_blocks(a.x), kThreads, a);
    }
  }
  if (a.qt.data || a.scaling == kPerTile)
    return queue.launch(cast_tile<Fmt, CastArgs>, tile_count(a.x), kTileThreads, a);
  if (a.scaling != kPerBand) flatten_if_possible(a.x, a.q);
  queue.launch(cast_stream<Fmt>, stream_blocks(a.x), kThreads, a);
}

}  // namespace

FP8_KERNEL(cast)(const CastArgs& a, const Context& context) {
  Queue queue(context);
  if (a.scaling >= kPerRun)
    cast_runs(queue, a);
  else if (!cast_whole_tiles(queue, a))
    (a.q.data ? a.q : a.qt).dtype == kE4M3 ? cast_as<E4M3>(queue, a) : cast_as<E5M2>(queue, a);
  append_outliers(queue, a);
  return queue.error();
}

FP8_KERNEL(encode_messages)(const EncodeArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(a.corrections ? encode_stream<true> : encode_stream<false>, stream_blocks(a.x), kThreads, a);
  return queue.error();
}

FP8_KERNEL(raise_amax)(const AmaxArgs& a, const Context& context) {
  Queue queue(context);
  measure_tensor<E4M3>(queue, a.x, nullptr, a.amax);
  return queue.error();
}

}  // namespace fp8::cuda
