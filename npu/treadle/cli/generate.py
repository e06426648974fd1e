"""`treadle generate`"""

import collections
import dataclasses
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.loading import load_with_input
from treadle.cli.stopwatch import Stopwatch
from treadle.config.options import Options
from treadle.config.sampling import Sampling
from treadle.runtime import progress
from treadle.runtime.outputs import Piece
from treadle.runtime.settings import resolve
from treadle.text.conversation import Conversation
from treadle_common import command
from treadle_common.errors import UserError, located
from treadle_common.flags import Given, flag
from treadle_common.text_files import read_text

if TYPE_CHECKING:
    from treadle.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Continues each prompt. The prompts run as one batch, and the answers are printed in their order."""

    prompt: tuple[str, ...] = flag("The text to continue.", default=())
    prompt_file: Path | None = flag("More prompts, one on each line that is not blank.", default=None)
    prompt_jsonl: Path | None = flag('More, each line a JSON string or an object with a "prompt".', default=None)
    chat: bool | None = flag("Make each prompt a user's message, by the model's chat template.", default=None)
    json: bool = flag("Print a JSON object on one line for each prompt.", default=False)
    timing: bool | None = flag("Report times on stderr. Default: with a recipe or drafts.", default=None)
    sampling: Given[Sampling]
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle generate --model NAME_OR_FOLDER --prompt TEXT [flags]")
    settings = resolve(flags.model)
    sampling = dataclasses.replace(settings.sampling, **flags.sampling)
    is_chat = settings.chat if flags.chat is None else flags.chat
    if sampling.logprobs is not None and not flags.json:
        raise UserError("--logprobs needs --json, which prints them")
    runtime, texts = load_with_input(settings, lambda: _prompts(flags))
    if is_chat:
        runtime.prompts.chat([{"role": "user", "content": "Hello"}])  # No prompt is to blame if the model cannot chat.
    prompts = [_token_ids(runtime, where, text, is_chat) for where, text in texts]
    chats = [Conversation([{"role": "user", "content": text}]) for _, text in texts]
    requests = runtime.requests(chats if is_chat else prompts, sampling)
    watch = Stopwatch(runtime.engine)
    # On a terminal the answers show the progress, and a bar would draw over them.
    with progress.bar("Generating", len(prompts), "prompt", show=len(prompts) > 1 and not sys.stdout.isatty()) as bar:
        for piece in _in_order(watch.time(runtime.stream(requests)), on_finish=bar.update):
            if not flags.json:
                print(piece.text, end="\n" if piece.output else "", flush=True)
            elif piece.output:
                print(json.dumps(dataclasses.asdict(piece.output)), flush=True)
    if flags.timing or (flags.timing is None and (flags.model.recipe or flags.model.set or settings.next_n)):
        for line in watch.report():
            logging.getLogger("treadle").info(line)


def _prompts(flags: Flags) -> list[tuple[str, str]]:
    """Where each was given, and its text."""
    prompts = [(f"--prompt number {number}", text) for number, text in enumerate(flags.prompt, 1)]
    if "" in flags.prompt:
        raise UserError("--prompt is empty; give it some text")
    for path, is_json in ((flags.prompt_file, False), (flags.prompt_jsonl, True)):
        if path is None:
            continue
        numbered = enumerate(read_text(path).split("\n"), 1)
        lines = [(f"{path}, line {number}", line) for number, line in numbered if line.strip()]
        if not lines:
            raise UserError(f"{path} is empty; put a prompt on each line")
        prompts += [(where, _json_prompt(line, where) if is_json else line) for where, line in lines]
    if not prompts:
        raise UserError("there is no prompt; give --prompt or --prompt-file")
    return prompts


def _token_ids(runtime: "Runtime", where: str, text: str, is_chat: bool) -> list[int]:
    prompts, cap = runtime.prompts, runtime.settings.prompt_cap
    with located(where):
        prompt = prompts.chat([{"role": "user", "content": text}], must_fit=not cap) if is_chat else text
        return prompts.token_ids(prompts.cut(prompt, cap, keep_end=is_chat), "the prompt", room=1)


def _json_prompt(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not JSON: {error}") from error
    if not isinstance(prompt := value.get("prompt") if isinstance(value, dict) else value, str):
        raise UserError(f'{where} must be a string, or an object whose "prompt" is one')
    return prompt


def _in_order(pieces: Iterable[Piece], on_finish: Callable[[int], object]) -> Iterator[Piece]:
    """Passes on the first unfinished prompt's pieces as they come, and keeps the others' until their turn."""
    kept: dict[int, collections.deque[Piece]] = collections.defaultdict(collections.deque)
    turn = 0
    for piece in pieces:
        on_finish(int(piece.output is not None))  # Even 0 redraws the clock.
        kept[piece.index].append(piece)
        while kept[turn]:
            due = kept[turn].popleft()
            yield due
            if due.output:
                del kept[turn]
                turn += 1
