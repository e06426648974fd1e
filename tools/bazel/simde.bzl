"""SIMDe, whose headers stand in for other processors' intrinsics, from the machine or from conda-forge."""

load(":python_env.bzl", "run_checked")

_BUILD = """\
load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "simde",
    testonly = True,
    hdrs = glob(["include/**/*.h"], allow_empty = True),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _simde(repository_ctx):
    # Releases before 0.8 lack this header, and some of the intrinsics that the kernels use.
    if not repository_ctx.path("/usr/include/simde/simde-bf16.h").exists:
        install = repository_ctx.path(Label(":conda_install"))
        run_checked(repository_ctx, "Installing SIMDe", [install, repository_ctx.path("conda"), "simde=0.8.2"])
        repository_ctx.symlink("conda/include/simde", "include/simde")
    repository_ctx.file("BUILD", _BUILD, executable = False)

simde = repository_rule(
    doc = "Makes `@<name>//:simde`.",
    implementation = _simde,
)
