// The fused AdamW step: decode, update, round and encode in one pass, for many tensors in one launch.
#include "cuda/noise.cuh"
// The shared arithmetic needs the lane types first.
#include "common/adamw.h"

namespace fp8::cuda {
namespace {

// As many slots as fit in the 4 KB of a launch's arguments, which spares a copy to the device.
struct AdamBatch {
  static constexpr int kCapacity = 24;
  AdamConstants constants;
  AdamSlot slots[kCapacity];
  int64_t first_block[kCapacity + 1];
};
static_assert(sizeof(AdamBatch) <= 4096);

// So that a warp raises a weight's amax seldom: reads of one address queue up in the L2 cache.
constexpr int kBlockGroups = 8;

// On an SM. The code that nvcc makes for other GPUs than Hopper needs more registers than three could have.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr int kResidentBlocks = 3;
#else
constexpr int kResidentBlocks = 2;
#endif

// Updates one chunk, and returns the largest magnitude of its masters.
template <bool Compact, DType MasterDType>
FP8_LANES I update_chunk(const AdamConstants& constants, const AdamSlot& slot, const Place& at) {
  const Matrix masters = shaped_like(slot.grad, slot.master, MasterDType);
  const Matrix firsts = shaped_like(slot.grad, slot.exp_avg, Compact ? kE4M3 : kF32);
  const Matrix seconds = shaped_like(slot.grad, slot.exp_avg_sq, Compact ? kBF16 : kF32);
  const RawChunk raw[] = {load_raw(slot.grad, at), load_raw(masters, at), load_raw(firsts, at),
                          load_raw(seconds, at)};
  const Chunk grad = values_of(raw[0], slot.grad.dtype);
  Chunk master = values_of(raw[1], masters.dtype), m = values_of(raw[2], firsts.dtype),
        v = values_of(raw[3], seconds.dtype);
  const int64_t index = slot.first_index + at.row * slot.full_cols + at.col;
  U master_codes[kChunk], first_codes[kChunk], second_codes[kChunk];
  const ChunkNoise master_noise = chunk_noise(slot.key, index, kMasterNoise);
  const ChunkNoise first_noise = chunk_noise(slot.key, index, kFp8Noise);
  const ChunkNoise second_noise = chunk_noise(slot.key, index, kSecondMomentNoise);
  FP8_EACH (i, kChunk) {
    if (Compact) m.v[i] = first_moment(m.v[i], v.v[i]);
    update_moments(constants, grad.v[i], m.v[i], v.v[i]);
    second_codes[i] =
        U(Compact ? encode_stochastic<BFloat>(v.v[i], noise_at(second_noise, i)) : as_int(v.v[i]));
    const F root = square_root(Compact ? divisor_moment(v.v[i], as_float(I(second_codes[i] << 16))) : v.v[i]);
    first_codes[i] = U(Compact ? encode_stochastic<E4M3>(stored_ratio(m.v[i], root), noise_at(first_noise, i))
                               : as_int(m.v[i]));
    master.v[i] = updated_master(constants, slot.decay, master.v[i], m.v[i], root);
    master_codes[i] = round_master<MasterDType>(master.v[i], master_noise, i);
  }
  store_codes(masters, at, master_codes);
  store_codes(firsts, at, first_codes);
  store_codes(seconds, at, second_codes);
  if (slot.weight) store_chunk(shaped_like(slot.grad, slot.weight, slot.weight_dtype), at, master);
  return chunk_amax(master);
}

template <bool Compact, DType MasterDType>
FP8_LANES void update_groups(const AdamConstants& constants, const AdamSlot& slot, int64_t block) {
  const int64_t end = smaller((block + 1) * kBlockGroups, group_count(slot.grad));
  I amax = 0;
#pragma unroll 1
  for (int64_t group = block * kBlockGroups; group < end; ++group)
    amax = greater(amax, update_chunk<Compact, MasterDType>(constants, slot, place_in_group(slot.grad, group)));
  if (slot.amax) warp_raise(slot.amax, amax);
}

template <bool Compact>
FP8_LANES void update_block(const AdamConstants& constants, const AdamSlot& slot, int64_t block) {
  if (slot.master_dtype == kF16) {
    update_groups<Compact, kF16>(constants, slot, block);
  } else if (slot.master_dtype == kBF16) {
    update_groups<Compact, kBF16>(constants, slot, block);
  } else {
    update_groups<Compact, kF32>(constants, slot, block);
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks) adamw_kernel(const __grid_constant__ AdamBatch batch) {
  int which = 0;
  while (blockIdx.x >= batch.first_block[which + 1]) ++which;
  const AdamSlot& slot = batch.slots[which];
  const int64_t block = blockIdx.x - batch.first_block[which];
  if (slot.exp_avg_dtype == kE4M3) {
    update_block<true>(batch.constants, slot, block);
  } else {
    update_block<false>(batch.constants, slot, block);
  }
}

}  // namespace

FP8_KERNEL(adamw)(const AdamArgs& a, const Context& context) {
  const AdamSlot* slots = reinterpret_cast<const AdamSlot*>(&a + 1);
  Queue queue(context);
  for (int64_t next = 0; next < a.count;) {
    AdamBatch batch = {};
    batch.constants = a.constants;
    int count = 0;
    for (; next < a.count && count < AdamBatch::kCapacity; ++count) {
      batch.slots[count] = prepared(slots[next++]);
      const int64_t blocks = ceil_div(group_count(batch.slots[count].grad), kBlockGroups);
      batch.first_block[count + 1] = batch.first_block[count] + blocks;
    }
    queue.launch(adamw_kernel, batch.first_block[count], kThreads, batch);
  }
  return queue.error();
}

}  // namespace fp8::cuda
