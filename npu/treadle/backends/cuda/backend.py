"""The operators, on rows that are plain tensors. Kernels take them contiguous, and none waits for the device."""

from collections.abc import Iterable, Sequence

import torch
import triton
from torch import Tensor

from treadle.backends.cuda import experts, matmul, rope
from treadle.backends.cuda.attention import attend
from treadle.backends.cuda.batch import Batch
from treadle.backends.cuda.norm import rms_norm
from treadle.backends.cuda.packing import pack
from treadle.backends.cuda.runner import Forward, Runner, buckets_for
from treadle.backends.interface import (
    Backend,
    Choices,
    Formats,
    Heads,
    LatentHeads,
    Layout,
    Matrix,
    Norm,
    Projection,
    Routing,
)
from treadle.step import PAGE_SIZE, Limits, RunStep
from treadle_common.errors import UserError

_PROCESSORS_WITHOUT_A_GPU = 6  # Enough for a small decode to be split.


class CudaBackend(Backend):
    def __init__(self, formats: Formats, limits: Limits, device: torch.device, eager: bool) -> None:
        super().__init__(formats, limits)
        _check(device, formats)
        self._device, self._eager = device, eager
        self._processors = _PROCESSORS_WITHOUT_A_GPU
        self.description = f"{device.type}, cuda backend in Triton's interpreter (for tests, and very slow)"
        if device.type == "cuda":
            self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            card = torch.cuda.get_device_properties(self._device)
            self._processors = card.multi_processor_count
            self.description = f"{card.name}, Triton kernels{'' if eager else ' and CUDA graphs'}"
            self.is_tuned = True

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True).contiguous()

    def table(self, embeddings: Tensor) -> Tensor:
        return embeddings.to(self._device)

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        return pack(layout, stack, self.formats, self._device)

    def cache(self, heads: Heads | LatentHeads) -> Tensor:
        """`[slots, kv_heads, width]`, with a spare page at the end for the rows that pad a step."""
        entry = (heads.kv, 2 * heads.dim) if isinstance(heads, Heads) else (1, heads.rank + heads.rotary_dim)
        return torch.empty((self.limits.pages + 1) * PAGE_SIZE, *entry, dtype=self.formats.cache, device=self._device)

    def prepare(self, forward: Forward) -> RunStep:
        return Runner(forward, self.limits, self._device, [] if self._eager else buckets_for(self.limits))

    def embed(self, batch: Batch, table: Tensor, scale: float = 1.0) -> Tensor:
        rows = self._rows(table.index_select(0, batch.token_ids))
        return rows if scale == 1 else rows.mul_(scale)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rms_norm(x.contiguous(), norm, self._residual(residual), self.formats.dtype)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.layout.exact:
            return matmul.multiply(x.float(), matrix, None if residual is None else residual.float().contiguous())
        return matmul.multiply(self._rows(x), matrix, self._residual(residual))

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        layout, weight = matrix.layout, matrix.tensors["weight"]
        heads = x.unflatten(1, (layout.count, -1))[..., : layout.inputs].to(weight.dtype)
        out = x.new_empty(len(x), layout.count, layout.width, dtype=self.formats.dtype)
        return out.copy_(torch.bmm(heads.transpose(0, 1), weight.mT).transpose(0, 1)).flatten(1)

    def route(self, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Choices:
        return experts.route(logits.contiguous(), routing, choice_bias)

    def experts(
        self, x: Tensor, choices: Choices, gated: Matrix, down: Matrix, residual: Tensor | None = None
    ) -> Tensor:
        return experts.mix(self._rows(x), choices, gated, down, self._residual(residual))

    def rope_angles(self, batch: Batch, frequencies: Tensor, magnitude: float) -> Tensor:
        return rope.angles_of(batch.positions, frequencies, magnitude)

    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        angles: Tensor,
        heads: Heads,
        cache: Tensor,
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        queries = rope.turn_and_cache(batch, self._rows(qkv), angles, heads, cache, norms)
        return attend(batch, queries, cache, heads, self._processors)

    def latent_attention(
        self,
        batch: Batch,
        queries: Tensor,
        absorbed: Tensor,
        latents: Tensor,
        angles: Tensor,
        heads: LatentHeads,
        cache: Tensor,
        norm: Norm,
    ) -> Tensor:
        ends = rope.turn_and_cache_latents(batch, self._rows(queries), self._rows(latents), angles, heads, cache, norm)
        shared = Heads(heads.queries, 1, heads.rank, heads.scale)
        return attend(batch, self._rows(absorbed), cache, shared, self._processors, ends)

    def output_rows(self, batch: Batch, x: Tensor) -> Tensor:
        return x if batch.output_rows is None else x.index_select(0, batch.output_rows)

    def _rows(self, x: Tensor) -> Tensor:
        """Costs nothing for an operator's own result, but `apply` may return any type and strides."""
        return x.to(self.formats.dtype).contiguous()

    def _residual(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else self._rows(x)


def _check(device: torch.device, formats: Formats) -> None:
    interpreted = triton.knobs.runtime.interpret
    if device.type == "cpu" and not interpreted:
        raise UserError("--backend cuda needs --device cuda; only with TRITON_INTERPRET=1 does it run on the CPU")
    if device.type == "cuda" and interpreted:
        raise UserError("TRITON_INTERPRET=1 keeps the kernels off the GPU; unset it, or use --device cpu")
    if interpreted and torch.bfloat16 in (formats.dtype, formats.cache):
        raise UserError("Triton's interpreter cannot multiply bfloat16; use --dtype float32 or float16")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"the cuda backend needs compute capability 8.0 or more; on {name}, use --backend reference")
