"""Ascend's graph modes as back ends of `treadle_jit`. This is the one module of the runtime that imports the JIT."""

import functools
from typing import Any

import torch

import treadle_jit
from treadle.backends.ascend import compilers
from treadle.backends.ascend.scopes import torchair
from treadle_jit.backends.torch_compile import TorchCompile

_DEVICE_TYPE = "npu"


class _GraphMode(TorchCompile):
    def compile(self, job: treadle_jit.Job) -> treadle_jit.Compiled:
        if not any(tensor.device.type == _DEVICE_TYPE for tensor in job.inputs):
            raise treadle_jit.Declined("the module is not on an Ascend NPU")
        if job.gradients:
            raise treadle_jit.Declined("it is for inference")
        return super().compile(job)


def _ge_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torchair().get_npu_backend(compiler_config=compilers.ge_config())(graph, inputs)


def _npugraph_ex(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    backend: Any = torch._dynamo.lookup_backend("npugraph_ex")
    # A replay writes over the last one's results, which the JIT's callers may still hold.
    return backend(graph, inputs, options={"clone_output": True})


@functools.cache
def register() -> None:
    """Adds `ge_graph` and `npugraph_ex` to the back ends that `treadle_jit.optimize` tries."""
    for name, compiler in {"ge_graph": _ge_graph, "npugraph_ex": _npugraph_ex}.items():
        backend = _GraphMode(compiler)
        backend.name = name
        treadle_jit.register_backend(backend)
