// The devices: how many there are, which is current, and what they say of themselves.
#include "device.h"

#include <algorithm>
#include <bitset>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <utility>

#include "simulator.h"

namespace simulator {
namespace {

constexpr int kCudaVersion = 13000;

struct Model {
  const char* name;
  int major;
  int multiprocessors;
  size_t memory_mib;
  size_t shared_memory_kib;  // of a multiprocessor
};

constexpr Model kModels[] = {
    {"A100", 8, 108, 81'153, 164},
    {"H100", 9, 132, 81'090, 228},
    {"B200", 10, 148, 182'642, 228},
};

thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::bitset<1024> contexts;

// The driver reads its environment once, at the first call.
struct Environment {
  int devices = 0;
  std::string max_connections;
};

Environment read_environment() {
  Environment environment;
  const int installed = atoi(getenv("SIMULATED_GPU_COUNT"));
  if (const char* visible = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(visible);
    char comma;
    for (int index; list >> index && 0 <= index && index < installed; list >> comma) ++environment.devices;
  } else {
    environment.devices = installed;
  }
  if (const char* connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS"))
    environment.max_connections = connections;
  return environment;
}

const Environment& environment() {
  static const Environment* read = new Environment(read_environment());
  return *read;
}

cudaDeviceProp describe(const std::string& name) {
  const Model* model = std::find_if(std::begin(kModels), std::end(kModels),
                                    [&](const Model& candidate) { return candidate.name == name; });
  if (model == std::end(kModels)) fault("there is no simulated " + name);
  cudaDeviceProp p{};
  snprintf(p.name, sizeof p.name, "NVIDIA %s (simulated)", model->name);
  p.major = model->major;
  p.multiProcessorCount = model->multiprocessors;
  p.totalGlobalMem = model->memory_mib << 20;
  p.sharedMemPerMultiprocessor = model->shared_memory_kib << 10;
  p.sharedMemPerBlockOptin = (model->shared_memory_kib - 1) << 10;
  p.sharedMemPerBlock = 48 << 10;
  p.l2CacheSize = 50 << 20;
  p.warpSize = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 65'536;
  p.maxThreadsPerMultiProcessor = 2'048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1'024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65'535;
  return p;
}

}  // namespace

void initialize() { environment(); }
int device_count() { return environment().devices; }
int current_device() { return device; }
bool has_context(int index) { return contexts[index] || (index == 0 && contexts.none() && counts.launches); }
cudaError_t fail_with(cudaError_t error) { return last_error = error; }

const cudaDeviceProp& properties() {
  static const cudaDeviceProp described = describe(getenv("SIMULATED_GPU"));
  return described;
}

int attribute(cudaDeviceAttr which) {
  const cudaDeviceProp& p = properties();
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return p.major;
    case cudaDevAttrComputeCapabilityMinor:
      return p.minor;
    case cudaDevAttrMultiProcessorCount:
      return p.multiProcessorCount;
    case cudaDevAttrWarpSize:
      return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock:
      return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock:
      return p.regsPerBlock;
    case cudaDevAttrMaxGridDimX:
      return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY:
      return p.maxGridSize[1];
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return int(p.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return int(p.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return int(p.sharedMemPerMultiprocessor);
    default:
      return 1;  // clock rates, and whether it has some feature
  }
}

}  // namespace simulator

using namespace simulator;

extern "C" {

// CUDA_DEVICE_MAX_CONNECTIONS as the driver read it; empty if it was not set in time.
const char* simulated_max_connections() { return environment().max_connections.c_str(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : fail_with(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* index) {
  *index = device;
  return device_count() ? cudaSuccess : fail_with(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= device_count()) return fail_with(cudaErrorInvalidDevice);
  device = index;
  contexts.set(index);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
  if (index < 0 || index >= device_count()) return fail_with(cudaErrorInvalidDevice);
  *p = properties();
  p->pciBusID = p->uuid.bytes[0] = char(index);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int index) {
  snprintf(text, size, "0000:%02x:00.0", index);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

}  // extern "C"
