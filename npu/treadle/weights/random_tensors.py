"""Stand-ins for a checkpoint's tensors, for measuring speed with only a config.json."""

import math
import zlib

import torch

from treadle.weights.tensors import Tensors

_POOL = 100_003  # A prime, so that no two rows of a matrix start at the same place.


class RandomTensors(Tensors):
    """A name always gives the same values, so the ranks hold slices of one model."""

    def __init__(self, device: torch.device = torch.device("cpu")) -> None:
        """Matrices are made on `device`, which spares a GPU the wait for the host's memory."""
        self._device = device
        self.total_bytes, self._manifest, self._entries = 0, None, {}

    def __contains__(self, name: str) -> bool:
        return True

    def holds(self, linear: str) -> bool:
        return linear != "lm_head"  # A tied model stays tied.

    def dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name.endswith("tid2eid"):  # The numbers of experts, of which the model has at least this many.
            return torch.arange(shape[1], device="cpu").expand(shape)
        # Drawing billions of numbers would take minutes, and repeating a few takes seconds.
        pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())), device="cpu")
        pool.div_(shape[-1] ** 0.5).add_(int("norm" in name))
        count = math.prod(shape)
        return (
            pool.bfloat16().to(self._device if len(shape) > 1 else "cpu").repeat(-(-count // _POOL))[:count].view(shape)
        )
