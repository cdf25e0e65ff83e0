// The last step of a bias's or a gain's gradient: adding up the partial sums that another kernel wrote.
#include "cuda/chunk.cuh"

namespace fp8::cuda {
namespace {

// A block takes kSumColumns columns, and each of its warps every kSumGroups-th row of them.
constexpr int kSumColumns = 32, kSumGroups = 16, kSumThreads = kSumColumns * kSumGroups;

// In a fixed order, so that the gradient is repeatable.
__global__ void __launch_bounds__(kSumThreads) add_row_sums_kernel(const RowSumsArgs a) {
  __shared__ F sums[kSumGroups][kSumColumns];
  const int group = threadIdx.x / kSumColumns, place = threadIdx.x % kSumColumns;
  const int64_t col = int64_t(blockIdx.x) * kSumColumns + place;
  F sum = 0.0f;
  if (col < a.cols) {
#pragma unroll 8
    for (int64_t row = group; row < a.rows; row += kSumGroups) sum += a.parts[row * a.cols + col];
  }
  sums[group][place] = sum;
  __syncthreads();
  if (group > 0 || col >= a.cols) return;
  FP8_EACH (other, kSumGroups - 1) sum += sums[other + 1][place];
  a.total[col] = a.overwrite ? sum : a.total[col] + sum;
}

}  // namespace

FP8_KERNEL(add_row_sums)(const RowSumsArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(add_row_sums_kernel, ceil_div(a.cols, kSumColumns), kSumThreads, a);
  return queue.error();
}

}  // namespace fp8::cuda
