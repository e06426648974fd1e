"""What a template renders must read back the same, and what the grammar allows must fit the schema.

TREADLE_CHAT_TEMPLATES may name a folder of real templates, such as llama.cpp's models/templates.
"""

import json
import os
import types
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import tokenizers

from npu.tests import chats, tiny
from npu.tests.chats import TEMPLATES, tool
from treadle import Sampling, UserError
from treadle.runtime.prompts import Prompts
from treadle.runtime.requests import Decoding, Generation
from treadle.text.conversation import Conversation
from treadle.text.replies.inference import shared_start
from treadle.text.replies.probing import effort_variables
from treadle.text.replies.syntax import TAG, Part
from treadle.text.tokenizer import load_tokenizer

END = tiny.CONFIG["eos_token_id"]
TEXT, COUNT = {"type": "string", "description": "Text."}, {"type": "integer", "description": "A count."}
QUESTION = {"role": "user", "content": "What now?"}
TOOLS = [
    tool(
        "edit",
        ["path"],
        path=TEXT,
        text=TEXT,
        digits=TEXT,
        line=COUNT,
        force={"type": "boolean", "description": "A switch."},
        sizes={"type": "array", "items": {"type": "number"}, "description": "A list."},
        place={"type": "object", "properties": {"city": TEXT, "floor": COUNT}, "description": "An object."},
    ),
    tool("edit_all"),
]
ARGUMENTS = {
    "line": -3,
    "path": "a/é 語.py",
    "text": "  if a < b:\n    c = {1: [2]}, (3)\n",
    "digits": "42",
    "force": True,
    "sizes": [1.5, 2],
    "place": {"floor": 0, "city": "Oslo"},
}
CALLS = [("edit", ARGUMENTS), ("edit_all", {})]


def prompts_of(folder, template, added=(), **settings):
    return read_prompts(chats.write_chat(folder, template, added, **settings))


def read_prompts(folder):
    tokenizer = load_tokenizer(folder, None)
    spec = types.SimpleNamespace(vocabulary=tiny.VOCABULARY)
    return Prompts(types.SimpleNamespace(tokenizer=lambda: tokenizer, folder=folder, spec=spec, vocab_file=None), 10**5)


def run(prompts, conversation, logits_at, **sampling):
    """A real request, which is given logits in place of a model's. Checks that its pieces join to its output."""
    turn, pieces = prompts.turn(conversation), []
    request = Generation(0, turn.token_ids, Decoding(Sampling(**{"max_new_tokens": 900} | sampling), prompts, turn))
    request.emit = pieces.append
    while not request.done:
        request.receive(logits_at(len(pieces)))
        request.wanted += 1
    output, deltas = pieces[-1].output, [delta for piece in pieces for delta in piece.tool_calls]
    assert "".join(piece.text for piece in pieces) == output.text
    assert "".join(piece.reasoning for piece in pieces) == (output.reasoning or "")
    for index, call in enumerate(output.tool_calls):
        own = [delta for delta in deltas if delta.index == index]
        assert [(delta.id, delta.name) for delta in own] == [(call.id, call.name)] + [(None, None)] * (len(own) - 1)
        assert "".join(delta.arguments for delta in own) == call.arguments_json
    return output, pieces


def recite(prompts, conversation, text, **sampling):
    """The model wants to say `text`. Where that is refused, it wants to end."""
    ids = prompts.tokenizer.encode(text)

    def logits_at(step):
        logits = np.zeros(tiny.VOCABULARY, np.float32)
        logits[END], logits[ids[step : step + 1]] = 1, 2
        return logits

    return run(prompts, conversation, logits_at, **{"max_new_tokens": len(ids) + 50} | sampling)


def rendered(prompts, conversation, calls, **fields):
    """The template's own text for a reply, from where its prompt ends."""
    chat = prompts._chat_format(True)

    def after_question(**reply):
        whole = Conversation([*conversation.messages, {"role": "assistant", **reply}], TOOLS)
        return chat._render(whole, whole.messages, False, effort_variables("high")).partition(QUESTION["content"])[2]

    prompt, form = chat.render(conversation)
    text = after_question(tool_calls=[{"function": {"name": n, "arguments": a}} for n, a in calls], **fields)
    text, close = (
        text[len(shared_start(prompt.partition(QUESTION["content"])[2], text)) :],
        form.framing.reasoning_close,
    )
    # What ends a turn is the end token of the template's own model, and here it is only text.
    if calls and (end := TAG.findall(after_question(content="Yes.").partition("Yes.")[2].partition("<eos>")[0])):
        text = text.rstrip().removesuffix(end[-1])
    return close + text if form.first is Part.REASONING and close not in text else text


