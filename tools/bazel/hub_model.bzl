"""Hands a Hugging Face model to tests, which have no network and no home folder."""

load(":python_env.bzl", "interpreter", "run_checked")

# Of the folders inside a model, only 1_Pooling is read.
_DOWNLOAD = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:], ignore_patterns=["[!1]*/*"]))
"""

_BUILD = """\
filegroup(
    name = "{name}",
    srcs = glob(["model/*", "model/1_Pooling/*"]),
    visibility = ["//visibility:public"],
)
"""

def _hub_model(repository_ctx):
    model = repository_ctx.attr.model
    command = [interpreter(repository_ctx), "-c", _DOWNLOAD, model, "*.json", "*.jinja", "*.safetensors"]
    repository_ctx.symlink(run_checked(repository_ctx, "Downloading " + model, command), "model")
    repository_ctx.file("BUILD", _BUILD.format(name = repository_ctx.name), executable = False)

hub_model = repository_rule(
    doc = "Downloads a model into the user's Hugging Face cache. Its runfiles path is `<name>/model`.",
    implementation = _hub_model,
    attrs = {"model": attr.string(mandatory = True)},
)
