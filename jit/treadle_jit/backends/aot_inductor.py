"""torch.export, then AOTInductor: the whole call becomes one shared library, with no Python between operators."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle_jit import conditions
from treadle_jit.backends import capture, symbolic
from treadle_jit.backends.interface import Backend, Compiled, Run
from treadle_jit.errors import Declined
from treadle_jit.job import Job


class AotInductor(Backend):
    name = "aot_inductor"
    least_seconds = 10.0

    def compile(self, job: Job) -> Compiled:
        if job.gradients:
            raise Declined("it has no backward pass")
        if not job.findings.differentiates:
            built = capture.widest(job, functools.partial(_build, job, symbolic.function(job)))
            return Compiled(self.load(built.result), built.condition, built.result)
        flat = capture.without_autograd(job)
        built = capture.widest(job, functools.partial(_build, job, flat.result), try_varying=flat.varies)
        return Compiled(self.load(built.result), conditions.both(flat.condition, built.condition), built.result)

    def load(self, payload: bytes) -> Run:
        # `aoti_load_package` imports the compiler and probes the CPU with it, which takes seconds. What it returns
        # parses two JSON documents in every call.
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            file.write(payload)
            file.flush()
            run = torch._C._aoti.AOTIModelPackageLoader(file.name, "model", False, 1, -1).boxed_run
        return lambda *tensors: run(list(tensors))


class _Exportable(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        # In a closure, so that a GraphModule is not made a child.
        self.call: Callable[[Any], Any] = lambda tensors: function(*tensors)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(tensors))


def _build(
    job: Job, function: Callable[..., Any], inputs: list[Tensor], dynamic: list[dict[int, str]]
) -> tuple[bytes, str]:
    from torch._inductor import aoti_compile_and_package
    from torch.fx.experimental import _config as shape_config

    shapes = {"tensors": tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) or None for dims in dynamic)}
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(_Exportable(function), tuple(inputs), dynamic_shapes=shapes, strict=False)
        arguments = program.graph_signature.user_inputs
        fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in arguments]
        capture.require_examples(job, capture.assumptions(job, fakes, dynamic))  # Before the costly part.
        # Otherwise a heuristic such as "is this matrix small?" would confine the code to sizes near the example's.
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            path = aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        # Inductor may assume more than export did.
        return Path(path).read_bytes(), capture.assumptions(job, fakes, dynamic)
