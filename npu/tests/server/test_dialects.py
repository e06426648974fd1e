"""Tools and reasoning through the real clients of chat completions, Responses and Messages."""

import asyncio
import contextlib
import json
import re
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from npu.tests import tiny
from npu.tests.server import parrot
from npu.tests.server.clients import WEATHER, Answer, ChatDialect, MessagesDialect, ResponsesDialect
from npu.tests.server.parrot import call, say
from npu.tests.server.served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, serving, spoilt, until
from treadle import UserError
from treadle.cli import serve

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The clients' own, for their parsed replies.

CONTEXT = 4096
SITE = "http://localhost:3000"
TWO_CALLS = "<think>Two cities.</think>One moment." + call("weather", city="Zürich") + call("weather", city='"東京"')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("parrot"), max_position_embeddings=CONTEXT)
    (folder / "own.jinja").write_text(parrot.TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, "max_new_tokens": 300}))
    flags = ["--served-model-name=tiny", f"--chat-template={folder}/own.jinja", "--generation-config"]
    with serving(folder, *flags, f"--cors-origin={SITE.upper()}/", key="sesame", program=parrot.PROGRAM) as served:
        yield served
        assert "Traceback" not in served.log()


@pytest.fixture(scope="module")
def claude(server):
    dialect = MessagesDialect(server)
    with dialect.client:
        yield dialect


@pytest.fixture(params=["chat", "responses", "messages"])
def dialect(request, server, claude):
    return {"chat": ChatDialect(server), "responses": ResponsesDialect(server), "messages": claude}[request.param]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_loop_of_tools_computes_only_its_new_tokens(dialect, stream, request):
    question = user(request.node.name + say(TWO_CALLS))
    calls = [("weather", {"city": "Zürich"}), ("weather", {"city": '"東京"'})]
    answer = dialect.ask(question, stream, tools=dialect.TOOLS)
    assert answer == Answer(reasoning="Two cities.", text="One moment.", calls=calls)
    assert (len(set(dialect.ids)), dialect.new) == (2, len(TWO_CALLS.encode()) + 1)
    so_far, items = dialect.prompt + dialect.new, [*question, *dialect.items, *dialect.results(["Rain", say("Wet.")])]
    assert dialect.ask(items, stream, tools=dialect.TOOLS) == Answer(text="Wet.")
    assert dialect.prompt == so_far + len(f"<tool>Rain$<tool>{say('Wet.')}$<assistant>")
    assert dialect.cached == (so_far - 1) // 16 * 16


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_call_that_is_cut_short_is_not_a_whole_one(dialect, stream):
    length = {dialect.LENGTH: len(TWO_CALLS.partition("rich")[0].encode())}
    answer = dialect.ask(user(say(TWO_CALLS)), stream, tools=dialect.TOOLS, **length)
    assert answer == Answer(reasoning="Two cities.", text="One moment.", is_cut=True)


def test_the_choice_of_tools(dialect):
    def calls(script, **fields):
        return dialect.ask(user(say(script)), tools=dialect.TOOLS, **fields).calls

    oslo = call("weather", city="Oslo")
    assert calls(oslo * 2, **dialect.ONE_CALL) == [("weather", {"city": "Oslo"})]
    assert calls(oslo, **dialect.NO_CALL) == []
    assert calls(call("weathex", city="Oslo")) == [("weather", {"city": "Oslo"})]
    terse = {"logit_bias": {ord('"') - ord("!"): 50, 256: 50}}  # It closes a string, and the answer, at once.
    for forced in (dialect.REQUIRED, dialect.NAMED):
        assert calls("No.", **forced, **dialect.NO_THINKING, extra_body=terse) == [("weather", {"city": ""})]


