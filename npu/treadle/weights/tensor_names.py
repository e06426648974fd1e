"""From the names under which training tools save tensors to those of a published checkpoint."""

import re

# What torch.compile, DDP, FSDP, activation checkpointing, a value head and a multimodal model put round a text model.
_WRAPPERS = re.compile(r"\b(_orig_mod|(_fsdp_wrapped_|_checkpoint_wrapped_)?module|pretrained_model|language_model)\.")
_RENAMED = {
    r"^(?=(embed_tokens|layers|norm)\.)": "model.",  # Saved without its head.
    # Granite, as transformers holds it in memory.
    r"(?<=block_sparse_moe\.)experts\.gate_up_proj$": "input_linear.weight",
    r"(?<=block_sparse_moe\.)experts\.down_proj$": "output_linear.weight",
    r"(?<=block_sparse_moe\.)router\.weight$": "router.layer.weight",
}
# transformers holds all of a layer's experts in two tensors. Each projection has a usual name, and Mixtral's.
_FUSED = {"gate_up_proj": [("gate_proj", "w1"), ("up_proj", "w3")], "down_proj": [("down_proj", "w2")]}


def published(name: str, shape: list[int]) -> tuple[list[list[str]], list[int]]:
    """The equal parts of a stored tensor, in order, each as the names that it answers to; and the shape of one."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    layer, _, rest = name.partition(".mlp.")
    if rest == "gate.weight":
        return [[name, f"{layer}.block_sparse_moe.{rest}"]], shape
    projections = _FUSED.get(rest.removeprefix("experts."))
    if not projections or len(shape) != 3 or shape[1] % len(projections) or 0 in shape:
        return [[name]], shape
    parts = [
        [f"{layer}.mlp.experts.{expert}.{usual}.weight", f"{layer}.block_sparse_moe.experts.{expert}.{mixtral}.weight"]
        for expert in range(shape[0])
        for usual, mixtral in projections
    ]
    return parts, [shape[1] // len(projections), shape[2]]
