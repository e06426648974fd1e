"""How fast an answer decodes under a schema or a tool's grammar, as a share of a free answer's speed."""

import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from treadle import LLM, Piece, Sampling
from treadle.bench.speed import in_turns
from treadle.text.conversation import Conversation
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag

_CITY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "population": {"type": "integer"}, "known_for": {"type": "string"}},
    "required": ["name", "population", "known_for"],
}
# More cities than there are tokens for, so that every answer is as long.
_SCHEMA = {
    "type": "object",
    "properties": {"cities": {"type": "array", "items": _CITY, "minItems": 100}},
    "required": ["cities"],
}
_TOOLS = [{"type": "function", "function": {"name": "save_cities", "parameters": _SCHEMA}}]
_MESSAGES = [{"role": "user", "content": "Save a hundred large cities: name, population and what each is known for."}]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Prints a Markdown table, for one request. A model with no syntax for tools has only the schema's column."""

    model: str = flag("A hub name or a folder.", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    tokens: int = flag("In each answer.", default=128, minimum=2, maximum=512)
    rounds: int = flag("How often each answer is made; the median counts.", default=7, minimum=1)


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "constraints [flags]")
    llm = LLM(options.model, max_context=2048)
    try:
        prompt, has_tools = llm._runtime.prompts.chat(Conversation(_MESSAGES, _TOOLS)), True
    except UserError:
        prompt, has_tools = llm.chat_prompt(_MESSAGES), False
    answer = functools.partial(llm.stream, [prompt])
    call = functools.partial(
        llm.stream_chat, [_MESSAGES], tools=_TOOLS, tool_choice="required", reasoning_effort="none"
    )
    print("| Sampling | Free, tokens/s | Under a schema | In a tool call |\n|---|--:|--:|--:|")
    samplings: dict[str, dict[str, Any]] = {"Greedy": {}, "Temperature 0.8": {"temperature": 0.8, "seed": 0}}
    for name, fields in samplings.items():
        sampling = functools.partial(Sampling, max_new_tokens=options.tokens, **fields)
        streams = [(answer, sampling(ignore_eos=True)), (answer, sampling(json_schema=_SCHEMA))]
        runs = [functools.partial(_speed, *each) for each in streams + [(call, sampling())] * has_tools]
        free, *held = in_turns(options.rounds, *runs, on_round=lambda: None)
        print(f"| {name} | {free:.1f} | {' | '.join(f'{speed / free:.1%}' for speed in held)} |", flush=True)


def _speed(stream: Callable[[Sampling], Iterable[Piece]], sampling: Sampling) -> list[float]:
    """Tokens in a second, after the first."""
    times = [time.perf_counter() for _ in stream(sampling)]
    return [(len(times) - 1) / (times[-1] - times[0])]


if __name__ == "__main__":
    command.run("constraints", main)