def read_back(prompts, tool_choice="auto"):
    conversation = Conversation([QUESTION], TOOLS, tool_choice, reasoning_effort="high")
    calls = CALLS[: 1 if prompts.turn(conversation).form.syntaxes[0].separator is None else 2]
    text = rendered(prompts, conversation, calls, reasoning_content="Let me see.")
    output, pieces = recite(prompts, conversation, text)
    assert [(call.name, call.arguments) for call in output.tool_calls] == calls
    assert (output.text, output.finish_reason) == ("", "tool_calls")
    assert output.reasoning == ("Let me see." if "Let me see." in text else None)
    return pieces


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("form", TEMPLATES)
def test_rendered_calls_read_back_as_they_come(tmp_path, form, tool_choice):
    pieces = read_back(prompts_of(tmp_path, TEMPLATES[form]), tool_choice)
    assert max(len(delta.arguments) for piece in pieces for delta in piece.tool_calls) < 20


@pytest.mark.parametrize("form", TEMPLATES)
def test_reasoning_is_parted_from_text_and_a_schema_holds_only_the_text(tmp_path, form):
    prompts, conversation = prompts_of(tmp_path, TEMPLATES[form]), Conversation([QUESTION])
    text = rendered(prompts, conversation, [], reasoning_content="a < b\n\nso c", content='{"a": 1} <b>')
    output, _ = recite(prompts, conversation, text)
    assert (output.reasoning, output.text) == ("a < b\n\nso c", '{"a": 1} <b>')
    output, _ = recite(prompts, conversation, text, json_schema={"type": "object"})
    assert (output.reasoning, output.text) == ("a < b\n\nso c", '{"a": 1}')


