"""A result as plain data: report.json, and what the page is filled from."""

import dataclasses
import math
from statistics import fmean
from typing import Any

from treadle_qualify.gates import Scored
from treadle_qualify.result import Result

VERSION = 1


def record(result: Result) -> dict[str, Any]:
    return {
        "version": VERSION,
        "title": result.title,
        "passed": result.passed,
        "error": result.error,
        "started": result.started.isoformat(timespec="seconds"),
        "data": str(result.data),
        "engine": _engine(result.engine_name, result.engine),
        "reference": result.reference_name and _engine(result.reference_name, result.reference),
        "stages": [dataclasses.asdict(stage) for stage in result.stages],
        "gates": [dataclasses.asdict(verdict) for verdict in result.verdicts],
        "samples": [
            dataclasses.asdict(sample)
            | {"engine": _answer(result.engine, index), "reference": _answer(result.reference, index)}
            for index, sample in enumerate(result.samples)
        ],
    }


def _engine(name: str, scored: Scored | None) -> dict[str, Any]:
    if scored is None:
        return {"name": name}
    measured = scored.measurement
    figures = ("tokens_per_second", "perplexity", "baseline_perplexity", "kl_divergence")
    return {
        "name": name,
        **{metric: fmean(values) for metric, values in scored.rouge.items()},
        "wrong_article_rouge1": fmean(scored.wrong_article_rouge1),
        **{figure: _finite(getattr(measured, figure)) for figure in figures},
        "own_rouge": {metric: _finite(value) for metric, value in measured.own_rouge.items()},
        "sampled": measured.sampled,
    }


def _answer(scored: Scored | None, index: int) -> dict[str, Any] | None:
    if scored is None:
        return None
    return {
        "text": scored.measurement.summaries[index],
        **{metric: values[index] for metric, values in scored.rouge.items()},
        "wrong_article_rouge1": scored.wrong_article_rouge1[index],
    }


def _finite(value: object) -> float | None:
    """JSON has no NaN."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None
