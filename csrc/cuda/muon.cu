// Muon's passes before and after the orthogonalization: the momentum's update, and the master's.
#include "cuda/noise.cuh"
// The shared arithmetic needs the lane types first.
#include "common/muon.h"

namespace fp8::cuda {
namespace {

// So that a warp raises a weight's amax seldom: reads of one address queue up in the L2 cache.
constexpr int kBlockGroups = 8;

FP8_LANES uint8_t* exponent_at(const MomentumArgs& a, const Place& at) {
  return a.exponents + at.row * segments_per_row(a.grad) + at.col / kSegment;
}

FP8_LANES Chunk read_codes(const MomentumArgs& a, const Place& at) {
  const uint2 codes = load8(address(a.momentum, at.row, at.col), at.count);
  const F scale = at.count ? as_float(I(*exponent_at(a, at)) << 23) : 0.0f;
  Chunk m;
  FP8_EACH (i, kChunk) m.v[i] = decode_momentum(I((i < 4 ? codes.x : codes.y) >> 8 * (i % 4)), scale);
  return m;
}

// The whole warp must call it.
FP8_LANES void write_codes(const MomentumArgs& a, const Place& at, const Chunk& m) {
  const I exponent = momentum_exponent(group_max<kSegmentThreads>(chunk_amax(m)));
  const F inverse = 1.0f / as_float(exponent << 23);
  __syncwarp();  // the segment's old exponent has been read by all of its threads
  if (leads_segment(at)) *exponent_at(a, at) = uint8_t(exponent);
  const ChunkNoise noise = chunk_noise(a.key, at.row * a.grad.cols + at.col, kFp8Noise);
  U codes[kChunk];
  FP8_EACH (i, kChunk) codes[i] = U(encode_momentum(m.v[i], inverse, noise_at(noise, i)));
  store_codes(a.momentum, at, codes);
}

template <bool Compact>
__global__ void __launch_bounds__(kThreads, 4) momentum_kernel(const MomentumArgs a) {
  const Place at = place_in_group(a.grad, blockIdx.x);
  const Chunk grad = load_floats(a.grad, at);
  Chunk m = Compact ? read_codes(a, at) : load_floats(a.momentum, at), direction;
  FP8_EACH (i, kChunk) direction.v[i] = advance(a, grad.v[i], m.v[i]);
  if (Compact) {
    write_codes(a, at, m);
  } else {
    store_chunk(a.momentum, at, m);
  }
  store_chunk(a.direction, at, direction);
}

// Returns the largest magnitude of the stored masters.
template <DType MasterDType>
FP8_LANES I descend_chunk(const DescentArgs& a, const Place& at) {
  const Matrix masters = shaped_like(a.master, a.master.data, MasterDType);
  const Chunk update = load_floats(a.update, at);
  Chunk master = load_chunk(masters, at);
  const ChunkNoise noise = chunk_noise(a.key, a.first_index + at.row * a.full_cols + at.col, kMasterNoise);
  U codes[kChunk];
  FP8_EACH (i, kChunk) {
    master.v[i] = descended(a, master.v[i], update.v[i]);
    codes[i] = round_master<MasterDType>(master.v[i], noise, i);
  }
  store_codes(masters, at, codes);
  if (a.weight.data) store_chunk(a.weight, at, master);
  return chunk_amax(master);
}

template <DType MasterDType>
__global__ void __launch_bounds__(kThreads, 4) descent_kernel(const DescentArgs a) {
  const int64_t first = int64_t(blockIdx.x) * kBlockGroups;
  const int64_t end = smaller(first + kBlockGroups, group_count(a.master));
  I amax = 0;
#pragma unroll 1
  for (int64_t group = first; group < end; ++group)
    amax = greater(amax, descend_chunk<MasterDType>(a, place_in_group(a.master, group)));
  if (a.amax) warp_raise(a.amax, amax);
}

}  // namespace

FP8_KERNEL(advance_momentum)(const MomentumArgs& args, const Context& context) {
  MomentumArgs a = args;
  a.key = mixed_key(a.key);
  Queue queue(context);
  queue.launch(a.exponents ? momentum_kernel<true> : momentum_kernel<false>, group_count(a.grad), kThreads, a);
  return queue.error();
}

FP8_KERNEL(descend)(const DescentArgs& args, const Context& context) {
  DescentArgs a = args;
  a.key = mixed_key(a.key);
  const auto kernel = a.master.dtype == kF16    ? descent_kernel<kF16>
                      : a.master.dtype == kBF16 ? descent_kernel<kBF16>
                                                : descent_kernel<kF32>;
  Queue queue(context);
  queue.launch(kernel, ceil_div(group_count(a.master), kBlockGroups), kThreads, a);
  return queue.error();
}

}  // namespace fp8::cuda
