"""Tiny models in shapes that the fused operators take, and one script of steps that visits every path."""

import dataclasses

import numpy as np
import torch

from npu.tests import tiny
from treadle.backends.ascend.backend import AscendBackend
from treadle.backends.interface import Setup
from treadle.backends.reference import ReferenceBackend
from treadle.backends.step import NO_SLOT, Chunk, Limits, Recurrent, Step
from treadle.model.decoder import Decoder
from treadle.runtime.source import open_source

CPU = torch.device("cpu")
LIMITS = Limits(tokens=128, sequences=8, context=96, blocks={})
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "dense": ("qwen3", {"head_dim": 128, "num_attention_heads": 4, "rope_scaling": tiny.YARN}),
    "windowed": ("qwen2", {"head_dim": 32}),
    "wide_windowed": ("mistral", {"head_dim": 128, "num_attention_heads": 2, "sliding_window": 7}),
    "moe": ("qwen3_moe", {"head_dim": 16, "norm_topk_prob": True}),
    "scaled_moe": ("granitemoe", {"hidden_size": 96}),
    "latent": ("deepseek_v3", _LATENT),
    "local_and_global": ("gemma3_text", {"head_dim": 16}),
    "hybrid": ("qwen3_5_text", {"head_dim": 80, "num_hidden_layers": 2}),
    "odd_heads": ("llama", {}),
    "odd_latent": ("deepseek_v3", {}),
    "capped": ("grok-1", {"head_dim": 16}),
}
_PAGES = [[7, 2, 23, 0], [5, 11, 3], [9, 1]]
# Each step's (sequence, first position, end, outputs): prefill, a mixed step, decode, drafts, and no output.
SCRIPT = [
    [(0, 0, 37, 37), (1, 0, 18, 1)],
    [(0, 37, 38, 1), (1, 18, 31, 2), (2, 0, 5, 0)],
    [(0, 38, 39, 1), (1, 31, 32, 1), (2, 5, 6, 1)],
    [(0, 39, 40, 1), (1, 32, 33, 1), (2, 6, 7, 1)],
    [(0, 40, 43, 3), (2, 7, 8, 1)],
    [(2, 8, 20, 0)],
    [(1, 33, 34, 1), (0, 43, 44, 1), (2, 20, 21, 1)],
]
REPLAYS = 3
"""Of the script's four decode steps, which all pad to four rows."""


def write(folder, model, dtype=torch.float16, **overrides):
    family, settings = MODELS[model]
    return tiny.write_model(folder, family, dtype=dtype, **settings | overrides)


def on_ascend(folder, dtype=torch.float16, exe_mode="eager", int8=False, device=CPU, **switches):
    def make(limits):
        return AscendBackend(Setup(limits, dtype, dtype, device, 1, exe_mode, switches))

    return _prepare(folder, make, "int8" if int8 else "none")


def on_reference(folder):
    return _prepare(folder, lambda limits: ReferenceBackend(Setup(limits)), "none")


def _prepare(folder, make_backend, quant):
    source = open_source(folder)
    states = sorted({cache.state for cache in source.spec.state()}, key=str)
    backend = make_backend(dataclasses.replace(LIMITS, blocks=dict.fromkeys(states, 24)))
    run = backend.prepare(Decoder(source.spec, source.loader(backend, quant)).forward)
    run.states = states
    return run


def play(run, script=SCRIPT):
    """The logits of all the steps, end to end."""

    def chunk(sequence, start, end, outputs):
        slots = [sequence if start else NO_SLOT, *[NO_SLOT] * (end - start - 1), sequence]
        tables = [slots if state == Recurrent() else _PAGES[sequence] for state in getattr(run, "states", ())]
        return Chunk(tiny.tokens(64, seed=sequence)[start:end], start, tables, [None] * outputs)

    return np.concatenate([run(Step([chunk(*each) for each in chunks])).logits.copy() for chunks in script])


def errors(logits, expected):
    """Of each row, relative to its size."""
    assert logits.shape == expected.shape
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
