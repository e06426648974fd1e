"""Everything that is known of a run, finished or not."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle_qualify.dataset import Sample
from treadle_qualify.gates import Scored, Verdict
from treadle_qualify.job import Stage


@dataclass(kw_only=True)
class Result:
    """`engine` and `reference` are None until they have answered. `error` is what cut the run short."""

    title: str
    output: Path
    engine_name: str
    reference_name: str | None
    data: Path
    samples: Sequence[Sample]
    started: datetime.datetime = field(default_factory=lambda: datetime.datetime.now(datetime.UTC))
    stages: list[Stage] = field(default_factory=list)
    engine: Scored | None = None
    reference: Scored | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    error: str | None = None

    @property
    def failed_gates(self) -> list[str]:
        return [verdict.gate for verdict in self.verdicts if not verdict.passed]

    @property
    def passed(self) -> bool:
        return self.error is None and bool(self.verdicts) and not self.failed_gates
