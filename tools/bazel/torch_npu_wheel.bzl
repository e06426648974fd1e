"""Hands the torch-npu wheel to tests, which read its operator schemas and meta kernels. It is never installed."""

load(":python_env.bzl", "interpreter", "run_checked")

_BUILD = """\
filegroup(
    name = "{name}",
    srcs = ["torch_npu.whl"],
    visibility = ["//visibility:public"],
)
"""

def _torch_npu_wheel(repository_ctx):
    script = repository_ctx.attr.script
    repository_ctx.watch(script)
    command = [interpreter(repository_ctx), repository_ctx.path(script), "torch_npu.whl"]
    run_checked(repository_ctx, "Downloading the torch-npu wheel", command)
    repository_ctx.file("BUILD", _BUILD.format(name = repository_ctx.name), executable = False)

torch_npu_wheel = repository_rule(
    doc = "Downloads the wheel with the script that plain pytest also uses. Its runfiles path is `<name>/torch_npu.whl`.",
    implementation = _torch_npu_wheel,
    attrs = {"script": attr.label(allow_single_file = True, mandatory = True)},
)
