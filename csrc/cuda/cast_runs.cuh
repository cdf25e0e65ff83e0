// The casts with kPerRun or kPerSquare scaling. Each is one launch.
#pragma once

#include "cuda/runtime.cuh"

namespace fp8::cuda {

void cast_runs(Queue& queue, const CastArgs& a);
void cast_runs(Queue& queue, const ProducedCastArgs& a);

}  // namespace fp8::cuda
