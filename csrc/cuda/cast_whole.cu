// Casts of BF16 with one scale, given or guessed, on matrices of whole and aligned 128x128 tiles.
//
// The general kernels decide types, formulas and edges at run time, and are bound by those instructions. Here
// each formula is a kernel of its own, indices have 32 bits, and the transpose reuses the codes.
#include "cuda/cast_whole.cuh"
#include "cuda/cast_tile.cuh"

namespace fp8::cuda {
namespace {

// About two rounds of an H100's resident blocks. Most settling launches have nothing to do, and must end
// soon.
constexpr int kSettlingBlocks = 512;

// A thread's codes: 8 columns of each of its rows.
using Codes = uint2[kTileRows];

// A thread's first row, and the number of its chunk within a row.
struct Corner {
  U row, chunk;
};

FP8_LANES Corner corner_of(U tile_row, U tile_col) {
  return {tile_row * kSegment + threadIdx.x / kSegmentThreads * kTileRows,
          tile_col * kSegmentThreads + threadIdx.x % kSegmentThreads};
}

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
  __syncthreads();
  FP8_EACH (half, 2) {
    const int column = threadIdx.x / 8 + half * (kSegment / 2), first = threadIdx.x % 8 * 4;
    static_cast<uint4*>(
        qt.data)[(tile_col * kSegment + column) * (U(qt.cols) / 16) + tile_row * 8 + first / 4] = {
        staged[staged_index(column, first)], staged[staged_index(column, first + 1)],
        staged[staged_index(column, first + 2)], staged[staged_index(column, first + 3)]};
  }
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

FP8_LANES F bfloat_at(const uint4& v, int i) {
  const U word = i < 2 ? v.x : i < 4 ? v.y : i < 6 ? v.z : v.w;
  return as_float(I(i % 2 ? word & 0xFFFF0000u : word << 16));
}

FP8_LANES uint4 chunk_at(const Matrix& m, U row, U chunk) {
  return static_cast<const uint4*>(m.data)[row * (U(m.cols) / kChunk) + chunk];
}

// Adding -0 changes no value, and not even the sign of a zero.
FP8_LANES uint4 shift_at(const Producer& p, U chunk) {
  constexpr U kZeros = 0x80008000u;
  return p.shift.data ? chunk_at(p.shift, 0, chunk) : uint4{kZeros, kZeros, kZeros, kZeros};
}

// What a thread loads before it computes anything, and the formula. It gives the bits of produce.cuh.
template <Production Kind, bool Backward>
struct Inputs {
  uint4 x[kTileRows], upstream[kTileRows], linear[kTileRows], shift, second;
  const F *mean, *rstd;  // read row by row: held, they would be the registers that do not fit
  bool of_gate;

  __device__ __forceinline__ Inputs(const Producer& p, Corner at) {
    const U half = U(p.input.cols) / (2 * kChunk);
    of_gate = at.chunk < half;
    if (Kind == kSwiglu && !of_gate) at.chunk -= half;
    FP8_EACH (r, kTileRows) {
      if constexpr (Kind == kJoin) {
        const U per_head = U(p.heads.width) / kChunk;
        const char* head = head_address(p.heads, head_at(p.heads, at.chunk / per_head), at.row + r, kBF16);
        x[r] = reinterpret_cast<const uint4*>(head)[at.chunk % per_head];
      } else {
        x[r] = chunk_at(p.input, at.row + r, at.chunk);
      }
      if constexpr (Backward && Kind >= kGelu) upstream[r] = chunk_at(p.upstream, at.row + r, at.chunk);
      if constexpr (Kind == kSwiglu) linear[r] = chunk_at(p.input, at.row + r, at.chunk + half);
    }
    if constexpr (Kind >= kNorm) shift = shift_at(p, at.chunk);
    if constexpr (Kind == kNorm)
      second = chunk_at(p.gain, 0, at.chunk), mean = p.mean + at.row, rstd = p.rstd + at.row;
    if constexpr (Kind == kSwiglu) second = shift_at(p, at.chunk + half);
  }

  // Makes the compiler unpack a norm's shift for each row. Held as floats beside the gain, it would spill.
  __device__ __forceinline__ void begin_row() {
#ifdef __CUDA_ARCH__
    if constexpr (Kind == kNorm)
      asm volatile("" : "+r"(shift.x), "+r"(shift.y), "+r"(shift.z), "+r"(shift.w));
#endif
  }

