"""Articles and their reference summaries."""

import json
from dataclasses import dataclass
from pathlib import Path

from treadle_common.errors import UserError
from treadle_common.text_files import read_text

SHIPPED = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Sample:
    id: str
    article: str
    summary: str


def read(root: Path, count: int | None = None) -> list[Sample]:
    """The first `count` rows of a JSON Lines file, or of a folder's summarize.jsonl."""
    path = root / "summarize.jsonl" if root.is_dir() else root
    rows = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    samples = [_sample(line, path, number) for number, line in rows[:count]]
    if len(samples) < (least := count or 2):
        raise UserError(f"{path} has {len(samples)} of the {least} samples needed")
    return samples


def _sample(line: str, path: Path, number: int) -> Sample:
    shape = 'each line must be an object with "article" and "highlights"'
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}:{number}: not JSON ({getattr(error, 'msg', error)}); {shape}") from error
    if not isinstance(row, dict):
        raise UserError(f"{path}:{number}: {shape}")
    row = {key.strip().lower(): value for key, value in row.items()}
    # Of several summaries only the first counts: the best of them all would flatter an engine that says nothing.
    if isinstance(row.get("highlights"), list):
        row["highlights"] = next(iter(row["highlights"]), None)
    for key in ("article", "highlights"):
        if not isinstance(row.get(key), str) or not row[key].strip():
            raise UserError(f'{path}:{number}: "{key}" has no text; {shape}')
    return Sample(str(row.get("id", f"line {number}")), row["article"].strip(), row["highlights"].strip())
