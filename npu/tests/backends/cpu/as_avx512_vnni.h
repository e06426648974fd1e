// Included ahead of linear_dot.cc, this makes it take its AVX-512 branch, with SIMDe's stand-ins for the intrinsics.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/set1.h>

#define __AVX512VNNI__ 1
#define TREADLE_UNROLL
