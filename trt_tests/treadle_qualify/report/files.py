"""The folder of a run's reports and logs."""

import json
from pathlib import Path

from treadle_common import atomic
from treadle_common.errors import UserError
from treadle_qualify.report import junit, page
from treadle_qualify.report.record import record
from treadle_qualify.result import Result


def prepare(output: Path) -> Path:
    """Removes an earlier run's report, which would pass for this one's if it were killed. Returns the logs' folder."""
    logs = output / "logs"
    try:
        logs.mkdir(parents=True, exist_ok=True)
        reports = [output / f"report.{kind}" for kind in ("json", "xml", "html")]
        for earlier in (*reports, *logs.glob("[0-9]*-*.stdout.log"), *logs.glob("[0-9]*-*.stderr.log")):
            earlier.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {output}: {error.strerror}") from error
    return logs


def write(result: Result) -> None:
    data = record(result)
    _save(result.output / "report.json", json.dumps(data, indent=1, allow_nan=False) + "\n")
    _save(result.output / "report.xml", junit.render(result))
    _save(result.output / "report.html", page.render(data))


def _save(path: Path, text: str) -> None:
    with atomic.replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
