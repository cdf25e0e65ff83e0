// Casts of BF16 with one scale, known or guessed, on matrices of whole and aligned 128x128 tiles.
//
// The general kernels decide types, formulas and edges at run time, and are bound by those instructions. Here
// each formula is a kernel of its own, indices have 32 bits, and the transpose reuses the codes.
#include "cuda/cast_whole.cuh"
#include "cuda/cast_runs.cuh"
#include "cuda/whole_tile.cuh"

namespace fp8::cuda {
namespace {

// The blocks that an H100 holds at once. Most settling launches have nothing to do, and must end soon.
constexpr int kSettlingBlocks = 264;

// A thread's codes: 8 columns of each of its rows.
using Codes = uint2[kTileRows];

// The whole block must call it.
FP8_LANES void store_transposed(const Matrix& qt, U tile_row, U tile_col, const Codes& codes) {
  __shared__ U staged[kSegment * kRowGroups];
  const int left = threadIdx.x % kSegmentThreads * kChunk, word = threadIdx.x / kSegmentThreads;
  FP8_EACH (c, kChunk) {
    const auto four = [&](int r) { return c < 4 ? codes[r].x : codes[r].y; };
    const U pick = c % 4 / 2 ? 0x7362 : 0x5140;  // two columns of two rows
    staged[staged_index(left + c, word)] = __byte_perm(
        __byte_perm(four(0), four(1), pick), __byte_perm(four(2), four(3), pick), c % 2 ? 0x7632 : 0x5410);
  }
  store_staged_whole(qt, tile_row, tile_col, staged);
}

__global__ void __launch_bounds__(kTileThreads) transpose_whole(const __grid_constant__ CastArgs a) {
  const U across = U(a.x.cols) / kSegment, tile_row = blockIdx.x / across, tile_col = blockIdx.x % across;
  const Corner at = corner_of(tile_row, tile_col);
  Codes codes;
  FP8_EACH (r, kTileRows)
    codes[r] = static_cast<const uint2*>(a.x.data)[(at.row + r) * (U(a.x.cols) / kChunk) + at.chunk];
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.qt.scale = *a.given;
  store_transposed(a.qt, tile_row, tile_col, codes);
}

// Encodes 8 values, and raises `amax` to their largest finite magnitude.
template <class Fmt>
FP8_LANES uint2 encode_chunk(Chunk x, F inverse, I& amax, I& clipped) {
  const auto pair = [&](int i) { return encode_pair<Fmt>(x.v[i] * inverse, x.v[i + 1] * inverse); };
  uint2 codes = {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
  F largest = absolute(x.v[0]);  // a maximum passes over NaN
  FP8_EACH (i, kChunk - 1) largest = fmaxf(largest, absolute(x.v[i + 1]));
  if (largest * inverse <= as_float(Fmt::kMax)) {
    amax = greater(amax, as_int(largest));
    return codes;
  }
  // The conversion counts nothing, and gave Inf the largest finite code, which is one below its own.
  static_assert(Fmt::kInfCode == Fmt::kMaxCode + 1);
#pragma unroll 1
  for (int i = 0; i < kChunk; ++i) {
    const I finite = finite_magnitude(x.v[0]);
    amax = greater(amax, finite), clipped += as_float(finite) * inverse > as_float(Fmt::kMax);
    codes.x += magnitude(x.v[0]) == kInfinity;
    codes = {__byte_perm(codes.x, codes.y, 0x4321), __byte_perm(codes.x, codes.y, 0x0765)};  // round by one
    FP8_EACH (j, kChunk - 1) x.v[j] = x.v[j + 1];
  }
  return codes;
}

// `Backward` is for gradients: of an activation's input, or ones that are only copied. They may be summed.
template <class Fmt, Production Kind, bool Backward, Saving Saved>
FP8_LANES void cast_one_tile(const ProducedCastArgs& a, U tile, F inverse) {
  const U across = U(a.x.cols) / kSegment, tile_row = tile / across, tile_col = tile % across;
  const Corner at = corner_of(tile_row, tile_col);
  Inputs<Kind, Backward, Saved> inputs(a.from, at);
  Codes codes;
  Chunk sums;
  I amax = 0, clipped = 0;
  FP8_EACH (r, kTileRows) {
    Chunk x;
    inputs.begin_row(r);
    FP8_EACH (i, kChunk) x.v[i] = inputs.value(r, i), sums.v[i] = r ? sums.v[i] + x.v[i] : x.v[i];
    codes[r] = encode_chunk<Fmt>(x, inverse, amax, clipped);
  }
  if (a.q.data)
    FP8_EACH (r, kTileRows)
      static_cast<uint2*>(a.q.data)[(at.row + r) * (U(a.q.cols) / kChunk) + at.chunk] = codes[r];
  amax = group_max<32>(amax);
  if (threadIdx.x % 32 == 0 && a.amax) atomic_raise(a.amax, amax);
  if (threadIdx.x % 32 == 0 && a.phases == kTry) atomic_raise(&a.guess->needed, scale_bits<Fmt>(amax));
  count_clipped(a.saturated, clipped);
  if (Backward && a.from.column_sums)
    store_column_sums(a.from.column_sums + tile_row * U(a.x.cols) + tile_col * kSegment, sums);
  if (a.qt.data) store_transposed(a.qt, tile_row, tile_col, codes);
}

// Reads the scale that was needed, and says whether the guess was wrong. The last block to do so ends the
// guess. One thread reads for its block, since reads of one address queue up in the L2 cache.
FP8_LANES bool must_recast(Guess* guess, F& scale) {
  __shared__ F needed, guessed;
  if (threadIdx.x == 0) {
    const volatile Guess* current = guess;
    needed = current->needed, guessed = current->scale;
    __threadfence();
    if (atomicAdd(&guess->arrived, 1u) == gridDim.x - 1) finish_guess(*guess);
  }
  __syncthreads();
  scale = needed;
  return needed != guessed;
}

template <class Fmt, Production Kind, bool Backward, Saving Saved>
__global__ void __launch_bounds__(kTileThreads, kWholeBlocks)
    cast_whole(const __grid_constant__ ProducedCastArgs a) {
  if constexpr (Saved == kWritesSaved) {
    const U across = U(a.x.cols) / kSegment;  // only a settling launch has fewer blocks than tiles
    if (a.phases != kSettle) save_tile<Kind>(a.from, corner_of(blockIdx.x / across, blockIdx.x % across));
  }
  F scale;
  bool needed = true;
  if (a.phases == kSettle) {
    needed = must_recast(a.guess, scale);
  } else {
    scale = *a.given;
  }
  if (!needed) return;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    if (a.q.data) *a.q.scale = scale;
    if (a.qt.data) *a.qt.scale = scale;
  }
  const F inverse = 1.0f / scale;
#pragma unroll 1
  for (U tile = blockIdx.x; tile < U(a.x.rows) / kSegment * (U(a.x.cols) / kSegment); tile += gridDim.x) {
    if (tile != blockIdx.x) __syncthreads();  // the last tile is still being read from shared memory
    cast_one_tile<Fmt, Kind, Backward, Saved>(a, tile, inverse);
  }
}

template <class Fmt>
struct OneScale {
  template <Production Kind, bool Backward, Saving Saved>
  static WholeKernel kernel() {
    if constexpr (Backward || Fmt::kMantissa == E4M3::kMantissa) return cast_whole<Fmt, Kind, Backward, Saved>;
    else return nullptr;
  }
};

bool has_one_known_scale(const CastArgs& a) { return a.scaling == kPerTensor && (a.given || a.guess); }

}  // namespace

bool cast_whole_tiles(Queue& queue, const ProducedCastArgs& args) {
  if (args.scaling == kPerSegment) return cast_whole_segments(queue, args);
  const WholeKernel kernel = (args.q.data ? args.q : args.qt).dtype == kE4M3
                                 ? whole_kernel_for<OneScale<E4M3>>(args)
                                 : whole_kernel_for<OneScale<E5M2>>(args);
  if (!kernel || !has_one_known_scale(args)) return false;
  ProducedCastArgs a = args;
  if (!a.guess) {
    a.phases = 0;
    queue.launch(kernel, tile_count(a.x), kTileThreads, a);
    return true;
  }
  a.given = &a.guess->scale, a.saturated = nullptr;  // the scale that is kept clips nothing
  if ((a.phases = args.phases & kTry)) queue.launch(kernel, tile_count(a.x), kTileThreads, a);
  a.amax = a.from.column_sums = nullptr;
  if ((a.phases = args.phases & kSettle))
    queue.launch(kernel, smaller(tile_count(a.x), kSettlingBlocks), kTileThreads, a);
  return true;
}

bool cast_whole_tiles(Queue& queue, const CastArgs& a) {
  if (keeps_codes(a) && has_whole_tiles(a)) {
    queue.launch(transpose_whole, tile_count(a.x), kTileThreads, a);
    return true;
  }
  return cast_whole_tiles(queue, as_copy(a));
}

}  // namespace fp8::cuda
