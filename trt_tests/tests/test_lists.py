"""Lists, waives and test-db files, in real pytest processes."""

import codecs

import pytest

from treadle_common.errors import UserError
from treadle_qualify.lists import database, lines

H100 = ("NVIDIA H100 SXM", 81559, "9.0")

LISTED = """
    import pytest, time
    @pytest.mark.parametrize("case", ["a b", "x#1"])
    def test_cases(case): pass
    def test_broken(): assert False
    def test_flaky(): assert False
    def test_hangs(): time.sleep(600)
    def test_unlisted(): pass
"""


def test_a_list_selects_and_orders_and_waives_excuse(project):
    project.gpus(H100)
    project.write("defs/examples/test_a.py", LISTED)
    project.write(
        "list.txt",
        """
        # Names are relative to defs/.
        examples/test_a.py::test_hangs TIMEOUT (0.001)
        examples/test_a.py::test_cases[x#1]  # a comment
        defs/examples/test_a.py::test_flaky UNSTABLE (a race)
        examples/test_a.py::test_cases[a b]
        full:h100/examples/test_a.py::test_broken
        full:A10/examples/test_a.py::test_unlisted
        """,
    )
    project.write(
        "waives.txt",
        """
        full:SM90/examples/test_a.py::test_cases[a b] SKIP (https://example.com/1#c2 (twice))
        full:sm100/examples/test_a.py::test_cases[x#1] SKIP (elsewhere)
        examples/test_a.py::test_broken XFAIL (known)
        examples/test_other.py::test_not_collected SKIP (no matter)
        """,
    )
    run = project.pytest("-F", "list.txt", "--waives-file=waives.txt", "-P", "H100")
    assert list(run.outcomes.items()) == [
        ("test_hangs", "failure: Failed: ran past its TIMEOUT of 0.001 minutes"),
        ("test_cases[x#1]", "passed"),
        ("test_flaky", "skipped: a race"),
        ("test_cases[a b]", "skipped: https://example.com/1#c2 (twice)"),
        ("test_broken", "skipped: known"),
    ]
    assert list(project.pytest("-F", "list.txt", "-R", "cases", "-k", "not b").outcomes) == ["test_cases[x#1]"]


def test_a_misspelt_name_stops_the_run(project):
    project.write("test_a.py", LISTED)
    project.write("list.txt", "test_a.py::test_unlisted\ntest_a.py::test_brokn\n")
    run = project.pytest("--test-list", "list.txt")
    assert (run.returncode, run.outcomes) == (pytest.ExitCode.USAGE_ERROR, {})
    assert (
        "list.txt:2: no collected test is named test_a.py::test_brokn; did you mean test_a.py::test_broken"
        in run.stderr
    )


def test_a_list_as_windows_saves_it(tmp_path):
    (file := tmp_path / "list.txt").write_bytes(codecs.BOM_UTF8 + b"my tests/a.py::t\tskip(why) \r\n\r\n")
    assert [(entry.names, entry.words) for entry in lines.read(file, None)] == [
        (("my tests/a.py::t",), {"SKIP": "why"})
    ]


