// Casts without a transpose, and the passes that find their scales.
#pragma once

#include "cuda/chunk.cuh"
// The shared arithmetic needs the lane types first.
#include "common/corrections.h"

namespace fp8::cuda {

constexpr int kInFlight = 4;  // chunks that a thread loads before it uses the first

// Raises a.amax, and the scales of a per-tensor or per-band q, which start at zero. Either may be absent.
template <class Fmt>
static __global__ void __launch_bounds__(kThreads, 3) measure_stream(const CastArgs a) {
  I amax = 0;
  const int64_t groups = group_count(a.x);
  for (int64_t first = int64_t(blockIdx.x) * kInFlight; first < groups;
       first += int64_t(gridDim.x) * kInFlight) {
    Place at[kInFlight];
    RawChunk raw[kInFlight];
    FP8_EACH (i, kInFlight) at[i] = place_in_group(a.x, first + i), raw[i] = load_raw(a.x, at[i]);
    FP8_EACH (i, kInFlight) {
      const I here = chunk_amax(values_of(raw[i], a.x.dtype));
      amax = greater(amax, here);
      if (a.scaling != kPerBand) continue;
      const I segment = group_max<kSegmentThreads>(here);
      if (leads_segment(at[i])) atomic_raise(scale_at(a.q, at[i].row, 0), scale_bits<Fmt>(segment));
    }
  }
  if (a.amax) warp_raise(a.amax, amax);
  if (a.scaling == kPerTensor && a.q.scale) warp_raise(a.q.scale, scale_bits<Fmt>(amax));
}

// kPerTensor needs `given`, and kPerBand finished scales.
template <class Fmt>
static __global__ void __launch_bounds__(kThreads, 3) cast_stream(const CastArgs a) {
  Place at[kInFlight];
  RawChunk raw[kInFlight];
  FP8_EACH (i, kInFlight)
    at[i] = place_in_group(a.x, int64_t(blockIdx.x) * kInFlight + i), raw[i] = load_raw(a.x, at[i]);
  F scale = a.scaling == kPerTensor ? *a.given : 1.0f;
  if (a.scaling == kPerTensor && blockIdx.x == 0 && threadIdx.x == 0) *a.q.scale = scale;
  I amax = 0, clipped = 0;
  FP8_EACH (i, kInFlight) {
    const Chunk x = values_of(raw[i], a.x.dtype);
    const I here = chunk_amax(x);
    amax = greater(amax, here);
    if (a.scaling == kPerSegment) {
      scale = as_float(scale_bits<Fmt>(group_max<kSegmentThreads>(here)));
      if (leads_segment(at[i])) *scale_at(a.q, at[i].row, at[i].col) = scale;
    } else if (a.scaling == kPerBand && at[i].count) {
      scale = *scale_at(a.q, at[i].row, 0);
    }
    store_encoded<Fmt>(a.q, at[i], x, scale, clipped);
  }
  if (a.amax) warp_raise(a.amax, amax);
  count_clipped(a.saturated, clipped);
}

// The segment's corrections, for a chunk of it and that chunk's codes. The whole warp must call it.
FP8_LANES uint2 find_corrections(const Chunk& x, uint2 codes, F scale) {
  const F inverse = 1.0f / scale;
  I words[kChunk], chosen[kCorrections];
  FP8_EACH (i, kChunk) {
    const F error = x.v[i] - from_e4m3(i < 4 ? codes.x : codes.y, i % 4) * scale;
    words[i] = correction(error, inverse, I(threadIdx.x % kSegmentThreads * kChunk) + i);
  }
  FP8_EACH (k, kCorrections) {
    I largest = 0;
    FP8_EACH (i, kChunk) largest = greater(largest, k == 0 || words[i] < chosen[k - !!k] ? words[i] : 0);
    chosen[k] = group_max<kSegmentThreads>(largest);
  }
  return {U(chosen[0] | chosen[1] << 16), U(chosen[2] | chosen[3] << 16)};
}

template <bool Corrected>
static __global__ void __launch_bounds__(kThreads, 3) encode_stream(const EncodeArgs a) {
  Place at[kInFlight];
  RawChunk raw[kInFlight];
  const Matrix values = as_floats(a.x);
  FP8_EACH (i, kInFlight)
    at[i] = place_in_group(values, int64_t(blockIdx.x) * kInFlight + i), raw[i] = load_raw(values, at[i]);
  FP8_EACH (i, kInFlight) {
    const Chunk x = values_of(raw[i], values.dtype);
    const F scale = as_float(scale_bits<E4M3>(group_max<kSegmentThreads>(chunk_amax(x))));
    const Matrix message = message_at(a.messages, at[i].row);
    if (leads_segment(at[i])) message.scale[at[i].col / kSegment] = scale;
    I clipped = 0;
    const uint2 codes = store_encoded<E4M3>(message, {0, at[i].col, at[i].count}, x, scale, clipped);
    if constexpr (Corrected) {
      const int64_t offset = at[i].row * a.messages.data_stride + at[i].col / kSegment * kCorrectionBytes;
      const uint2 corrections = find_corrections(x, codes, scale);
      if (leads_segment(at[i])) store8(a.corrections + offset, kCorrectionBytes, corrections);
    }
  }
}

}  // namespace fp8::cuda
