"""Hands a Hugging Face model to tests, which have no network and no home folder."""

load(":python_env.bzl", "interpreter", "run_checked")

# Of the folders inside a model, only 1_Pooling is read. Each file comes from the commit that config.json came from:
# behind a caching proxy, the commit that `snapshot_download` asks for can be one that the proxy does not hold.
_DOWNLOAD = """
import sys, pathlib, huggingface_hub as hub
model = sys.argv[1]
folder = pathlib.Path(hub.hf_hub_download(model, "config.json")).parent
for file in (pathlib.Path(sibling.rfilename) for sibling in hub.model_info(model).siblings):
    if file.suffix in (".json", ".jinja", ".safetensors") and str(file.parent) in (".", "1_Pooling"):
        hub.hf_hub_download(model, str(file), revision=folder.name)
print(folder)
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
    command = [interpreter(repository_ctx), "-c", _DOWNLOAD, model]
    repository_ctx.symlink(run_checked(repository_ctx, "Downloading " + model, command), "model")
    repository_ctx.file("BUILD", _BUILD.format(name = repository_ctx.name), executable = False)

hub_model = repository_rule(
    doc = "Downloads a model into the user's Hugging Face cache. Its runfiles path is `<name>/model`.",
    implementation = _hub_model,
    attrs = {"model": attr.string(mandatory = True)},
)
