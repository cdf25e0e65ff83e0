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
constexpr int kRun = 32;            // values per scale in MXFP8
constexpr int kCorrections = 4;     // in each segment of a corrected message
constexpr int kNormRows = 16;       // the most rows that share a partial sum of a norm's gradients
constexpr int kPartialSums = 1024;  // length of SquaresArgs::partials

enum DType : int64_t { kF32, kBF16, kF16, kE4M3, kE5M2 };

// Which values share a scale in a cast's results.
enum Scaling : int64_t { kPerTensor, kPerBand, kPerSegment, kPerTile, kPerRun, kPerSquare };

// How wide a matrix's blocks are, and how their scales are stored. See `packed_at` for the last.
enum Layout : int64_t { kSegments, kRuns, kPackedRuns };

// Contiguous and row-major, aligned only to its element size. `data` is null if the matrix is absent.
// FP8 data has `scale_cols` scales for each `block_rows` rows: one per run, segment or whole row.
struct Matrix {
  void* data;
  float* scale;
  DType dtype;
  int64_t rows, cols, block_rows, scale_cols;
  Layout layout = kSegments;
};

// What one place in a model remembers between its casts with one scale. A cast first tries the last scale
// while it measures, and then settles: only if the values needed another scale, it casts them again with
// that.
struct Guess {
  float scale;
  float needed;      // zero between casts; between the two phases, other ranks may raise it
  uint32_t arrived;  // CUDA blocks that have read the two above
  uint32_t casts, misses;
};

enum Phase : int64_t { kTry = 1, kSettle = 2 };

// Channels of a cast's source that get two more columns each in its `q`; see fp8/kernels/outliers.py.
struct Outliers {
  const int32_t* channels;  // or null
  int64_t count;
  int64_t residual_first;
};

// Only with `outliers` is `q` wider than `x`.
struct CastArgs {
  Matrix x, q, qt;
  Scaling scaling;
  const float* given;  // scales to use: one (kPerTensor), or one per tile of x (kPerTile); or null
  float* amax;         // raised, if not null
  int64_t* saturated;  // increased, if not null
  Guess* guess;        // for kPerTensor without `given`; or null
  int64_t phases;      // those to run of a cast with a guess
  Outliers outliers;
};

// Attention's queries, keys or values: [positions, samples, heads, width], with strides in elements.
struct HeadTensor {
  void* data;
  int64_t position_stride, sample_stride, head_stride;
};

// The three as one matrix. A row is one token, and has for each group its `queries` heads, a key and a value.
struct Heads {
  HeadTensor parts[3];
  int64_t samples, queries, width;
};

// No `Producer` has kQuickGeglu, which is for `WeighArgs` alone.
enum Production : int64_t { kJoin, kCopy, kNorm, kGelu, kGeluTanh, kSwiglu, kGeglu, kQuickGeglu };

// Whether a row of the input is a gate beside a linear half.
FP8_SHARED constexpr bool is_gated(Production kind) { return kind >= kSwiglu; }

// Computes the values of a cast from FP32, BF16 or FP16 matrices; fp8/kernels/producers.py has the formulas.
struct Producer {
  Production kind;
  Matrix input, upstream;
  Matrix gain, shift;  // one row each
  const float *mean, *rstd;
  float* column_sums;  // receives one row of sums for each row of tiles, if not null
  Heads heads;         // what kJoin reads; `input` then gives only the shape and dtype
  // The input in E4M3 with a scale per segment, or absent. Each half of a gated input's row is a row of its own.
  // It is written, or, if `input` gives only the shape and dtype, read.
  Matrix saved;
};

enum Saving { kUnsaved, kWritesSaved, kReadsSaved };

FP8_SHARED Saving saving_of(const Producer& p) {
  if (!p.saved.data) return kUnsaved;
  return p.input.data ? kWritesSaved : kReadsSaved;
}

// `x` only gives the shape.
struct ProducedCastArgs : CastArgs {
  Producer from;
};

// `out` has the dtype of the producer's input.
struct ProduceArgs {
  Matrix out;
  Producer from;
};

struct StatisticsArgs {
  Matrix x;
  float *mean, *rstd;
  double eps;
  int64_t centered;
};

// out = residual + dropout(branch + others + bias)
struct ResidualArgs {
  Matrix residual, branch;
  Matrix others;        // more addends like `branch`, one below the other; may be absent, like `bias`
  Matrix bias;          // one row
  const uint8_t* keep;  // or null
  double keep_scale;
  StatisticsArgs out;  // no statistics if `mean` is null
};

// dx = residual_grad + the gradient of the norm's input. The sums have a row for each band of rows.
// `x` may be E4M3 with a scale per segment; fp8/kernels/residual.py says how its rows are then stretched.
struct NormBackwardArgs {
  Matrix dy, x, gain, residual_grad, dx;
  const float *mean, *rstd;       // RMSNorm needs no mean
  float *gain_sums, *shift_sums;  // and has no shift
  int64_t band_rows;              // at most kNormRows
  double eps;
};