EITHER_KEY = [{"required": ["a"]}, {"required": ["b"]}]
AWKWARD = [
    tool("f", ["mode"], mode={"enum": ["a", "ab", "it's", 1, None]}, m={"type": ["string", "null"]}, any={}),
    tool(
        "f.g", ["n", "code"], n={"type": "integer", "minimum": 5, "maximum": 9}, code={"pattern": "^[a-c]{2}$"} | TEXT
    ),
    tool("h", ["day", "few"], day=TEXT | {"format": "date"}, few=TEXT | {"minLength": 2, "maxLength": 3}),
    tool("sets", ["s"], s={"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True, "maxItems": 4}),
    tool("either", ["e"], e={"anyOf": [TEXT, {"type": "array", "items": COUNT, "minItems": 2}, {"type": "boolean"}]}),
    tool("tree", ["size"], size={"type": "number", "maximum": 1}, kids={"type": "array", "items": {"$ref": "#"}}),
    {"type": "function", "function": {"name": "free", "parameters": {"additionalProperties": COUNT}}},
    {"type": "function", "function": {"name": "bare"}},
    {"function": {"name": "one", "parameters": {"properties": {"a": COUNT, "b": COUNT}, "anyOf": EITHER_KEY}}},
]
TAGS = ["</arg>", "</is>", "<q>", "</think>", "<|end|><assistant>", "<next>", "</call>", '"}', '",', "\n</arg>\n<"]


@pytest.mark.parametrize("rounds", [1, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", TEMPLATES)
def test_whatever_a_model_wants_its_calls_fit_their_schemas(tmp_path, form, rounds):
    prompts, random = prompts_of(tmp_path, TEMPLATES[form], TAGS), np.random.default_rng(0)
    closers = np.zeros(tiny.VOCABULARY, np.float32)
    closers[[END, *prompts.tokenizer.encode("".join(TAGS) + "\"'}]),")]] = 3
    schemas = {each["function"]["name"]: each["function"].get("parameters", {"maxProperties": 0}) for each in AWKWARD}
    called = set()
    for choice in [*schemas, "required", "auto"] * rounds:
        conversation = Conversation([QUESTION], AWKWARD, choice, reasoning_effort=random.choice(["none", "low"]))
        output, _ = run(prompts, conversation, lambda _: closers, temperature=1, seed=int(random.integers(10**9)))
        assert choice == "auto" or output.finish_reason in ("tool_calls", "length")
        for call in output.tool_calls:
            assert choice in ("auto", "required") or (call.name, len(output.tool_calls)) == (choice, 1)
            jsonschema.validate(call.arguments, schemas[call.name])
            called.add(call.name)
    assert len(called) >= (len(schemas) if rounds > 1 else 5)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", '<call>{"name":"edit","arguments":{"path":"\\u00e9"}}</call>'),
        ("json", '<call>\n{\n  "name": "edit",\n  "arguments": {\n    "path": "é"\n  }\n}\n</call>'),
        ("python", '<calls>[edit(path="é")]</calls>'),
        ("bare_json", '{"type": "function", "name": "edit", "input": {"path": "é"}}'),
        ("channels", '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"path":"é"}'),
    ],
)
def test_a_model_may_lay_a_call_out_in_its_own_way(tmp_path, form, text):
    output, _ = recite(prompts_of(tmp_path, TEMPLATES[form]), Conversation([QUESTION], TOOLS), text)
    assert (output.text, [call.arguments for call in output.tool_calls]) == ("", [{"path": "é"}])


CALL = '<call>\n{"name": "edit", "arguments": {"path": "a.b"}}\n</call>'


@pytest.mark.parametrize(
    ("asked", "sampling", "text", "expected"),
    [
        ({}, {}, f"I will.\n{CALL}", ("I will.", 1, "tool_calls")),
        ({}, {}, " a <cal> <think> b \n", (" a <cal> <think> b \n", 0, "stop")),
        ({}, {}, f"<think>{CALL}</think>no", ("no", 0, "stop")),
        ({}, {"stop": "."}, CALL, ("", 1, "tool_calls")),
        ({}, {"stop": "."}, f"I will. {CALL}", ("I will", 0, "stop")),
        ({}, {"regex": "yes"}, CALL, ("", 1, "tool_calls")),
        ({}, {"regex": " yes"}, "<think>a</think>\n\n yes", (" yes", 0, "stop")),
        ({"parallel_tool_calls": False}, {}, CALL * 2, ("", 1, "tool_calls")),
        ({"tool_choice": "none"}, {}, f"No{CALL}", ("No", 0, "stop")),
    ],
)
def test_text_beside_calls(tmp_path, asked, sampling, text, expected):
    prompts = prompts_of(tmp_path, TEMPLATES["json"], ["<call>", "</call>"])
    output, _ = recite(prompts, Conversation([QUESTION], TOOLS, **asked), text, **sampling)
    assert (output.text, len(output.tool_calls), output.finish_reason) == expected


def test_a_tokenizer_that_adds_a_first_space_can_be_forced(tmp_path):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<eos>", "▁"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.save(
        str(chats.write_chat(tmp_path, TEMPLATES["json"], tokenizer_class="LlamaTokenizer") / "tokenizer.json")
    )
    prompts, logits = read_prompts(tmp_path), np.zeros(tiny.VOCABULARY, np.float32)
    logits[list(b'"}')] = 1
    assert prompts.tokenizer.encode("a", add_special_tokens=False) == [257, ord("a")]
    output, _ = run(prompts, Conversation([QUESTION], TOOLS, "edit_all", reasoning_effort="none"), lambda _: logits)
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("edit_all", {})]


def test_a_call_that_is_cut_short_is_no_call(tmp_path):
    prompts = prompts_of(tmp_path, TEMPLATES["json"])
    output, _ = recite(prompts, Conversation([QUESTION], TOOLS), CALL, max_new_tokens=CALL.index(".b"))
    assert (output.tool_calls, output.finish_reason, output.text) == ([], "length", "")
    assert (output.cut_call.name, output.cut_call.arguments) == ("edit", '{"path": "a')


def test_special_tokens_are_left_out_unless_asked_for(tmp_path):
    prompts, conversation = prompts_of(tmp_path, TEMPLATES["json"], ["<pad>"]), Conversation([QUESTION], TOOLS)
    texts = [recite(prompts, conversation, "a<pad>b", skip_special_tokens=skip)[0].text for skip in (True, False)]
    assert texts == ["ab", "a<pad>b"]


