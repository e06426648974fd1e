"""One file that holds compiled code and weights, and runs without the model's source."""

import contextlib
import dataclasses
import io
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from treadle_common import atomic
from treadle_common.errors import UserError
from treadle_jit import archive, encoding, loaded, search, tree
from treadle_jit.arguments import Arguments, Parameters
from treadle_jit.backends import registry
from treadle_jit.backends.interface import Compiled
from treadle_jit.backends.torchscript import TorchScript
from treadle_jit.errors import CompileError, summary
from treadle_jit.examples import Layout
from treadle_jit.job import Job
from treadle_jit.optimization import Record, record_of, settings
from treadle_jit.signature import Signature, TensorType
from treadle_jit.torchscript import compiler
from treadle_jit.torchscript.quiet import quiet

_KIND = "treadle-jit module"


def save(module: nn.Module, path: str | os.PathLike[str], *, torchscript: bool = False) -> str:
    """Writes a module that `optimize` returned, with its present weights, and returns the back end in the file.

    That is the fastest that compiled the whole tree, agreed with eager, and can be saved. It is checked again first.
    With `torchscript`, the file is the scripted module alone, for `torch.jit.load` and libtorch.
    """
    record = record_of(module)
    old = record.job
    if settings(module) != record.settings:
        raise UserError("the module's mode, dtype, attributes or children have changed; optimize it again, then save")
    calls = [old.layout.fill(case.inputs) for case in old.cases]
    given = len(old.given)
    with torch.inference_mode(False), tree.preserved(module), atomic.replacing(Path(path)) as partial:
        job = Job(module, calls[:given], old.checks, calls[given:])
        if not torchscript:
            return _write(record, job, partial)
        try:
            partial.write_bytes(_scripted(job, with_weights=True))
        except Exception as error:
            raise CompileError(f"nothing was saved: {summary(error).removeprefix('CompileError: ')}") from error
        return TorchScript.name


def load(path: str | os.PathLike[str]) -> nn.Module:
    """Reads a file that `save` wrote. The file is a program: load only those that you would run."""
    manifest, blobs = archive.read(Path(path), _KIND)
    if (built := manifest["machine"]) is not None:
        here = archive.machine()
        for part in ("torch", "architecture"):
            if built[part] != here[part]:
                raise UserError(
                    f"{path} was compiled for {part} {built[part]}, not {here[part]}; compile it again here"
                )
        if missing := sorted(set(built["instructions"]) - set(here["instructions"])):
            raise UserError(f"{path} may use {', '.join(missing)}, which this CPU lacks; compile it again here")
    backend = registry.find(manifest["backend"])
    takes, returns = (Layout.of(encoding.decode(manifest[part]))[0] for part in ("arguments", "result"))
    # The parameters, the tree and the script are optional parts of the format.
    parameters = Parameters(*encoding.decode(manifest.get("parameters", [])))
    types = [TensorType(**fields) for fields in manifest["types"]]
    signature = Signature(Arguments(takes, parameters), types, manifest["condition"], manifest["checked"])
    try:
        weights = torch.load(io.BytesIO(blobs["weights"]), weights_only=True)
        run = backend.load(blobs["code"])
    except RuntimeError as error:
        raise UserError(f"{path} cannot run on this machine: {summary(error)}") from error
    outline = manifest.get("tree") or loaded.bare_outline(len(weights))
    return loaded.Loaded(outline, weights, loaded.Script(blobs.get("script")), run, signature, returns)


def _write(record: Record, job: Job, path: Path) -> str:
    name, condition, payload = _best_code(record)
    try:
        backend = next(backend for backend in record.backends if backend.name == name)
        signature = search.check(job, Compiled(backend.load(payload), condition))[0].signature
    except Exception as error:
        raise CompileError(f"nothing was saved: the {name} code fails its check: {summary(error)}") from error
    weights = io.BytesIO()
    torch.save([weight.detach().contiguous() for weight in job.weights()], weights)
    blobs = {"code": payload, "weights": weights.getvalue()}
    if job.checks.dynamic:
        with contextlib.suppress(Exception):  # Many modules cannot be scripted, and their code is saved all the same.
            blobs["script"] = _scripted(job, with_weights=False)
    manifest = {
        "backend": name,
        # TorchScript is source text, which later releases of torch read on any machine.
        "machine": None if isinstance(backend, TorchScript) else archive.machine(),
        "arguments": encoding.encode(job.layout.blank()),
        "parameters": encoding.encode(dataclasses.astuple(job.arguments.parameters)),
        "result": encoding.encode(job.output.blank()),
        "types": [dataclasses.asdict(kind) for kind in signature.types],
        "condition": signature.condition,
        "checked": signature.checked,
        "tree": loaded.outline(job.module),
    }
    archive.write(path, _KIND, manifest, blobs)
    return name


def _scripted(job: Job, with_weights: bool) -> bytes:
    """The module in TorchScript, which keeps its branches and serves any call. Raises unless it agrees with eager."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About marks and traces, which the comparison with eager settles.
        script: Any = compiler.script(job.copy())
    job.verify(script, job.cases)
    tensors, file = tree.named_tensors(script), io.BytesIO()
    try:
        tree.assign(script, {} if with_weights else dict.fromkeys(tensors, torch.empty(0)))
        with quiet():
            torch.jit.save(script, file)
    finally:
        tree.assign(script, tensors)  # Children that were TorchScript already are the caller's own.
    return file.getvalue()


def _best_code(record: Record) -> tuple[str, str, bytes]:
    report, outcome = record.plan.report, record.plan.outcome
    if outcome is None or not outcome.code:
        reasons = [
            f"{attempt.backend}: {attempt.reason if attempt.error is None else 'its code cannot be saved'}"
            for attempt in (outcome.attempts if outcome else ())
        ]
        why = report.note or "; ".join(reasons) or "no back end was tried"
        raise CompileError(f"nothing was saved: no back end that can be saved took all of {report.module} ({why})")
    _, name = min((attempt.seconds, attempt.backend) for attempt in outcome.attempts if attempt.backend in outcome.code)
    return name, *outcome.code[name]
