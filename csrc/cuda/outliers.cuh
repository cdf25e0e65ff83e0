// The last launch of a cast with outlier channels. It does nothing for any other.
#pragma once

#include "cuda/runtime.cuh"

namespace fp8::cuda {

void append_outliers(Queue& queue, const CastArgs& a);
void append_outliers(Queue& queue, const ProducedCastArgs& a);

}  // namespace fp8::cuda
