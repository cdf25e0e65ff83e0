// The kernels around a norm for aligned BF16. Each returns false, and launches nothing, for any other case.
#pragma once

#include "cuda/runtime.cuh"

namespace fp8::cuda {

bool launch_on_whole_rows(Queue& queue, const StatisticsArgs& a);
bool launch_on_whole_rows(Queue& queue, const ResidualArgs& a);
bool launch_on_whole_rows(Queue& queue, const NormBackwardArgs& a);

}  // namespace fp8::cuda
