import os
import signal
import subprocess
import sys

import pytest

from treadle_common import __version__

STOPS = {signal.SIGINT: 130, signal.SIGTERM: -signal.SIGTERM, signal.SIGHUP: -signal.SIGHUP}
PROGRAM = '''
import os, signal, sys, time
from dataclasses import dataclass
from treadle_common import command
from treadle_common.flags import flag

@dataclass(frozen=True)
class Options:
    """Does one thing."""
    what_to_do: str = flag("The thing.")

def body(argv):
    action = command.parse(Options, argv[argv[:1] == ["subcommand"] :], "demo [flags]").what_to_do
    print(os.getcwd(), flush=True)
    while action == "loop":
        print("line", flush=True)
        time.sleep(0.01)
    if action == "read":
        print(repr(sys.stdin.read()))
        print("a log line", file=sys.stderr)
        os.system("cat")
    elif action not in ("nothing", "--version"):
        try:
            exec(action)
            print("went on")
        finally:
            print("cleaned up", flush=True)

command.run("demo", body)
'''


def start(*argv, stdout=subprocess.PIPE, shell="", **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    words = ["sh", "-c", f'exec "$@" {shell}', "sh", sys.executable, "-c", PROGRAM, *argv]
    return subprocess.Popen(
        words, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment, preexec_fn=heed_signals
    )


def heed_signals():
    for number in STOPS:
        signal.signal(number, signal.SIG_DFL)


def finish(process):
    """The lines after the first, stderr and the exit code."""
    out, err = process.communicate()
    return out.splitlines()[1:], err, process.returncode


def test_help_shows_this_commands_flags():
    process = start("--help")
    out, _ = process.communicate()
    assert process.returncode == 0
    assert out.startswith("usage: demo [flags]\n\nDoes one thing.\n\n  --what-to-do TEXT\n      The thing. Required.")


@pytest.mark.parametrize("argv", [["--version"], ["subcommand", "--version"]])
def test_version_needs_no_required_flag(argv):
    process = start(*argv)
    assert (process.communicate(), process.returncode) == ((f"demo {__version__}\n", ""), 0)


def test_version_as_a_value_stays_a_value():
    assert start("--what-to-do", "--version").communicate()[0] == f"{os.getcwd()}\n"


def test_a_mistake_is_one_line_and_exit_code_2():
    process = start()
    assert process.communicate() == ("", "demo: error: --what-to-do is required; see --help\n")
    assert process.returncode == 2


def test_under_bazel_run_the_folder_is_the_users(tmp_path):
    process = start("--what-to-do=nothing", BUILD_WORKING_DIRECTORY=str(tmp_path))
    assert process.communicate()[0] == f"{tmp_path.resolve()}\n"


def test_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        process = start("--what-to-do=nothing", stdout=full)
    assert (process.communicate()[1], process.returncode) == ("demo: error: No space left on device\n", 1)


def test_ctrl_c_ends_quietly():
    process = start("--what-to-do=loop")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 130)


def test_a_closed_pipe_ends_quietly():
    with start("--what-to-do=loop") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.parametrize(("number", "code"), STOPS.items())
@pytest.mark.parametrize(
    "module",
    [
        "def work(): {stop}",
        "try: {stop}\nexcept BaseException: pass",
        "try: {stop}\nexcept BaseException: raise ImportError",
        "class Dropped:\n def __del__(self): {stop}\nwork = Dropped",
    ],
    ids=["at work", "swallowed by an import", "disguised by an import", "in a finaliser"],
)
def test_a_signal_cleans_up_and_ends_the_command(tmp_path, module, number, code):
    (tmp_path / "library.py").write_text("import signal\n" + module.format(stop=f"signal.raise_signal({number})"))
    process = start("--what-to-do", f"sys.path.append('{tmp_path}'); import library; library.work()")
    assert finish(process) == (["cleaned up"], "", code)


def test_a_second_ctrl_c_ends_an_import_that_hangs(tmp_path):
    (tmp_path / "library.py").write_text("import signal\nwhile True: signal.raise_signal(signal.SIGINT)")
    assert finish(start("--what-to-do", f"sys.path.append('{tmp_path}'); import library")) == ([], "", 130)


def test_a_second_sigterm_lets_the_clean_up_finish():
    process = start("--what-to-do", "try: signal.raise_signal(15)\nfinally: signal.raise_signal(15); print('whole')")
    assert finish(process) == (["whole", "cleaned up"], "", -signal.SIGTERM)


def test_nohup_is_respected():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    words = ["nohup", sys.executable, "-c", PROGRAM, "--what-to-do=signal.raise_signal(signal.SIGHUP)"]
    assert "went on" in subprocess.check_output(words, stdin=subprocess.DEVNULL, text=True, env=environment)


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ("<&-", (["''"], "a log line\n", 0)),
        ("<&- 2>&-", (["''"], "", 0)),
        (">&-", ([], "demo: error: stdout is closed; to discard the output, send it to /dev/null\n", 1)),
        ("<&- >&- 2>&-", ([], "", 1)),
    ],
)
def test_closed_streams(shell, expected):
    assert finish(start("--what-to-do=read", shell=shell)) == expected


@pytest.mark.parametrize("shell", ["2>&-", "2>/dev/full"])
def test_a_mistake_that_cannot_be_told_keeps_its_code_and_stays_off_stdout(shell):
    process = start(shell=shell)
    assert (process.communicate(), process.returncode) == (("", ""), 2)
