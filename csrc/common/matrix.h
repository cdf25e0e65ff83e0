// Index arithmetic on a Matrix. A segment is up to 128 consecutive values of one row.
#pragma once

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

// An unscaled matrix with the shape of `like`.
FP8_SHARED Matrix shaped_like(const Matrix& like, void* data, DType dtype) {
  return {data, nullptr, dtype, like.rows, like.cols, 1, 1};
}

FP8_SHARED bool has_one_scale(const Matrix& m) { return m.block_rows >= m.rows && m.scale_cols == 1; }

// Whether every value keeps its scale when the matrix is read as one long row.
FP8_SHARED bool can_flatten(const Matrix& m) {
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
  if (can_flatten(a) && can_flatten(b)) a = flattened(a), b = flattened(b);
}

}  // namespace fp8
