"""Copies between the host and the device that wait for neither."""

import torch
from torch import Tensor


def pinned(values: Tensor, device: torch.device) -> Tensor:
    """A source for one copy with `non_blocking`, so that `values` may change at once.

    Torch lends pinned memory to no one else until the copies that read it have run.
    """
    return values.pin_memory() if device.type == "cuda" else values
