// Launches of kernels that were compiled for a GPU. They are checked and counted; see `Substitution` for
// their values.
#include <unordered_map>

#include "device.h"
#include "simulator.h"

using namespace simulator;

namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

thread_local Configuration pushed;
auto& kernel_names = *new std::unordered_map<const void*, const char*>;

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void* stream) {
  const unsigned threads = block.x * block.y * block.z;
  const bool is_empty = !threads || !grid.x || !grid.y || !grid.z;
  if (is_empty || threads > 1024 || grid.y > 65'535 || grid.z > 65'535)
    return fail_with(cudaErrorInvalidConfiguration);
  ++counts.launches;
  const auto found = is_exact() ? kernel_names.find(kernel) : kernel_names.end();
  Substitution::launch(found == kernel_names.end() ? "without a name" : found->second, stream);
  return cudaSuccess;
}

// Device variables serve only kernels, so one block of memory can stand for all of them.
void* device_variable() {
  static void* block;
  if (!block) cudaMalloc(&block, 1 << 20);
  return block;
}

}  // namespace

extern "C" {

// What nvcc's host code calls.
void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* kernel, char* name) { kernel_names[kernel] = name; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, void* stream) {
  return launch(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(kernel, grid, block, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t,
                                        cudaStream_t stream) {
  return launch(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch(kernel, config->gridDim, config->blockDim, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 10 * properties().major;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** address, const void*) {
  *address = device_variable();
  return cudaSuccess;
}

cudaError_t cudaMemcpyToSymbol(const void*, const void* from, size_t bytes, size_t, cudaMemcpyKind kind) {
  return cudaMemcpy(device_variable(), from, bytes, kind);
}

}  // extern "C"
