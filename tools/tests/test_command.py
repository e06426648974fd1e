import os
import signal
import subprocess
import sys

import pytest

from treadle_common import __version__

PROGRAM = '''
import os, time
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

command.run("demo", body)
'''


def start(*argv, stdout=subprocess.PIPE, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *argv], stdout=stdout, stderr=pipe, text=True, env=environment
    )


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
