// The kind of GPU that is simulated, for the runtime's and the driver's stand-ins.
#pragma once

#include <cuda_runtime_api.h>

namespace simulator {

const cudaDeviceProp& properties();
// The runtime and the driver number these alike.
int attribute(cudaDeviceAttr which);
int device_count();
int current_device();
bool has_context(int device);
// What `cuInit` does, and the runtime's first call.
void initialize();
// Returns `error`, and keeps it for `cudaGetLastError`.
cudaError_t fail_with(cudaError_t error);

}  // namespace simulator
