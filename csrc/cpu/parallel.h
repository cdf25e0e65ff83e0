// Threads. The team comes from torch's own OpenMP runtime, so no second pool competes with it.
#pragma once

#include "common/backend.h"

namespace fp8::FP8_VARIANT {

constexpr int64_t kSegmentsPerTask = 512;  // enough work to pay for waking a thread

// Calls body(first, last) on ranges of `step` items that cover [0, count). The ranges do not depend on
// the number of threads.
template <class Body>
static void parallel_for(const Context& context, int64_t count, int64_t step, const Body& body) {
  struct Queue {
    const Body& body;
    int64_t count, step, next;
  } queue{body, count, step, 0};
  const auto work = [](void* data) {
    Queue& q = *static_cast<Queue*>(data);
    for (int64_t first; (first = __atomic_fetch_add(&q.next, q.step, __ATOMIC_RELAXED)) < q.count;)
      q.body(first, smaller(first + q.step, q.count));
  };
  if (context.launch_team && context.threads > 1 && count > step) {
    // Always the whole team: the runtime ends and restarts threads when the size changes.
    context.launch_team(work, &queue, unsigned(context.threads), 0);
  } else {
    work(&queue);
  }
}

// Raises a non-negative float to the given bits.
static inline void atomic_raise(float* target, int32_t bits) {
  typedef int32_t __attribute__((may_alias)) Bits;
  Bits* word = reinterpret_cast<Bits*>(target);
  int32_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < bits &&
         !__atomic_compare_exchange_n(word, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

// Calls body(row) on each row of a matrix.
template <class Body>
static void parallel_rows(const Context& context, const Matrix& m, const Body& body) {
  parallel_for(context, m.rows, ceil_div(kSegmentsPerTask, segments_per_row(m)),
               [&](int64_t row, int64_t last) {
                 for (; row < last; ++row) body(row);
               });
}

// Calls body(col, length) on the segments of `cols` columns.
template <class Body>
static inline void for_columns(int64_t cols, const Body& body) {
  for (int64_t col = 0; col < cols; col += kSegment) body(col, int(smaller(kSegment, cols - col)));
}

// Calls body(row, col, length) on segments [first, last) of a matrix.
template <class Body>
static inline void for_segments(const Matrix& m, int64_t first, int64_t last, const Body& body) {
  const int64_t per_row = segments_per_row(m), cols = m.cols;
  int64_t row = first / per_row, col = first % per_row * kSegment;
  for (int64_t i = first; i < last; ++i) {
    body(row, col, int(smaller(kSegment, cols - col)));
    col += kSegment;
    if (col >= cols) col = 0, ++row;
  }
}

}  // namespace fp8::FP8_VARIANT
