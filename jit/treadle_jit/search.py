"""Holds a contest between back ends for a module, and goes down the tree where none can take it whole."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

import torch
from torch import nn

from treadle_jit import conditions, examples, memory, signature, timing, tree
from treadle_jit.arguments import Call
from treadle_jit.backends.capture import require_examples
from treadle_jit.backends.interface import Backend, Compiled, Run
from treadle_jit.dispatch import Program
from treadle_jit.errors import Declined, Disagreement, summary
from treadle_jit.job import Case, Job
from treadle_jit.memory import Memory, Outcome
from treadle_jit.report import Attempt, Report, duration

_MARGIN = 1.03  # A smaller lead over eager could be noise.
_ROUNDS = 3  # TorchScript profiles a function's first call, and runs other code from the second or third.
_CALLS_PER_CASE = 3  # How many differently shaped calls of one child are kept.


@dataclass(frozen=True)
class Plan:
    report: Report
    parts: dict[str, Program] = field(default_factory=dict)  # By path from the module that the plan is for.
    outcome: Outcome | None = None

    def apply(self, module: nn.Module) -> nn.Module:
        for path, program in self.parts.items():
            program.install(module.get_submodule(path))
        return module


def check(job: Job, compiled: Compiled) -> tuple[Program, float]:
    """The code with the calls that it is right for, and its largest error. Raises unless it agrees with eager."""
    cases = [case for case in job.cases if conditions.holds(compiled.condition, job.sizes(case))]
    require_examples(job, compiled.condition)
    count, calls = len(job.output.names), 0

    def counted(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        nonlocal calls
        calls += 1
        if len(outputs := compiled.run(*tensors)) != count:
            raise Disagreement(f"it returns {len(outputs)} tensors, but eager {count}")
        return outputs

    def program(run: Run, checked: list[Case]) -> Program:
        sizes = [job.sizes(case) for case in checked]
        return Program(run, signature.Signature(job.arguments, job.types, compiled.condition, sizes), job)

    module = program(counted, cases).install(job.copy())
    # Compilers never promise a size of 0 or 1, so being wrong there costs only that size.
    optional = [case for case in cases if not case.given and conditions.small(job.sizes(case))]
    passed = [case for case in cases if case not in optional]
    error = job.verify(module, passed, _ROUNDS)
    if calls != _ROUNDS * len(passed):
        raise Declined("calls like the example run eagerly: it is under autocast, or its tensors are not plain ones")
    for case in optional:
        with contextlib.suppress(Exception):
            error = max(error, job.verify(module, [case]))
            passed.append(case)
    return program(compiled.run, passed), error


class Search:
    def __init__(self, backends: Sequence[Backend], budget: float, remembered: Memory, progress: bool) -> None:
        self._backends, self._budget, self._memory, self._progress = backends, budget, remembered, progress
        self._deadline = time.monotonic() + budget

    def plan(self, path: str, job: Job) -> Plan:
        if job.obstacle:
            plan = Plan(Report(path, type(job.module).__name__, "eager", note=job.obstacle))
        else:
            key = memory.key(job, self._backends, self._budget)
            plan = self._recall(path, job, key) or self._contest(path, job, key)
            job.release()
        if any(attempt.error is not None for attempt in plan.report.attempts):
            return plan
        return self._descend(path, job, plan)

    def _recall(self, path: str, job: Job, key: str) -> Plan | None:
        if (outcome := self._memory.recall(key)) is None:
            return None
        program = None
        if outcome.winner is not None:
            backend = next(backend for backend in self._backends if backend.name == outcome.winner)
            try:
                if key not in self._memory.compiled and backend.name in outcome.code:
                    condition, payload = outcome.code[backend.name]
                    self._memory.compiled[key] = Compiled(backend.load(payload), condition, payload)
                elif key not in self._memory.compiled:
                    self._say(path, job, f"compiling with {backend.name}, as remembered")
                    self._memory.compiled[key] = backend.compile(job)
                # The weights are new, and the key may have missed something.
                program, error = check(job, self._memory.compiled[key])
            except Exception:
                return None
            attempts = [
                dataclasses.replace(a, error=error) if a.backend == backend.name else a for a in outcome.attempts
            ]
            outcome = dataclasses.replace(outcome, attempts=tuple(attempts))
        return _plan(path, job, outcome, program, remembered=True)

    def _contest(self, path: str, job: Job, key: str) -> Plan:
        attempts: dict[str, Attempt] = {}
        agreed: dict[str, tuple[Compiled, Program]] = {}
        out_of_time = False
        for backend in self._backends:
            start = time.monotonic()
            reason = error = None
            try:
                if self._deadline - start <= backend.least_seconds:
                    out_of_time = True
                    raise Declined(f"too little was left of the budget of {self._budget:g} s")
                self._say(path, job, f"trying {backend.name}")
                with tree.preserved(job.module):
                    compiled = backend.compile(job)
                    program, error = check(job, compiled)
                agreed[backend.name] = compiled, program
            except Exception as failure:
                reason = summary(failure)
            attempts[backend.name] = Attempt(backend.name, reason, error, compile_seconds=time.monotonic() - start)

        winner, eager_seconds = None, None
        if agreed:
            eager, *times = _time(job, [job.copy(), *(program.install(job.copy()) for _, program in agreed.values())])
            speeds, eager_seconds = dict(zip(agreed, times, strict=True)), geometric_mean(eager)
            ahead = [name for name in agreed if not _behind(speeds[name], eager)]
            winner = min(ahead, key=lambda name: geometric_mean(speeds[name]), default=None)
            for name, speed in speeds.items():
                reason = _behind(speed, eager)
                if not reason and winner and name != winner:
                    reason = _slower(geometric_mean(speed), winner, geometric_mean(speeds[winner]))
                attempts[name] = dataclasses.replace(attempts[name], seconds=geometric_mean(speed), reason=reason)
        code = {name: (c.condition, c.payload) for name, (c, _) in agreed.items() if c.payload is not None}
        pays = winner is None or _pays_under_autograd(job, agreed[winner][1])
        outcome = Outcome(winner, eager_seconds, tuple(attempts.values()), code, pays)
        if agreed or not out_of_time:  # Otherwise the next run, which is spared the work before this, gets further.
            self._memory.keep(key, outcome)
        if winner:
            self._memory.compiled[key] = agreed[winner][0]
        return _plan(path, job, outcome, agreed[winner][1] if winner else None, remembered=False)

    def _descend(self, path: str, job: Job, whole: Plan) -> Plan:
        # What a module differentiates, its children must let it.
        checks = dataclasses.replace(job.checks, gradients=job.gradients or job.findings.differentiates)
        reports = []
        parts: dict[str, Program] = {}
        for name, (given, others) in _calls_of_children(job).items():
            child = job.module.get_submodule(name)
            try:
                child_job = Job(child, given, checks, others)
            except Exception as error:
                note = f"it cannot be called apart from its parent: {summary(error)}"
                reports.append(Report(tree.join(path, name), type(child).__name__, "eager", note=note))
                continue
            plan = self.plan(tree.join(path, name), child_job)
            reports.append(plan.report)
            parts |= {tree.join(name, inner).rstrip("."): program for inner, program in plan.parts.items()}
        plan = Plan(dataclasses.replace(whole.report, children=tuple(reports)), parts, whole.outcome)
        return self._judge_together(job, plan) if parts else plan

    def _judge_together(self, job: Job, plan: Plan) -> Plan:
        """Parts that are right and fast alone need not be so in their place."""
        try:
            error = max(job.verify(plan.apply(job.copy()), [case]) for case in job.cases)
            eager, seconds = _time(job, [job.copy(), plan.apply(job.copy())])
            if reason := _behind(seconds, eager):
                raise Declined(reason)
        except Exception as failure:
            attempts = (*plan.report.attempts, Attempt("subtrees", summary(failure)))
            return Plan(dataclasses.replace(_withdrawn(plan.report), attempts=attempts), {}, plan.outcome)
        report = dataclasses.replace(
            plan.report,
            backend="subtrees",
            error=error,
            seconds=geometric_mean(seconds),
            eager_seconds=geometric_mean(eager),
        )
        return dataclasses.replace(plan, report=report)

    def _say(self, path: str, job: Job, message: str) -> None:
        if self._progress:
            print(f"treadle_jit: {path or type(job.module).__name__}: {message}", file=sys.stderr, flush=True)


def _plan(path: str, job: Job, outcome: Outcome, program: Program | None, remembered: bool) -> Plan:
    eager = Attempt("eager", seconds=outcome.eager_seconds)
    chosen = next((attempt for attempt in outcome.attempts if attempt.backend == outcome.winner), eager)
    report = Report(
        path,
        type(job.module).__name__,
        chosen.backend,
        chosen.error,
        chosen.seconds,
        outcome.eager_seconds,
        accepts=str(program.signature) if program else None,
        remembered=remembered,
        attempts=outcome.attempts,
    )
    parts = {"": dataclasses.replace(program, pays_under_autograd=outcome.pays_under_autograd)} if program else {}
    return Plan(report, parts, outcome)


def _withdrawn(report: Report) -> Report:
    """The report of a tree whose compiled parts are not used after all."""
    report = dataclasses.replace(report, children=tuple(map(_withdrawn, report.children)))
    if report.backend == "eager":
        return report
    note = f"{report.backend} won here, but an ancestor turned its subtrees down"
    return dataclasses.replace(
        report, backend="eager", error=None, seconds=report.eager_seconds, accepts=None, note=note
    )


def _slower(seconds: float, rival: str, its_seconds: float) -> str:
    return f"no faster: {duration(seconds)} against {duration(its_seconds)} for {rival}"


def _behind(times: Sequence[float], eager: Sequence[float]) -> str | None:
    """Says so, unless the times beat eager's on every example."""
    pairs = zip(times, eager, strict=True)
    return next((_slower(ours, "eager", theirs) for ours, theirs in pairs if ours * _MARGIN >= theirs), None)


