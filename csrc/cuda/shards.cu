// Joining FP8 shards, each with a scale of its own, into one operand. A block moves one 128x128 tile.
#include "cuda/cast_tile.cuh"

namespace fp8::cuda {
namespace {

// Four codes times `ratio`, which is a power of two below 1.
template <class Fmt>
FP8_LANES U rescaled(U word, F ratio) {
  const auto value = [&](int i) {
    return Fmt::kMantissa == E4M3::kMantissa ? from_e4m3(word, i) : from_e5m2(word, i);
  };
  I clipped = 0;
  return encode_word<Fmt>(value(0), value(1), value(2), value(3), ratio, clipped);
}

template <class Fmt>
__global__ void __launch_bounds__(kTileThreads, 2) join_shards_kernel(const __grid_constant__ JoinArgs a) {
  __shared__ U staged[kSegment * kRowGroups];
  const Matrix whole = joined_shape(a);
  Tile t;
  place_tile(whole, t);
  uint2 codes[kTileRows];
  F scales[kTileRows];
  FP8_EACH (r, kTileRows) {
    const Place at = place_in_tile(whole, t, r);
    const U row = at.count ? U(at.row) : 0, height = U(a.shards.first.rows);
    const Matrix shard = message_at(a.shards, row / height);
    codes[r] = load8(static_cast<const char*>(shard.data) + row % height * shard.cols + at.col, at.count);
    scales[r] = *shard.scale;
  }
  const F common = largest_scale(a);
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.scale = common;
  FP8_EACH (r, kTileRows) {
    if (scales[r] != common) {
      const F ratio = scales[r] / common;
      codes[r] = {rescaled<Fmt>(codes[r].x, ratio), rescaled<Fmt>(codes[r].y, ratio)};
    }
    const Place at = place_in_tile(whole, t, r);
    if (a.q.data) store8(static_cast<char*>(a.q.data) + at.row * whole.cols + at.col, at.count, codes[r]);
  }
  if (!a.qt.data) return;
  FP8_EACH (c, kChunk) {
    U column = 0;
    FP8_EACH (r, kTileRows) column |= ((c < 4 ? codes[r].x : codes[r].y) >> 8 * (c % 4) & 0xFF) << 8 * r;
    staged[staged_index(t.left + c, t.top / kTileRows)] = column;
  }
  store_staged(a.qt, t, staged);
}

}  // namespace

FP8_KERNEL(join_shards)(const JoinArgs& a, const Context& context) {
  Queue queue(context);
  const auto kernel = a.shards.first.dtype == kE4M3 ? join_shards_kernel<E4M3> : join_shards_kernel<E5M2>;
  queue.launch(kernel, tile_count(joined_shape(a)), kTileThreads, a);
  return queue.error();
}

}  // namespace fp8::cuda
