"""`LLM.chat` from end to end, and the constraints on an answer."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from npu.tests import chats, tiny
from npu.tests.chats import TEMPLATES, tool
from treadle import LLM, Sampling, UserError

QUESTION = [{"role": "user", "content": "Is it warm in Oslo?"}]
WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer", "maximum": 7})
THINK = ["<think>", "Look.", "</think>"]
RECITED = {
    "json": [*THINK, "<call>", '\n{"name": "weather", "argu', 'ments": {"days": 3, "city": "Os', 'lo"}}\n', "</call>"],
    "tagged": [
        *THINK[1:],
        "\n<call>\n<tool=weather>\n<arg=city>\nOs",
        "lo\n</arg>\n<arg=days>\n3\n</",
        "arg>\n</tool>\n</call>",
    ],
    "python": [*THINK, "<calls>", "[weather(city='O", "slo', days=", "3)]", "</calls>"],
    "fenced": [*THINK, "<call>", "use:weather{city:", "<q>", "Oslo<q>,days:3", "}</call>"],
    "channels": [
        *["<|channel|>", "analysis", "<|message|>", "Look.", "<|end|>", "<assistant><|channel|>commentary to"],
        *["=functions.weather ", "<|constrain|>", 'json<|message|>{"city":"Oslo",', '"days":3}'],
    ],
}


@pytest.mark.parametrize("form", RECITED)
def test_a_model_that_knows_a_call_by_heart(tmp_path, form):
    llm = LLM(chats.write_reciter(tmp_path, TEMPLATES[form], RECITED[form]), threads=1, next_n=2)
    for tool_choice in ("auto", "required", "weather"):
        (output,) = llm.chat([QUESTION], tools=[WEATHER], tool_choice=tool_choice)
        (call,) = output.tool_calls
        assert (call.name, call.arguments) == ("weather", {"city": "Oslo", "days": 3})
        assert (output.reasoning, output.text, output.finish_reason) == ("Look.", "", "tool_calls")
    deltas = [delta for piece in llm.stream_chat(QUESTION, tools=[WEATHER]) for delta in piece.tool_calls]
    assert len(deltas) > 1
    assert "".join(delta.arguments for delta in deltas) == call.arguments_json


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def llm(folder):
    file = folder / "other.jinja"
    file.write_bytes(("\ufeff{# Saved on Windows. #}\r\n" + TEMPLATES["json"]).encode())
    return LLM(folder, threads=1, chat_template=file)


def closing(llm):
    """Keeps a random model's strings and numbers short."""
    return dict.fromkeys(llm.encode('",]}'), 4)


def test_tools_change_no_answer_that_calls_none(llm):
    prompt = llm.encode(f"<tools>{json.dumps([WEATHER])}<eos><user>{QUESTION[0]['content']}<eos><assistant>")
    sampling = Sampling(max_new_tokens=20, temperature=1, seed=1, logit_bias=dict.fromkeys(llm.encode("abcd"), 20))
    assert llm.chat([QUESTION], sampling, tools=[WEATHER]) == llm.generate([prompt], sampling)


def test_the_next_turn_computes_only_what_is_new(llm):
    sampling = Sampling(max_new_tokens=400, temperature=1, seed=0, logit_bias=closing(llm))
    (first,) = llm.chat([QUESTION], sampling, tools=[WEATHER], tool_choice="weather")
    (call,) = first.tool_calls
    asked = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments_json}}
    turns = [{"role": "assistant", "tool_calls": [asked]}, {"role": "tool", "tool_call_id": call.id, "content": "No."}]
    (second,) = llm.chat([QUESTION + turns], Sampling(max_new_tokens=1), tools=[WEATHER])
    assert second.cached_tokens > first.prompt_tokens - 16


@pytest.mark.parametrize(
    "constraint",
    [
        {"choice": ["no", "none", "né"]},
        {"regex": "n(o|one|é)"},
        {"grammar": 'start: "n" END\nEND: "o" | "one" | "é"'},
        {"grammar": '\ufeffroot ::= "n" end\r\nend ::= "o" | "one" | "é"\r\n'},
    ],
)
def test_each_kind_of_constraint(llm, constraint):
    samplings = [Sampling(temperature=50, seed=seed, **constraint) for seed in range(24)]
    assert {output.text for output in llm.generate(["a"] * 24, samplings)} == {"no", "none", "né"}
    replies = llm.chat([QUESTION] * 4, samplings[:4], reasoning_effort="none")
    assert {output.text for output in replies} <= {"no", "none", "né"}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"grammar": "start: missing"}, "the grammar cannot be enforced"),
        ({"grammar": "nonsense"}, "the grammar is not valid"),
        ({"choice": ["a" * 70_000]}, "the limit is 65536"),
        ({"choice": [1]}, "each choice must be text"),
        ({"choice": "a", "regex": "a"}, "give regex or choice, not both"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "minItems": 2}}, "uniqueItems cannot go with"),
    ],
)
def test_a_bad_constraint(llm, constraint, message):
    with pytest.raises(UserError, match=message):
        llm.generate("a", Sampling(**constraint))


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    age: int = pydantic.Field(0, ge=0, le=30)


