"""Finds out which hardware tags this machine can serve."""

_BUILD = """config_setting(
    name = "required",
    define_values = {"require_hardware": "1"},
    visibility = ["//visibility:public"],
)
"""

def _count_lines(repository_ctx, command, marker):
    if not repository_ctx.which(command[0]):
        return 0
    return len([line for line in repository_ctx.execute(command).stdout.splitlines() if marker in line])

def _hardware(repository_ctx):
    gpus = _count_lines(repository_ctx, ["nvidia-smi", "--list-gpus"], "GPU ")
    present = {
        "ascend": _count_lines(repository_ctx, ["npu-smi", "info", "-l"], "NPU ID") > 0,
        "cpu": True,
        "gpu": gpus > 0,
        "multi_gpu": gpus > 1,
        "trtllm": gpus > 0 and repository_ctx.which("trtllm-build") != None,
    }
    repository_ctx.file("BUILD", _BUILD, executable = False)
    repository_ctx.file("present.bzl", "PRESENT = {}\n".format(present), executable = False)

hardware = repository_rule(
    doc = "Writes `PRESENT`, a dict from hardware tag to whether this machine has it. `:required` matches `--config=require_hardware`.",
    implementation = _hardware,
    local = True,
)
