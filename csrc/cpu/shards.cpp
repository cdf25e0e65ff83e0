// Joining FP8 shards, each with a scale of its own, into one operand.
#include "cpu/tile.h"

namespace fp8::FP8_VARIANT {
namespace {

template <class Fmt, DType Type>
void join_tile(const JoinArgs& a, float common, int64_t index) {
  const Matrix whole = joined_shape(a);
  const int64_t row = index / segments_per_row(whole) * kSegment;
  const int64_t col = index % segments_per_row(whole) * kSegment;
  const int height = int(smaller(kSegment, whole.rows - row));
  const int width = int(smaller(kSegment, whole.cols - col));
  alignas(64) uint8_t codes[kSegment][kSegment];
  alignas(64) float values[kSegment];
  if (height < kSegment || width < kSegment) memset(codes, 0, sizeof codes);
  for (int r = 0; r < height; ++r) {
    const Matrix shard = message_at(a.shards, (row + r) / a.shards.first.rows);
    const char* source = address(shard, (row + r) % shard.rows, col);
    prefetch(source, 8 * shard.cols, kSegment);
    copy_codes(codes[r], reinterpret_cast<const uint8_t*>(source), width);
    if (*shard.scale != common) {
      FP8_EACH_VECTOR (i) store(values + i, load_values<Type>(codes[r], i));
      encode_segment<Fmt>(values, UniformScale<Fmt>{common / *shard.scale}, codes[r]);
    }
    if (a.q.data) copy_codes(address(a.q, row + r, col), codes[r], width);
  }
  if (a.qt.data) write_transposed(codes, height, width, a.qt, col, row);
}

}  // namespace

FP8_KERNEL(join_shards)(const JoinArgs& a, const Context& context) {
  const float common = *a.scale = largest_scale(a);
  const auto join = a.shards.first.dtype == kE4M3 ? join_tile<E4M3, kE4M3> : join_tile<E5M2, kE5M2>;
  parallel_for(context, tile_count(joined_shape(a)), kSegmentsPerTask / kSegment,
               [&](int64_t first, int64_t last) {
                 for (int64_t tile = first; tile < last; ++tile) join(a, common, tile);
               });
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