def test_thinking_is_switched_off_in_the_prompt(dialect):
    dialect.ask(user(say("a")))
    thinking = dialect.prompt
    for off in (dialect.NO_THINKING, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        assert (dialect.ask(user(say("a")), **off), dialect.prompt) == (
            Answer(text="a"),
            thinking + len("<think></think>"),
        )


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


def test_a_schema_holds_after_the_reasoning(dialect):
    script = '<think>A cat.</think>{"kind": "cax", "is_tame": true, "invented": 1}'
    assert dialect.parse(user(say(script)), Pet) == Pet(kind="cat", is_tame=True)


def test_every_dialect_takes_the_hints_and_the_sampling_fields(dialect):
    def text(script, **fields):
        return dialect.ask(user(script), extra_body=fields, **dialect.NO_THINKING).text

    hints = {"cache_prompt": True, "keep_alive": "5m", "priority": 1, "cache_control": {}, "store": True}
    assert text(say("Hello"), **hints, min_p=0.1) == "Hello"
    assert text(say("Hello"), stop_token_ids=[ord("l") - ord("!")]) == "He"
    assert text(say("Hello"), choice=["Help", "Bye"]) == "Help"
    assert text(say("Hello"), regex="H[a-z]{2}") == "Hel"
    assert text(say("Hello"), grammar='start: "He" ("y" | "m")') in ("Hey", "Hem")
    assert text(say("a<eos>b"), ignore_eos=True, skip_special_tokens=False).startswith("a<eos>b")


@pytest.mark.parametrize("length", [CONTEXT, 200_000], ids=["counted", "not counted"])
def test_an_overflow_has_the_words_that_clients_match_on(dialect, length):
    with pytest.raises(dialect.ERROR, match=dialect.OVERFLOW) as caught:
        dialect.ask(user("a" * length), stream=True)
    assert caught.value.response.json()["error"]["code"] == "context_length_exceeded"


def test_the_checkpoints_defaults_lie_under_a_requests_fields(server):
    def answers(**fields):
        return {server.choices(prompt="a", ignore_eos=True, **fields)[0]["text"] for _ in range(2)}

    assert (len(answers()), len(answers(temperature=1, max_tokens=20))) == (1, 2)
    assert len(server.choices(prompt="a", ignore_eos=True)[0]["token_ids"]) == 300


def test_chat_streams_arguments_as_they_come_and_no_empty_content(server):
    ask = {"messages": user(say(call("weather", city="Oslo"))), "tools": ChatDialect.TOOLS}
    message = server.ask(CHAT, ask)[1]["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.ask(CHAT, ask | {"stream": True})[1][:-1]]
    arguments = [each["function"]["arguments"] for delta in deltas for each in delta.get("tool_calls", [])]
    assert ("".join(arguments), "O" in arguments) == (message["tool_calls"][0]["function"]["arguments"], True)
    assert {message["content"], *(delta.get("content") for delta in deltas)} == {None}


def test_the_last_message_is_continued(server, claude):
    messages = [*user(say(" there")), {"role": "assistant", "content": "Hello"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    tokens = server.ask("/tokenize", {"messages": messages} | fields)[1]["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens})[1]["prompt"].endswith("<eos><assistant>Hello")
    chat = ChatDialect(server)
    assert chat.ask(messages, extra_body=fields) == claude.ask(messages) == Answer(text=" there")
    assert chat.prompt == claude.prompt == len(tokens)


def test_what_only_messages_has(server, claude):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    ask = {"system": system, "tools": claude.TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    assert claude.ask(user(say("one, two")), True, stop_sequences=[",", "x"], **ask).text == "one"
    assert (claude.reply.stop_reason, claude.reply.stop_sequence) == ("stop_sequence", ",")
    counted = claude.client.beta.messages.count_tokens(model="tiny", messages=user(say("one, two")), **ask)
    assert counted.input_tokens == claude.prompt
    claude.ask(user("a" * (CONTEXT - 50) + say("0123456789")), max_tokens=8000)
    assert (claude.reply.stop_reason, claude.prompt + claude.new) == ("model_context_window_exceeded", CONTEXT)
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {CONTEXT + 18} tokens > {CONTEXT - 1} maximum"):
        claude.ask(user("a" * CONTEXT))


def test_anthropics_errors_have_its_shape(server, claude):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.client.with_options(api_key="wrong").messages.count_tokens(model="tiny", messages=user("a"))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error") as caught:
        claude.ask(user("a"), model="claude")
    until(lambda: f"{caught.value.request_id} POST /v1/messages 404" in server.log())


def test_a_failure_half_way_raises_in_every_client(dialect):
    schema = {"type": "object", "properties": dict.fromkeys(map(str, range(700)), True)}
    fields = {
        ChatDialect: {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        ResponsesDialect: {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}},
        MessagesDialect: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }
    with pytest.raises((openai.APIError, anthropic.APIError), match="could not be enforced to the end"):
        dialect.ask(user("a"), stream=True, **fields[type(dialect)], **dialect.NO_THINKING)


def test_the_fields_that_codex_sends(server):
    def message(role, text):
        return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}

    function = {"type": "function", "strict": False, **WEATHER}
    tools = [function, {"type": "namespace", "name": "mars", "description": "Far away.", "tools": [function]}]
    body = {"tools": [*tools, {"type": "web_search", "external_web_access": False}], "tool_choice": "auto"}
    body |= {"reasoning": {"summary": "auto"}, "store": False, "include": ["reasoning.encrypted_content"]}
    body |= {"parallel_tool_calls": True, "prompt_cache_key": "a", "client_metadata": {"turn_id": "a"}}
    items = [
        message("developer", "A"),
        message("developer", "B"),
        message("user", say(call("mars__weather", city="a"))),
    ]
    *_, last = server.ask(RESPONSES, body | {"input": items, "stream": True})[1]
    (item,), usage = last["response"]["output"], last["response"]["usage"]
    assert (last["type"], item["namespace"], item["name"]) == ("response.completed", "mars", "weather")
    items += [item, {"type": "function_call_output", "call_id": item["call_id"], "output": say("Cold.")}]
    cached = server.ask(RESPONSES, body | {"input": items})[1]["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached == (usage["total_tokens"] - 1) // 16 * 16


@pytest.mark.slow
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_an_agent_of_openais_sdk_runs_its_tools(server, api):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Today's weather."""
        cities.append(city)
        return say('<think>Done.</think>{"kind": "dog", "is_tame": false}')

    async def run():
        options = {"api_key": "sesame", "http_client": openai.DefaultAsyncHttpxClient(trust_env=False)}
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **options) as client:
            model = getattr(agents, api)("tiny", client)
            agent = agents.Agent(name="a", instructions="Be brief.", model=model, tools=[weather], output_type=Pet)
            question = say("<think>Look.</think>" + call("weather", city="Oslo"))
            whole, streamed = await agents.Runner.run(agent, question), agents.Runner.run_streamed(agent, question)
            async for _ in streamed.stream_events():
                pass
            return whole.final_output, streamed.final_output

    assert (asyncio.run(run()), cities) == ((Pet(kind="dog", is_tame=False),) * 2, ["Oslo"] * 2)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"required": 1}}}]}, "^tools: .* f"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores no responses"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search: this server runs no tools"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a"}]}, "custom"),
        (RESPONSES, {"truncation": "auto"}, "truncation is not supported"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        (MESSAGES, {"tools": MessagesDialect.TOOLS, "tool_choice": {"type": "tool", "name": "wind"}}, "wind"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, fields, message):
    body = {"input": "a"} if path == RESPONSES else {"messages": user("a"), "max_tokens": 1}
    status, reply = server.ask(path, body | fields)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(message, reply["error"]["message"])


@pytest.mark.slow
def test_no_value_in_any_field_gives_a_500(server):
    shared = {"chat_template_kwargs": {"a": 1}, "choice": ["a"], "skip_special_tokens": False}
    made = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turn = {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": [made]}
    chat = {"messages": [turn, {"role": "tool", "tool_call_id": "1", "content": "c"}], "reasoning_effort": "low"}
    items = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "c"},
    ]
    responses = {"input": items, "instructions": "a", "metadata": {"a": "b"}, "reasoning": {"effort": "low"}}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "weather", "input": {}}]
    messages = [{"role": "assistant", "content": blocks}, *user([{"type": "tool_result", "tool_use_id": "1"}])]
    bodies = [
        (CHAT, ChatDialect, chat),
        (RESPONSES, ResponsesDialect, responses),
        (MESSAGES, MessagesDialect, {"messages": messages, "system": "a", "thinking": {"type": "enabled"}}),
    ]
    failed = []
    for path, dialect, body in bodies:
        body |= {"tools": dialect.TOOLS, **dialect.NAMED}
        assert server.ask(path, body | {dialect.LENGTH: 2})[0] == 200
        cases = [each | {dialect.LENGTH: 2} for each in spoilt(body) if isinstance(each, dict)]
        cases += [
            body | each | {dialect.LENGTH: 2, "tool_choice": None} for each in spoilt(shared) if isinstance(each, dict)
        ]
        failed += [case for case in cases if server.ask(path, case)[0] >= 500]
    assert failed == []


