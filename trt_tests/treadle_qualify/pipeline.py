"""Runs an engine and its reference on the same samples, judges them, and writes the report."""

import dataclasses
import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path

from treadle_common.errors import TreadleError, UserError
from treadle_qualify import dataset, divergence
from treadle_qualify.drivers.interface import Driver
from treadle_qualify.drivers.server import OpenAIServer
from treadle_qualify.drivers.treadle import Treadle
from treadle_qualify.gates import Gate, KLDivergence, Perplexity, Scored, sampling_verdict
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
    _check(engine, gates, reference)
    result = Result(
        title=title,
        output=output,
        engine_name=str(engine),
        reference_name=None if reference is None else str(reference),
        data=data,
        samples=dataset.read(data, task.samples),
    )
    logs = files.prepare(output)
    articles = [task.cut(sample.article) for sample in result.samples]

    def measure(driver: Driver, label: str, asked: Task, wants_perplexity: bool, wants_tokens: bool) -> Scored:
        with tempfile.TemporaryDirectory(prefix="run-", dir=workspace) as folder:
            job = Job(
                task=asked,
                articles=articles,
                prompts=[task.prompt_for(sample.article) for sample in result.samples],
                wants_perplexity=wants_perplexity,
                contexts=divergence.contexts(articles) if wants_tokens else (),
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
        # Treadle measures its own divergence, over the whole vocabulary. A server's needs no perplexity.
        by_tokens = [gate for gate in gates if isinstance(gate, KLDivergence) and not isinstance(engine, Treadle)]
        own = [gate for gate in gates if not (gate in by_tokens and isinstance(engine, OpenAIServer))]
        wants_tokens = bool(by_tokens) and reference is not None
        result.engine = measure(engine, "", task, any(gate.needs_perplexity for gate in own), wants_tokens)
        if reference is not None:
            # Drivers score different stretches of the text, so perplexities compare only within one kind.
            compares = type(reference) is type(engine) and result.engine.measurement.baseline_perplexity is None
            compares &= any(isinstance(gate, Perplexity) and gate.most is None for gate in gates)
            ours, unsampled = result.engine.measurement, dataclasses.replace(task, sampling_prompt=None)
            result.reference = measure(reference, "reference ", unsampled, compares, bool(ours.top_logprobs))
            if ours.top_logprobs and (theirs := result.reference.measurement.top_logprobs):
                nats = divergence.mean(theirs, ours.top_logprobs)
                result.engine = Scored(result.samples, dataclasses.replace(ours, kl_divergence=nats))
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


def _check(engine: Driver, gates: Sequence[Gate], reference: Driver | None) -> None:
    if not gates:
        raise UserError("a run with no gates could not fail; give at least one")
    for gate in gates:
        compares = gate.needs_reference or (isinstance(gate, KLDivergence) and isinstance(engine, OpenAIServer))
        if compares and reference is None:
            raise UserError(f"the {type(gate).__name__} gate needs a reference engine")
    if not all(map(importlib.util.find_spec, ("rouge_score", "matplotlib"))):
        raise UserError("the gates and the report need more packages: pip install 'treadle[qualify]'")