PLAIN = "{{ tools | tojson }}" + tiny.CHAT_TEMPLATE
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {"open": "<do>", "close": "</do>", "content": "json", "transform": {"function": "{content}"}},
            '<do>{"name": "edit", "arguments": {"path": "a", "line": 2}}</do>',
        ),
        (
            {"open_pattern": r"\s*<do>\s*<f=(?P<name>[^>]+)>", "close": "</do>", "content": "xml-inline"}
            | {"content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"}, "transform": NAMED},
            "<do>\n<f=edit>\n<p=path>\na\n</p>\n<p=line>2</p></do>",
        ),
        (
            {"open_pattern": r"<\|do>(?P<name>\w+)", "close": "<do|>", "content": "json", "transform": NAMED}
            | {"content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}},
            "<|do>edit{path:<q>a<q>,line:2}<do|>",
        ),
        ({"open": "<do>", "close": "</do>", "content": "python-call-list"}, "<do>[edit(path='a', line=2)]</do>"),
    ],
)
def test_a_response_template_gives_the_syntax(tmp_path, field, text):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": field, "content": {}}
    prompts = prompts_of(tmp_path, PLAIN, response_template={"start_anchor": "<assistant>", "fields": fields})
    output, _ = recite(prompts, Conversation([QUESTION], TOOLS), f"<hm>So.</hm>Now.{text}")
    assert (output.reasoning, output.text) == ("So.", "Now.")
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("edit", {"path": "a", "line": 2})]


@pytest.mark.parametrize("stated", [[], {"fields": {"tool_calls": {"open_pattern": "a|b", "content": "json"}}}])
def test_a_response_template_of_another_form_is_named(tmp_path, caplog, stated):
    read_back(prompts_of(tmp_path, TEMPLATES["json"], response_template=stated))
    assert "response_template is not used" in caplog.text


def prompt_text(prompts, *messages, **asked):
    return prompts.tokenizer.decode(prompts.chat(Conversation(messages, **asked)), keep_special=True)


HISTORY = [
    QUESTION,
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "edit", "arguments": '{"path": "a"}'}}]},
    {"role": "tool", "tool_call_id": "c", "content": "Done."},
]


def test_a_template_that_only_describes_calls_gets_past_ones_as_text(tmp_path):
    prompts = prompts_of(tmp_path, "Answer with <|tool_call|> and a list." + PLAIN)
    call = '<|tool_call|>[{"name": "edit", "arguments": {"path": "a"}}]'
    assert f"<assistant>{call}<eos><tool>Done." in prompt_text(prompts, *HISTORY, tools=TOOLS)
    assert recite(prompts, Conversation([QUESTION], TOOLS), call)[0].tool_calls[0].arguments == {"path": "a"}


def test_no_empty_message_is_put_before_a_call(tmp_path):
    eager = TEMPLATES["json"].replace("{% if m.content %}", "{% if m.content is string %}<say>")
    prompts = prompts_of(tmp_path, eager)
    assert "<assistant><call>" in prompt_text(prompts, *HISTORY, tools=TOOLS)
    assert "<assistant><say>So.<call>" in prompt_text(prompts, QUESTION, HISTORY[1] | {"content": "So."}, tools=TOOLS)


def test_tools_that_a_template_leaves_out_go_into_the_system_message(tmp_path):
    text = prompt_text(prompts_of(tmp_path, TEMPLATES["json"].replace("if tools", "if 0")), QUESTION, tools=TOOLS)
    assert text.startswith("<system>")
    assert json.dumps(TOOLS[0]["function"]) in text


def test_the_template_for_tools_is_chosen_by_name(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TEMPLATES["json"]}]
    assert prompt_text(prompts := prompts_of(tmp_path, named), QUESTION) == "plain"
    assert prompt_text(prompts, QUESTION, tools=TOOLS).startswith("<tools>")


