load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//npu/kernels:defs.bzl", "kernel_libraries")
load("//npu/kernels:sources.bzl", "COMPILE_FLAGS", "INSTRUCTION_SETS", "LINK_FLAGS")
load("//tools/bazel:pytest.bzl", "pytest_test")

EMULATED = [
    "arm_dotprod",
    "avx512_vnni",
]

X86 = ["@platforms//cpu:x86_64"]

# The AVX2 library, with the other set's products in place of its own.
[
    cc_binary(
        name = "emulated/libkernels_{}.so".format(name),
        testonly = True,
        srcs = [
            "as_{}.h".format(name),
            "//npu/kernels:dot_source",
            "//npu/kernels:headers",
        ],
        copts = COMPILE_FLAGS + INSTRUCTION_SETS["avx2"]["flags"] + [
            "-include",
            "{}/as_{}.h".format(
                package_name(),
                name,
            ),
        ],
        linkopts = LINK_FLAGS,
        linkshared = True,
        target_compatible_with = X86,
        deps = [
            "//npu/treadle/backends:kernel_libraries_avx2_objects",
            "@simde",
        ],
    )
    for name in EMULATED
]

pytest_test(
    name = "emulated_test",
    timeout = "long",
    srcs = ["test_emulated.py"],
    data = ["emulated/libkernels_{}.so".format(name) for name in EMULATED],
    deps = ["//npu/treadle/backends"],
)

pytest_test(
    name = "kernels_test",
    srcs = ["test_kernels.py"],
    deps = ["//npu/treadle/backends"],
)

kernel_libraries(
    name = "sanitized_libraries",
    testonly = True,
    extra_flags = [
        "-O1",
        "-fsanitize=address",
    ],
    folder = "sanitized",
)

pytest_test(
    name = "sanitized_kernels_test",
    timeout = "long",
    srcs = ["test_sanitized_kernels.py"],
    data = [
        "test_kernels.py",
        ":sanitized_libraries",
    ],
    deps = ["//npu/treadle/backends"],
)