// Moves heads out of `joined`, or with `backward` into it, and turns the queries' and the keys' values i and
// pairs + i by their position's angle, or with `backward` against it.
struct RotaryArgs {
  Matrix joined;
  Heads heads;
  const float* table;  // [positions, cosines and sines, pairs]
  int64_t pairs, backward;
};

// The first `columns` logits of a row take part. They are those of the tokens from `first_token` on.
struct SoftmaxArgs {
  Matrix logits;
  const int64_t* labels;
  int64_t first_token, columns;
  float *peak, *total;  // of a row: its largest logit, and the sum of exp(logit - peak)
  float* target;        // receives the label's logit, or 0 if that is not here
  const float* upstream;
  Matrix gradient;  // may be `logits`
};

// total[ids[i]] += x[order[i]], for the ascending ids that are rows of `total`.
struct IndexedRowsArgs {
  Matrix total, x;
  const int64_t *ids, *order;
};

// total += the sum of the rows of `parts`, or with `overwrite` total = that sum.
struct RowSumsArgs {
  float* total;
  const float* parts;
  int64_t rows, cols, overwrite;
};

struct AmaxArgs {
  Matrix x;
  float* amax;
};

struct DecodeArgs {
  Matrix x, out;
};

// Messages that lie at equal distances. Each is one row, with a scale per segment.
struct Messages {
  Matrix first;
  int64_t data_stride, scale_stride;  // in elements
};

// Each row of x becomes a message. `corrections` are the first message's, or null; see common/corrections.h.
struct EncodeArgs {
  Matrix x;
  Messages messages;
  char* corrections;
};

// Each row of `out` is the sum of `count` messages, times `multiplier`. Row r's are r, r + out.rows, and so
// on.
struct DecodeSumArgs {
  Messages messages;
  Matrix out;
  int64_t count;
  double multiplier;
  const char* corrections;
};

// `count` shards of a matrix's rows, each with one scale, become `q`, its transpose `qt`, or both.
struct JoinArgs {
  Messages shards;
  int64_t count;
  Matrix q, qt;
  float* scale;  // receives the largest of the shards', which is that of the results
};

// Row r of `out` is the sum of the rows picks[r][0..count) of `x`, where a negative pick stands for zeros. The rows
// of either may be floats, or E4M3 with a scale per segment.
struct PickArgs {
  Messages x, out;
  const int64_t* picks;
  int64_t rows, count;
};

// A gate is at most `limit`, which may be Inf. A linear half is within it on both sides, and then gets `offset`.
struct GateTerms {
  float limit, offset;
};

// `out` is the activation of `x`, with each row times its weight. With `upstream` it is the gradient of `x`, and
// `weight_grads` receives those of the weights.
struct WeighArgs {
  Production kind;
  Matrix x, upstream;
  const float* weights;
  Matrix out;
  float* weight_grads;
  GateTerms terms;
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

// With `exponents`, one for each segment, the momentum's bytes are int8 codes. Otherwise it is FP32.
struct MomentumArgs {
  Matrix grad, momentum, direction;
  uint8_t* exponents;
  uint64_t key;
  float grad_scale, one_minus_beta, lookahead, unused;
};

struct DescentArgs {
  Matrix update, master, weight;
  float* amax;
  uint64_t key;
  int64_t first_index, full_cols;
  float decay, rate;
};

// `count` Matrices follow this header.
struct SquaresArgs {
  double* partials;
  int64_t count;
};

// A matrix whose rows are `row_stride` elements apart.
struct Strided {
  Matrix matrix;
  int64_t row_stride;
};

// An operand of a product, [rows, depth]. Only floats may be stored as their transpose.
struct Factor {
  Strided stored;
  int64_t is_transposed;
};

// out = left @ right.T + bias, or with `accumulate` out += that. For CPUs only, like attention.
struct ProductArgs {
  Strided out;
  Factor left, right;
  Matrix bias;  // one row, or absent
  int64_t depth, accumulate;
  int64_t may_use_bfloat;  // the CPU has AVX-512 BF16
};

// Keys and values have `groups` heads. Causal attention lets query i see keys 0 to i.
struct AttentionArgs {
  HeadTensor query, key, value, out;
  float* logsumexp;  // [samples, heads, queries]
  DType dtype;
  int64_t positions, samples, heads, groups, width;
  double scale;
  int64_t is_causal, may_use_bfloat;
};

// The gradients of keys and values have a head for each of the queries' heads.
struct AttentionGradArgs : AttentionArgs {
  HeadTensor upstream, query_grad, key_grad, value_grad;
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
