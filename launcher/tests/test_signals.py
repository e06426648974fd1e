import os
import signal
import sys

import psutil
import pytest

FAMILY = """
    stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    for name, detached in (("child", False), ("daemon", True)):
        child = subprocess.Popen([sys.executable, "-c", stubborn], stdout=subprocess.PIPE, start_new_session=detached)
        child.stdout.readline()
        mark(f"{name}{rank}", child.pid)
    mark(f"rank{rank}")
    wait_for("go")
    sys.exit(int(sys.argv[1]) * rank)
"""
MEMBERS = [f"{name}{rank}" for name in ("rank", "child", "daemon") for rank in (0, 1)]


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_survives_kill_9(box, kill):
    launcher = box.start("--devices=2", box.script(FAMILY), 0, start_new_session=True)
    family = box.marks(*MEMBERS)
    everyone = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    assert set(family) < set(everyone)
    kill(launcher.pid, signal.SIGKILL)
    box.until(lambda: not box.alive(everyone))


@pytest.mark.parametrize("code", [0, 3])
def test_grandchildren_are_gone_before_the_launcher_is(box, code):
    launcher = box.start("--devices=2", "--shutdown-timeout=0.2", box.script(FAMILY), code)
    family = box.marks(*MEMBERS)
    box.mark("go")
    assert launcher.wait(box.patience) == code
    assert box.alive(family) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_ranks_get_the_signal_and_time_to_save(box, number):
    script = box.script("""
        def save(number, frame):
            mark(f"saving{rank}", number)
            wait_for("written")
            mark(f"saved{rank}", number)
            sys.exit(0)
        signal.signal(int(sys.argv[1]), save)
        mark(f"ready{rank}")
        idle()
    """)
    launcher = box.start("--devices=2", "--shutdown-timeout=600", "--max-restarts=1", script, int(number))
    box.marks("ready0", "ready1")
    launcher.send_signal(number)
    box.marks("saving0", "saving1")
    launcher.terminate()  # A repeat, as schedulers send, takes nothing off the time.
    box.mark("written")
    result = box.finish(launcher)
    assert box.marks("saved0", "saved1") == [number] * 2
    assert (result.returncode, result.stderr.count("\n")) == (128 + number, 1)


@pytest.mark.parametrize("wrapper", [[], ["--no-python", "bash", "-c", 'trap : TERM; "$@"; true', "-", sys.executable]])
def test_a_rank_is_asked_before_its_children(box, wrapper):
    script = box.script("""
        def save(*_):
            child.stdin.write(b"batch\\n")
            child.stdin.flush()
            mark(f"saved{rank}", len(child.stdout.readline()))
            os._exit(0)
        if "child" in sys.argv:
            signal.signal(signal.SIGTERM, lambda *_: (mark(f"ended{rank}"), os._exit(0)))
            mark(f"ready{rank}")
            print(input())
        else:
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), save()))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = subprocess.Popen([sys.executable, "-u", __file__, "child"], **pipes)
        idle()
    """)
    launcher = box.start("--devices=2", "--shutdown-timeout=600", *wrapper, script)
    box.marks("ready0", "ready1")
    launcher.terminate()
    assert launcher.wait(box.patience) == 143
    assert box.marks("saved0", "saved1", "ended0", "ended1")[:2] == [len("batch\n")] * 2


def test_a_script_under_a_shell_gets_its_time_too(box):
    box.script("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2.5), mark("saved"), sys.exit()))
        mark("ready")
        idle()
    """)
    launcher = box.start("--shutdown-timeout=600", "--no-python", "sh", "-c", '"$0" train.py; true', box.command[0])
    box.marks("ready")
    launcher.terminate()
    assert launcher.wait(box.patience) == 143
    assert (box.folder / "saved").exists()


def test_a_second_ctrl_c_kills_at_once(box):
    script = box.script("""
        signal.signal(signal.SIGINT, lambda *_: mark(f"asked{rank}"))
        mark(f"ready{rank}")
        idle()
    """)
    launcher = box.start("--devices=2", "--shutdown-timeout=600", script)
    ranks = box.marks("ready0", "ready1")
    launcher.send_signal(signal.SIGINT)
    box.marks("asked0", "asked1")
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(box.patience) == 130
    assert box.alive(ranks) == []


def test_user_signals_reach_each_rank_once_and_the_job_goes_on(box):
    script = box.script("""
        child, seen = subprocess.Popen(["sleep", "600"]), []
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: (seen.append(number), mark(f"got{number}-{rank}")))
        mark(f"ready{rank}")
        wait_for("go")
        print(seen, child.poll())
    """)
    launcher = box.start("--devices=2", "--prefix=none", script, start_new_session=True)
    box.marks("ready0", "ready1")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        os.killpg(launcher.pid, number)
        box.marks(f"got{number}-0", f"got{number}-1")
    box.mark("go")
    result = box.finish(launcher)
    assert (result.returncode, result.stdout) == (0, f"[{signal.SIGUSR1}, {signal.SIGUSR2}] None\n" * 2)


def test_nohup_is_respected(box):
    script = box.script("""
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        mark("ready")
        idle()
    """)
    launcher = box.start(script, command=["nohup", *box.command])
    box.marks("ready")
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait(box.patience) == 0


def test_ctrl_z_stops_the_ranks_too(box):
    launcher = box.start("--devices=2", box.script("mark(f'ready{rank}'); wait_for('go')"), process_group=0)
    processes = [psutil.Process(pid) for pid in (launcher.pid, *box.marks("ready0", "ready1"))]
    launcher.send_signal(signal.SIGTSTP)
    box.until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
    box.mark("go")
    launcher.send_signal(signal.SIGCONT)
    assert launcher.wait(box.patience) == 0


def test_a_reader_that_has_stopped_does_not_hold_up_a_signal(box):
    script = box.script("""
        os.write(1, b"\\n" * 60_000)  # With prefixes, far more than a pipe holds.
        mark(f"full{rank}")
        idle()
    """)
    launcher = box.start("--devices=2", script)
    box.until(lambda: list(box.folder.glob("full?")))
    launcher.terminate()
    assert launcher.wait(box.patience) == 143
