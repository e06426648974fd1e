"""The operators that a backend may lack, on float32 tensors."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.operands import Activation, Cache, Decay, Norm, Rotary, Routing, Scan, SlotSpec, Streams
from treadle.backends.step import NO_SLOT, Step

# Each row by itself


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)


def layer_norm(x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, norm.weight.shape, norm.weight, bias, norm.eps)


def norm_groups(x: Tensor, norm: Norm, start: int) -> Tensor:
    """RMSNorm of consecutive groups of values from `start` on, with a weight of `[groups, size]`. The rest stay."""
    end = start + norm.weight.numel()
    groups = functional.rms_norm(x[:, start:end].unflatten(1, norm.weight.shape), norm.weight.shape[1:], eps=norm.eps)
    return torch.cat([x[:, :start], (groups * norm.weight).flatten(1), x[:, end:]], dim=1)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "relu2":
        return x.relu().square()
    if activation.kind in ("gelu_erf", "gelu_tanh"):
        return functional.gelu(x, approximate="tanh" if activation.kind == "gelu_tanh" else "none")
    (gates, values), limit = x.chunk(2, dim=1), activation.limit
    if activation.kind == "swiglu_clamped_after":
        return functional.silu(gates).clamp(max=limit) * values.clamp(-limit, limit)
    gates, values = gates.clamp(max=limit), values.clamp(-limit, limit) + int(activation.kind == "swiglu_oai")
    return gates * (activation.alpha * gates).sigmoid() * values


def gate(x: Tensor, gates: Tensor, activation: str, norm: Norm | None) -> Tensor:
    """`x * activation(gates)`, after `norm` on each head of `x`."""
    if norm:
        x = rms_norm(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)
    return x * (functional.silu(gates) if activation == "silu" else gates.sigmoid())


def gate_heads(x: Tensor, gates: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies each head by the sigmoid of its one gate plus its bias."""
    return multiply(x, (gates if bias is None else gates + bias).sigmoid())


