// What Python asks of the library before it looks a kernel up by name; see common/backend.h.
#include <string.h>

#define FP8_EXPORT extern "C" __attribute__((visibility("default")))

// Raised, here and in fp8/kernels/library.py, with every change to a kernel's arguments.
FP8_EXPORT int fp8_interface_version() { return 14; }

// Whether the variant was built and this CPU can run it.
FP8_EXPORT bool fp8_variant_runs(const char* name) {
#ifdef FP8_WITH_portable
  if (!strcmp(name, "portable")) return true;
#endif
#ifdef FP8_WITH_avx2
  // Every CPU with AVX2 also has F16C.
  if (!strcmp(name, "avx2")) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
#ifdef FP8_WITH_avx512
  if (!strcmp(name, "avx512"))
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
#endif
#ifdef FP8_WITH_cuda
  if (!strcmp(name, "cuda")) return true;
#endif
  return false;
}
