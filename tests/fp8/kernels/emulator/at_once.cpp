// A stream that does its work at once, and counts it for the tests.
#include "cuda_runtime.h"

extern "C" {
int64_t emulated_launches;  // memsets included
}

void enqueue_grid(const Grid& grid) {
  ++emulated_launches;
  emulate_grid(grid);
}

void enqueue_memset(void* start, int byte, size_t bytes) {
  ++emulated_launches;
  memset(start, byte, bytes);
}
