"""The operators that a backend may lack, on float32 tensors."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.operands import Cache, Decay, Norm, SlotSpec
from treadle.backends.step import NO_SLOT, Step


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)


def gate(x: Tensor, gates: Tensor, activation: str, norm: Norm | None) -> Tensor:
    """`x * activation(gates)`, after `norm` on each head of `x`."""
    if norm:
        x = rms_norm(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)
    return x * (functional.silu(gates) if activation == "silu" else gates.sigmoid())


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh()


def convolve(step: Step, x: Tensor, weight: Tensor, cache: Cache[SlotSpec]) -> Tensor:
    """SiLU of each channel's causal convolution with `[taps, channels]`. The state is the inputs before the token."""

    def advance(history: Tensor, row: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([history, x[row : row + 1]])
        return window[1:], (window * weight).sum(0)

    return functional.silu(_scan(step, cache, advance))


def delta_rule(step: Step, qkv: Tensor, gates: Tensor, decay: Decay, cache: Cache[SlotSpec]) -> Tensor:
    """Gated DeltaNet. Each head's state, `[value_dim, key_dim]`, fades, and is then corrected to map key to value.

    Neighbouring heads may share a query and a key. `gates` has each head's strength, and then its input to `decay`.
    """
    heads, value_dim, key_dim = cache.spec.shape
    pairs, values = qkv[:, : -heads * value_dim].unflatten(1, (2, -1, key_dim)), qkv[:, -heads * value_dim :]
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = pairs.repeat_interleave(heads // pairs.shape[2], dim=2)[..., None].unbind(1)
    strengths = gates[:, :heads, None, None].sigmoid()
    fades = (decay.rate * functional.softplus(gates[:, heads:] + decay.bias)).exp()[..., None, None]

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * fades[row]
        state.addcmul_(strengths[row] * (values[row].view(heads, -1, 1) - state @ keys[row]), keys[row].mT)
        return state, (state @ queries[row]).flatten() * key_dim**-0.5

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
