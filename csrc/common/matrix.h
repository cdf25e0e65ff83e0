// Index arithmetic on a Matrix. A segment is up to 128 consecutive values of one row.
#pragma once

#include <string.h>

#include "common/api.h"

namespace fp8 {

FP8_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FP8_SHARED int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
FP8_SHARED int element_size(DType dtype) { return dtype == kF32 ? 4 : dtype <= kF16 ? 2 : 1; }
FP8_SHARED int64_t segments_per_row(const Matrix& m) { return ceil_div(m.cols, kSegment); }
FP8_SHARED int64_t segment_count(const Matrix& m) { return m.rows * segments_per_row(m); }
FP8_SHARED int64_t tile_count(const Matrix& m) { return ceil_div(m.rows, kSegment) * segments_per_row(m); }
FP8_SHARED int64_t scale_count(const Matrix& m) { return ceil_div(m.rows, m.block_rows) * m.scale_cols; }

FP8_SHARED char* address(const Matrix& m, int64_t row, int64_t col) {
  return static_cast<char*>(m.data) + (row * m.cols + col) * element_size(m.dtype);
}

FP8_SHARED float* scale_at(const Matrix& m, int64_t row, int64_t col) {
  // The usual block heights avoid a 64-bit division.
  const int64_t height = m.block_rows;
  const int64_t band = height == 1 ? row : row < height ? 0 : height == kSegment ? row >> 7 : row / height;
  return m.scale + band * m.scale_cols + (m.scale_cols > 1 ? col >> 7 : 0);
}

// Packed scales are what Blackwell's tensor cores read: only the exponents, and one for each run of each row,
// even where rows share them. Each tile has 512 such bytes, which are zero beyond the matrix's edges.
constexpr int kTileScales = kSegment * kSegment / kRun;

FP8_SHARED int packed_in_tile(int row, int run) { return row % kRun * 16 + row / kRun * 4 + run; }

FP8_SHARED uint8_t* packed_at(const Matrix& m, int64_t row, int64_t col) {
  return reinterpret_cast<uint8_t*>(m.scale) + ((row >> 7) * ((m.cols + 127) >> 7) + (col >> 7)) * kTileScales +
         packed_in_tile(int(row & 127), int(col & 127) >> 5);
}

// For `kRuns`, where a block is one row high or square.
FP8_SHARED float* run_scale_at(const Matrix& m, int64_t row, int64_t col) {
  return m.scale + (m.block_rows == 1 ? row : row >> 5) * m.scale_cols + (col >> 5);
}

// The scale of a value, in any layout.
FP8_SHARED float scale_of(const Matrix& m, int64_t row, int64_t col) {
  if (m.layout != kPackedRuns) return *(m.layout == kRuns ? run_scale_at(m, row, col) : scale_at(m, row, col));
  const uint32_t bits = uint32_t(*packed_at(m, row, col)) << 23;
  float scale;
  memcpy(&scale, &bits, 4);
  return scale;
}

// To be called for every run of every row of a tile, also beyond the matrix's edges.
FP8_SHARED void set_run_scale(const Matrix& m, int64_t row, int64_t col, int32_t bits) {
  const bool exists = row < m.rows && col < m.cols;
  if (m.layout == kPackedRuns) {
    *packed_at(m, row, col) = exists ? uint8_t(bits >> 23) : 0;
  } else if (exists && (m.block_rows == 1 || row % kRun == 0)) {
    float scale;
    memcpy(&scale, &bits, 4);
    *run_scale_at(m, row, col) = scale;
  }
}

// An unscaled matrix with the shape of `like`.
FP8_SHARED Matrix shaped_like(const Matrix& like, void* data, DType dtype) {
  return {data, nullptr, dtype, like.rows, like.cols, 1, 1};
}

FP8_SHARED Matrix one_row(void* data, DType dtype, int64_t cols) {
  return {data, nullptr, dtype, 1, cols, 1, 1};
}

FP8_SHARED Matrix message_at(const Messages& all, int64_t index) {
  Matrix message = all.first;
  message.data = static_cast<char*>(message.data) + index * all.data_stride;
  message.scale += index * all.scale_stride;
  return message;
}

FP8_SHARED Matrix joined_shape(const JoinArgs& a) {
  const Matrix& shard = a.shards.first;
  return {nullptr, nullptr, shard.dtype, a.count * shard.rows, shard.cols, 1, 1};
}

FP8_SHARED float largest_scale(const JoinArgs& a) {
  float largest = 0.0f;
  for (int64_t k = 0; k < a.count; ++k) {
    const float scale = *message_at(a.shards, k).scale;
    largest = scale > largest ? scale : largest;
  }
  return largest;
}

// As `message_at`, for rows that may be floats.
FP8_SHARED Matrix row_at(const Messages& all, int64_t index) {
  Matrix row = all.first;
  row.data = static_cast<char*>(row.data) + index * all.data_stride * element_size(row.dtype);
  if (row.scale) row.scale += index * all.scale_stride;
  return row;
}

// One head of the matrix that `Heads` describes, for token 0.
struct Head {
  int part;  // 0, 1 or 2: a query, a key or a value
  int64_t offset;
};

FP8_SHARED Head head_at(const Heads& h, uint32_t head) {
  const uint32_t queries = uint32_t(h.queries), group = head / (queries + 2), place = head % (queries + 2);
  const int part = place < queries ? 0 : int(place - queries) + 1;
  return {part, (part ? group : group * queries + place) * h.parts[part].head_stride};
}

FP8_SHARED char* head_address(const Heads& h, const Head& head, uint32_t token, DType dtype) {
  const HeadTensor& t = h.parts[head.part];
  const uint32_t position = token / uint32_t(h.samples), sample = token % uint32_t(h.samples);
  const int64_t index = position * t.position_stride + sample * t.sample_stride + head.offset;
  return static_cast<char*>(t.data) + index * element_size(dtype);
}

// Where a value of a producer's input lies in its `saved`.
struct SavedAt {
  int64_t row, col;
};

FP8_SHARED SavedAt saved_at(const Producer& p, int64_t row, int64_t col) {
  if (!is_gated(p.kind)) return {row, col};
  if (col < p.saved.cols) return {2 * row, col};
  return {2 * row + 1, col - p.saved.cols};
}

FP8_SHARED bool has_one_scale(const Matrix& m) { return m.block_rows >= m.rows && m.scale_cols == 1; }

// Whether every value keeps its scale when the matrix is read as one long row.
FP8_SHARED bool can_flatten(const Matrix& m) {
  if (m.layout != kSegments) return false;
  return !m.scale || has_one_scale(m) || (m.block_rows == 1 && m.cols == m.scale_cols * kSegment);
}

FP8_SHARED Matrix flattened(const Matrix& m) {
  return {m.data, m.scale, m.dtype, 1, m.rows * m.cols, 1, has_one_scale(m) ? 1 : m.rows * m.scale_cols};
}

// One long row has no ragged segments but the last, and needs no division to locate a segment.
FP8_SHARED void flatten_if_possible(Matrix& m) {
  if (can_flatten(m)) m = flattened(m);
}

FP8_SHARED void flatten_if_possible(Matrix& a, Matrix& b) {
  if (a.cols == b.cols && can_flatten(a) && can_flatten(b)) a = flattened(a), b = flattened(b);
}

// Whether the cast's only work is to transpose FP8 codes.
FP8_SHARED bool keeps_codes(const CastArgs& a) {
  return a.scaling == kPerTensor && a.given && a.given == a.x.scale && a.x.dtype == a.qt.dtype && !a.q.data &&
         !a.amax;
}

static inline ProducedCastArgs as_copy(const CastArgs& a) {
  ProducedCastArgs copy = {a, {}};
  copy.from.kind = kCopy, copy.from.input = a.x;
  return copy;
}

FP8_SHARED void finish_guess(Guess& guess) {
  guess.casts += 1, guess.misses += guess.needed != guess.scale;
  guess.scale = guess.needed, guess.needed = 0.0f, guess.arrived = 0;
}

}  // namespace fp8
