"""The operators, on rows that are plain tensors. Kernels take them contiguous, and none waits for the device."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
import triton
from torch import Tensor

from treadle.backends.cuda import activations, experts, matmul, recurrent, rope
from treadle.backends.cuda.attention import attend
from treadle.backends.cuda.batch import CudaBatch
from treadle.backends.cuda.norm import gate, rms_norm
from treadle.backends.cuda.packing import pack
from treadle.backends.cuda.runner import Forward, Runner, buckets_for
from treadle.backends.cuda.tiles import Tiles
from treadle.backends.interface import Backend, RowsFunction, Setup
from treadle.backends.operands import (
    Activation,
    Angles,
    Cache,
    Choices,
    Decay,
    Heads,
    LatentHeads,
    Layout,
    Matrix,
    Norm,
    OwnCacheSpec,
    Projection,
    Routing,
    RowsSpec,
    SlotSpec,
    Table,
)
from treadle.backends.step import PAGE_SIZE, RunStep
from treadle_common.errors import UserError

_PROCESSORS_WITHOUT_A_GPU = 6  # Enough for a small decode to be split.


class CudaBackend(Backend[Tensor, CudaBatch]):
    embeds_from_head = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _check(device := setup.device, self.dtype, self.cache_dtype)
        self.tiles = Tiles.stated()
        self._eager = eager = setup.exe_mode == "eager"
        self._processors = _PROCESSORS_WITHOUT_A_GPU
        self.description = f"{device.type}, cuda backend in Triton's interpreter (for tests, and very slow)"
        if device.type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            card = torch.cuda.get_device_properties(self.device)
            self._processors = card.multi_processor_count
            self.is_tuned = bool(self.tiles.measured)
            self.description = f"{card.name}, Triton kernels{'' if eager else ' and CUDA graphs'}"
            self.description += "" if self.is_tuned else " (with default tiles)"

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        return pack(layout, stack, self.dtype, self.device)

    def _blocks(self, spec: OwnCacheSpec, count: int) -> tuple[Tensor, ...]:
        """Pages are one `[places, kv_heads, width]`."""
        if isinstance(spec, SlotSpec):
            return (torch.empty(count, *spec.shape, dtype=torch.float32, device=self.device),)
        width = 2 * spec.dim if isinstance(spec, Heads) else spec.rank + spec.rotary_dim
        return (torch.empty(count * PAGE_SIZE, spec.kv, width, dtype=self.cache_dtype, device=self.device),)

    def prepare(self, forward: Forward) -> RunStep:
        buckets = [] if self._eager or self.reads_step else buckets_for(self.limits)
        return Runner(forward, self.limits, self.device, buckets)

    def token_ids(self, batch: CudaBatch) -> Tensor:
        return batch.token_ids[:, None]

    def embed(self, batch: CudaBatch, table: Table, scale: float = 1.0) -> Tensor:
        ids = batch.token_ids
        rows = table.index_select(0, ids) if isinstance(table, Tensor) else matmul.look_up(ids, table, self.dtype)
        rows = self._rows(rows)
        return rows if scale == 1 else rows.mul_(scale)

    def embed_positions(self, batch: CudaBatch, table: Tensor) -> Tensor:
        return table.index_select(0, batch.positions)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rms_norm(x.contiguous(), norm, self._residual(residual), self.dtype)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.layout.exact:
            residual = None if residual is None else residual.float().contiguous()
            return matmul.multiply(x.float().contiguous(), matrix, residual, self.tiles)
        return matmul.multiply(self._rows(x), matrix, self._residual(residual), self.tiles)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        layout, weight = matrix.layout, matrix.tensors["weight"]
        heads = x.unflatten(1, (layout.count, -1))[..., : layout.inputs].to(weight.dtype)
        out = x.new_empty(len(x), layout.count, layout.width, dtype=self.dtype)
        return out.copy_(torch.bmm(heads.transpose(0, 1), weight.mT).transpose(0, 1)).flatten(1)

    def route(self, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Choices[Tensor]:
        return experts.route(logits.contiguous(), routing, choice_bias)

    def experts(
        self,
        x: Tensor,
        choices: Choices[Tensor],
        up: Matrix,
        down: Matrix,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        def between(inner: Tensor) -> Tensor:
            return self.activate(inner, activation) if activation else inner

        return experts.mix(self._rows(x), choices, up, between, down, self._residual(residual), self.tiles)

    def rope_angles(self, batch: CudaBatch, frequencies: Tensor, magnitude: float) -> Angles[Tensor]:
        return Angles(rope.angles_of(batch.positions, frequencies, magnitude))

    def write_cache(
        self,
        batch: CudaBatch,
        qkv: Tensor,
        angles: Angles[Tensor],
        cache: Cache[Heads],
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        return rope.turn_and_cache(batch, self._rows(qkv), angles.rows, cache, norms)

    def write_latent_cache(
        self,
        batch: CudaBatch,
        queries: Tensor,
        absorbed: Tensor,
        latents: Tensor,
        angles: Angles[Tensor],
        cache: Cache[LatentHeads],
        norm: Norm,
    ) -> Tensor:
        ends = rope.turn_and_cache_latents(batch, self._rows(queries), self._rows(latents), angles.rows, cache, norm)
        return torch.cat([self._rows(absorbed).unflatten(1, (cache.spec.queries, -1)), ends], dim=2).flatten(1)

    def attend(
        self, batch: CudaBatch, queries: Tensor, cache: Cache[Heads | LatentHeads], lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return attend(batch, queries, cache, self._processors, lse, self.tiles)

    def gate(
        self, x: Tensor, gates: Tensor, activation: Literal["sigmoid", "silu"], norm: Norm | None = None
    ) -> Tensor:
        return gate(self._rows(x), self._rows(gates), activation == "silu", norm)

    def gate_heads(self, x: Tensor, gates: Tensor, bias: Tensor | None = None) -> Tensor:
        return activations.gate_heads(self._rows(x), gates.contiguous(), bias)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activations.activate(self._rows(x), activation)

    def convolve(
        self,
        batch: CudaBatch,
        x: Tensor,
        weight: Tensor,
        cache: Cache[SlotSpec],
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        return recurrent.convolve(batch, self._rows(x), weight, cache, bias, silu)

    def delta_rule(self, batch: CudaBatch, qkv: Tensor, gates: Tensor, decay: Decay, cache: Cache[SlotSpec]) -> Tensor:
        return recurrent.delta_rule(batch, self._rows(qkv), gates.float().contiguous(), decay, cache)

    def apply(self, function: RowsFunction, inputs: Sequence[Tensor], outputs: Sequence[RowsSpec]) -> Sequence[Tensor]:
        return function(*inputs)

    def output_rows(self, batch: CudaBatch, x: Tensor) -> Tensor:
        return x if batch.output_rows is None else x.index_select(0, batch.output_rows)

    def _rows(self, x: Tensor) -> Tensor:
        """Costs nothing for an operator's own result, but `apply` may return any type and strides."""
        return x.to(self.dtype).contiguous()

    def _residual(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else self._rows(x)


def _check(device: torch.device, *dtypes: torch.dtype) -> None:
    interpreted = triton.knobs.runtime.interpret
    if device.type == "cpu" and not interpreted:
        raise UserError("--backend cuda needs --device cuda; only with TRITON_INTERPRET=1 does it run on the CPU")
    if device.type == "cuda" and interpreted:
        raise UserError("TRITON_INTERPRET=1 keeps the kernels off the GPU; unset it, or use --device cpu")
    if interpreted and torch.bfloat16 in dtypes:
        raise UserError("Triton's interpreter cannot multiply bfloat16; use --dtype float32 or float16")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"the cuda backend needs compute capability 8.0 or more; on {name}, use --backend reference")
