"""Fits LoRA adapters to a model's matrices."""

from collections.abc import Sequence
from pathlib import Path

import torch

from treadle.backends.operands import LowRank
from treadle.model.parameters import Linear, MatrixSpec, Parameter, Part
from treadle.weights.lora import Adapter, read_adapter
from treadle.weights.tensor_names import published
from treadle_common.errors import UserError


def open_adapter(folder: Path, weights: Sequence[Parameter], model_type: str) -> Adapter:
    """Under the model's own names. Every layer of it must find its place."""
    matrices = [each for each in weights if isinstance(each, MatrixSpec) and each.role != "embedding"]
    parts = [(part, len(matrix.stack)) for matrix in matrices for each in matrix.stack for part in each]
    known = {part.linear.name: part.linear for part, _ in parts}
    stacked = {part.linear.name for part, count in parts if count > 1 or (isinstance(part, Part) and part.transposed)}
    adapter = {}
    for layer, factors in read_adapter(folder).items():
        shape = len(factors.up), factors.down.shape[1]
        names = (piece.name.removesuffix(".weight") for piece in published(f"{layer}.weight", shape, model_type))
        name = next(filter(known.__contains__, names), None)
        if name in stacked or ".experts." in layer or (name is None and layer == "lm_head"):
            raise UserError(f"{folder} adapts {layer}; LoRA is not implemented for experts, kv_b_proj or a tied head")
        if name is None or known[name].shape != shape:
            found = f"is {list(known[name].shape)} in the model, not {list(shape)}" if name else "the model lacks"
            raise UserError(f"{folder} is an adapter for another base: it adapts {layer}, which {found}")
        adapter[name] = factors
    return adapter


def low_rank(matrix: MatrixSpec, adapters: Sequence[Adapter]) -> LowRank | None:
    """None if no adapter touches the matrix."""
    parts = matrix.stack[0]
    layers = list(
        dict.fromkeys(part.linear.name for part in parts if any(part.linear.name in each for each in adapters))
    )
    if not layers:
        return None
    rank = max(len(each[name].down) for each in adapters for name in layers if name in each)
    down = torch.zeros(len(adapters), len(layers), rank, matrix.inputs, dtype=torch.float32, device="cpu")
    ups = [down.new_zeros(len(adapters), part.shape[0], rank) for part in parts]
    for index, adapter in enumerate(adapters):
        for part, up in zip(parts, ups, strict=True):
            if factors := adapter.get(part.linear.name):
                rows, own = slice(None) if isinstance(part, Linear) else part.rows, len(factors.down)
                down[index, layers.index(part.linear.name), :own] = factors.down
                up[index, :, :own] = factors.up[rows].float() * (factors.scale * matrix.scale)
    return LowRank(down, ups, [layers.index(part.linear.name) if part.linear.name in layers else 0 for part in parts])
