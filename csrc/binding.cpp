// The two exported functions. Python finds everything else through a Backend table.
#include <string.h>

#include "common/api.h"

namespace fp8 {
namespace portable {
extern const Backend backend;
}
namespace avx2 {
extern const Backend backend;
}
namespace avx512 {
extern const Backend backend;
}
namespace cuda {
extern const Backend backend;
}
}  // namespace fp8

#define FP8_EXPORT extern "C" __attribute__((visibility("default")))

// Raised, here and in fp8/kernels/library.py, with every change to common/api.h.
FP8_EXPORT int fp8_interface_version() { return 2; }

// Null if the variant was not built, or if this CPU cannot run it.
FP8_EXPORT const fp8::Backend* fp8_backend(const char* name) {
#ifdef FP8_WITH_portable
  if (!strcmp(name, "portable")) return &fp8::portable::backend;
#endif
#ifdef FP8_WITH_avx2
  // Every CPU with AVX2 also has F16C.
  if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2")) return &fp8::avx2::backend;
#endif
#ifdef FP8_WITH_avx512
  if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return &fp8::avx512::backend;
#endif
#ifdef FP8_WITH_cuda
  if (!strcmp(name, "cuda")) return &fp8::cuda::backend;
#endif
  return nullptr;
}