def test_parameters_and_reasons_may_hold_anything():
    entry = lines.parse("a.py::t[[1, 2]-(3 SKIP)] TIMEOUT (60), ISOLATION XFAIL (it's (a) skip) # (b)", "", None)
    assert entry.names == ("a.py::t[[1, 2]-(3 SKIP)]",)
    assert entry.words == {"TIMEOUT": "60", "ISOLATION": "", "XFAIL": "it's (a) skip"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("a.py::t SKIP flaky", "cannot read"),
        ("a.py::t SKPI (flaky)", "cannot read"),
        ("a.py::t flaky", "cannot read"),
        ("unittest/a --lf", "cannot use --lf"),
        ("unittest/a -k", "cannot use -k"),
        ("a.py::t TIMEOUT (soon)", "minutes"),
        ("a.py::t TIMEOUT (0)", "minutes"),
        ("% for x in y:", "Mako"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    (tmp_path / "list.txt").write_text("\n" + line)
    with pytest.raises(UserError, match=rf"list.txt:2: .*{complaint}"):
        lines.read(tmp_path / "list.txt", None)


def test_folders_files_and_pytests_own_options(project):
    parts = """
        import pytest
        def test_partition0_{0}(): pass
        @pytest.mark.filterwarnings("ignore")
        def test_partition1_{0}(): pass
    """
    for name in ("a/test_b", "a/test_c", "d/test_e", "d/test_f", "g/test_h", "test_unlisted"):
        project.write(f"tests/unittest/{name}.py", parts.format(name[-1]))
    project.write("tests/integration/defs/test_a.py", LISTED)
    project.write("tests/integration/defs/test_gone.py", "import pytest; pytest.skip('no', allow_module_level=True)")
    project.write(
        "list.txt",
        """
        unittest/g/
        unittest/a -k "partition0" TIMEOUT (90)
        unittest/d unittest/a/test_c.py -m "not (xfail or skip) and filterwarnings" --ignore=unittest/d/test_f.py
        test_a.py::test_cases
        test_gone.py::test_anything
        """,
    )
    project.write(
        "waives.txt",
        """
        full:GH200/unittest/a/test_b.py SKIP (reason)
        full:GH200/unittest/g -k "partition1" TIMEOUT (90) SKIP (slow (very))
        full:B200/unittest/a SKIP (elsewhere)
        test_a.py::test_cases[a b] SKIP # (a comment)
        """,
    )
    run = project.pytest("-F", "list.txt", "-S", "waives.txt", "-P", "GH200")
    assert list(run.outcomes.items())[1:] == [
        ("test_partition0_h", "passed"),
        ("test_partition1_h", "skipped: slow (very)"),
        ("test_partition0_b", "skipped: reason"),
        ("test_partition0_c", "passed"),
        ("test_partition1_e", "passed"),
        ("test_partition1_c", "passed"),
        ("test_cases[a b]", f"skipped: {project.folder}/waives.txt:5"),
        ("test_cases[x#1]", "passed"),
    ], run.stderr
    project.write("list.txt", 'unittest/a -k "partition2"')
    assert 'list.txt:1: no collected test matches unittest/a -k "partition2"' in project.pytest("-F", "list.txt").stderr


def test_isolation_gives_a_line_a_process_of_its_own(project):
    project.write(
        "test_a.py",
        """
        import os, pytest, time
        @pytest.fixture(autouse=True)
        def note(request): print(request.node.name, os.getpid(), file=open("pids", "a"))
        def test_before(): pass
        class TestAlone:
            def test_passes(self): pass
            def test_fails(self): assert 1 == 2
            def test_skips(self): pytest.skip("not today")
        def test_hangs(): time.sleep(600)
        def test_crashes(): os._exit(7)
        """,
    )
    project.write("other/test_b.py", "import os\ndef test_after(): print('after', os.getpid(), file=open('pids', 'a'))")
    names = ["test_before", "TestAlone ISOLATION", "test_hangs TIMEOUT (0.001) ISOLATION", "test_crashes ISOLATION"]
    project.write("list.txt", "".join(f"test_a.py::{name}\n" for name in names) + "other")
    run = project.pytest("-F", "list.txt", "-rs")
    assert run.outcomes.pop("test_crashes").startswith("failure: its isolated process ended with status 7")
    assert run.outcomes == {
        "test_before": "passed",
        "test_passes": "passed",
        "test_fails": "failure: assert 1 == 2",
        "test_skips": "skipped: not today",
        "test_hangs": "failure: Failed: ran past its TIMEOUT of 0.001 minutes",
        "test_after": "passed",
    }
    pids = [line.split()[1] for line in (project.folder / "pids").read_text().splitlines()]
    assert [pids.index(pid) for pid in pids] == [0, 1, 1, 1, 4, 5, 0]
    assert run.returncode == 1


DATABASE = """
    version: 0.0.1
    l0_small:
    - condition:
        ranges: {system_gpu_count: {gte: 1, lte: 2}, compute_capability: {gt: 8.9}}
        wildcards: {gpu: ['*a10*', '*h100*'], sysname: lin*}
        terms: {stage: pre_merge, supports_fp8: true}
      tests:
      # A comment.
      - test_a.py::test_cases[a b] TIMEOUT (90)
    - condition:
        terms: {stage: post_merge}
        wildcards: {gpu: '*h100*'}
      tests:
      - test_a.py -k "unlisted"
    - condition:
        ranges: {system_gpu_count: {gte: 4}}
      tests:
      - test_a.py::test_broken
    - condition:
      tests:
"""


def test_a_test_db_file_is_read_with_its_conditions(project):
    project.gpus(H100)
    project.write("test_a.py", LISTED)
    file = project.write("l0.YML", DATABASE)
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert list(project.pytest("-F", "l0.YML").outcomes) == ["test_cases[a b]", "test_unlisted"]
    run = project.pytest("-F", "l0.YML", "--test-db-match", "stage=post_merge, system_gpu_count=8")
    assert list(run.outcomes) == ["test_unlisted", "test_broken"]
    run = project.pytest("-F", "l0.YML", "--test-db-match=gpu=L4")
    assert (run.returncode, run.outcomes) == (pytest.ExitCode.NO_TESTS_COLLECTED, {})
    assert "applies, as gpu is L4 and system_gpu_count is 1" in run.stdout


@pytest.mark.parametrize(
    ("text", "match", "complaint"),
    [
        (DATABASE, "stgae=pre_merge", "no condition in .* has stgae"),
        (DATABASE, "pre_merge", "takes KEY=VALUE"),
        (DATABASE, "system_gpu_count=many", "block 1 of l0_small: cannot compare 'many'"),
        (DATABASE.replace("wildcards", "patterns"), None, "not `patterns`"),
        (DATABASE.replace("tests:", "test:"), None, "not `test`"),
        ("l0: [", None, "is not YAML"),
        ("- a.py::t", None, "each context must be a list"),
        ("", None, "each context must be a list"),
    ],
    ids=range(8),
)
def test_a_bad_test_db_file_is_named(tmp_path, text, match, complaint):
    (tmp_path / "l0.yml").write_text(text)
    with pytest.raises(UserError, match=complaint):
        database.read(tmp_path / "l0.yml", None, match)
