"""The sizes of the kernels' tiles: those that `gpu_run` has measured on a kind of card, or else the defaults."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from treadle_common.errors import UserError

VARIABLE = "TREADLE_CUDA_TILES"
_VERSION = 1
ROW_CLASSES = 1, 16, 64, 2048


class Case(NamedTuple):
    kind: str
    """A product's format, `floats`, or `attention`."""
    rows: int
    """One of `ROW_CLASSES`."""
    inputs: int
    """In attention, a head's values."""
    outputs: int


@dataclass(frozen=True)
class Tile:
    """What one program takes. In attention, its `rows` are queries and its `columns` keys."""

    kernel: Literal["cublas", "vector", "matrix", "attention"]
    rows: int = 1
    columns: int = 1
    depth: int = 1
    """The inputs in one step of a `matrix` product."""
    warps: int = 4
    stages: int = 1


# For each class of rows: rows, columns, depth, warps and stages. Later releases add to these, since tables name them.
_ATTENTION = {
    1: [(16, keys, 1, warps, 2) for keys in (32, 64, 128) for warps in (2, 4)],
    2048: [(64, 64, 1, 4, 2), (64, 64, 1, 4, 3), (128, 64, 1, 8, 2), (128, 64, 1, 4, 3), (128, 128, 1, 8, 2)],
}
_PRODUCTS = {
    1: [(1, columns, 1, warps, 1) for columns in (2, 4, 8, 16) for warps in (2, 4)],
    16: [(16, 32, 256, 2, 3), (16, 16, 256, 1, 4), (16, 64, 128, 4, 4), (16, 64, 256, 4, 3)],
    64: [(64, 64, 64, 4, 3), (64, 64, 128, 4, 4), (32, 64, 128, 4, 4), (64, 128, 64, 4, 4)],
    2048: [(128, 128, 64, 8, 3), (128, 64, 64, 4, 4), (256, 128, 64, 8, 3)],
}


def candidates(case: Case) -> list[Tile]:
    """Those that are measured. Some need more shared memory than a small card has."""
    if case.kind == "attention":
        return [Tile("attention", *each) for each in _ATTENTION[case.rows]]
    own = [Tile("vector" if case.rows == 1 else "matrix", *each) for each in _PRODUCTS[case.rows]]
    return [*own, Tile("cublas")] if case.kind == "floats" else own


def row_class(rows: int) -> int:
    return next((each for each, most in zip(ROW_CLASSES, (1, 16, 128), strict=False) if rows <= most), ROW_CLASSES[-1])


class Tiles:
    def __init__(self, measured: Mapping[Case, Tile] | None = None) -> None:
        self.measured = measured or {}
        self.find = functools.cache(self._nearest)

    @classmethod
    def stated(cls) -> Self:
        return cls.read(Path(path)) if (path := os.environ.get(VARIABLE)) else cls()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            table = json.loads(path.read_bytes())
            if table["version"] != _VERSION:
                raise ValueError(f"its version is {table['version']}")
            measured = {Case(**each["case"]): Tile(**each["tile"]) for each in table["tiles"]}
            for case, tile in measured.items():
                if tile not in candidates(case) or min(case.inputs, case.outputs) < 1:
                    raise ValueError(f"{tile} does not suit {case}")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is no table of tiles ({error}); `gpu_run --only tiles` writes one") from error
        return cls(measured)

    def as_json(self) -> str:
        """A line for each case."""
        rows = ({"case": case._asdict(), "tile": dataclasses.asdict(tile)} for case, tile in self.measured.items())
        return f'{{"version": {_VERSION}, "tiles": [\n' + ",\n".join(sorted(map(json.dumps, rows))) + "\n]}\n"

    def _nearest(self, case: Case) -> Tile | None:
        """Of the same kind and rows."""

        def distance(other: Case) -> float:
            return abs(math.log(other.inputs / case.inputs)) + abs(math.log(other.outputs / case.outputs))

        nearest = min((each for each in self.measured if each[:2] == case[:2]), key=distance, default=None)
        return self.measured[nearest] if nearest else None
