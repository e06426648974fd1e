"""The gates. Each passes only on a figure that was measured and is finite. ROUGE is always from 0 to 100."""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from statistics import fmean
from typing import ClassVar, Literal

from treadle_common.errors import UserError
from treadle_qualify import scores, student
from treadle_qualify.dataset import Sample
from treadle_qualify.drivers.interface import Measurement

_ROUNDING_NATS = 1e-4  # How far below 0 the divergence of two equal models may come out.


@dataclass(frozen=True)
class Scored:
    """An engine's measurement, with the samples that it answered."""

    samples: Sequence[Sample]
    measurement: Measurement

    @functools.cached_property
    def rouge(self) -> dict[str, list[float]]:
        return {metric: scores.rouge(metric, self.measurement.summaries, self._truth) for metric in scores.METRICS}

    @functools.cached_property
    def wrong_article_rouge1(self) -> list[float]:
        return scores.wrong_article_rouge1(self.measurement.summaries, self._truth)

    @property
    def _truth(self) -> list[str]:
        return [sample.summary for sample in self.samples]


@dataclass(frozen=True)
class Verdict:
    gate: str
    passed: bool
    value: float | None
    needed: str
    detail: str = ""


class Gate(abc.ABC):
    needs_reference: ClassVar[bool] = False
    needs_perplexity: ClassVar[bool] = False

    @abc.abstractmethod
    def judge(self, engine: Scored, reference: Scored | None) -> Verdict: ...


@dataclass(frozen=True)
class Rouge(Gate):
    """The mean must be above the threshold, as must the engine's own figure if it printed one.

    Alone this is weak: a constant string of common words can score over 20.
    """

    threshold: float = 15
    metric: Literal["rouge1", "rouge2", "rougeL"] = "rouge1"

    def __post_init__(self) -> None:
        if self.metric not in scores.METRICS:
            raise UserError(f"the metric must be one of {', '.join(scores.METRICS)}, not {self.metric!r}")
        if not 1 <= self.threshold < 100:
            raise UserError(f"ROUGE runs from 0 to 100, so its threshold is from 1 to below 100, not {self.threshold}")

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        value = fmean(engine.rouge[self.metric])
        detail = f"the mean of {len(engine.samples)} samples"
        if self.metric in engine.measurement.own_rouge:
            own = engine.measurement.own_rouge[self.metric]
            detail = f"the lower of {value:.2f}, {detail}, and the engine's own {own}"
            value = min(value, own) if _is_finite(own) and 0 <= own <= 100 else math.nan
        return _verdict(f"ROUGE-{self.metric[5:]}", value, "above", self.threshold, detail)


@dataclass(frozen=True)
class WrongArticle(Gate):
    """The answers must fit their own articles' summaries better than other articles', by a one-sided t-test.

    An engine that ignores its input passes with probability `alpha`.
    """

    alpha: float = 0.001

    def __post_init__(self) -> None:
        _check("alpha", self.alpha, 0, 0.5)

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        right, wrong = engine.rouge["rouge1"], engine.wrong_article_rouge1
        leads = _differences(right, wrong)
        detail = (
            f"ROUGE-1 is {fmean(right):.2f} on the right articles and {fmean(wrong):.2f} on wrong ones; "
            f"an engine that ignores its input passes {_percent(self.alpha)} of the time"
        )
        lead = round(fmean(leads), 6) or 0.0  # A constant answer's is 0, but for rounding errors.
        return _verdict("wrong article", lead, "above", student.margin(leads, self.alpha), detail)


@dataclass(frozen=True, kw_only=True)
class Paired(Gate):
    """ROUGE-1 must not be below the reference's on the same samples, by a one-sided paired t-test.

    Attributes:
      alpha: the chance that an engine as good as the reference fails.
      beta: the chance of missing a drop of the size that the verdict names.
      must_catch: if the samples are too few or too noisy to catch a drop of this many points, the gate fails.
      tolerance: a drop of this many points counts as none.
    """

    alpha: float = 0.01
    beta: float = 0.2
    must_catch: float = 10
    tolerance: float = 0
    needs_reference: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check("alpha", self.alpha, 0, 0.5)
        _check("beta", self.beta, 0, 0.5)
        _check("must_catch", self.must_catch, 0, 100)
        if not 0 <= self.tolerance < self.must_catch:
            raise UserError(f"tolerance must be from 0 to below must_catch, not {self.tolerance}")

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        theirs = _given(reference).rouge["rouge1"]
        changes = _differences(engine.rouge["rouge1"], theirs)
        allowed = self.tolerance + student.margin(changes, self.alpha)
        catches = allowed + student.margin(changes, self.beta)
        detail = (
            f"catches a drop of {catches:.2f} points {_percent(1 - self.beta)} of the time, "
            f"and fails an equal engine {_percent(self.alpha)} of the time"
        )
        verdict = _verdict("paired ROUGE-1", fmean(changes), "at least", 0 - allowed, detail)
        if verdict.passed and catches > self.must_catch:
            return replace(verdict, passed=False, needed=f"samples enough to catch a drop of {self.must_catch:g}")
        if verdict.passed and fmean(theirs) <= allowed:
            detail = f"the reference scores {fmean(theirs):.2f}, which leaves no room for a drop"
            return replace(verdict, passed=False, needed=f"a reference above {allowed:.4g}", detail=detail)
        return verdict


