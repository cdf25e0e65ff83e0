// Casts to FP8, and the choice between streaming through segments and working on tiles.
#include <type_traits>

#include "cpu/microscale.h"
#include "cpu/outliers.h"
// The shared arithmetic needs the lane types first.
#include "common/corrections.h"

namespace fp8::FP8_VARIANT {
namespace {

constexpr int64_t kTilesPerTask = 8, kBatch = 8;

template <class T>
int32_t range_amax(const Matrix& x, int64_t first, int64_t last) {
  alignas(64) T scratch[kSegment];
  I peak = {};
  for_segments(x, first, last, [&](int64_t row, int64_t col, int length) {
    prefetch_ahead(address(x, row, col), element_size(x.dtype));
    peak = greater(peak, segment_peak(read_segment(x, row, col, length, scratch)));
  });
  return max_lane(peak);
}

int32_t tensor_amax(Matrix x, const Context& context) {
  flatten_if_possible(x);
  float amax = 0.0f;
  parallel_for(context, segment_count(x), kSegmentsPerTask, [&](int64_t first, int64_t last) {
    atomic_raise(&amax,
                 x.dtype == kBF16 ? range_amax<uint16_t>(x, first, last) : range_amax<float>(x, first, last));
  });
  return bits_of(amax);
}

int32_t source_amax(const CastArgs& a, const Context& context) { return tensor_amax(a.x, context); }

// Computing the values twice costs less than writing them out and reading them back.
int32_t source_amax(const ProducedCastArgs& a, const Context& context) {
  float amax = 0.0f;
  parallel_for(context, segment_count(a.x), kSegmentsPerTask, [&](int64_t first, int64_t last) {
    alignas(64) float values[kSegment];
    I peak = {};
    for_segments(a.x, first, last, [&](int64_t row, int64_t col, int length) {
      produce_segment(a.from, row, col, length, values);
      peak = greater(peak, segment_peak(values));
    });
    atomic_raise(&amax, max_lane(peak));
  });
  return bits_of(amax);
}

// Raises the scale of each band of q that meets segments [first, last).
template <class Fmt, class T>
void measure_bands(const CastArgs& a, int64_t first, int64_t last) {
  const int64_t per_band = a.q.block_rows * segments_per_row(a.x);
  for (int64_t band = first / per_band; first < last; ++band) {
    const int64_t end = smaller(last, (band + 1) * per_band);
    atomic_raise(a.q.scale + band, scale_bits<Fmt>(range_amax<T>(a.x, first, end)));
    first = end;
  }
}

// Makes the scales if they are per segment; otherwise they are already in q.
template <class Fmt, class T>
void cast_range(const CastArgs& args, int64_t first, int64_t last) {
  const CastArgs a = args;  // a local copy, which stores of bytes cannot alias
  alignas(64) T scratch[kBatch][kSegment];
  alignas(64) uint8_t spare[kSegment];
  I peak = {};
  int64_t clipped = 0;
  const T* values[kBatch];
  // A scale is the end of a long chain of dependent operations. Those of a batch overlap, and then its
  // encodings.
  for (; first < last; first += kBatch) {
    const int64_t end = smaller(first + kBatch, last);
    int i = 0;
    for_segments(a.x, first, end, [&](int64_t row, int64_t col, int length) {
      values[i] = read_segment(a.x, row, col, length, scratch[i]);
      if (a.scaling == kPerSegment || a.amax) {
        const I here = segment_peak(values[i]);
        peak = greater(peak, here);
        if (a.scaling == kPerSegment) *scale_at(a.q, row, col) = float_of(scale_bits<Fmt>(max_lane(here)));
      }
      ++i;
    });
    i = 0;
    for_segments(a.x, first, end, [&](int64_t row, int64_t col, int length) {
      uint8_t* target = static_cast<uint8_t*>(a.q.data) + row * a.q.cols + col;
      prefetch_ahead(address(a.x, row, col), sizeof(T) == 2 ? 2 : element_size(a.x.dtype));
      prefetch_ahead(target, 1);
      const UniformScale<Fmt> scale{*scale_at(a.q, row, col)};
      clipped += encode_segment<Fmt>(values[i++], scale, length == kSegment ? target : spare);
      if (length != kSegment) memcpy(target, spare, length);
    });
  }
  if (a.amax) atomic_raise(a.amax, max_lane(peak));
  if (a.saturated && clipped) __atomic_fetch_add(a.saturated, clipped, __ATOMIC_RELAXED);
}

template <class Fmt, class T>
void cast_streaming(CastArgs a, const Context& context) {
  if (a.scaling != kPerBand) flatten_if_possible(a.x, a.q);
  const int64_t segments = segment_count(a.x), per_band = a.q.block_rows * segments_per_row(a.x);
  if (a.scaling == kPerBand && per_band <= 4 * kSegmentsPerTask) {
    // Tasks of whole bands read their input the second time from cache.
    parallel_for(context, segments, ceil_div(kSegmentsPerTask, per_band) * per_band,
                 [&](int64_t first, int64_t last) {
                   measure_bands<Fmt, T>(a, first, last);
                   cast_range<Fmt, T>(a, first, last);
                 });
    return;
  }
  if (a.scaling == kPerBand)
    parallel_for(context, segments, kSegmentsPerTask,
                 [&](int64_t i, int64_t end) { measure_bands<Fmt, T>(a, i, end); });
  parallel_for(context, segments, kSegmentsPerTask,
               [&](int64_t i, int64_t end) { cast_range<Fmt, T>(a, i, end); });
}

// A task goes down a column of tiles, so that the pages and cache lines of the transpose are used again.
template <class Args>
void for_tiles(const Args& a, const Context& context, void (*kernel)(const Args&, int64_t)) {
  const int64_t across = segments_per_row(a.x), tiles = tile_count(a.x);
  parallel_for(context, ceil_div(tiles / across, kTilesPerTask) * across, 1, [&](int64_t task, int64_t) {
    int64_t index = task / across * kTilesPerTask * across + task % across;
    for (int i = 0; i < kTilesPerTask && index < tiles; ++i, index += across) kernel(a, index);
  });
}

template <class Fmt, class T, class Args>
void cast_once(Args a, const Context& context) {
  float scale;
  if (a.scaling == kPerTensor) {
    if (a.given) {
      scale = *a.given;
    } else {
      const int32_t amax = source_amax(a, context);
      scale = float_of(scale_bits<Fmt>(amax));
      if (a.amax) atomic_raise(a.amax, amax);
      a.amax = nullptr;
    }
    a.given = &scale;
    if (a.q.data) *a.q.scale = scale;
    if (a.qt.data) *a.qt.scale = scale;
  } else if (a.scaling == kPerBand) {
    if (a.q.data) memset(a.q.scale, 0, scale_count(a.q) * sizeof(float));
    if (a.qt.data) memset(a.qt.scale, 0, scale_count(a.qt) * sizeof(float));
  }
  if (std::is_same_v<Args, CastArgs> && !a.qt.data && a.scaling != kPerTile)
    return cast_streaming<Fmt, T>(a, context);

  if (a.scaling == kPerBand) for_tiles(a, context, measure_tile<Fmt, T, Args>);
  for_tiles(a, context, cast_tile<Fmt, T, Args>);
}

template <class Fmt, class T, class Args>
void cast_as(Args a, const Context& context) {
  if (a.scaling >= kPerRun) return for_tiles(a, context, cast_runs<Fmt, Args>);
  if (!a.guess) return cast_once<Fmt, T>(a, context);
  Guess& guess = *a.guess;
  float amax = 0.0f, *const wanted_amax = a.amax;
  a.amax = &amax, a.saturated = nullptr;  // the scale that is kept clips nothing
  if (a.phases & kTry) {
    a.given = &guess.scale;
    cast_once<Fmt, T>(a, context);
    guess.needed = float_of(scale_bits<Fmt>(bits_of(amax)));
    if (wanted_amax) atomic_raise(wanted_amax, bits_of(amax));
  }
  if (a.phases & kSettle) {
    a.given = &guess.needed;
    if (guess.needed != guess.scale) cast_once<Fmt, T>(a, context);
    finish_guess(guess);
  }
}

// `one.q` holds the codes of `one.x` already.
void write_corrections(const CastArgs& one, char* corrections, int64_t first, int64_t last) {
  for_segments(one.x, first, last, [&](int64_t, int64_t col, int length) {
    alignas(64) float scratch[kSegment], rounded[kSegment];
    const float* x = read_segment(one.x, 0, col, length, scratch);
    read_into(one.q, 0, col, length, rounded);
    const F inverse = broadcast(1.0f / one.q.scale[col / kSegment]);
    I words[kSegment / kLanes];
    FP8_EACH_VECTOR (i)
      words[i / kLanes] = correction(load<F>(x + i) - load<F>(rounded + i), inverse, (I)lane_numbers() + i);
    int32_t chosen = 1 << 16;
    for (int k = 0; k < kCorrections; ++k) {
      I largest = {};
      for (const I& word : words) largest = greater(largest, word & (word < chosen));
      chosen = max_lane(largest);
      store(corrections + col / kSegment * kCorrectionBytes + 2 * k, uint16_t(chosen));
    }
  });
}

}  // namespace

FP8_KERNEL(cast)(const CastArgs& a, const Context& context) {
  const bool e4m3 = (a.q.data ? a.q : a.qt).dtype == kE4M3;
  if (keeps_codes(a)) {
    *a.qt.scale = *a.given;
    for_tiles(a, context, transpose_tile);
  } else if (a.x.dtype == kBF16) {
    e4m3 ? cast_as<E4M3, uint16_t>(a, context) : cast_as<E5M2, uint16_t>(a, context);
  } else {
    e4m3 ? cast_as<E4M3, float>(a, context) : cast_as<E5M2, float>(a, context);
  }
  append_outliers(as_copy(a), context);
  return nullptr;
}

FP8_KERNEL(cast_produced)(const ProducedCastArgs& a, const Context& context) {
  (a.q.data ? a.q : a.qt).dtype == kE4M3 ? cast_as<E4M3, float>(a, context)
                                         : cast_as<E5M2, float>(a, context);
  append_outliers(a, context);
  return nullptr;
}

FP8_KERNEL(encode_messages)(const EncodeArgs& a, const Context& context) {
  for (int64_t row = 0; row < a.x.rows; ++row) {
    CastArgs one = {};
    one.x = one_row(address(a.x, row, 0), a.x.dtype, a.x.cols), one.q = message_at(a.messages, row);
    one.scaling = kPerSegment;
    a.x.dtype == kBF16 ? cast_streaming<E4M3, uint16_t>(one, context)
                       : cast_streaming<E4M3, float>(one, context);
    if (!a.corrections) continue;
    parallel_for(context, segment_count(one.x), kSegmentsPerTask, [&](int64_t first, int64_t last) {
      write_corrections(one, a.corrections + row * a.messages.data_stride, first, last);
    });
  }
  return nullptr;
}

FP8_KERNEL(raise_amax)(const AmaxArgs& a, const Context& context) {
  atomic_raise(a.amax, tensor_amax(a.x, context));
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
