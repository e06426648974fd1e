"""`treadle chat`, from a pipe and at a real terminal."""

import contextlib
import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import chat

SHORT = Sampling(max_new_tokens=9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_k": 20}))
    return folder


@pytest.fixture
def talk(folder, monkeypatch, capsys):
    def talk(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        chat.run([f"--model={folder}", "--threads=1", *flags])
        return capsys.readouterr().out

    return talk


def test_commands_are_obeyed_and_never_sent(folder, talk, caplog):
    llm = LLM(folder, threads=1)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "/help\n  two"}]
    (expected,) = llm.generate([llm.chat_prompt(messages)], SHORT)
    out = talk('/HELP\r\n/system Be brief.\n/set max-new-tokens 9\n"""/help\r\n  two\n"""\n/bye\nhello\n')
    assert (out.startswith("/clear "), out.partition("earlier lines.\n")[2]) == (True, expected.text + "\n")
    assert "cut at 9 tokens by --max-new-tokens" in caplog.text
    with pytest.raises(UserError, match="line 2: --top_p must be"):
        talk("\n/set top_p 2\n")


def test_each_piped_line_that_is_no_command_gets_its_answer(talk):
    assert talk("/no_think Why?\n/clear the table\n/exit codes\n/tmp\n/Exit\nlate\n", "--regex=Yes") == "Yes\n" * 4


def test_an_answer_may_fill_the_context_and_then_says_so(talk, caplog):
    talk("/etc/hosts\n", "--ignore-eos")
    assert f"cut at {512 - len('<user>/etc/hosts$<assistant>')} tokens since the context is full" in caplog.text


def test_the_checkpoints_defaults_lie_under_the_flags(talk):
    assert "temperature: 0.0\n" in talk("/show\n")
    assert "temperature: 0.6\ntop_k: 5\n" in talk("/show\n", "--generation-config", "--top-k=5")


@contextlib.contextmanager
def terminal(folder, state, *flags):
    """Yields the process, and a function that types keys and then reads up to some text."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_STATE_HOME": str(state), "TERM": "xterm"}
    argv = [sys.executable, "-m", "treadle.cli.main", "chat", f"--model={folder}", "--threads=1", *flags]

    def press(keys, expected):
        os.write(ours, keys.encode())
        seen = b""
        while expected.encode() not in seen:
            assert select.select([ours], [], [], 240)[0], seen
            seen += os.read(ours, 1)
        return seen.decode(errors="replace")

    with subprocess.Popen(argv, env=environment, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            yield process, press
        finally:
            process.kill()
            os.close(ours)


def test_at_a_terminal_lines_are_edited_and_kept_and_ctrl_c_loses_nothing(folder, tmp_path):
    (history := tmp_path / "treadle/chat_history").parent.mkdir()
    history.write_text("yesterday\n")
    with terminal(folder, tmp_path, "--regex=Yes") as (process, press):
        press("", "> ")
        press("\x1b[A\x01not \r", "Yes")  # Up, and to the start of the line.
        press("", "> ")
        press("half a line", "half a line")
        while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:  # Only then does readline see a signal.
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        press("", "Ctrl-D")
        press("", "> ")
        press("/halp\r", "/halp is not a command")
        press("", "> ")
        shown = press("/show\r", "of 512 tokens")
        assert f"context: {len('<user>not yesterday$<assistant>Yes$<assistant>')} of" in shown
        press("", "> ")
        press("\x04", "")
        assert process.wait(240) == 0
    assert history.read_text() == "yesterday\nnot yesterday\n/halp\n/show\n"