def multiply(x: Tensor, factors: Tensor) -> Tensor:
    """With fewer factors than values, each multiplies as many neighbours."""
    return (torch.unflatten(x, 1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh()


def rotate(x: Tensor, angles: Tensor, rotary: Rotary) -> Tensor:
    """RoPE by itself."""
    heads, (cos, sin) = x.unflatten(1, (-1, rotary.dim)), angles[:, None].chunk(2, dim=-1)
    sin = -sin if rotary.inverse else sin
    start, end, axis = rotary.start, rotary.start + angles.shape[1], -1 if rotary.interleaved else -2
    first, second = heads[..., start:end].unflatten(-1, (-1, 2) if rotary.interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=axis).flatten(-2)
    return torch.cat([heads[..., :start], turned, heads[..., end:]], dim=-1).flatten(1)


def columns(x: Tensor, start: int, width: int) -> Tensor:
    """Past a row's end, they begin again."""
    return x[:, torch.arange(start, start + width, device=x.device) % x.shape[1]]


def read_streams(x: Tensor, mixes: Tensor, streams: Streams) -> Tensor:
    weights = (mixes * streams.scales + streams.biases)[:, : streams.count].sigmoid() + streams.eps
    return (torch.unflatten(x, 1, (streams.count, -1)) * weights[..., None]).sum(1)


def write_streams(x: Tensor, update: Tensor, mixes: Tensor, streams: Streams) -> Tensor:
    count, eps, mixes = streams.count, streams.eps, mixes * streams.scales + streams.biases
    stir = torch.unflatten(mixes[:, 2 * count :], 1, (count, count)).softmax(-1) + eps
    for axis in ([-2, -1] * streams.iterations)[:-1]:
        stir = stir / (stir.sum(axis, keepdim=True) + eps)
    written = 2 * mixes[:, count : 2 * count, None].sigmoid() * update[:, None]
    return (written + stir.mT @ torch.unflatten(x, 1, (count, -1))).flatten(1)


def route_by_roots(logits: Tensor, routing: Routing, table: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scores are square roots of softplus, and are normalised.

    `table` is a bias for choosing or, with `token_ids`, lists each token's experts as `[vocabulary, chosen]`.
    """
    scores = functional.softplus(logits.float()).sqrt()
    chosen = (scores + table).topk(routing.chosen).indices if token_ids is None else table[token_ids[:, 0]].long()
    weights = scores.gather(1, chosen)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20) * routing.scale, chosen.int()


def split_zero_experts(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choices with no expert from `count` on, and the sum of those experts' weights.

    Each gives way to the token's lowest expert, whose matrices are read anyway, with a weight of 0.
    """
    is_zero = experts >= count
    stand_ins = experts.amin(1, keepdim=True).clamp(max=count - 1)
    total = (weights * is_zero).sum(1, keepdim=True)
    return weights * ~is_zero, torch.where(is_zero, stand_ins, experts), total


# Recurrences


def convolve(step: Step, x: Tensor, weight: Tensor, cache: Cache[SlotSpec], bias: Tensor | None, silu: bool) -> Tensor:
    """Each channel's causal convolution with `[taps, channels]`. The state is the inputs before the token."""

    def advance(history: Tensor, row: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([history, x[row : row + 1]])
        return window[1:], (window * weight).sum(0)

    sums = _scan(step, cache, advance) + (0 if bias is None else bias)
    return functional.silu(sums) if silu else sums


def delta_rule(
    step: Step, qkv: Tensor, strengths: Tensor, decays: Tensor, decay: Decay, cache: Cache[SlotSpec]
) -> Tensor:
    """Each head's state, `[value_dim, key_dim]`, fades, and is then corrected to map key to value.

    Neighbouring heads may share a query and a key. `decays`, the inputs to `decay`, has one for each head in Gated
    DeltaNet, and one for each of a head's `key_dim` columns in Kimi's delta attention.
    """
    heads, value_dim, key_dim = cache.spec.shape
    pairs, values = qkv[:, : -heads * value_dim].unflatten(1, (2, -1, key_dim)), qkv[:, -heads * value_dim :]
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = pairs.repeat_interleave(heads // pairs.shape[2], dim=2)[..., None].unbind(1)
    strengths = strengths[..., None, None].sigmoid()
    fades = (decay.rate[:, None, None] * functional.softplus(decays + decay.bias).unflatten(1, (heads, 1, -1))).exp()

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * fades[row]
        state.addcmul_(strengths[row] * (values[row].view(heads, -1, 1) - state @ keys[row]), keys[row].mT)
        return state, (state @ queries[row]).flatten() * key_dim**-0.5

    return _scan(step, cache, advance)


def selective_scan(step: Step, xbc: Tensor, times: Tensor, scan: Scan, cache: Cache[SlotSpec]) -> Tensor:
    """Mamba-2. Each head's state, `[dim, size]`, fades, takes in x times B, and is read through C.

    A row of `xbc` has each head's x, and then each group's B and each group's C. Neighbouring heads make a group.
    """
    heads, dim, size = cache.spec.shape
    x, shared = xbc[:, : heads * dim].unflatten(1, (heads, dim, 1)), xbc[:, heads * dim :].unflatten(1, (2, -1, size))
    b, c = shared.repeat_interleave(heads // shared.shape[2], dim=2)[..., None].unbind(1)
    times = functional.softplus(times + scan.decay.bias).clamp(*scan.limits)[..., None, None]
    fades = (scan.decay.rate[:, None, None] * times).exp()

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * fades[row] + times[row] * x[row] * b[row].mT
        return state, (state @ c[row] + scan.skip[:, None, None] * x[row]).flatten()

    return _scan(step, cache, advance)


def _scan(step: Step, cache: Cache[SlotSpec], advance: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Tensor:
    """`advance` gives a new state and a row's output, and leaves the old state as it was."""
    (slots,), outputs = cache.tensors, []
    for rows, chunk in step.by_chunk():
        source, *targets = chunk.tables[cache.group]
        state = torch.zeros_like(slots[0]) if source == NO_SLOT else slots[source]
        for row, target in enumerate(targets, rows.start):
            state, output = advance(state, row)
            outputs.append(output)
            if target != NO_SLOT:
                slots[target] = state
    return torch.stack(outputs)


# Each chunk as a whole


def pool(step: Step, x: Tensor, mode: str) -> Tensor:
    chunks = (x[rows] for rows, _ in step.by_chunk())
    return torch.stack(
        [each[0] if mode == "cls" else each.amax(0) if mode == "max" else each.mean(0) for each in chunks]
    )
