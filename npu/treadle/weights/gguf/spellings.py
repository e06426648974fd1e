"""From the name that a family reads a tensor by to its name in a GGUF file."""

import re

import gguf

# Each pattern leads to the name in the file, or to one that the `gguf` package maps to that.
_COMMON = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"^model\.layers\.(\d+)\.router\.scale$": r"blk.\1.ffn_gate_inp.scale",
    r"^model\.layers\.(\d+)\.router\.per_expert_scale$": r"blk.\1.ffn_down_exps.scale",
}
_OWN = {
    "bert": {r"^pooler\.dense": "cls", r"^classifier": "cls.output"},
    "deepseek4": {
        r"^layers\.": "blk.",
        r"^embed\.": "token_embd.",
        r"^hc_head": "output_hc",
        r"(_base|_scale|\.ape|_sink|\.tid2eid)$": r"\1.weight",
        r"attn\.attn_sink": "attn_sinks",
        r"attn\.indexer\.wq_b": "indexer.attn_q_b",
        r"attn\.indexer\.weights_proj": "indexer.proj",
        r"(?:attn\.)?(attn|indexer)\.compressor\.w?": r"\1_compressor_",
        r"attn\.wo_": "attn_output_",
        r"attn\.w": "attn_",
        r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
        r"ffn\.gate\.weight": "ffn_gate_inp.weight",
        r"ffn\.gate\.bias": "exp_probs_b.bias",
        r"ffn\.gate\.": "ffn_gate_",
        r"ffn\.shared_experts\.w1": "ffn_gate_shexp",
        r"ffn\.shared_experts\.w2": "ffn_down_shexp",
        r"ffn\.shared_experts\.w3": "ffn_up_shexp",
    },
    "grok": {
        r"^model\.layers\.": "blk.",
        r"\.scale$": ".weight",
        r"attn\.([qkv])_proj": r"attn_\1",
        r"attn\.o_proj": "attn_output",
        r"pre_attn": "attn",
        r"post_attn": "attn_output",
        r"pre_moe": "ffn",
        r"post_moe": "layer_output",
        r"moe_block\.gate": "ffn_gate_inp",
    },
    "hy_v3": {
        r"^model\.layers\.(\d+)\.mlp\.expert_bias$": r"blk.\1.exp_probs_b",
        r"router\.gate": "gate",
        r"shared_mlp": "shared_experts",
    },
    "step35": {r"router_bias$": "router_bias.bias"},
}
# The `gguf` package is older than these architectures. Their tensors are named like those of another.
_LIKE = {"deepseek32": "glm-dsa", "deepseek4": "deepseek2", "hy_v3": "step35"}


class Spellings:
    def __init__(self, architecture: str, layers: int) -> None:
        like = _LIKE.get(architecture, architecture)
        (known,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
        self._names, self._patterns = gguf.get_tensor_name_map(known, layers), _COMMON | _OWN.get(architecture, {})

    def stored(self, name: str) -> str:
        for pattern, replacement in self._patterns.items():
            name = re.sub(pattern, replacement, name)
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name
