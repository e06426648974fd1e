"""Upstream's timing figures. A record has each step's seconds, the prefill's first."""

import logging
from collections.abc import Sequence

import torch

from treadle.runtime.timing import trimmed_token_time

_log = logging.getLogger("treadle.common_utils")


def process_infer_time(infer_time_rec: Sequence[float], token_count: float) -> float:
    """Seconds a decoded token, less outliers. `token_count` includes the prefill's token.

    With no decoded token it is the prefill's time, and with no step 0.
    """
    seconds = [float(step) for step in infer_time_rec]
    if len(seconds) < 2 or token_count <= 1:
        return seconds[0] if seconds else 0
    return trimmed_token_time(seconds[1:], float(token_count) - 1)


def obtain_mtp_stats(
    next_n: int,
    model_name: str,
    total_accepted_num: torch.Tensor | Sequence[float],
    cnt: int,
    infer_time_rec: Sequence[float],
) -> float:
    """Logs what drafting gained, from each request's count of accepted drafts. Returns the seconds of a step."""
    accepted = float(torch.as_tensor(total_accepted_num).cpu().double().mean().nan_to_num())
    # Each recorded step yields one token of the model's own, whether or not the caller counted the prefill in `cnt`.
    steps = len(infer_time_rec)
    step_time, token_time = (process_infer_time(infer_time_rec, tokens) for tokens in (steps, steps + accepted))
    _log.info(
        "%s, next_n %s: %.2f drafts accepted a request in %s steps; %.2f ms a step, %.2f ms a token",
        model_name,
        next_n,
        accepted,
        cnt,
        step_time * 1000,
        token_time * 1000,
    )
    return step_time