@dataclass(frozen=True)
class Agreement(Gate):
    """The mean share of an answer's words that come before its first difference from the reference's answer."""

    least: float = 0.9
    needs_reference: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 < self.least <= 1:
            raise UserError(f"agreement is a share above 0 and at most 1, not {self.least}")

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        shares = []
        for answers in zip(engine.measurement.summaries, _given(reference).measurement.summaries, strict=True):
            pairs = list(itertools.zip_longest(*(answer.split() for answer in answers)))
            same = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
            shares.append(same / max(len(pairs), 1))  # Two engines that say nothing have not agreed on anything.
        detail = f"{shares.count(1)} of {len(shares)} answers are the same"
        return _verdict("agreement", fmean(shares), "at least", self.least, detail)


@dataclass(frozen=True)
class Perplexity(Gate):
    """Perplexity must be below `most` or, by default, below `ratio` times the baseline's.

    The baseline is the driver's own, if it has one, or else a reference of the same driver.
    """

    ratio: float = 1.05
    _: KW_ONLY
    most: float | None = None
    needs_perplexity: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check("a perplexity ratio", self.ratio, 1, math.inf)
        if self.most is not None:
            _check("a perplexity", self.most, 1, math.inf)

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        value, baseline = engine.measurement.perplexity, engine.measurement.baseline_perplexity
        # No model is sure of every word. A server that fills its log-probabilities with zeros would pass any limit.
        if value is not None and _is_finite(value) and value <= 1:
            gate = "perplexity ratio" if self.most is None else "perplexity"
            return Verdict(gate, False, None, "a perplexity above 1", f"{value!r} is not a valid figure")
        if self.most is not None:
            return _verdict("perplexity", value, "below", self.most)
        if baseline is None and reference:
            baseline = reference.measurement.perplexity
        ratio, detail = _ratio(value, baseline)
        return _verdict("perplexity ratio", ratio, "below", self.ratio, detail)


@dataclass(frozen=True)
class KLDivergence(Gate):
    """The mean divergence must be below `most` nats: from the driver's baseline, or else from the reference."""

    most: float = 0.05
    needs_perplexity: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check("a KL divergence", self.most, 0, math.inf)

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        count = len(engine.measurement.top_logprobs)
        detail = f"nats, from the reference's likeliest tokens in {count} contexts" if count else "nats, from float32"
        verdict = _verdict("KL divergence", engine.measurement.kl_divergence, "below", self.most, detail)
        if verdict.value is not None and verdict.value < -_ROUNDING_NATS:
            return replace(verdict, passed=False, needed="at least 0")
        return verdict


@dataclass(frozen=True)
class Speed(Gate):
    """New tokens a second must be at least `ratio` times the reference's in the same run."""

    ratio: float
    needs_reference: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check("a speed ratio", self.ratio, 0, math.inf)

    def judge(self, engine: Scored, reference: Scored | None) -> Verdict:
        ratio, detail = _ratio(engine.measurement.tokens_per_second, _given(reference).measurement.tokens_per_second)
        return _verdict("speed ratio", ratio, "at least", self.ratio, f"tokens a second: {detail}")


def sampling_verdict(answer: str | None) -> Verdict:
    """The gate of every sampling run."""
    return _verdict("sampling run", len(answer.split()) if isinstance(answer, str) else None, "above", 0, "words")


def _verdict(
    gate: str, value: float | None, relation: Literal["above", "at least", "below"], limit: float, detail: str = ""
) -> Verdict:
    needed = f"{relation} {limit:.4g}"
    if value is None or not _is_finite(value):
        problem = "not measured" if value is None else f"{value!r} is not a valid figure"
        return Verdict(gate, False, None, needed, f"{problem}; {detail}".removesuffix("; "))
    passed = {"above": value > limit, "at least": value >= limit, "below": value < limit}[relation]
    return Verdict(gate, bool(passed), float(value), needed, detail)


def _ratio(value: float | None, baseline: float | None) -> tuple[float | None, str]:
    if value is None or baseline is None:
        return None, f"the {'engine' if value is None else 'reference'} gave no figure to compare"
    if all(_is_finite(figure) and figure > 0 for figure in (value, baseline)):
        return value / baseline, f"{value:.4g} against {baseline:.4g}"
    return math.nan, f"{value!r} against {baseline!r}"


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _differences(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _given(reference: Scored | None) -> Scored:
    if reference is None:
        raise UserError("this gate needs a reference engine")
    return reference


def _check(name: str, value: float, low: float, high: float) -> None:
    if not low < value < high:
        raise UserError(f"{name} must be above {low}{f' and below {high}' if high < math.inf else ''}, not {value}")


def _percent(share: float) -> str:
    return f"{share * 100:g}%"
