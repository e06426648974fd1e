"""What the schemas do not say about an operator, from special_cases.yaml."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from torchgen.model import NativeFunction

OutForm = Literal["always", "contiguous", "never"]


@functools.cache
def _table() -> Any:
    # The base loader keeps every value as the text that was typed.
    text = Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8")
    return yaml.load(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))


def _lists(names: Sequence[str], function: NativeFunction) -> bool:
    return (
        function.root_name in names or f"{function.root_name}.{function.func.name.overload_name or 'default'}" in names
    )


def reason_left_out(function: NativeFunction) -> str | None:
    return next((rule["reason"] for rule in _table()["left_out"] if _lists(rule["ops"], function)), None)


def covered(function: NativeFunction) -> tuple[OutForm, str] | None:
    """For an operator that is covered by name: when its out form is called, and why not always."""
    rules = (rule for rule in _table()["covered"] if _lists(rule["ops"], function))
    return next(((rule["out_form"], rule.get("reason", "")) for rule in rules), None)


def test_inputs(function: NativeFunction) -> dict[str, str]:
    """TorchScript expressions by argument name or type. A later rule wins."""
    rules = (rule for rule in _table()["inputs"] if _lists(rule["ops"], function))
    return {key: value for rule in rules for key, value in rule.items() if key != "ops"}