class Everything(pydantic.BaseModel):
    colours: set[Colour] = pydantic.Field(min_length=1)
    path: Path
    data: bytes
    day: datetime.date
    key: pydantic.UUID4
    other_key: uuid.UUID | None
    price: Decimal = pydantic.Field(gt=0)
    change: Decimal | None
    share: Fraction
    pair: tuple[int, bool]
    counts: dict[Colour, int]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize("as_tool", [False, True])
def test_pydantic_accepts_what_its_schema_gives(llm, as_tool):
    schema, bias = Everything.model_json_schema(), closing(llm)
    held = {} if as_tool else {"json_schema": schema, "strict": True}
    tools = {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "f"} if as_tool else {}
    samplings = [Sampling(max_new_tokens=900, temperature=1, seed=seed, logit_bias=bias, **held) for seed in range(8)]
    for output in llm.chat([QUESTION] * 8, samplings, reasoning_effort="none", **tools):
        assert output.finish_reason != "length", output.cut_call
        text = output.tool_calls[0].arguments_json if as_tool else output.text
        made = Everything.model_validate_json(text, extra="forbid")
        assert len(json.loads(text)["colours"]) == len(made.colours)


def test_only_strict_closes_an_object(llm):
    bias = dict.fromkeys(llm.encode('"'), 20) | dict.fromkeys(llm.encode("}"), -20)
    held = {"json_schema": {"type": "object", "properties": {}}, "logit_bias": bias, "max_new_tokens": 3}
    outputs = llm.generate(["a", "a"], [Sampling(strict=strict, **held) for strict in (False, True)])
    assert [output.text for output in outputs] == ['{""', "{}"]


BASE, MORE = ({"properties": {key: {"const": 1}}, "required": [key]} for key in "ab")


@pytest.mark.parametrize("schema", [{"allOf": [{"$ref": "#/$defs/alias"}, MORE]}, {"$ref": "#/$defs/base", **MORE}])
def test_strict_leaves_room_in_a_definition_that_is_extended(llm, schema):
    schema = {"$defs": {"base": BASE, "alias": {"$ref": "#/$defs/base"}}, "type": "object"} | schema
    (output,) = llm.generate("a", Sampling(json_schema=schema, strict=True, logit_bias={llm.encode("}")[-1]: 50}))
    assert json.loads(output.text) == {"a": 1, "b": 1}


def test_only_a_strict_union_that_may_be_a_decimal_loses_its_strings(llm):
    held = {"logit_bias": dict.fromkeys(llm.encode('"'), 20), "max_new_tokens": 1}
    asked = [(Decimal, True), (Decimal, False), (str | float, True)]
    samplings = [Sampling(json_schema=pydantic.TypeAdapter(kind).json_schema(), strict=s, **held) for kind, s in asked]
    assert [output.text == '"' for output in llm.generate(["a"] * 3, samplings)] == [False, True, True]


def test_special_tokens_can_be_kept(tmp_path):
    llm = LLM(chats.write_reciter(tmp_path, tiny.CHAT_TEMPLATE, ["so", "<pad>", "on"]), threads=1)
    samplings = [Sampling(), Sampling(skip_special_tokens=False)]
    for outputs in (llm.generate(["a", "a"], samplings), llm.chat([QUESTION] * 2, samplings)):
        assert [output.text for output in outputs] == ["soon", "so<pad>on"]


def test_sampling_defaults_come_from_the_checkpoint_only_when_asked(folder, llm):
    stated = {"do_sample": True, "top_k": 1, "repetition_penalty": 3, "max_new_tokens": 30}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    expected = llm.generate("a", Sampling(repetition_penalty=3, max_new_tokens=30))
    assert expected != llm.generate("a", Sampling(max_new_tokens=30))
    assert LLM(folder, threads=1, generation_config=True).generate("a") == expected
    assert LLM(folder, threads=1).generate("a") == llm.generate("a", Sampling())
    recipe = LLM(folder, threads=1, generation_config=True, set=["data_config.max_new_tokens=256"])
    assert recipe._runtime.sampling.max_new_tokens == 256  # The recipe wins, even with the usual default.
    (folder / "generation_config.json").write_text('{"top_p": 2}')
    with pytest.raises(UserError, match=r"generation_config\.json: top_p must be at most 1"):
        LLM(folder, generation_config=True)


def test_a_bad_template_file_is_refused_at_once(folder):
    with pytest.raises(UserError, match=r"missing\.jinja"):
        LLM(folder, chat_template=folder / "missing.jinja")
