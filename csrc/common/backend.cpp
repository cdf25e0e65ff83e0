// Compiled once for each variant: its table of kernels.
#include "common/backend.h"

namespace fp8::FP8_VARIANT {

extern const Backend backend = {cast,  raise_amax,  decode,        decode_sum,    accumulate,
                                adamw, add_squares, cast_produced, row_statistics};

}  // namespace fp8::FP8_VARIANT
