"""How the CPU kernels are compiled. Bazel loads this file, and the wheel's build hook runs it as Python."""

SOURCES = [
    "library.cc",
    "ops/*.cc",
    "threads/*.cc",
]

COMPILE_FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    # The compiler must not fuse a multiply and an add in one tile shape and not in another.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wall",
    "-Wextra",
    "-Wno-psabi",
]

LINK_FLAGS = ["-pthread"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]

def _instruction_set(folder, machine, flags):
    return {"flags": ["-DTREADLE_ISA=" + folder] + flags, "machine": machine}

# One library for each, so that no function can be linked into a library for processors that cannot run it.
INSTRUCTION_SETS = {
    "arm_dotprod": _instruction_set("neon", "aarch64", ["-march=armv8.2-a+dotprod"]),
    "avx2": _instruction_set("avx2", "x86_64", _AVX2),
    "avx512_vnni": _instruction_set("avx512", "x86_64", _AVX2 + ["-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]),
    "avx_vnni": _instruction_set("avx_vnni", "x86_64", _AVX2 + ["-mavxvnni"]),
    "portable": _instruction_set("portable", None, []),
}