def _time(job: Job, modules: Sequence[nn.Module]) -> list[Sequence[float]]:
    """For each module, its time on each given case."""
    with tree.preserved(job.module), job.running():
        times = [timing.seconds_per_call([job.step(module, case.inputs) for module in modules]) for case in job.given]
    return list(zip(*times, strict=True))


def _pays_under_autograd(job: Job, program: Program) -> bool:
    """Whether code that won under `no_grad` is also ahead for callers who leave autograd on."""
    if job.gradients or job.findings.differentiates or not any(job.findings.differentiable):
        return True
    modules = job.copy(), program.install(job.copy())
    with torch.enable_grad():
        eager, ours = timing.seconds_per_call([job.step(module, job.cases[0].inputs) for module in modules])
    return ours < eager


def _calls_of_children(job: Job) -> dict[str, tuple[list[Call], list[Call]]]:
    """For the outermost descendants that get called, their arguments in the given cases and in the others."""
    calls: dict[str, tuple[list[Call], list[Call]]] = {}
    for case in job.cases:
        module = job.copy()
        seen: dict[str, dict[str, Call]] = {}
        for path, child in module.named_modules():
            if path and not isinstance(child, torch.jit.ScriptModule) and not _is_one_operator(child):
                child.register_forward_pre_hook(_recorder(seen.setdefault(path, {})), with_kwargs=True, prepend=True)
        job.answer(module, case.inputs)
        for path, by_shape in seen.items():
            calls.setdefault(path, ([], []))[0 if case.given else 1].extend(list(by_shape.values())[:_CALLS_PER_CASE])
    called = [path for path, (given, _) in calls.items() if given]
    return {path: calls[path] for path in called if not any(path.startswith(f"{other}.") for other in called)}


def _recorder(calls: dict[str, Call]) -> Callable[..., None]:
    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layout, tensors = examples.Layout.of((args, kwargs))
        calls.setdefault(examples.shapes(tensors), layout.fill(examples.fresh(tensors)))

    return record


def _is_one_operator(module: nn.Module) -> bool:
    """A compiler has nothing to fuse in torch's own leaves."""
    return not module._modules and type(module).__module__.startswith("torch.nn.")
