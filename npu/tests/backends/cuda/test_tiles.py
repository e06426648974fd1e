"""The table of tiles: how it is filled, stored and used."""

import contextlib
import dataclasses
import json

import pytest
import torch

from benchmarks.gpu import tuning
from benchmarks.gpu.report import Report
from npu.tests import tiny
from npu.tests.backends.conformance.targets import Target, interpreted
from treadle.backends.cuda import tiles
from treadle.backends.cuda.matmul import tile_for
from treadle.backends.cuda.tiles import Case, Tile, Tiles, candidates
from treadle.backends.operands import Layout
from treadle_common.errors import UserError

CASE = Case("int4", 1, 4096, 4096)


def test_a_product_takes_the_tile_of_the_nearest_shape_with_its_rows():
    near, far = (Case("floats", 16, size, size) for size in (2048, 8192))
    table = Tiles({near: candidates(near)[1], far: candidates(far)[2]})

    def chosen(rows, size):
        return tile_for(Layout(inputs=size, outputs=(size,)), rows, torch.bfloat16, table)

    assert [chosen(9, 3000), chosen(16, 6000), chosen(17, 2048)] == [*candidates(near)[1:3], Tile("cublas")]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "Expecting value"),
        ("[]", "list indices"),
        ('{"version": 2}', "its version is 2"),
        (Tiles({CASE: Tile("cublas")}).as_json(), "does not suit"),
        (Tiles({CASE._replace(inputs=0): candidates(CASE)[0]}).as_json(), "does not suit"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, reason):
    (path := tmp_path / "tiles.json").write_text(text)
    with pytest.raises(UserError, match=f"tiles.json is no table of tiles .*{reason}"):
        Tiles.read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved(tmp_path, encoding):
    table = Tiles({CASE: candidates(CASE)[3]})
    text = json.dumps(json.loads(table.as_json()), indent=2)
    (path := tmp_path / "tiles.json").write_text(text, encoding, newline="\r\n")
    assert Tiles.read(path).measured == table.measured


class Recording(Report):
    """Stands in for a job's link."""

    alone = contextlib.nullcontext

    def __init__(self):
        super().__init__()
        self.times = {}

    def report(self, kind, **fields):
        assert kind == "tile", fields
        self.add({"kind": kind, **fields})
        self.times.setdefault(fields["case"], []).append(fields["microseconds"])


@dataclasses.dataclass(frozen=True)
class Untimed(tuning.Bench):
    def microseconds(self, run):
        return float(torch.rand(()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "bench"),
    [
        pytest.param(
            Target("cuda", "cpu", "float16", "eager"),
            Untimed(torch.device("cpu"), torch.float16, 40, 2),
            marks=interpreted,
        ),
        pytest.param(Target("cuda", "cuda", "bfloat16", "eager"), tuning.Bench(), marks=pytest.mark.gpu),
    ],
    ids=["cpu", "cuda"],
)
def test_every_candidate_agrees_and_the_fastest_reaches_the_backend(tmp_path, monkeypatch, target, bench):
    link, folders = Recording(), [tiny.write_model(tmp_path, num_hidden_layers=1)]
    tuning.tune_attention(folders, link, bench)
    for quant, rows in [("none", 16), ("int4", 1), ("int8", 64)]:
        tuning.tune_products(folders, quant, rows, link, bench)
    (path := tmp_path / "tiles.json").write_text(link.tiles().as_json())
    monkeypatch.setenv(tiles.VARIABLE, str(path))
    fastest = {case: candidates(case)[times.index(min(times))] for case, times in link.times.items()}
    assert {case.kind for case in fastest} == {"attention", "floats", "int4", "int8"}
    assert target.make().tiles.measured == fastest
