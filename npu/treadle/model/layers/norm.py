"""The norms between layers: RMSNorm, which is a plain `NormSpec`, and LayerNorm."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.backends.operands import Rows
from treadle.model.layers.kind import Builder, Declared
from treadle.model.parameters import NormSpec, VectorSpec


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Declared):
    weight: NormSpec
    bias: VectorSpec

    @classmethod
    def named(cls, name: str, size: int, eps: float) -> "LayerNorm":
        return cls(weight=NormSpec(f"{name}.weight", (size,), eps=eps), bias=VectorSpec(f"{name}.bias", (size,)))


AnyNorm = NormSpec | LayerNorm


def build_norm(builder: Builder, spec: AnyNorm | None) -> Callable[[Rows], Rows]:
    backend, load = builder.backend, builder.load
    if spec is None:
        return lambda x: x
    if isinstance(spec, NormSpec):
        norm = load.norm(spec)
        return lambda x: backend.rms_norm(x, norm)
    backend.require("layer_norm")
    weight, bias = load.norm(spec.weight), load.vector(spec.bias)
    return lambda x: backend.layer_norm(x, weight, bias)
