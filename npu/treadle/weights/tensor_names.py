"""From the tensors in a checkpoint's file to those that the families read.

Those have the names of the published checkpoint, but a matrix is always `[outputs, inputs]`, and experts stand apart.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from treadle.config.pooling import ENCODER_TYPES

# What torch.compile, DDP, FSDP, activation checkpointing, a value head and a multimodal model put round a text model.
_WRAPPERS = re.compile(r"\b(_orig_mod|(_fsdp_wrapped_|_checkpoint_wrapped_)?module|pretrained_model|language_model)\.")
_HEADLESS = {r"^(?=(embed_tokens\w*|embedding_norm|layers|norm|per_layer_\w+)\.)": "model."}
_GRANITE = {
    r"(?<=block_sparse_moe\.)experts\.gate_up_proj$": "input_linear.weight",
    r"(?<=block_sparse_moe\.)experts\.down_proj$": "output_linear.weight",
    r"(?<=block_sparse_moe\.)router\.weight$": "router.layer.weight",
}
# By model_type, mostly from the names under which transformers holds a model in memory.
_RENAMED = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^head\.": "lm_head.",
        r"hc_head\.hc": "hc_head",
        r"(attn|ffn)_hc\.": r"hc_\1_",
        r"_fn$": "_fn.weight",
        r"\.scale$": ".weight_scale_inv",
        r"self_attn": "attn",
        r"\.mlp\.": ".ffn.",
        r"input_layernorm": "attn_norm",
        r"post_attention_layernorm": "ffn_norm",
        r"compressor\.indexer\.(scorer\.|(?=q_b))": "indexer.",
        r"compressor\.indexer": "indexer.compressor",
        r"compressor\.kv_norm": "compressor.norm",
        r"compressor\.gate_proj": "compressor.wgate",
        r"(q_a|q_b|kv|o_a|o_b)_proj": r"w\1",
        r"q_a_norm": "q_norm",
        r"attn\.norm": "attn.kv_norm",
        r"sinks$": "attn_sink",
        r"position_bias": "ape",
        r"e_score_correction_bias": "bias",
    },
    "gpt2": {r"^transformer\.": ""},
    "hy_v3": {
        r"mlp\.gate\.weight": "mlp.router.gate.weight",
        r"mlp\.e_score_correction_bias": "mlp.expert_bias",
        r"mlp\.shared_experts": "mlp.shared_mlp",
    },
    "kimi_linear": {r"forget_gate\.": "", r"block_sparse_moe\.(?=\w+_proj)": "mlp."},
    "nemotron_h": {r"^(model\.|(?=embeddings|norm_f))": "backbone.", r"\.embedding\.": ".embeddings."},
    "step3p5": {
        r"\.moe\.(\w+_proj)\.": r".mlp.experts.\1.",
        r"\.mlp\.gate\.weight": ".moe.gate.weight",
        r"\.mlp\.gate\.e_score_correction_bias": ".moe.router_bias",
        r"\.mlp\.shared_experts": ".share_expert",
    },
}
_BERT = {r"^(bert|roberta)\.": "", r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
_RENAMED |= dict.fromkeys(ENCODER_TYPES, _BERT)
_RENAMED["step3p7"] = _RENAMED["step3p5"]
_STACKED = re.compile(r"(.+\.experts)\.(gate_up|gate|up|down)_proj(?:[._](\w+))?")
_ENDINGS = {None: "weight", "blocks": "weight_blocks", "scales": "weight_scales", "scale_inv": "weight_scale_inv"}
_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}

Shape = Sequence[int]


@dataclass(frozen=True)
class Piece:
    """One of the `count` equal pieces that lie end to end in a stored tensor."""

    name: str
    shape: Shape
    index: int = 0
    count: int = 1
    is_transposed: bool = False
    rows: slice = field(default_factory=lambda: slice(None))
    """Of the piece, once it is transposed."""

    def view(self, flat: Tensor) -> Tensor:
        tensor = flat.view(self.shape)
        if not self.is_transposed and self.rows == slice(None):
            return tensor
        return (tensor.T if self.is_transposed else tensor)[self.rows].contiguous()


def published(name: str, shape: Shape, model_type: str) -> Iterator[Piece]:
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in (_HEADLESS | _GRANITE | _RENAMED.get(model_type, {})).items():
        name = re.sub(pattern, replacement, name)
    for piece in _pieces(name, shape, model_type):
        yield piece
        # transformers holds Mixtral's experts, and those that are named after them, under the usual names.
        if "experts." in (other := piece.name.replace(".mlp.", ".block_sparse_moe.")):
            yield replace(piece, name=".".join(_MIXTRAL.get(word, word) for word in other.split(".")))
        yield replace(piece, name=other)


def _pieces(name: str, shape: Shape, model_type: str) -> list[Piece]:
    if model_type == "gpt2" and len(shape) == 2 and ".c_" in name:
        return [Piece(name, shape, is_transposed=True)]
    if model_type == "kimi_linear" and ".conv1d." in name and shape and not shape[0] % 3:
        third = [shape[0] // 3, *shape[1:]]
        return [Piece(name.replace(".conv1d", f".{part}_conv1d"), third, i, 3) for i, part in enumerate("qkv")]
    if not (match := _STACKED.fullmatch(name)) or len(shape) < 2 or 0 in shape:
        return [Piece(name, shape)]
    experts, parts, ending = match[1], match[2].split("_"), _ENDINGS.get(match[3], match[3])
    named = [(e, i, f"{experts}.{e}.{part}_proj.{ending}") for e in range(shape[0]) for i, part in enumerate(parts)]
    if model_type == "gpt_oss":  # Gates and values take turns.
        is_transposed = ending == "weight" and len(shape) == 3
        return [Piece(own, shape[1:], e, shape[0], is_transposed, slice(i, None, len(parts))) for e, i, own in named]
    if shape[1] % len(parts):
        return [Piece(name, shape)]
    one = [shape[1] // len(parts), *shape[2:]]
    return [Piece(own, one, index, len(named)) for index, (_, _, own) in enumerate(named)]
