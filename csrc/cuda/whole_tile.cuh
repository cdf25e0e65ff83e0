// What the casts of whole and aligned 128x128 tiles of BF16 share: reading, computing and choosing a kernel.
#pragma once

#include "cuda/cast_tile.cuh"

namespace fp8::cuda {

// Blocks on an SM. Converting in software needs more registers than two could have.
#ifdef FP8_HARDWARE_CONVERSION
constexpr int kWholeBlocks = 2;
#else
constexpr int kWholeBlocks = 1;
#endif

// A thread's first row, and the number of its chunk within a row.
struct Corner {
  U row, chunk;
};

FP8_LANES Corner corner_of(U tile_row, U tile_col) {
  return {tile_row * kSegment + threadIdx.x / kSegmentThreads * kTileRows,
          tile_col * kSegmentThreads + threadIdx.x % kSegmentThreads};
}

// As `store_staged`.
FP8_LANES void store_staged_whole(const Matrix& qt, U tile_row, U tile_col, const U* staged) {
  __syncthreads();
  FP8_EACH (half, 2) {
    const int column = threadIdx.x / 8 + half * (kSegment / 2), first = threadIdx.x % 8 * 4;
    static_cast<uint4*>(
        qt.data)[(tile_col * kSegment + column) * (U(qt.cols) / 16) + tile_row * 8 + first / 4] = {
        staged[staged_index(column, first)], staged[staged_index(column, first + 1)],
        staged[staged_index(column, first + 2)], staged[staged_index(column, first + 3)]};
  }
}

FP8_LANES uint4 chunk_at(const Matrix& m, U row, U chunk) {
  return static_cast<const uint4*>(m.data)[row * (U(m.cols) / kChunk) + chunk];
}

// Adding -0 changes no value, and not even the sign of a zero.
FP8_LANES uint4 shift_at(const Producer& p, U chunk) {
  constexpr U kZeros = 0x80008000u;
  return p.shift.data ? chunk_at(p.shift, 0, chunk) : uint4{kZeros, kZeros, kZeros, kZeros};
}

// Inf becomes NaN, which a maximum passes over, and which is also its code in E4M3. Nothing else changes.
FP8_LANES F without_infinity(F x) { return multiply_add(x, 0.0f, x); }

FP8_LANES F inverse_of(I scale) { return as_float((254 << 23) - scale); }

// As `save_chunk`, for 8 values of BF16.
FP8_LANES void save_bfloats(const Matrix& saved, U row, U chunk, const uint4& x) {
  const auto value = [&](int i) { return without_infinity(bfloat_at(x, i)); };
  F peak = 0.0f;
  FP8_EACH (i, kChunk) peak = fmaxf(peak, absolute(value(i)));
  const I scale = scale_bits<E4M3>(group_max<kSegmentThreads>(as_int(peak)));
  const F inverse = inverse_of(scale);
  const auto pair = [&](int i) { return encode_pair<E4M3>(value(i) * inverse, value(i + 1) * inverse); };
  const U index = row * (U(saved.cols) / kChunk) + chunk;
  static_cast<uint2*>(saved.data)[index] = {__byte_perm(pair(0), pair(2), 0x5410),
                                            __byte_perm(pair(4), pair(6), 0x5410)};
  if (threadIdx.x % kSegmentThreads == 0) saved.scale[index / kSegmentThreads] = as_float(scale);
}

// Beside the arithmetic this would spill. So it comes first, and `Inputs` then reads the values again, from cache.
template <Production Kind>
FP8_LANES void save_tile(const Producer& p, Corner at) {
  constexpr U kHalves = is_gated(Kind) ? 2 : 1;
#pragma unroll 1
  for (U half = 0; half < kHalves; ++half) {
    const U chunk = at.chunk + half * (U(p.saved.cols) / kChunk);
    uint4 x[kTileRows];
    FP8_EACH (r, kTileRows) x[r] = chunk_at(p.input, at.row + r, chunk);
    FP8_EACH (r, kTileRows) save_bfloats(p.saved, (at.row + r) * kHalves + half, at.chunk, x[r]);
  }
}

// Rows whose loads can be in flight together. A gated row is two or three loads, and all would spill.
// Rows that have just been saved come from cache.
template <Production Kind, Saving Saved>
inline constexpr int kRowsAhead = is_gated(Kind) || Saved == kWritesSaved ? 2 : kTileRows;

// What a thread loads, and the formula. It gives the bits of produce.cuh.
template <Production Kind, bool Backward, Saving Saved, int Ahead = kRowsAhead<Kind, Saved>>
struct Inputs {
  static constexpr bool kIsScaled = Saved == kReadsSaved;
  const Producer& p;
  Corner at;
  uint4 x[kTileRows], upstream[kTileRows], linear[kTileRows], shift, second;
  const F *mean, *rstd;  // read row by row: held, they would be the registers that do not fit
  bool of_gate;

  __device__ __forceinline__ Inputs(const Producer& producer, Corner corner) : p(producer), at(corner) {
    of_gate = at.chunk < half();
    if (is_gated(Kind) && !of_gate) at.chunk -= half();
    FP8_EACH (r, Ahead) load_row(r);
    if constexpr (Kind >= kNorm) shift = shift_at(p, at.chunk);
    if constexpr (Kind == kNorm)
      second = chunk_at(p.gain, 0, at.chunk), mean = p.mean + at.row, rstd = p.rstd + at.row;
    if constexpr (is_gated(Kind)) second = shift_at(p, at.chunk + half());
  }

  __device__ __forceinline__ U half() const { return U(p.input.cols) / (2 * kChunk); }

  __device__ __forceinline__ U saved_row(int r) const { return (is_gated(Kind) ? 2 : 1) * (at.row + r); }

