// Included first, this gives isa/neon SIMDe's stand-ins for its intrinsics.
#pragma once

#define SIMDE_ARM_NEON_A32V7_ENABLE_NATIVE_ALIASES
#define SIMDE_ARM_NEON_A32V8_ENABLE_NATIVE_ALIASES
#define SIMDE_ARM_NEON_A64V8_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon/cge.h>
#include <simde/arm/neon/cvt.h>
#include <simde/arm/neon/dot.h>
#include <simde/arm/neon/fma.h>
#include <simde/arm/neon/ld1.h>
#include <simde/arm/neon/maxv.h>
#include <simde/arm/neon/mlal.h>
#include <simde/arm/neon/movl.h>
#include <simde/arm/neon/movn.h>
#include <simde/arm/neon/qtbl.h>
#include <simde/arm/neon/shrn_n.h>
#include <simde/arm/neon/uzp1.h>

#define TREADLE_UNROLL