def test_a_late_system_message_is_never_lost(tmp_path):
    prompts = prompts_of(tmp_path, tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    assert "<user>Be brief." in prompt_text(prompts, QUESTION, {"role": "system", "content": "Be brief."})


def test_what_the_request_asks_of_the_template(tmp_path):
    prompts = prompts_of(tmp_path, "{{ mood }}{{ reasoning_effort }}" + TEMPLATES["tagged"])
    assert (
        prompt_text(prompts, QUESTION, chat_template_kwargs={"mood": "Glad"}, reasoning_effort="low")[:7] == "Gladlow"
    )
    for asked in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert prompt_text(prompts, QUESTION, **asked).endswith("<think>\n\n</think>\n\n")
        assert recite(prompts, Conversation([QUESTION], **asked), "Yes.")[0].text == "Yes."


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [({"content": "It is"}, " so.", (None, " so.")), ({"reasoning_content": "It is"}, " so.</think>A", (" so.", "A"))],
)
def test_the_final_message_is_continued(tmp_path, begun, text, expected):
    prompts, messages = prompts_of(tmp_path, TEMPLATES["json"]), [QUESTION, {"role": "assistant", **begun}]
    assert prompt_text(prompts, *messages, continue_final_message=True).endswith("It is")
    output, _ = recite(prompts, Conversation(messages, continue_final_message=True), text)
    assert (output.reasoning, output.text) == expected


@pytest.mark.parametrize(
    ("template", "asked", "message"),
    [
        (tiny.CHAT_TEMPLATE, {"tools": TOOLS}, "no syntax for tool calls"),
        (tiny.CHAT_TEMPLATE, {"messages": HISTORY}, "no syntax for tool calls"),
        (None, {"tool_choice": "required"}, "there are no tools"),
        (None, {"tools": TOOLS, "tool_choice": "other"}, "not 'other'"),
        (None, {"tools": TOOLS * 2}, "two tools are named edit"),
        (None, {"tools": [{"name": "edit"}]}, "tool 1 must have the form"),
        (None, {"tools": [tool("a b")]}, "the name of tool 1"),
        (None, {"tools": [tool("f", a={"type": "colour"})]}, "the tool f: .*colour"),
        (None, {"tools": [tool("f", a={"const": 10**400})]}, "the tool f: .*out of range"),
        (None, {"tools": [tool("f", a={"not": TEXT})]}, "the tool f: .*not"),
        (None, {"tools": [tool("f", a={"enum": {1}})]}, "the tool f: .*not JSON"),
        (None, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content of message 1"),
        (
            None,
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
            "not JSON",
        ),
        (None, {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_refusals(tmp_path, template, asked, message):
    with pytest.raises(UserError, match=message):
        recite(
            prompts_of(tmp_path, template or TEMPLATES["json"]), Conversation(**{"messages": [QUESTION]} | asked), ""
        )


PROMISED = (
    "Hermes Qwen2.5 Qwen3-0 Qwen3.5 Qwen3-Coder Llama-3. istral granite -gemma-4 gpt-oss GLM DeepSeek Kimi MiniMax-M1"
)
PROMISED += " MiniMax-M2 LFM2 SmolLM3 Inkling"
# These templates render no calls, so their models' vocabularies tell the syntax.
VOCABULARIES = {"SmolLM3": ["<tool_call>"], "LFM2": ["<|tool_call_start|>"]}
# This token ends their models' answers, and the test's tokenizer has another.
INKLING_END = '"<|content_model_end_sampling|>"'


@pytest.mark.slow
@pytest.mark.skipif("TREADLE_CHAT_TEMPLATES" not in os.environ, reason="TREADLE_CHAT_TEMPLATES names no folder")
def test_real_templates(tmp_path):
    files, failures = sorted(Path(os.environ["TREADLE_CHAT_TEMPLATES"]).glob("*.jinja")), {}
    for file in files:
        added = [token for name, tokens in VOCABULARIES.items() if name in file.name for token in tokens]
        try:
            prompts = prompts_of(tmp_path, file.read_text().replace(INKLING_END, "eos_token"), added)
            read_back(prompts, "auto")
            read_back(prompts, "required")
        except (UserError, AssertionError) as error:
            failures[file.stem] = " ".join(str(error).split())[:300]
    print(*(f"{name}: {error}" for name, error in failures.items()), sep="\n")
    print(f"{len(files) - len(failures)} of {len(files)} templates read back")
    assert all(any(family in file.name for file in files) for family in PROMISED.split())
    assert not [name for name in failures if any(family in name for family in PROMISED.split())]
