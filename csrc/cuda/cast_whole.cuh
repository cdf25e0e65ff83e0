// The casts that a training step spends its time in; see cast_whole.cu.
#pragma once

#include "cuda/runtime.cuh"

namespace fp8::cuda {

// Each queues the cast and returns true, if it has a kernel for it. fp8/kernels/casts.py knows when that is.
bool cast_whole_tiles(Queue& queue, const CastArgs& a);
bool cast_whole_tiles(Queue& queue, const ProducedCastArgs& a);

}  // namespace fp8::cuda
