import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from treadle_launcher import console

PIECES = """
    for number in range(1000):
        for descriptor in (1, 2):
            os.write(descriptor, f"{rank} line".encode())
            os.write(descriptor, f" {number}\\n".encode())
    os.write(1, b"last \\xff")
"""


def written(rank):
    return [f"{rank} line {number}".encode() for number in range(1000)]


def test_lines_stay_whole_and_none_is_lost(box):
    result = box.run("--devices=3", box.script(PIECES), text=False)
    for output, last in ((result.stdout, [b"last \xff"]), (result.stderr, [])):
        assert output.count(b"\n") == 3 * (1000 + len(last))
        for rank in range(3):
            assert re.findall(rb"(?m)^\[rank %d\] (.*)" % rank, output) == written(rank) + last


def test_a_filter_hides_nothing_from_the_logs(box):
    result = box.run("--devices=2", "--rank-filter=1", "--log-dir=my logs/a", box.script(PIECES), text=False)
    assert result.stderr.splitlines() == [b"[rank 1] " + line for line in written(1)]
    for rank in range(2):
        log = box.folder / f"my logs/a/rank{rank}.stdout.log"
        assert log.read_bytes() == b"\n".join([*written(rank), b"last \xff"])


@pytest.mark.parametrize("seed", range(20))
def test_any_chunking_gives_the_same_lines(tmp_path, seed):
    choose = random.Random(seed)
    lines = [[b"x" * choose.randrange(9) + choose.choice([b"\n", b"\r\n"]) for _ in range(50)] for _ in range(3)]
    unsent = {rank: b"".join(own) for rank, own in enumerate(lines)}
    with open(tmp_path / "screen", "wb") as file:
        screen = console.Screen(file.fileno())
        writers = [console.LineWriter(file.fileno(), screen, b"%d:" % rank, live=rank == 0) for rank in range(3)]
        while ranks := [rank for rank in unsent if unsent[rank]]:
            rank, size = choose.choice(ranks), choose.randrange(1, 20)
            writers[rank].write(unsent[rank][:size])
            unsent[rank] = unsent[rank][size:]
    shown = (tmp_path / "screen").read_bytes().split(b"\n")[:-1]
    assert len(shown) == 150
    for rank in range(3):
        assert [line[2:] + b"\n" for line in shown if line.startswith(b"%d:" % rank)] == lines[rank]


def test_a_progress_bar_reaches_a_pipe_as_it_moves(box):
    script = box.script("if rank == 0: os.write(1, b'\\r10%'); wait_for('seen'); os.write(1, b'\\r100%\\n')")
    launcher = box.start("--devices=2", script, text=False)
    assert os.read(launcher.stdout.fileno(), 100) == b"\r[rank 0] 10%"
    box.mark("seen")
    assert box.finish(launcher).stdout == b"\r[rank 0] 100%\n"


def test_only_rank_0_reads_stdin(box):
    launcher = box.start("--devices=2", box.script("print(repr(sys.stdin.read()))"), stdin=subprocess.PIPE)
    stdout, _ = launcher.communicate("typed", timeout=box.patience)
    assert sorted(stdout.splitlines()) == ["[rank 0] 'typed'", "[rank 1] ''"]


def test_a_closed_stdin(box):
    result = box.run(box.script("print(repr(sys.stdin.read()))"), preexec_fn=lambda: os.close(0))
    assert result.stdout == "''\n"


def test_a_closed_stdout_does_not_fail_the_script(box):
    result = box.run("--devices=2", box.script("print('unread')"), preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_closed_pipe_ends_the_job_quietly(box):
    launcher = box.start("--devices=2", box.script("while True: print('y')"))
    launcher.stdout.readline()
    launcher.stdout.close()
    assert (launcher.wait(box.patience), launcher.stderr.read()) == (141, "")


def test_a_full_disk_under_the_logs_does_not_end_the_job(box):
    (box.folder / "rank0.stdout.log").symlink_to("/dev/full")
    result = box.run("--log-dir=.", box.script("print('kept')"))
    assert (result.returncode, result.stdout) == (0, "kept\n")
    assert "No space left" in result.stderr


def test_a_full_disk_under_stdout_does(box):
    with open("/dev/full", "w") as full:
        result = box.run("--devices=2", box.script("print('lost')"), stdout=full)
    assert result.returncode == 1
    assert "No space left" in result.stderr


@pytest.mark.parametrize("line_end", [b"\n", b"."])
def test_100_megabytes_take_no_more_memory_than_one(box, line_end):
    script = box.script(f"""
        for _ in range(int(sys.argv[1])):
            sys.stdout.buffer.write((b"x" * 99 + {line_end}) * 5000)
        mark(f"written{{rank}}-{{sys.argv[1]}}")
        wait_for(f"measured-{{sys.argv[1]}}")
    """)

    def peak_kilobytes(megabytes):
        with open(box.folder / "out", "wb") as out:
            launcher = box.start("--devices=2", script, megabytes, stdout=out)
        box.marks(f"written0-{megabytes}", f"written1-{megabytes}")
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{launcher.pid}/status").read_text())[1]
        box.mark(f"measured-{megabytes}")
        assert launcher.wait(box.patience) == 0
        output = (box.folder / "out").read_bytes()
        (box.folder / "out").unlink()
        assert (output.count(b"x"), output.count(line_end)) == (990_000 * megabytes, 10_000 * megabytes)
        return int(peak)

    # Only a line with no end is held at all, and then a megabyte of it at most.
    assert peak_kilobytes(100) - peak_kilobytes(1) < (1024 if line_end == b"\n" else 8192)
