from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from absl import flags as absl_flags

from treadle_common import flags
from treadle_common.errors import UserError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_tokens: int = flag("Most tokens.", default=8, minimum=1)


@dataclass(frozen=True, kw_only=True)
class Options:
    limits: Limits
    prompt: tuple[str, ...] = flag("Text.", default=())
    chat: bool = flag("Use the template.", default=False)
    quant: Literal["none", "int8"] = flag("Format.", default="none")
    top_p: float = flag("Mass.", default=1.0)
    log_dir: Path | None = flag("Folder.", default=None, short="l")


def parse(*argv):
    return flags.parse(Options, argv)[0]


@pytest.mark.parametrize("argv", [["--max-tokens", "3"], ["--max_tokens=3"], ["--max-tokens=9", "--max_tokens", "3"]])
def test_both_spellings_reach_a_nested_dataclass(argv):
    assert parse(*argv) == Options(limits=Limits(max_tokens=3))


def test_each_type():
    options = parse("--chat", "--quant", "INT8", "--top-p=.5", "-l", "a-b", "--prompt", "x", "--prompt=y=z")
    assert options == Options(
        limits=Limits(), chat=True, quant="int8", top_p=0.5, log_dir=Path("a-b"), prompt=("x", "y=z")
    )


@pytest.mark.parametrize("off", ["--nochat", "--no-chat", "--chat=false"])
def test_a_switch_turns_off(off):
    assert not parse("--chat", off).chat


@pytest.mark.parametrize("value", ["--flagfile=/missing", "--help", "--max-tokens", "--", "", "a,b"])
def test_a_value_is_never_read_as_a_flag(value):
    assert parse("--prompt", value).prompt == (value,)


def test_arguments_after_the_first_positional_are_untouched():
    options, rest = flags.parse(Options, ["--chat", "a.py", "--help", "--", "--x-y"], stop_at_positional=True)
    assert (options.chat, rest) == (True, ["a.py", "--help", "--", "--x-y"])


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens=3\n--prompt=it's a b\n",
        "\ufeff# saved on Windows\r\n\r\n--max_tokens=3 \r\n--prompt=it's a b",
        '--max-tokens 3\n  --prompt "it\'s a b"\n',
        "--max-tokens = 3\n--prompt\nit's a b\n",
    ],
)
def test_flagfiles_as_people_save_them(tmp_path, text):
    (tmp_path / "f").write_bytes(text.encode())
    options = parse("--max-tokens=1", "--flagfile", str(tmp_path / "f"), "--prompt=c")
    assert (options.limits.max_tokens, options.prompt) == (3, ("it's a b", "c"))


def test_a_flagfile_that_includes_itself(tmp_path):
    (tmp_path / "f").write_text(f"--flagfile={tmp_path}/f")
    with pytest.raises(UserError, match="include itself"):
        parse(f"--flagfile={tmp_path}/f")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--max-token=3"], "did you mean --max-tokens"),
        (["--max-tokens=0"], "--max-tokens must be a positive integer, not '0'"),
        (["--top-p=high"], "--top-p must be a number, not 'high'"),
        (["--quant=int3"], "one of none, int8"),
        (["--chat=maybe"], "true or false"),
        (["--no-prompt"], "unknown flag --no-prompt"),
        (["--prompt"], "--prompt needs a value"),
        (["--flagfile=/missing"], "cannot read /missing"),
    ],
)
def test_mistakes_are_named(argv, message):
    with pytest.raises(UserError, match=message):
        parse(*argv)


def test_nothing_is_registered_globally():
    parse("--chat")
    assert "chat" not in absl_flags.FLAGS


@dataclass(frozen=True, kw_only=True)
class Choices:
    heat: float = flags.flag("", default=1.0)
    ids: Sequence[int] = flags.flag("", default=())
    table: Mapping[str, int] | None = flags.flag("", default=None)


@dataclass(frozen=True, kw_only=True)
class Partial:
    choices: flags.Given[Choices]


def test_only_the_flags_that_were_given_and_json_objects():
    parsed, _ = flags.parse(Partial, ["--ids=3", "--ids=4", '--table={"a": 1}'])
    assert parsed.choices == {"ids": (3, 4), "table": {"a": 1}}
    assert "--table JSON" in flags.describe(Partial)
    for text, message in (("{", "--table is not valid JSON"), ("[]", "--table must be a JSON object")):
        with pytest.raises(UserError, match=message):
            flags.parse(Partial, [f"--table={text}"])
