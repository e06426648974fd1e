"""A result in a few lines."""

import re

from treadle_qualify.gates import Verdict
from treadle_qualify.result import Result


def summary(result: Result) -> str:
    lines = [result.engine_name]
    lines += [f"  {'pass' if verdict.passed else 'FAIL'}  {explain(verdict)}" for verdict in result.verdicts]
    if result.error:
        stage = next((f"{stage.name}: " for stage in result.stages if stage.error), "")
        lines.append(f"  FAIL  {stage}" + result.error.replace("\n", "\n        "))
    lines.append(f"{'PASSED' if result.passed else 'FAILED'}; the report is {result.output / 'report.html'}")
    return printable("\n".join(lines))


def explain(verdict: Verdict) -> str:
    value = "none" if verdict.value is None else f"{verdict.value:.4g}"
    return f"{verdict.gate}: {value}, needs {verdict.needed}" + (f" ({verdict.detail})" if verdict.detail else "")


def printable(text: str) -> str:
    """Spells out what XML cannot hold or a terminal would obey. A broken model says such things."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text)