  __device__ __forceinline__ F value(int r, int i) const {
    F z = bfloat_at(x[r], i);
    if constexpr (Kind >= kGelu) z += bfloat_at(shift, i);
    if constexpr (Kind == kNorm) {
      return multiply_add((z - mean[r]) * rstd[r], bfloat_at(second, i), bfloat_at(shift, i));
    } else if constexpr (Kind == kSwiglu) {
      const F other = bfloat_at(linear[r], i) + bfloat_at(second, i);
      return Backward ? swiglu_gradient(z, other, bfloat_at(upstream[r], i), of_gate) : swiglu(z, other);
    } else if constexpr (Kind >= kGelu) {
      const Activation a = Kind == kGelu ? gelu(z) : gelu_tanh(z);
      return Backward ? a.slope * bfloat_at(upstream[r], i) : a.value;
    } else {
      return z;
    }
  }
};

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

// `Backward` is for gradients: of an activation's input, or ones that are only copied. They may be summed.
template <class Fmt, Production Kind, bool Backward>
FP8_LANES void cast_one_tile(const ProducedCastArgs& a, U tile, F inverse) {
  const U across = U(a.x.cols) / kSegment, tile_row = tile / across, tile_col = tile % across;
  const Corner at = corner_of(tile_row, tile_col);
  Inputs<Kind, Backward> inputs(a.from, at);
  Codes codes;
  Chunk sums;
  I amax = 0, clipped = 0;
  FP8_EACH (r, kTileRows) {
    Chunk x;
    inputs.begin_row();
    FP8_EACH (i, kChunk) x.v[i] = inputs.value(r, i), sums.v[i] = r ? sums.v[i] + x.v[i] : x.v[i];
    codes[r] = encode_chunk<Fmt>(x, inverse, amax, clipped);
  }
  if (a.q.data)
    FP8_EACH (r, kTileRows)
      static_cast<uint2*>(a.q.data)[(at.row + r) * (U(a.x.cols) / kChunk) + at.chunk] = codes[r];
  amax = group_max<32>(amax);
  if (threadIdx.x % 32 == 0 && a.amax) atomic_raise(a.amax, amax);
  if (threadIdx.x % 32 == 0 && a.phases == kTry) atomic_raise(&a.guess->needed, scale_bits<Fmt>(amax));
  count_clipped(a.saturated, clipped);
  if (Backward && a.from.column_sums)
    store_column_sums(a.from.column_sums + tile_row * U(a.x.cols) + tile_col * kSegment, sums);
  if (a.qt.data) store_transposed(a.qt, tile_row, tile_col, codes);
}

// Reads the scale that was needed, and says whether the guess was wrong. The last block to do so ends the
// guess.
FP8_LANES bool must_recast(Guess* guess, F& scale) {
  const volatile Guess* shared = guess;
  scale = shared->needed;
  const bool missed = scale != shared->scale;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    if (atomicAdd(&guess->arrived, 1u) == gridDim.x - 1) finish_guess(*guess);
  }
  return missed;
}

// A SwiGLU's inputs need more registers than two blocks on an SM could have.
template <class Fmt, Production Kind, bool Backward>
__global__ void __launch_bounds__(kTileThreads, Kind == kSwiglu ? 1 : kResidentBlocks<CastArgs>)
    cast_whole(const __grid_constant__ ProducedCastArgs a) {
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
    cast_one_tile<Fmt, Kind, Backward>(a, tile, inverse);
  }
}

using WholeKernel = void (*)(ProducedCastArgs);

template <class Fmt>
WholeKernel gradient_kernel(Production kind) {
  return kind == kJoin       ? cast_whole<Fmt, kJoin, true>
         : kind == kCopy     ? cast_whole<Fmt, kCopy, true>
         : kind == kGelu     ? cast_whole<Fmt, kGelu, true>
         : kind == kGeluTanh ? cast_whole<Fmt, kGeluTanh, true>
                             : cast_whole<Fmt, kSwiglu, true>;
}

WholeKernel kernel_for(const Producer& p, DType format) {
  if (p.kind <= kCopy && p.shift.data) return nullptr;
  if (p.kind <= kCopy || (p.kind >= kGelu && p.upstream.data))
    return format == kE4M3 ? gradient_kernel<E4M3>(p.kind) : gradient_kernel<E5M2>(p.kind);
  if (format != kE4M3 || p.column_sums) return nullptr;
  return p.kind == kNorm       ? cast_whole<E4M3, kNorm, false>
         : p.kind == kGelu     ? cast_whole<E4M3, kGelu, false>
         : p.kind == kGeluTanh ? cast_whole<E4M3, kGeluTanh, false>
                               : cast_whole<E4M3, kSwiglu, false>;
}

template <class... Words>
bool are_aligned(Words... words) {
  return (uintptr_t(words) | ...) % 16 == 0;
}

bool has_whole_tiles(const CastArgs& a) {
  return a.scaling == kPerTensor && (a.given || a.guess) && a.x.rows % kSegment == 0 &&
         a.x.cols % kSegment == 0 && a.x.rows * a.x.cols < (int64_t(1) << 33) &&
         are_aligned(a.x.data, a.q.data, a.qt.data);
}

bool is_aligned(const Producer& p) {
  for (const HeadTensor& t : p.heads.parts)
    if (!are_aligned(t.data, 2 * t.position_stride, 2 * t.sample_stride, 2 * t.head_stride)) return false;
  return are_aligned(p.input.data, p.upstream.data, p.gain.data, p.shift.data);
}

}  // namespace

bool cast_whole_tiles(Queue& queue, const ProducedCastArgs& args) {
  const WholeKernel kernel = kernel_for(args.from, (args.q.data ? args.q : args.qt).dtype);
  if (!kernel || args.from.input.dtype != kBF16 || !has_whole_tiles(args) || !is_aligned(args.from))
    return false;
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
  ProducedCastArgs copy = {a, {}};
  copy.from.kind = kCopy, copy.from.input = a.x;
  return cast_whole_tiles(queue, copy);
}

}  // namespace fp8::cuda