  __device__ __forceinline__ void load_row(int r) {
    if constexpr (Kind == kJoin) {
      const U per_head = U(p.heads.width) / kChunk;
      const char* head = head_address(p.heads, head_at(p.heads, at.chunk / per_head), at.row + r, kBF16);
      x[r] = reinterpret_cast<const uint4*>(head)[at.chunk % per_head];
    } else if constexpr (kIsScaled) {
      x[r] = load_scaled(p.saved, saved_row(r), at.chunk);
    } else {
      x[r] = chunk_at(p.input, at.row + r, at.chunk);
    }
    if constexpr (Backward && Kind >= kGelu) upstream[r] = chunk_at(p.upstream, at.row + r, at.chunk);
    if constexpr (is_gated(Kind) && kIsScaled) linear[r] = load_scaled(p.saved, saved_row(r) + 1, at.chunk);
    if constexpr (is_gated(Kind) && !kIsScaled) linear[r] = chunk_at(p.input, at.row + r, at.chunk + half());
  }

  // To be called for each row in turn, before its values. A later row is loaded into the last one's registers.
  __device__ __forceinline__ void begin_row(int r) {
    if (r > 0 && r - 1 + Ahead < kTileRows) load_row(r - 1 + Ahead);
    if constexpr (Kind == kNorm || is_gated(Kind)) keep_packed(shift);
    if constexpr (is_gated(Kind)) keep_packed(second);
  }

  __device__ __forceinline__ F value(int r, int i) const {
    F z = value_at<kIsScaled>(x[r], i);
    if constexpr (Kind >= kGelu) z += bfloat_at(shift, i);
    if constexpr (Kind == kNorm) {
      return multiply_add((z - mean[r]) * rstd[r], bfloat_at(second, i), bfloat_at(shift, i));
    } else if constexpr (is_gated(Kind)) {
      const F other = value_at<kIsScaled>(linear[r], i) + bfloat_at(second, i);
      return Backward ? glu_gradient<Kind>(z, other, bfloat_at(upstream[r], i), of_gate)
                      : glu<Kind>(z, other);
    } else if constexpr (Kind >= kGelu) {
      const Activation a = activation<Kind>(z);
      return Backward ? a.slope * bfloat_at(upstream[r], i) : a.value;
    } else {
      return z;
    }
  }
};

// In a fixed order, so that a bias's gradient is repeatable. The whole block must call it.
FP8_LANES void store_column_sums(float* out, const Chunk& own) {
  __shared__ float4 sums[kRowGroups * kSegment / 4];
  sums[2 * threadIdx.x] = {own.v[0], own.v[1], own.v[2], own.v[3]};
  sums[2 * threadIdx.x + 1] = {own.v[4], own.v[5], own.v[6], own.v[7]};
  __syncthreads();
  if (threadIdx.x >= kSegment) return;
  F total = 0.0f;
  FP8_EACH (group, kRowGroups) total += reinterpret_cast<const F*>(sums)[group * kSegment + threadIdx.x];
  out[threadIdx.x] = total;
}

static inline bool is_aligned(const Producer& p) {
  for (const HeadTensor& t : p.heads.parts)
    if (!are_aligned(t.data, 2 * t.position_stride, 2 * t.sample_stride, 2 * t.head_stride)) return false;
  return are_aligned(p.input.data, p.upstream.data, p.gain.data, p.shift.data, p.saved.data);
}

static inline bool has_whole_tiles(const CastArgs& a) {
  return a.x.rows % kSegment == 0 && a.x.cols % kSegment == 0 && a.x.rows * a.x.cols < (int64_t(1) << 33) &&
         are_aligned(a.x.data, a.q.data, a.qt.data);
}

using WholeKernel = void (*)(ProducedCastArgs);

template <class Family, bool Backward, Saving Saved>
WholeKernel activation_kernel(Production kind) {
  return kind == kGelu       ? Family::template kernel<kGelu, Backward, Saved>()
         : kind == kGeluTanh ? Family::template kernel<kGeluTanh, Backward, Saved>()
         : kind == kSwiglu   ? Family::template kernel<kSwiglu, Backward, Saved>()
                             : Family::template kernel<kGeglu, Backward, Saved>();
}

// Picks from `Family::kernel<Kind, Backward, Saved>()`. Null if only the general kernels can do this cast.
// Only a norm or an activation writes `saved`, and only an activation or its gradient reads it.
template <class Family>
WholeKernel whole_kernel_for(const ProducedCastArgs& a) {
  const Producer& p = a.from;
  const Saving saving = saving_of(p);
  if (p.input.dtype != kBF16 || !has_whole_tiles(a) || !is_aligned(p) || (p.kind <= kCopy && p.shift.data))
    return nullptr;
  if (p.kind == kJoin) return Family::template kernel<kJoin, true, kUnsaved>();
  if (p.kind == kCopy) return Family::template kernel<kCopy, true, kUnsaved>();
  if (p.kind >= kGelu && p.upstream.data)
    return saving == kUnsaved ? activation_kernel<Family, true, kUnsaved>(p.kind)
                              : activation_kernel<Family, true, kReadsSaved>(p.kind);
  if (p.column_sums) return nullptr;
  if (p.kind == kNorm)
    return saving == kUnsaved ? Family::template kernel<kNorm, false, kUnsaved>()
                              : Family::template kernel<kNorm, false, kWritesSaved>();
  return saving == kUnsaved       ? activation_kernel<Family, false, kUnsaved>(p.kind)
         : saving == kWritesSaved ? activation_kernel<Family, false, kWritesSaved>(p.kind)
                                  : activation_kernel<Family, false, kReadsSaved>(p.kind);
}

}  // namespace fp8::cuda
