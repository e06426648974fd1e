"""The operators on torch_npu's fused ones, and on the reference backend's where a shape is outside their limits."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from treadle.backends.ascend import attention, matrices, operator_limits
from treadle.backends.ascend.attention import NpuAngles
from treadle.backends.ascend.batch import Mixed, decode
from treadle.backends.ascend.device import resident, torch_npu
from treadle.backends.ascend.matrices import Form, NpuMatrix
from treadle.backends.ascend.scopes import Scope, Scopes, mode_named
from treadle.backends.ascend.switches import Switches
from treadle.backends.interface import Branch, Setup
from treadle.backends.operands import (
    Activation,
    Angles,
    Cache,
    Choices,
    Heads,
    LatentHeads,
    Layout,
    Matrix,
    Norm,
    OwnCacheSpec,
    Projection,
    Routing,
    SlotSpec,
    Table,
)
from treadle.backends.reference import ReferenceBackend, TensorBatch
from treadle.backends.step import Paged, Result, RunStep, Step

_log = logging.getLogger("treadle")

_SIDE_STREAM = "shared_experts"
_MOST_OVERLAPPED_ROWS = 256  # With more, as in prefill, either branch has work for every core.
_PREFETCH_BYTES = 32 << 20
_TOKEN_MAJOR = 2  # The order in which init_routing_v2 lists rows. The default mode reads them in another.


class AscendBackend(ReferenceBackend):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._scopes, self._switches = Scopes(mode_named(setup.exe_mode)), Switches.read(setup.switches)
        npu = torch_npu().npu
        self.description = f"{npu.get_device_name(self.device)}, ascend backend ({self._scopes.mode})"
        self._mask = attention.causal_mask(self.device)
        self._warned: set[str] = set()
        self._has_plain_attention = self._has_plain_experts = False
        self._cores: dict[str, tuple[int, int]] = {}
        if self._switches.enable_limit_core:
            whole = npu.get_device_limit(npu.current_device())
            cube, vector = whole["cube_core_num"], whole["vector_core_num"]
            self._cores = {"side": (cube // 3, vector // 3), "main": (cube - cube // 3, vector - vector // 3)}
        if self._switches.enable_weight_nz:
            npu.config.allow_internal_format = True
        for need in self._switches.idle(self._scopes.mode):
            self._warn(f"{need}, and is ignored")

    def vector(self, values: Tensor) -> Tensor:
        return resident(super().vector(values))

    def table(self, embeddings: Tensor) -> Tensor:
        return resident(super().table(embeddings))

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        rest = iter(stack)
        first = next(rest)
        stack, dtype = itertools.chain([first], rest), self.dtype
        if layout.exact:
            tensors = super().matrix(layout, stack).tensors
            if layout.count > 1 and isinstance(first[0].weight, Tensor) and first[0].weight.dtype == dtype:
                tensors["weight"] = tensors["weight"].to(dtype)  # As they were, and what the cube units multiply.
            return Matrix(layout, {name: resident(tensor) for name, tensor in tensors.items()})
        int8_inputs = (self._switches.gmm_quant_mode if layout.count > 1 else self._switches.mm_quant_mode) == "A8W8"
        form = Form(dtype, bool(layout.format) or int8_inputs, int8_inputs, self._switches.enable_weight_nz)
        if obstacle := operator_limits.matrix_obstacle(layout, dtype, form.int8_weights, first[0].bias is not None):
            self._has_plain_experts |= layout.count > 1
            self._warn(f"some matrices run in plain torch, as {obstacle}")
            return super().matrix(layout, stack)
        return matrices.pack(layout, stack, form, self.device)

    def _blocks(self, spec: OwnCacheSpec, count: int) -> tuple[Tensor, ...]:
        """The reference's arrangement, so that either can read it. The operator multiplies what it masks."""
        if not isinstance(spec, SlotSpec) and (
            why := operator_limits.attention_obstacle(spec, self.dtype, self.limits)
        ):
            self._has_plain_attention = True
            self._warn(f"attention runs in plain torch, as {why}")
        return tuple(resident(tensor.zero_()) for tensor in super()._blocks(spec, count))

    def prepare(self, forward: Callable[[TensorBatch], Tensor]) -> RunStep:
        graphs = None
        if self._scopes.mode != "eager" and (self._has_plain_attention or self._has_plain_experts or self.reads_step):
            self._warn(
                "decode stays eager, as plain attention, experts and recurrences have shapes that change with each step"
            )
        elif self._scopes.mode != "eager":
            from treadle.backends.ascend.graphs import DecodeGraphs  # It imports torch's compiler.

            windows = [state.window for state in self.limits.blocks if isinstance(state, Paged)]
            graphs = DecodeGraphs(forward, self._scopes, self._switches, windows)

        def run(step: Step) -> Result:
            tokens = len(step.token_ids)
            rows = graphs.rows_for(tokens) if graphs else tokens
            # Streams and graphs belong to the current device, and each thread has its own.
            with torch.no_grad(), torch_npu().npu.device(self.device):
                batch = None if self._has_plain_attention else decode(step, rows, self.limits, self.device)
                logits = (graphs or forward)(batch)[:tokens] if batch else forward(Mixed.of(step, self.device))
                return Result(logits.cpu().float().numpy())

        return run

    def embed(self, batch: TensorBatch, table: Table, scale: float = 1.0) -> Tensor:
        assert isinstance(table, Tensor)
        rows = torch.nn.functional.embedding(batch.token_ids, table).to(self.dtype)
        return rows if scale == 1 else rows * scale

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if not len(x):
            return super().rms_norm(x, norm, residual)
        return self._add(attention.rms_norm(self._narrow(x), norm), residual)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, NpuMatrix):
            return super().linear(x, matrix, residual)
        if not len(x):
            return self._narrow(x).new_empty(0, matrix.layout.width)
        return self._add(matrices.multiply(self._narrow(x), matrix), residual)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight, layout = matrix.tensors["weight"], matrix.layout
        heads = x.unflatten(1, (layout.count, -1))[..., : layout.inputs].transpose(0, 1).to(weight.dtype)
        return self._narrow(torch.bmm(heads, weight.transpose(1, 2)).transpose(0, 1).flatten(1))

    def route(self, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Choices[Tensor]:
        if len(logits) and operator_limits.takes_softmax_routing(routing, choice_bias is not None):
            weights, experts, _ = torch_npu().npu_moe_gating_top_k_softmax(logits.float(), k=routing.chosen)
            if routing.normalize:
                weights = weights / weights.sum(-1, keepdim=True)
            return Choices(weights if routing.scale == 1 else weights * routing.scale, experts)
        if len(logits) and operator_limits.takes_sigmoid_routing(routing, logits.shape[1]):
            weights, experts, _ = torch_npu().npu_moe_gating_top_k(
                logits.float(),
                routing.chosen,
                bias=choice_bias,
                group_count=routing.groups,
                k_group=routing.kept_groups,
                group_select_mode=1,  # By the sum of the two best.
                norm_type=1,  # Sigmoid.
                routed_scaling_factor=routing.scale,
            )
            return Choices(weights, experts)
        return super().route(logits, routing, choice_bias)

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

        x, count = self._narrow(x), up.layout.count
        if not len(x):
            return x
        if count == 1:  # A rank's share may be a single expert.
            answers = self.linear(between(self.linear(x, up)), down)
            return self._add(answers * choices.weights.sum(1, keepdim=True), residual)
        if not (isinstance(up, NpuMatrix) and isinstance(down, NpuMatrix)):
            return super().experts(x, choices, up, down, residual, activation)
        rows, order, counts, _ = torch_npu().npu_moe_init_routing_v2(
            x,
            choices.experts.int(),
            active_num=choices.experts.numel(),
            expert_num=count,
            expert_tokens_num_type=1,  # Counts.
            expert_tokens_num_flag=True,
            active_expert_range=[0, count],
        )
        answers = matrices.multiply_groups(between(matrices.multiply_groups(rows, up, counts)), down, counts)
        skip, weights = None if residual is None else self._narrow(residual), self._narrow(choices.weights)
        total: Tensor = torch_npu().npu_moe_finalize_routing(
            answers, skip, None, None, weights, order, None, drop_pad_mode=_TOKEN_MAJOR
        )
        return total

    def rope_angles(self, batch: TensorBatch, frequencies: Tensor, magnitude: float) -> Angles[Tensor]:
        is_fused = operator_limits.takes_rope(2 * len(frequencies), self._scopes.in_ge_graph)
        return NpuAngles.of(batch.positions, frequencies, magnitude, self.dtype, is_fused)

    def write_cache(
        self,
        batch: TensorBatch,
        qkv: Tensor,
        angles: Angles[Tensor],
        cache: Cache[Heads],
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        if self._has_plain_attention or not isinstance(angles, NpuAngles):
            return super().write_cache(batch, qkv, angles, cache, norms)
        return attention.write(batch, self._narrow(qkv), angles, cache, norms)

    def write_latent_cache(
        self,
        batch: TensorBatch,
        queries: Tensor,
        absorbed: Tensor,
        latents: Tensor,
        angles: Angles[Tensor],
        cache: Cache[LatentHeads],
        norm: Norm,
    ) -> Tensor:
        if self._has_plain_attention or not isinstance(angles, NpuAngles):
            return super().write_latent_cache(batch, queries, absorbed, latents, angles, cache, norm)
        queries, absorbed, latents = self._narrow(queries), self._narrow(absorbed), self._narrow(latents)
        return attention.write_latent(batch, queries, absorbed, latents, angles, cache, norm)

    def attend(
        self, batch: TensorBatch, queries: Tensor, cache: Cache[Heads | LatentHeads], lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        if self._has_plain_attention or lse:
            return super().attend(batch, queries, cache, lse)
        return attention.attend(batch, queries, cache, self._mask, self.limits), None

    def prefetch(self, matrix: Matrix, after: Tensor) -> None:
        if self._switches.enable_prefetch and isinstance(matrix, NpuMatrix):
            self._scopes.prefetch(matrix.tensors["weight"], after, _PREFETCH_BYTES)

    def branches(self, x: Tensor, main: Branch[Tensor], side: Branch[Tensor], residual: Tensor | None) -> Tensor:
        if not (self._switches.enable_multi_streams and 0 < len(x) <= _MOST_OVERLAPPED_ROWS):
            return super().branches(x, main, side, residual)
        self._scopes.keep_for(x, _SIDE_STREAM)
        with self._scopes.stream(_SIDE_STREAM), self._share_of_cores("side"):
            aside = side(x, None)
        with self._share_of_cores("main"):
            total = main(x, residual)
        self._scopes.join(_SIDE_STREAM, [aside])
        return total + aside

    def _share_of_cores(self, branch: str) -> Scope:
        return self._scopes.cores(*self._cores[branch]) if self._cores else contextlib.nullcontext()

    def _narrow(self, x: Tensor) -> Tensor:
        """Rows that other ranks added up may come back as float32."""
        return x.to(self.dtype)

    def _add(self, y: Tensor, residual: Tensor | None) -> Tensor:
        return self._narrow(y if residual is None else y + residual)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message)
