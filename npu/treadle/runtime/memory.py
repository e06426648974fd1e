"""What a model's weights take, and how the cache's budget is shared between its groups."""

import bisect
import collections
from collections.abc import Iterable, Mapping

import torch

from treadle.backends.operands import CacheSpec
from treadle.backends.registry import BACKENDS
from treadle.backends.step import PAGE_SIZE, Limits, Paged, Recurrent, State, pages_for
from treadle.model.layers.kind import Declared, Shard
from treadle.model.loading import table_format
from treadle.model.parameters import Linear, MatrixSpec
from treadle.model.spec import Spec
from treadle.runtime.settings import Settings
from treadle.weights.formats import SCHEMES
from treadle_common.errors import UserError

_KEPT_POINTS = 8
"""How many snapshots, or windows, a conversation is given room for."""


class Precision:
    """The number formats of one model."""

    def __init__(self, settings: Settings, stored: torch.dtype, quant: str | None = None) -> None:
        """`stored` is the checkpoint's dtype, and `quant` a draft model's own."""
        self.quant, self._on_cpu = quant or settings.quant, settings.device == "cpu"
        self.scheme = SCHEMES[self.quant]
        if lacking := [each.name for each in self.scheme if each and each not in BACKENDS[settings.backend].formats]:
            raise UserError(
                f"the {settings.backend} backend has no {lacking[0]}; use --quant int8 or none, or --device cpu"
            )
        is_fp8 = stored == torch.float8_e4m3fn
        # The CPU kernels leave narrower weights as they are, which is exact.
        own = torch.float32 if self._on_cpu else torch.bfloat16 if is_fp8 else stored
        self.dtype: torch.dtype = own if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self.cache_dtype = _cache_dtype(settings) or self.dtype
        self._held = stored if settings.backend == "cpu" and self.dtype == torch.float32 and not is_fp8 else self.dtype
        self._exact = torch.float32 if settings.backend == "cuda" else self._held
        self.name = dtype_name(self._held) if self.quant == "none" else self.quant
        self._plan, self._embeds_from_head = settings.plan, settings.backend == "cuda"

    def shard(self, rank: int) -> Shard:
        return Shard(self._plan, rank, self.scheme.layers.block if self.scheme.layers else 1)

    def matrix_bytes(self, matrix: MatrixSpec) -> float:
        if format := matrix.format(self.scheme):
            return matrix.size * format.bytes_per_weight
        return matrix.size * (self._exact if matrix.role == "exact" else self._held).itemsize

    def weight_bytes(self, part: Declared) -> int:
        """Of its matrices, but for an embedding."""
        matrices = (each for each in part.weights() if isinstance(each, MatrixSpec) and each.role != "embedding")
        return int(sum(map(self.matrix_bytes, matrices)))

    def table_bytes(self, spec: Spec) -> int:
        """Of its embeddings."""
        if not spec.has_embedding:
            return 0
        others = spec.prologue.weights() if spec.prologue else ()
        tables = [
            spec.embedding,
            *(each for each in others if isinstance(each, MatrixSpec) and each.role == "embedding"),
        ]
        head = spec.head.first if spec.has_head else None
        if self._embeds_from_head and isinstance(head, Linear) and head == spec.embedding.first:
            del tables[0]
        return sum(self._table_bytes(each, is_head=each.first == head) for each in tables)

    def _table_bytes(self, table: MatrixSpec, is_head: bool) -> int:
        if table_format(table, self.scheme):
            return 0 if is_head else int(self.matrix_bytes(table))
        # On a CPU it stays in its file, unless it has to be restored from a format.
        return table.size * (4 * bool(self.scheme.embedding) if self._on_cpu else self._held.itemsize)

    def active_bytes(self, spec: Spec) -> int:
        """Of the weights that one token reads."""
        experts = (each for layer in spec.layers for each in layer.feed_forward.expert_weights())
        return int(self.weight_bytes(spec) - sum(self.matrix_bytes(matrix) * (1 - read) for matrix, read in experts))

    def block_bytes(self, caches: Iterable[CacheSpec], all_states: Iterable[State] = ()) -> dict[State, int]:
        """Of one block in each group. One of `all_states` that only other ranks hold takes none."""
        sizes = collections.Counter(dict.fromkeys(all_states, 0))
        for cache in caches:
            sizes[cache.state] += cache.block_bytes(self.cache_dtype)
        in_order = sorted(sizes, key=lambda state: isinstance(state, Recurrent))
        return {Paged(ranks=self._plan.kvp_size) if state == Paged() else state: sizes[state] for state in in_order}


def _cache_dtype(settings: Settings) -> torch.dtype | None:
    """None is that of the weights. The CPU kernels multiply 16-bit integers twice as fast as any float."""
    if settings.kv_cache_dtype == "int8":
        if settings.backend != "cpu":
            raise UserError(f"the {settings.backend} backend has no int8 cache; leave --kv-cache-dtype out")
        return torch.int8
    if settings.device != "cpu" or settings.dtype == "float32":
        return None
    return torch.int16 if settings.backend == "cpu" else torch.float16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def context_for(settings: Settings, spec: Spec) -> int:
    context = settings.max_context or spec.context
    if context > spec.context:
        raise UserError(f"--max-context {context} is more than the {spec.context} positions that this model has")
    return context


def sequence_bytes(block_bytes: Mapping[State, int], tokens: int, step_tokens: int) -> int:
    """The most of the cache that a sequence of that length holds."""
    return sum(state.blocks_for(tokens, step_tokens) * size for state, size in block_bytes.items())


def share_cache(block_bytes: Mapping[State, int], budget: int, context: int, settings: Settings) -> Limits:
    """The cache always holds one whole context, so any request that is accepted can finish.

    What is left goes to the groups that have the fewest bytes, up to what a full batch can use. Under `cp_size`, one
    more context is set aside, for the prompts of other ranks.
    """
    step, batch, guests = settings.max_step_tokens, settings.max_batch_size, settings.plan.guest_contexts

    def need(tokens: int) -> int:
        return (1 + guests) * sequence_bytes(block_bytes, tokens, step)

    if budget < need(context):
        if settings.max_context or budget < need(PAGE_SIZE):
            tokens = settings.max_context or PAGE_SIZE
            raise UserError(
                f"a cache of {budget} bytes cannot hold {tokens} tokens; "
                f"set --kv-cache-bytes to {need(tokens)} or more, or lower --max-context"
            )
        # A context that took all would leave the other groups room for one request, and for no reuse.
        room = budget if len(block_bytes) == 1 else budget * 3 // 4
        context = max(bisect.bisect_right(range(PAGE_SIZE, context, PAGE_SIZE), room, key=need), 1) * PAGE_SIZE
    budget -= guests * sequence_bytes(block_bytes, context, step)

    def most(state: State) -> int:
        kept = _KEPT_POINTS * state.blocks_for(context, step)
        if isinstance(state, Paged):
            return batch * min(Paged(ranks=state.ranks).blocks_for(context, step), kept)
        return batch * (pages_for(context) + kept)

    def blocks(level: int) -> dict[State, int]:
        return {
            state: min(max(level // size, state.blocks_for(context, step)), most(state)) if size else most(state)
            for state, size in block_bytes.items()
        }

    def total(level: int) -> int:
        return sum(count * block_bytes[state] for state, count in blocks(level).items())

    counts = blocks(bisect.bisect_right(range(budget + 1), budget, key=total) - 1)
    seats = [
        count // state.blocks_for(context, step) for state, count in counts.items() if isinstance(state, Recurrent)
    ]
    return Limits(step, min(batch, step, *seats), context, counts)
