// Computes one chunk of a produced matrix. A SwiGLU's halves are whole numbers of chunks wide.
#pragma once

#include "cuda/chunk.cuh"

namespace fp8::cuda {

FP8_LANES F two_to(F x) { return exp2f(x); }
FP8_LANES F multiply_add(F a, F b, F c) { return fmaf(a, b, c); }

}  // namespace fp8::cuda

#include "common/activations.h"

namespace fp8::cuda {

// A producer's inputs are never FP8, and leaving that case out keeps its many loads small.
FP8_LANES Matrix as_floats(const Matrix& m) {
  return {m.data, nullptr, m.dtype == kF32 ? kF32 : m.dtype == kF16 ? kF16 : kBF16, m.rows, m.cols, 1, 1};
}

// Where in the input a place of the result starts. Both halves of a SwiGLU's gradient start from the gate.
FP8_LANES Place input_place(const Producer& p, Place at) {
  if (p.kind == kSwiglu && at.col >= p.input.cols / 2) at.col -= p.input.cols / 2;
  return at;
}

// A chunk of a vector over the columns; zeros if it is absent.
FP8_LANES Chunk load_columns(const Matrix& vector, int64_t col, int count) {
  return load_chunk(as_floats(vector), {0, col, vector.data ? count : 0});
}

// What all rows of a thread share. `second` is a norm's gain, or the shift of a SwiGLU's linear half.
struct ColumnTerms {
  Chunk shift, second;
};

FP8_LANES ColumnTerms column_terms(const Producer& p, const Place& at) {
  const int64_t col = input_place(p, at).col;
  const bool gated = p.kind == kSwiglu;
  return {load_columns(p.shift, col, at.count),
          load_columns(gated ? p.shift : p.gain, gated ? col + p.input.cols / 2 : col, at.count)};
}

// `x` is the input at input_place(p, at). Beyond the edge the result is zero.
FP8_LANES Chunk produce_chunk(const Producer& p, const Place& at, Chunk x, const ColumnTerms& terms) {
  if (p.kind == kNorm && at.count) {
    const F mean = p.mean[at.row], rstd = p.rstd[at.row];
    FP8_EACH (i, kChunk) x.v[i] = (x.v[i] - mean) * rstd * terms.second.v[i];
  }
  FP8_EACH (i, kChunk) x.v[i] += terms.shift.v[i];
  if (p.kind >= kGelu) {
    const Place from = input_place(p, at);
    const bool backward = p.upstream.data;
    const Chunk upstream = load_chunk(as_floats(p.upstream), {from.row, from.col, backward ? from.count : 0});
    if (p.kind == kSwiglu) {
      const Chunk linear =
          load_chunk(as_floats(p.input), {from.row, from.col + p.input.cols / 2, from.count});
      FP8_EACH (i, kChunk) {
        const F other = linear.v[i] + terms.second.v[i];
        x.v[i] = backward ? swiglu_gradient(x.v[i], other, upstream.v[i], from.col == at.col)
                          : swiglu(x.v[i], other);
      }
    } else {
      FP8_EACH (i, kChunk) {
        const Activation a = p.kind == kGelu ? gelu(x.v[i]) : gelu_tanh(x.v[i]);
        x.v[i] = backward ? a.slope * upstream.v[i] : a.value;
      }
    }
  }
  FP8_EACH (i, kChunk) x.v[i] = i < at.count ? x.v[i] : 0.0f;
  return x;
}

}  // namespace fp8::cuda
