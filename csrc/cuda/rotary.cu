// Moves attention's heads between the QKV matrix and their own tensors, and turns them by their positions.
#include "cuda/chunk.cuh"

namespace fp8::cuda {
namespace {

// At the usual width of 128, each of a head's threads takes one chunk of each half.
constexpr int kHeadThreads = 8, kBlockHeads = kThreads / kHeadThreads;

// A block takes some of the heads of one token.
__global__ void __launch_bounds__(kThreads) rotary_kernel(const __grid_constant__ RotaryArgs a) {
  const DType dtype = as_floats(a.joined).dtype;
  const U width = U(a.heads.width), pairs = U(a.pairs), heads = U(a.joined.cols) / width;
  const U per_token = (heads + kBlockHeads - 1) / kBlockHeads, token = blockIdx.x / per_token;
  const U index = blockIdx.x % per_token * kBlockHeads + threadIdx.x / kHeadThreads;
  if (index >= heads) return;
  const Head head = head_at(a.heads, index);
  char *const joined = address(a.joined, token, index * width), *const apart =
                                                                    head_address(a.heads, head, token, dtype);
  const Matrix from = one_row(a.backward ? apart : joined, dtype, width);
  const Matrix to = one_row(a.backward ? joined : apart, dtype, width);
  const U turned = head.part < 2 ? 2 * pairs : 0, first = threadIdx.x % kHeadThreads * kChunk;
  const Matrix table =
      one_row(const_cast<F*>(a.table) + int64_t(token / U(a.heads.samples)) * turned, kF32, turned);
  for (U col = first; 2 * col < turned; col += kHeadThreads * kChunk) {
    const int count = lesser(kChunk, I(pairs - col));
    const Place low = {0, col, count}, high = {0, pairs + col, count};
    const Chunk x = load_chunk(from, low), y = load_chunk(from, high);
    const Chunk cosines = load_chunk(table, low), sines = load_chunk(table, high);
    Chunk new_x, new_y;
    FP8_EACH (i, kChunk) {
      const F c = cosines.v[i], s = a.backward ? -sines.v[i] : sines.v[i];
      new_x.v[i] = x.v[i] * c - y.v[i] * s, new_y.v[i] = y.v[i] * c + x.v[i] * s;
    }
    store_chunk(to, low, new_x), store_chunk(to, high, new_y);
  }
  for (U col = turned + first; col < width; col += kHeadThreads * kChunk) {
    const Place at = place_at(from, 0, col);
    store_chunk(to, at, load_chunk(from, at));
  }
}

}  // namespace

FP8_KERNEL(rotary)(const RotaryArgs& a, const Context& context) {
  Queue queue(context);
  queue.launch(rotary_kernel, a.joined.rows * ceil_div(a.joined.cols / a.heads.width, kBlockHeads), kThreads,
               a);
  return queue.error();
}

}  // namespace fp8::cuda
