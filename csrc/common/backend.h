// How one build of the kernels exports them. FP8_VARIANT names it: portable, avx2, avx512 or cuda.
#pragma once

#include "common/matrix.h"

#define FP8_PASTE(variant, name) fp8_##variant##_##name
#define FP8_SYMBOL(variant, name) FP8_PASTE(variant, name)

// Begins the definition of fp8_VARIANT_name(arguments, context), which returns null or an error message.
#define FP8_KERNEL(name) \
  extern "C" __attribute__((visibility("default"))) const char* FP8_SYMBOL(FP8_VARIANT, name)
