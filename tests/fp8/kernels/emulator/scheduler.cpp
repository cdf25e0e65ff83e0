// Runs a block's threads as fibers. A warp runs as far as it can before the next one starts, and the order
// of warps and lanes is reversed from block to block, so that a missing barrier gives wrong results.
#undef _FORTIFY_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned kMaxThreads = 1024, kWarp = 32;
constexpr size_t kStackBytes = 64 << 10;

enum State { kAtWarpBarrier, kAtBlockBarrier, kFinished };

struct Fiber {
  void* registers[5];
  State state;
  bool started;
  int offered;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
const Grid* running;

[[noreturn]] void fail(const char* problem) {
  fprintf(stderr, "CUDA emulator: %s in block %u\n", problem, blockIdx.x);
  abort();
}

// swapcontext would make two system calls for every switch. `noipa` tells callers that no register survives one.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause_as(State state) {
  fibers[threadIdx.x].state = state;
  switch_to(fibers[threadIdx.x].registers, scheduler);
}

void fiber_main() {
  for (;;) {
    running->call(*running);
    pause_as(kFinished);
  }
}

__attribute__((noipa)) void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until it finishes or reaches a block barrier, and says which.
State run_warp(unsigned first, bool reversed) {
  for (;;) {
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = first + (reversed ? kWarp - 1 - i : i);
      Fiber& fiber = fibers[threadIdx.x];
      const bool started = fiber.started;
      fiber.started = true;
      started ? switch_to(scheduler, fiber.registers) : start_fiber();
    }
    const State state = fibers[first].state;
    for (unsigned lane = 1; lane < kWarp; ++lane)
      if (fibers[first + lane].state != state) fail("part of a warp missed a barrier or a shuffle");
    if (state != kAtWarpBarrier) return state;
  }
}

}  // namespace

void __syncthreads() { pause_as(kAtBlockBarrier); }
void __syncwarp() { pause_as(kAtWarpBarrier); }

int __shfl_xor_sync(unsigned mask, int value, int distance) {
  if (mask != 0xFFFFFFFFu || distance >= int(kWarp)) fail("a shuffle that is not over one whole warp");
  fibers[threadIdx.x].offered = value;
  __syncwarp();
  const int received = fibers[threadIdx.x ^ distance].offered;
  __syncwarp();
  return received;
}

void emulate_grid(const Grid& grid) {
  static bool reversed;
  const unsigned threads = grid.threads;
  running = &grid;
  gridDim.x = grid.blocks;
  for (blockIdx.x = 0; blockIdx.x < grid.blocks; ++blockIdx.x) {
    reversed = !reversed;
    for (unsigned finished = 0; finished < threads;) {
      for (unsigned first = 0; first < threads; first += kWarp)
        if (run_warp(reversed ? threads - kWarp - first : first, reversed) == kFinished) finished += kWarp;
      if (finished != 0 && finished != threads) fail("some warps missed a block barrier");
    }
  }
}
