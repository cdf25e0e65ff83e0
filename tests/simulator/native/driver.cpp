// The few calls of CUDA's driver that torch, Triton and Transformer Engine make past the runtime.
#include <cuda.h>
#include <dlfcn.h>

#include "device.h"
#include "simulator.h"

using namespace simulator;

namespace {

// Contexts, modules and functions hold nothing here.
template <class Handle>
CUresult give_handle(Handle* handle) {
  static int anything;
  *handle = reinterpret_cast<Handle>(&anything);
  return CUDA_SUCCESS;
}

template <class Value>
CUresult give(Value* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult launch(CUstream stream) {
  ++counts.launches;
  Substitution::launch("that was compiled at run time", stream);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());  // as cuda.h renames some
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) {
  initialize();
  return device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

// NVIDIA's own libraries ask for private interfaces by this, and go on without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorString(CUresult, const char** text) {
  return give(text, "the simulated driver lacks this call");
}
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, attribute(cudaDeviceAttr(which)));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, int(has_context(device)));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give_handle(context); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return give_handle(context); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuStreamGetCtx(CUstream, CUcontext* context) { return give_handle(context); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return give(value, size_t(0)); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current_device()); }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (!is_on_device(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<CUdeviceptr*>(value), pointer);
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return give_handle(module); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give_handle(module); }

CUresult cuModuleLoadDataEx(CUmodule* module, const void*, unsigned, CUjit_option*, void**) {
  return give_handle(module);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give_handle(function); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return launch(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return launch(config->hStream);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void* start, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  return uintptr_t(start) % 16 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // extern "C"
