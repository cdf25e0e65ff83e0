// The library's C interface. Every field is 8 bytes wide or a pair of floats, so the structs have no
// padding and fp8/kernels/launch.py can pack them. The caller has checked shapes, and nothing is empty.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define FP8_SHARED __host__ __device__ __forceinline__
#else
// Static, because each instruction set's build must keep its own copy.
#define FP8_SHARED static inline
#endif

namespace fp8 {

constexpr int kSegment = 128;       // values per scale; also the side of a tile
constexpr int kPartialSums = 1024;  // length of SquaresArgs::partials

enum DType : int64_t { kF32, kBF16, kF16, kE4M3, kE5M2 };

// Which values share a scale in a cast's results.
enum Scaling : int64_t { kPerTensor, kPerBand, kPerSegment, kPerTile };

// Contiguous and row-major, aligned only to its element size. `data` is null if the matrix is absent.
// FP8 data has `scale_cols` scales for each `block_rows` rows: one per segment, or one for whole rows.
struct Matrix {
  void* data;
  float* scale;
  DType dtype;
  int64_t rows, cols, block_rows, scale_cols;
};

struct CastArgs {
  Matrix x, q, qt;
  Scaling scaling;
  const float* given;  // scales to use: one (kPerTensor), or one per tile of x (kPerTile); or null
  float* amax;         // raised, if not null
  int64_t* saturated;  // increased, if not null
};

enum Production : int64_t { kCopy = 1, kNorm, kGelu, kGeluTanh, kSwiglu };

// Computes the values of a cast from FP32, BF16 or FP16 matrices; fp8/kernels/producers.py has the formulas.
struct Producer {
  Production kind;
  Matrix input, upstream;
  Matrix gain, shift;  // one row each
  const float *mean, *rstd;
  float* column_sums;  // receives one row of sums for each row of tiles, if not null
};

// `x` only gives the shape.
struct ProducedCastArgs : CastArgs {
  Producer from;
};

struct StatisticsArgs {
  Matrix x;
  float *mean, *rstd;
  double eps;
  int64_t centered;
};

struct AmaxArgs {
  Matrix x;
  float* amax;
};

struct DecodeArgs {
  Matrix x, out;
};

struct DecodeSumArgs {
  Matrix first;  // the first message, as one row
  Matrix out;
  int64_t count, data_stride, scale_stride;  // strides between messages, in elements
  double multiplier;
};

struct AccumulateArgs {
  Matrix acc, x;
  uint64_t key;
  int64_t overwrite;
};

struct AdamConstants {
  float grad_scale, one_minus_beta1, beta2, one_minus_beta2, eps, step_size, root_correction, unused;
};

struct AdamSlot {
  Matrix grad;  // also gives the shape of the rest
  void *master, *exp_avg, *exp_avg_sq, *weight;
  float* amax;
  DType master_dtype, exp_avg_dtype, weight_dtype;
  uint64_t key;
  int64_t first_index, full_cols;
  float decay, unused;
};

// `count` AdamSlots follow this header.
struct AdamArgs {
  AdamConstants constants;
  int64_t count;
};

// `count` Matrices follow this header.
struct SquaresArgs {
  double* partials;
  int64_t count;
};

// GOMP_parallel, which the GNU, LLVM and Intel OpenMP runtimes all export.
using TeamLauncher = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

struct Context {
  TeamLauncher launch_team;  // CPU: torch's own runtime, or null
  int64_t threads;
  void* stream;  // CUDA
  int64_t device;
};

}  // namespace fp8
