"""What the fused operators take on A2 and A3, by the sources that docs/ascend.md names. torch_npu checks little."""

import torch

from treadle.backends.operands import Heads, LatentHeads, Layout, Routing
from treadle.backends.step import PAGE_SIZE, Limits

HALF_TYPES = (torch.float16, torch.bfloat16)
MOST_WIDTH = 65535
"""Of either side of a quantised or grouped matrix, and of a token's keys."""
MOST_REQUESTS = 4096
"""In one attention call."""
MOST_LATENT_QUERIES = 16
"""Tokens of one request, in latent attention."""
MASK_SIZE = 2048
"""The causal mask's side, whatever the real lengths."""
_MOST_CONTEXT = 262144
_MOST_PACKED_TOKENS = 1_000_000


def attention_obstacle(heads: Heads | LatentHeads, dtype: torch.dtype, limits: Limits) -> str | None:
    """Why fused attention cannot serve these heads, if it cannot."""
    if isinstance(heads, Heads):
        width = heads.kv * heads.dim
        obstacles = {
            "the scores are capped": heads.soft_cap != 0,
            "the heads have sinks": heads.needs_lse,
            f"the head size {heads.dim} is not a multiple of 16 up to 512": heads.dim % 16 != 0 or heads.dim > 512,
            "there are over 64 query heads to a KV head": heads.queries > 64 * heads.kv,
            "there are too many heads": heads.queries > 256 or heads.queries * heads.dim >= MOST_WIDTH,
        }
    else:
        width = heads.rank
        obstacles = {
            "the latent and its rotary end are not 512 and 64 wide": (heads.rank, heads.rotary_dim) != (512, 64),
            "the head count is not a power of two up to 128": heads.queries.bit_count() != 1 or heads.queries > 128,
        }
    obstacles |= {
        "the dtype is float32": dtype not in HALF_TYPES,
        f"--max-context is over {_MOST_CONTEXT}": limits.context > _MOST_CONTEXT,
        "--kv-cache-bytes gives a layer over 2^31 keys": (limits.blocks[heads.state] + 1) * PAGE_SIZE * width >= 2**31,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def sequences_per_call(heads: Heads, dtype: torch.dtype, longest: int) -> int:
    """Several need the TND layout. It takes keys of 192 too, but only with values of 128."""
    return min(MOST_REQUESTS, _MOST_PACKED_TOKENS // longest) if (dtype, heads.dim) == (torch.bfloat16, 128) else 1


def takes_rope(rotary_dim: int, in_ge_graph: bool) -> bool:
    """A GE graph holds an older operator than the one that eager code calls."""
    return not in_ge_graph or rotary_dim % 64 == 0


def takes_nz(layout: Layout, int8: bool) -> bool:
    """Experts must fill whole tiles, and no matrix may be a vector."""
    inputs, outputs = layout.inputs, sum(layout.outputs)
    if layout.count > 1:
        return inputs % 16 == 0 and outputs % (32 if int8 else 16) == 0
    return min(inputs, outputs) > 1


def matrix_obstacle(layout: Layout, dtype: torch.dtype, quantised: bool, has_bias: bool) -> str | None:
    """Why a matrix must be left to the reference backend. One that only has too many outputs is cut in parts."""
    grouped = layout.count > 1
    obstacles = {
        "int8 needs a 16-bit dtype": quantised and dtype not in HALF_TYPES,
        f"a matrix has over {MOST_WIDTH} inputs": quantised and layout.inputs > MOST_WIDTH,
        # An expert's two matrices must fall on the same side of this, and one's outputs are twice the other's inputs.
        f"an expert is over {MOST_WIDTH // 2} wide": grouped and 2 * max(layout.inputs, layout.width) > MOST_WIDTH,
        "there are over 1024 experts": layout.count > 1024,
        "the experts have biases": grouped and has_bias,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def takes_softmax_routing(routing: Routing, has_bias: bool) -> bool:
    return not routing.sigmoid and not has_bias and routing.groups == 1 and routing.chosen <= 1024


def takes_sigmoid_routing(routing: Routing, experts: int) -> bool:
    """The operator always normalises, and pads each group to a multiple of 32."""
    group = experts // routing.groups
    fits = group > 2 and -(-group // 32) * 32 * routing.groups <= 2048 and routing.chosen <= group * routing.kept_groups
    return routing.sigmoid and routing.normalize and fits
