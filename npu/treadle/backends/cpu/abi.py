"""What the generated bindings are made of. kernels/abi.h is the other side."""

import ctypes
from dataclasses import dataclass

import torch

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

Shape = tuple[int | str, ...]


class Floats(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int32))


class CallEntry(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_int64), ("args", ctypes.c_void_p))


@dataclass(frozen=True)
class Call:
    """A checked call of one kernel. It keeps alive the tensors that its arguments point into."""

    kernel: int
    args: ctypes.Structure
    tensors: list[torch.Tensor]


class Checker:
    """Checks one call's tensors against its schema, and learns the named sizes from them."""

    def __init__(self, op: str) -> None:
        self.sizes: dict[str, int] = {}
        self._op = op
        self._tensors: list[torch.Tensor] = []

    def f32(self, name: str, tensor: torch.Tensor, shape: Shape) -> int:
        return self._address(name, tensor, shape, (torch.float32,))

    def f64(self, name: str, tensor: torch.Tensor, shape: Shape) -> int:
        return self._address(name, tensor, shape, (torch.float64,))

    def i32(self, name: str, tensor: torch.Tensor, shape: Shape) -> int:
        return self._address(name, tensor, shape, (torch.int32,))

    def i8(self, name: str, tensor: torch.Tensor, shape: Shape) -> int:
        return self._address(name, tensor, shape, (torch.int8,))

    def u8(self, name: str, tensor: torch.Tensor, shape: Shape) -> int:
        return self._address(name, tensor, shape, (torch.uint8,))

    def floats(self, name: str, tensor: torch.Tensor, shape: Shape) -> Floats:
        return Floats(self._address(name, tensor, shape, _FLOAT_TYPES), _FLOAT_TYPES.index(tensor.dtype))

    def require(self, holds: bool, condition: str) -> None:
        if not holds:
            raise ValueError(f"{self._op} requires {condition}; the sizes are {self.sizes}")

    def call(self, kernel: int, args: ctypes.Structure) -> Call:
        return Call(kernel, args, self._tensors)

    def _address(self, name: str, tensor: torch.Tensor, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> int:
        if tensor.dtype not in dtypes or not tensor.is_cpu or not tensor.is_contiguous():
            raise TypeError(f"{self._op}: {name} must be a contiguous CPU tensor of {' or '.join(map(str, dtypes))}")
        expected = tuple(
            self.sizes.setdefault(size, actual) if isinstance(size, str) else size
            for size, actual in zip(shape, tensor.shape, strict=False)
        )
        if tensor.dim() != len(shape) or tensor.shape != expected:
            raise ValueError(f"{self._op}: {name} is {list(tensor.shape)}, not {list(shape)} with {self.sizes}")
        self._tensors.append(tensor)
        return tensor.data_ptr()