def test_only_the_named_site_may_call_from_a_browser(server):
    def ask(method, headers):
        with contextlib.closing(server.connect()) as connection:
            connection.request(method, MESSAGES, headers=headers)
            response = connection.getresponse()
            return response.status, response.headers["access-control-allow-origin"]

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert ask("OPTIONS", preflight | {"Origin": SITE}) == (200, SITE)
    assert ask("OPTIONS", preflight | {"Origin": "http://localhost:3001"}) == (400, None)
    assert ask("POST", {"Origin": SITE}) == (401, SITE)
    with pytest.raises(UserError, match="--cors-origin must be"):
        serve.run(["--model=/no/model", "--cors-origin=localhost:3000"])


def test_a_request_is_one_line_of_the_log_with_none_of_its_text(server):
    before = len(server.log())
    server.ask(COMPLETIONS, {"prompt": "secret", "max_tokens": 2, "ignore_eos": True, "stream": True})
    server.ask(CHAT, {"messages": user("a"), "secret": 1})
    server.ask("/a%0Ab%1B?key=secret")
    until(lambda: "/a%0A" in server.log())
    lines = [re.sub(r"^treadle: \w{24} | \d+\.\d+s", "", line) for line in server.log()[before:].splitlines()]
    assert lines[-3:] == [
        "POST /v1/completions 200 prompt=6 cached=0 new=2 end=length",
        "POST /v1/chat/completions 400 error=unsupported_field",
        "GET /a%0Ab%1B 404",
    ]
