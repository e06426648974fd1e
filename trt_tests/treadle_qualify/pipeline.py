"""Runs an engine and its reference on the same samples, judges them, and writes the report."""

import dataclasses
import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path

from treadle_common.errors import TreadleError, UserError
from treadle_qualify import dataset
from treadle_qualify.drivers.interface import Driver
from treadle_qualify.gates import Gate, Perplexity, Scored, sampling_verdict
from treadle_qualify.job import Job, describe
from treadle_qualify.report import files
from treadle_qualify.result import Result
from treadle_qualify.task import Task


def run(
    engine: Driver,
    gates: Sequence[Gate],
    *,
    reference: Driver | None,
    task: Task,
    data: Path,
    workspace: Path,
    output: Path,
    title: str,
) -> Result:
    """A stage or a gate that fails makes a result that has not passed. A mistake of the caller's raises UserError."""
    _check(gates, reference)
    result = Result(
        title=title,
        output=output,
        engine_name=str(engine),
        reference_name=None if reference is None else str(reference),
        data=data,
        samples=dataset.read(data, task.samples),
    )
    logs = files.prepare(output)

    def measure(driver: Driver, label: str, asked: Task, wants_perplexity: bool) -> Scored:
        with tempfile.TemporaryDirectory(prefix="run-", dir=workspace) as folder:
            job = Job(
                task=asked,
                articles=[task.cut(sample.article) for sample in result.samples],
                prompts=[task.prompt_for(sample.article) for sample in result.samples],
                wants_perplexity=wants_perplexity,
                folder=Path(folder),
                _label=label,
                _stages=result.stages,
                _logs=logs,
                _cache=workspace / "conversions",
            )
            measurement = driver.run(job)
        if (texts := sum(isinstance(text, str) for text in measurement.summaries)) != len(job.prompts):
            raise TreadleError(f"{driver} gave {texts} texts for {len(job.prompts)} prompts")
        return Scored(result.samples, measurement)

    try:
        result.engine = measure(engine, "", task, any(gate.needs_perplexity for gate in gates))
        if reference is not None:
            # Drivers score different stretches of the text, so perplexities compare only within one kind.
            compares = type(reference) is type(engine) and result.engine.measurement.baseline_perplexity is None
            compares &= any(isinstance(gate, Perplexity) and gate.most is None for gate in gates)
            result.reference = measure(
                reference, "reference ", dataclasses.replace(task, sampling_prompt=None), compares
            )
        if task.sampling_prompt is not None:
            result.verdicts.append(sampling_verdict(result.engine.measurement.sampled))
        result.verdicts += [gate.judge(result.engine, result.reference) for gate in gates]
    except BaseException as error:
        result.error = describe(error)
        if isinstance(error, UserError) or not isinstance(error, TreadleError):
            raise
    finally:
        files.write(result)
    return result


def _check(gates: Sequence[Gate], reference: Driver | None) -> None:
    if not gates:
        raise UserError("a run with no gates could not fail; give at least one")
    for gate in gates:
        if gate.needs_reference and reference is None:
            raise UserError(f"the {type(gate).__name__} gate needs a reference engine")
    if not all(map(importlib.util.find_spec, ("rouge_score", "matplotlib"))):
        raise UserError("the gates and the report need more packages: pip install 'treadle[qualify]'")
