"""A Grok-1 with random weights, small enough for eight ranks on one CPU. Its tokens are the built-in data's words."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

from treadle_qualify import dataset

# Eight ranks cut no group of 64 weights that int8 scales together, so they hold the same numbers as one rank.
_HIDDEN, _HEADS, _HEAD_DIM, _EXPERTS, _EXPERT_WIDTH, _LAYERS = 128, 8, 64, 8, 512, 2


def write(folder: Path) -> Path:
    words = sorted({word for sample in dataset.read(dataset.SHIPPED) for word in sample.article.split()})
    vocabulary = {word: index for index, word in enumerate(["unknown", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="unknown"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["Grok1ModelForCausalLM"],
        "model_type": "grok-1",
        "vocab_size": len(vocabulary),
        "hidden_size": _HIDDEN,
        "intermediate_size": _EXPERT_WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "head_dim": _HEAD_DIM,
        "num_experts": _EXPERTS,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 1024,
        "attn_output_multiplier": _HEAD_DIM**-0.5,
        "embedding_multiplier_scale": 1.0,  # Grok's own would make a random model repeat its last token.
        "output_multiplier_scale": 3.0,
    }
    (folder / "config.json").write_text(json.dumps(config))

    matrices = {"model.embed_tokens": (len(vocabulary), _HIDDEN)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(_LAYERS)):
        norms += [f"{layer}.{part}_norm" for part in ("pre_attn", "post_attn", "pre_moe", "post_moe")]
        matrices |= {f"{layer}.attn.{part}_proj": (_HEADS * _HEAD_DIM, _HIDDEN) for part in "qkv"}
        matrices[f"{layer}.attn.o_proj"] = (_HIDDEN, _HEADS * _HEAD_DIM)
        matrices[f"{layer}.moe_block.gate"] = (_EXPERTS, _HIDDEN)
        for expert in (f"{layer}.moe_block.experts.{index}" for index in range(_EXPERTS)):
            matrices |= {f"{expert}.{part}": (_EXPERT_WIDTH, _HIDDEN) for part in ("linear", "linear_v")}
            matrices[f"{expert}.linear_1"] = (_HIDDEN, _EXPERT_WIDTH)
    random = np.random.default_rng(0)
    tensors = {f"{name}.scale": np.ones(_HIDDEN, np.float32) for name in norms}
    for name, shape in matrices.items():
        sharpness = 2 if name.endswith(("q_proj", "k_proj")) else 1  # Or attention would average the whole prompt.
        tensors[f"{name}.weight"] = random.standard_normal(shape, np.float32) * (sharpness / shape[1] ** 0.5)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder
