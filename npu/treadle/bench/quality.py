"""Perplexity, and how far a model's predictions lie from a baseline's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from treadle.runtime import progress
from treadle_common.errors import TreadleError

LogitsOf = Callable[[Sequence[int]], torch.Tensor]


@dataclass(frozen=True)
class Quality:
    tokens: int
    """How many predictions were scored."""
    perplexity: float
    float32_perplexity: float
    kl_divergence: float
    """The mean, in nats, from the baseline's distribution."""
    top1_agreement: float


def measure(model: LogitsOf, baseline: LogitsOf, windows: Sequence[Sequence[int]]) -> Quality:
    """Scores the second half of each window, where every token has context, as llama-perplexity does."""
    totals, tokens = torch.zeros(4, dtype=torch.float64), 0
    with progress.bar("Evaluating", len(windows), "window") as bar:
        for window in windows:
            first = len(window) // 2
            targets = torch.tensor(window[first + 1 :])[:, None]
            ours, theirs = (logits(window)[first:-1].double().log_softmax(-1) for logits in (model, baseline))
            totals += torch.stack(
                [
                    -ours.gather(1, targets).sum(),
                    -theirs.gather(1, targets).sum(),
                    (theirs.exp() * (theirs - ours)).sum(),
                    (ours.argmax(-1) == theirs.argmax(-1)).sum(),
                ]
            )
            if not totals.isfinite().all():
                raise TreadleError("the logits are not finite: the weights are damaged, or the dtype is too narrow")
            tokens += len(targets)
            bar.update()
    loss, baseline_loss, divergence, agreement = (totals / tokens).tolist()
    return Quality(tokens, math.exp(loss), math.exp(baseline_loss), divergence, agreement)
