// The entry points of one build of the kernels. FP8_VARIANT names it: portable, avx2, avx512 or cuda.
#pragma once

#include "common/matrix.h"

namespace fp8::FP8_VARIANT {

const char* cast(const CastArgs&, const Context&);
const char* raise_amax(const AmaxArgs&, const Context&);
const char* decode(const DecodeArgs&, const Context&);
const char* decode_sum(const DecodeSumArgs&, const Context&);
const char* accumulate(const AccumulateArgs&, const Context&);
const char* adamw(const AdamArgs&, const Context&);
const char* add_squares(const SquaresArgs&, const Context&);
const char* cast_produced(const ProducedCastArgs&, const Context&);
const char* row_statistics(const StatisticsArgs&, const Context&);

}  // namespace fp8::FP8_VARIANT
