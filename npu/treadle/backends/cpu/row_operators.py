"""The kernels for those operators with a default that work on each row by itself."""

from typing import Literal

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu.recorder import Buffer, Recorder
from treadle.backends.operands import Activation, Angles, Choices, Norm, Rotary, Routing, Streams


class RowOperators(Recorder):
    def layer_norm(self, x: Buffer, norm: Norm, bias: Tensor) -> Buffer:
        out = self._like(x, x.shape[1])
        self._emit(ops.layer_norm(x.count, x.data, norm.weight, bias, norm.eps, out.data))
        return out

    def norm_groups(self, x: Buffer, norm: Norm, start: int = 0) -> Buffer:
        self._emit(ops.norm_groups(x.count, norm.weight, norm.eps, start, x.data))
        return x

    def activate(self, x: Buffer, activation: Activation) -> Buffer:
        out, kind = self._like(x, activation.width(x.shape[1])), ops.Activation[activation.kind.upper()]
        self._emit(ops.activate(x.count, x.data, kind, activation.limit, activation.alpha, out.data))
        return out

    def gate(
        self, x: Buffer, gates: Buffer, activation: Literal["sigmoid", "silu"], norm: Norm | None = None
    ) -> Buffer:
        out, heads = self._like(x, x.shape[1]), x.shape[1] // len(norm.weight) if norm else 1
        settings = activation == "silu", norm.weight if norm else None, norm.eps if norm else 0.0
        self._emit(ops.gate(x.count, x.heads(heads), gates.heads(heads), *settings, out.heads(heads)))
        return out

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        self._emit(ops.soft_cap(x.count, cap, x.data))
        return x

    def gate_heads(self, x: Buffer, gates: Buffer, bias: Tensor | None = None) -> Buffer:
        out, heads = self._like(x, x.shape[1]), gates.shape[1]
        self._emit(ops.multiply(x.count, x.heads(heads), gates.data, True, bias, out.heads(heads)))
        return out

    def multiply(self, x: Buffer, factors: Buffer) -> Buffer:
        out, heads = self._like(x, x.shape[1]), factors.shape[1]
        self._emit(ops.multiply(x.count, x.heads(heads), factors.data, False, None, out.heads(heads)))
        return out

    def scale(self, x: Buffer, factor: float, residual: Buffer | None = None) -> Buffer:
        out = residual or self._like(x, x.shape[1])
        self._emit(ops.scale(x.count, x.data, factor, out is residual, out.data))
        return out

    def columns(self, x: Buffer, start: int, width: int) -> Buffer:
        out = self._like(x, width)
        self._emit(ops.columns(x.count, x.data, start, out.data))
        return out

    def rotate(self, x: Buffer, angles: Angles[Buffer], rotary: Rotary) -> Buffer:
        how, heads = (rotary.start, rotary.interleaved, rotary.inverse), x.heads(x.shape[1] // rotary.dim)
        self._emit(ops.rotate(x.count, angles.rows.heads(2), *how, heads))
        return x

    def read_streams(self, x: Buffer, mixes: Buffer, streams: Streams) -> Buffer:
        out, how = self._like(x, x.shape[1] // streams.count), (streams.scales, streams.biases, streams.eps)
        self._emit(ops.read_streams(x.count, x.heads(streams.count), mixes.data, *how, out.data))
        return out

    def write_streams(self, x: Buffer, update: Buffer, mixes: Buffer, streams: Streams) -> Buffer:
        out, count = self._like(x, x.shape[1]), streams.count
        how = streams.scales, streams.biases, streams.eps, streams.iterations
        self._emit(ops.write_streams(x.count, x.heads(count), mixes.data, *how, update.data, out.heads(count)))
        return out

    def route_by_roots(
        self, logits: Buffer, routing: Routing, table: Tensor, token_ids: Buffer | None
    ) -> Choices[Buffer]:
        weights, experts = self._like(logits, routing.chosen), self._like(logits, routing.chosen, dtype=torch.int32)
        bias, ids, listed = (None, token_ids.data, table) if token_ids else (table, None, None)
        inputs = logits.count, logits.data, bias, ids, listed
        self._emit(ops.route_by_roots(*inputs, routing.scale, weights.data, experts.data))
        return Choices(weights, experts)

    def scale_choices(self, choices: Choices[Buffer], scales: Tensor) -> Choices[Buffer]:
        self._emit(ops.scale_choices(choices.weights.count, choices.experts.data, scales, choices.weights.data))
        return choices

    def split_zero_experts(self, choices: Choices[Buffer], count: int) -> tuple[Choices[Buffer], Buffer]:
        totals = self._like(choices.weights, 1)
        self._emit(ops.split_zero_experts(totals.count, count, choices.weights.data, choices.experts.data, totals.data))
        return choices, totals
