"""Finds and changes the `Linear`s that a model is made of."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from treadle.model.layers.attention import Attention
from treadle.model.layers.dense import Dense
from treadle.model.layers.kind import Declared, FeedForward
from treadle.model.layers.mixture import Mixture
from treadle.model.parameters import Linear, MatrixSpec, Part
from treadle.model.spec import Spec
from treadle.weights.manifest import Manifest

Model = TypeVar("Model", bound=Declared)


def linears(model: Declared) -> list[Linear]:
    """Each once."""
    matrices = (each for each in model.weights() if isinstance(each, MatrixSpec))
    return list(dict.fromkeys(part.linear for matrix in matrices for parts in matrix.stack for part in parts))


def map_linears(model: Model, change: Callable[[Linear], Linear]) -> Model:
    def mapped(value: Any) -> Any:
        if isinstance(value, Linear):
            return change(value)
        if type(value) in (list, tuple):
            return type(value)(map(mapped, value))
        if not isinstance(value, Declared | MatrixSpec | Part):
            return value
        return dataclasses.replace(value, **{f.name: mapped(getattr(value, f.name)) for f in dataclasses.fields(value)})

    changed: Model = mapped(model)
    return changed


def int8_matrices(spec: Spec, manifest: Manifest | None, quant: str) -> Sequence[str]:
    """The layers' matrices that stay int8 under int4 with no calibration, by their first projections.

    They are attention's inputs, and the way out of the feed-forward in the first and last eighth of the layers, where a
    model makes and removes its few huge activations.
    """
    if manifest and (manifest.engine or manifest.quant == "int4"):
        return manifest.int8_matrices
    count, found = len(spec.layers), []
    for index, layer in enumerate(spec.layers):
        found += [layer.mixer.qkv] if isinstance(layer.mixer, Attention) else []
        found += _down_projections(layer.feed_forward) if min(index, count - 1 - index) < count // 8 else []
    return [matrix.first.linear.name for matrix in found] if quant == "int4" else []


def _down_projections(feed_forward: FeedForward) -> list[MatrixSpec]:
    networks = (feed_forward.experts, feed_forward.shared) if isinstance(feed_forward, Mixture) else (feed_forward,)
    return [each.down for each in networks if isinstance(each, Dense)]


def mark_sensitive(spec: Spec, names: Collection[str]) -> Spec:
    wanted = set(names)
    return map_linears(spec, lambda each: dataclasses.replace(each, sensitive=each.name in wanted)) if names else spec
