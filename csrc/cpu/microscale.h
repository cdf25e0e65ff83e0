// MXFP8 casts: a scale for each run of 32 values, or for each square of 32x32, in both directions from one tile.
#pragma once

#include "cpu/tile.h"

namespace fp8::FP8_VARIANT {

constexpr int kRunsPerSegment = kSegment / kRun;

struct RunScales {
  float inverse[kRunsPerSegment];

  F inverses(int i) const { return broadcast(inverse[i / kRun]); }
};

// The largest finite magnitude of a run.
FP8_LANES int32_t run_amax(const float* run) {
  I peak = {};
  for (int i = 0; i < kRun; i += kLanes) peak = greater(peak, finite_magnitude(load<F>(run + i)));
  return max_lane(peak);
}

// Fills `peaks` with the largest finite magnitude in each column of the band of 32 rows that starts at `top`,
// or with `squares` in each column's square.
static inline void measure_band(const Tile<float>& tile, int top, bool squares, float* peaks) {
  FP8_EACH_VECTOR (i) {
    I peak = {};
    for (int r = top; r < top + kRun && r < tile.height; ++r)
      peak = greater(peak, finite_magnitude(load<F>(tile.values[r] + i)));
    store(peaks + i, peak);
  }
  for (int run = 0; squares && run < kSegment; run += kRun) {
    const I square = splat(run_amax(peaks + run));
    for (int i = run; i < run + kRun; i += kLanes) store(peaks + i, square);
  }
}

// `square_peaks` is null if each run has a scale of its own.
template <class Fmt>
static void write_runs(const Matrix& q, const Tile<float>& tile, int r, const float* square_peaks) {
  RunScales scales;
  for (int run = 0; run < kSegment; run += kRun) {
    const int32_t amax = square_peaks ? bits_of(square_peaks[run])
                         : r < tile.height ? run_amax(tile.values[r] + run)
                                           : 0;
    set_run_scale(q, tile.row + r, tile.col + run, scale_bits<Fmt>(amax));
    scales.inverse[run / kRun] = 1.0f / float_of(scale_bits<Fmt>(amax));
  }
  if (r >= tile.height) return;
  alignas(64) uint8_t codes[kSegment];
  encode_segment<Fmt>(tile.values[r], scales, codes);
  copy_codes(address(q, tile.row + r, tile.col), codes, tile.width);
}

// Fresh scales clip nothing, so there is nothing to count.
template <class Fmt, class Args>
static void cast_runs(const Args& a, int64_t index) {
  const Tile<float> tile(a, index, false);
  sum_columns(a, tile);
  if (a.amax) atomic_raise(a.amax, tile.amax);
  const bool squares = a.scaling == kPerSquare;
  alignas(64) uint8_t codes[kSegment][kSegment];
  memset(codes + tile.height, 0, (-tile.height & 15) * kSegment);
  for (int top = 0; top < kSegment; top += kRun) {
    alignas(64) float peaks[kSegment];
    if (squares || a.qt.data) measure_band(tile, top, squares, peaks);
    for (int r = top; a.q.data && r < top + kRun; ++r) write_runs<Fmt>(a.q, tile, r, squares ? peaks : nullptr);
    if (!a.qt.data) continue;
    ColumnScales<Fmt> scales;
    for (int c = 0; c < kSegment; ++c) {
      const int32_t bits = scale_bits<Fmt>(bits_of(peaks[c]));
      set_run_scale(a.qt, tile.col + c, tile.row + top, bits);
      scales.inverse[c] = 1.0f / float_of(bits);
    }
    for (int r = top; r < top + kRun && r < tile.height; ++r)
      encode_segment<Fmt>(tile.values[r], scales, codes[r]);
  }
  if (a.qt.data) write_transposed(codes, tile.height, tile.width, a.qt, tile.col, tile.row);
}

}  // namespace fp8::FP8_VARIANT
