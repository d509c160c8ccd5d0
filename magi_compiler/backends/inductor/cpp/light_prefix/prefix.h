// What Inductor's kernels most often use of torch's cpp_prefix.h, under the same names.
//
// Torch's header takes seconds to parse, for every module, and this one a tenth of that. It covers vectors of float32,
// int32 and int64, masks, reductions and transposes, for GCC on AVX2 and AVX-512. A kernel that needs anything else
// must fail to compile here, and is then built with torch's header. So add no overload or conversion that could accept
// code with another meaning than torch gives it. tests/backends/test_light_prefix.py runs kernels built both ways.
#pragma once

#if !(defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)) || defined(__clang__) || \
    defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "This header needs GCC, AVX2 or AVX-512, and exact arithmetic."
#endif

#include "scalars.h"
#include "vectors.h"
#include "reductions.h"
#include "transpose.h"
