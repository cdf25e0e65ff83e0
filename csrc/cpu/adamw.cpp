// The fused AdamW step: decode, update, round and encode in one pass over memory.
#include <type_traits>

#include "cpu/segment.h"
// The shared arithmetic needs the lane types first.
#include "common/adamw.h"

namespace fp8::FP8_VARIANT {
namespace {

// A segment of state that is updated in place, or in a padded copy if it is ragged.
struct StateSegment {
  alignas(64) char spare[4 * kSegment];
  char *home, *data;
  int bytes;

  StateSegment(void* array, DType dtype, int64_t offset, int length)
      : home(static_cast<char*>(array) + offset * element_size(dtype)), bytes(length * element_size(dtype)) {
    prefetch_ahead(home, element_size(dtype));
    data = static_cast<char*>(padded(home, length, element_size(dtype), spare));
  }
  ~StateSegment() {
    if (data != home) memcpy(home, data, bytes);
  }
};

template <DType Master, bool Compact>
void update_segment(const AdamConstants c, const AdamSlot& slot, int64_t row, int64_t col, int length) {
  constexpr DType kFirst = Compact ? kE4M3 : kF32, kSecond = Compact ? kBF16 : kF32;
  const int64_t offset = row * slot.grad.cols + col, index = slot.first_index + row * slot.full_cols + col;
  const uint64_t key = slot.key;
  const float decay = slot.decay;
  const StateSegment masters(slot.master, Master, offset, length);
  const StateSegment firsts(slot.exp_avg, kFirst, offset, length),
      seconds(slot.exp_avg_sq, kSecond, offset, length);
  char *const p = masters.data, *const first = firsts.data, *const second = seconds.data;
  alignas(64) float scratch[kSegment], new_master[kSegment], new_first[kSegment], new_second[kSegment];
  alignas(64) uint32_t master_noise[kSegment], second_noise[kSegment], first_noise[kSegment];
  prefetch_ahead(address(slot.grad, row, col), element_size(slot.grad.dtype));
  const float* grads = read_segment(slot.grad, row, col, length, scratch);

  // Several short loops. In a single one the constants outnumber the registers, and the chain of dependent
  // roots and divisions is so long that iterations stop overlapping.
  if constexpr (Compact || Master != kF32) {
    for (int i = 0; i < kSegment; i += kLanes) {
      const Noise noise = noise_at(key, index, lane_numbers() + i);
      store(master_noise + i, noise.master);
      if constexpr (Compact) {
        store(second_noise + i, noise.second_moment);
        store(first_noise + i, noise.fp8);
      }
    }
  }
  if constexpr (Compact) {
    for (int i = 0; i < kSegment; i += kLanes)
      store(new_first + i, first_moment(load_values<kFirst>(first, i), load_values<kSecond>(second, i)));
  }
  for (int i = 0; i < kSegment; i += kLanes) {
    F master = load_values<Master>(p, i), v = load_values<kSecond>(second, i);
    F m = Compact ? load<F>(new_first + i) : load_values<kFirst>(first, i);
    adam_update(c, decay, load<F>(grads + i), master, m, v);
    store(Master == kF32 ? static_cast<void*>(p + 4 * i) : new_master + i, master);
    store(Compact ? static_cast<void*>(new_first + i) : first + 4 * i, m);
    store(Compact ? static_cast<void*>(new_second + i) : second + 4 * i, v);
  }
  if constexpr (Master != kF32) {
    using Fmt = std::conditional_t<Master == kF16, Half, BFloat>;
    for (int i = 0; i < kSegment; i += kLanes)
      store(p + 2 * i, narrow(encode_stochastic<Fmt>(load<F>(new_master + i), load<U>(master_noise + i))));
  }
  if constexpr (Compact) {
    for (int i = 0; i < kSegment; i += kLanes) {
      const I code = encode_stochastic<BFloat>(load<F>(new_second + i), load<U>(second_noise + i));
      store(second + 2 * i, narrow(code));
      store(new_second + i, code);
    }
    for (int i = 0; i < kSegment; i += kLanes)
      store(new_first + i, stored_ratio(load<F>(new_first + i), load<I>(new_second + i)));
    for (int i = 0; i < kSegment; i += kLanes)
      store_bytes(first + i, encode_stochastic<E4M3>(load<F>(new_first + i), load<U>(first_noise + i)));
  }
}

template <DType Master>
auto updater(bool compact) {
  return compact ? update_segment<Master, true> : update_segment<Master, false>;
}

void update_range(const AdamConstants& c, const AdamSlot& slot, int64_t first, int64_t last) {
  const bool compact = slot.exp_avg_dtype == kE4M3;
  const auto update = slot.master_dtype == kF32   ? updater<kF32>(compact)
                      : slot.master_dtype == kF16 ? updater<kF16>(compact)
                                                  : updater<kBF16>(compact);
  const Matrix master = shaped_like(slot.grad, slot.master, slot.master_dtype);
  const Matrix weight = shaped_like(slot.grad, slot.weight, slot.weight_dtype);
  alignas(64) float scratch[kSegment];
  I peak = {};
  for_segments(master, first, last, [&](int64_t row, int64_t col, int length) {
    update(c, slot, row, col, length);
    if (!slot.weight && !slot.amax) return;
    const float* stored = read_segment(master, row, col, length, scratch);
    if (slot.amax) peak = greater(peak, segment_peak(stored));
    if (slot.weight) write_segment(weight, row, col, length, stored);
  });
  if (slot.amax) atomic_raise(slot.amax, max_lane(peak));
}

}  // namespace

const char* adamw(const AdamArgs& a, const Context& context) {
  const AdamSlot* slots = reinterpret_cast<const AdamSlot*>(&a + 1);
  for (int64_t i = 0; i < a.count; ++i) {
    const AdamSlot slot = prepared(slots[i]);
    parallel_for(context, segment_count(slot.grad), kSegmentsPerTask / 4,
                 [&](int64_t first, int64_t last) { update_range(a.constants, slot, first, last); });
  }
  return nullptr;
}

}  // namespace fp8::FP8_VARIANT
