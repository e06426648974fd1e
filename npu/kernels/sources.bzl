"""What the CPU kernels are built from, and how. Bazel loads this file, and the wheel's build hook runs it as Python."""

SOURCES = [
    "attention.cc",
    "bandwidth.cc",
    "experts.cc",
    "library.cc",
    "linear_float.cc",
    "linear_int4.cc",
    "linear_int8.cc",
    "pack_int4.cc",
    "pack_int8.cc",
    "recurrent.cc",
    "rope.cc",
    "rows.cc",
    "thread_pool.cc",
]

# An instruction set with a base takes that set's objects, with DOT_SOURCE compiled in place of these.
REPLACED_SOURCES = [
    "linear_int4.cc",
    "linear_int8.cc",
]

DOT_SOURCE = "linear_dot.cc"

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

# One library for each, so that no function can be linked into a library for processors that cannot run it.
INSTRUCTION_SETS = {
    "arm_dotprod": {
        "base": "portable",
        "flags": ["-march=armv8.2-a+dotprod"],
        "machine": "aarch64",
    },
    "avx2": {
        "base": None,
        "flags": ["-mavx2", "-mfma", "-mf16c"],
        "machine": "x86_64",
    },
    "avx512_vnni": {
        "base": "avx2",
        "flags": ["-mfma", "-mf16c", "-mavx512bw", "-mavx512vl", "-mavx512vnni"],
        "machine": "x86_64",
    },
    "portable": {
        "base": None,
        "flags": [],
        "machine": None,
    },
}
