// Included ahead of linear_dot.cc, this gives its Arm branch SIMDe's stand-ins for the intrinsics.
#pragma once

#define SIMDE_ARM_NEON_A32V7_ENABLE_NATIVE_ALIASES
#define SIMDE_ARM_NEON_A32V8_ENABLE_NATIVE_ALIASES
#define SIMDE_ARM_NEON_A64V8_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon/dot_lane.h>
#include <simde/arm/neon/fma.h>
#include <simde/arm/neon/ld1.h>

#define TREADLE_UNROLL
