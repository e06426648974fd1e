"""The real clients of the three dialects, behind one interface.

They check every reply against their own types, and join streams by their own code.
"""

# ruff: noqa: RUF012 - the fields of requests are constants.

import json

import anthropic
import openai
import pydantic

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}


class Answer(pydantic.BaseModel):
    """What any dialect's reply comes to."""

    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, dict]] = []
    is_cut: bool = False


class Dialect:
    """`ask` leaves `ids`, `prompt`, `cached` and `new`, and the reply as `items` for the next request."""

    def __init__(self, server):
        self.client = server.client.with_options()
        self.client._strict_response_validation = True


class ChatDialect(Dialect):
    TOOLS, ERROR = [{"type": "function", "function": WEATHER}], openai.BadRequestError
    REQUIRED, NAMED = (
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
    )
    NO_CALL, ONE_CALL = {"tool_choice": "none"}, {"parallel_tool_calls": False}
    NO_THINKING, LENGTH = {"reasoning_effort": "none"}, "max_tokens"
    OVERFLOW = r"This model's maximum context length is \d+ tokens"

    def ask(self, items, stream=False, **fields):
        ask, create = {"model": "tiny", "messages": items} | fields, self.client.chat.completions.create
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(**ask, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
        reply = state.current_completion_snapshot if stream else create(**ask)
        usage, message, reason = reply.usage, reply.choices[0].message, reply.choices[0].finish_reason
        self.prompt, self.new = usage.prompt_tokens, usage.completion_tokens
        self.cached, self.items = usage.prompt_tokens_details.cached_tokens, [message]
        calls = [] if reason == "length" else message.tool_calls or []
        assert (reason == "tool_calls") == bool(calls)
        self.ids = [each.id for each in calls]
        return Answer(
            reasoning=getattr(message, "reasoning_content", ""),
            text=message.content or "",
            calls=[(each.function.name, json.loads(each.function.arguments)) for each in calls],
            is_cut=reason == "length",
        )

    def results(self, texts):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip(self.ids, texts, strict=True)]

    def parse(self, items, kind):
        reply = self.client.chat.completions.parse(model="tiny", messages=items, response_format=kind)
        return reply.choices[0].message.parsed


class ResponsesDialect(Dialect):
    TOOLS, ERROR = [{"type": "function", **WEATHER}], openai.BadRequestError
    REQUIRED, NAMED = {"tool_choice": "required"}, {"tool_choice": {"type": "function", "name": "weather"}}
    NO_CALL, ONE_CALL = {"tool_choice": "none"}, {"parallel_tool_calls": False}
    NO_THINKING, LENGTH = {"reasoning": {"effort": "none"}}, "max_output_tokens"
    OVERFLOW = "Your input exceeds the context window of this model"

    def ask(self, items, stream=False, **fields):
        ask = {"model": "tiny", "input": items} | fields
        reply = self.joined(ask) if stream else self.client.responses.create(**ask)
        self.prompt, self.new = reply.usage.input_tokens, reply.usage.output_tokens
        self.cached, self.items = reply.usage.input_tokens_details.cached_tokens, reply.output
        calls = [item for item in reply.output if item.type == "function_call" and item.status == "completed"]
        self.ids = [each.call_id for each in calls]
        return Answer(
            reasoning="".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            text=reply.output_text,
            calls=[(each.name, json.loads(each.arguments)) for each in calls],
            is_cut=reply.status == "incomplete",
        )

    def joined(self, ask):
        with self.client.responses.stream(**ask) as stream:
            events = list(stream)
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert [item.id for item in done] == [item.id for item in reply.output]
        for item in done:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return reply

    def results(self, texts):
        pairs = zip(self.ids, texts, strict=True)
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, text in pairs]

    def parse(self, items, kind):
        return self.client.responses.parse(model="tiny", input=items, text_format=kind).output_parsed


class MessagesDialect(Dialect):
    TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
    ERROR = anthropic.BadRequestError
    REQUIRED, NAMED = {"tool_choice": {"type": "any"}}, {"tool_choice": {"type": "tool", "name": "weather"}}
    NO_CALL = {"tool_choice": {"type": "none"}}
    ONE_CALL = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    NO_THINKING, LENGTH = {"thinking": {"type": "disabled"}}, "max_tokens"
    OVERFLOW = "prompt is too long"

    def __init__(self, server, key="sesame"):
        options = {"max_retries": 0, "http_client": anthropic.DefaultHttpxClient(trust_env=False)}
        self.client = anthropic.Anthropic(base_url=server.url, api_key=key, _strict_response_validation=True, **options)

    def ask(self, items, stream=False, **fields):
        ask = {"model": "tiny", "messages": items, "max_tokens": 300} | fields
        if stream:
            with self.client.messages.stream(**ask) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**ask)
        self.cached, self.new, self.reply = reply.usage.cache_read_input_tokens, reply.usage.output_tokens, reply
        self.prompt, self.items = (
            reply.usage.input_tokens + self.cached,
            [{"role": "assistant", "content": reply.content}],
        )
        calls = [block for block in reply.content if block.type == "tool_use" and reply.stop_reason == "tool_use"]
        self.ids = [each.id for each in calls]
        return Answer(
            reasoning="".join(block.thinking for block in reply.content if block.type == "thinking"),
            text="".join(block.text for block in reply.content if block.type == "text"),
            calls=[(each.name, each.input) for each in calls],
            is_cut=reply.stop_reason == "max_tokens",
        )

    def results(self, texts):
        pairs = zip(self.ids, texts, strict=True)
        return [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in pairs]}
        ]

    def parse(self, items, kind):
        return self.client.messages.parse(
            model="tiny", messages=items, max_tokens=300, output_format=kind
        ).parsed_output
