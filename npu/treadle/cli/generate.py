"""`treadle generate`"""

import collections
import dataclasses
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import progress
from treadle.cli.shared_flags import RECIPE_REQUEST_KEYS, ModelFlags, SamplingFlags
from treadle.measure.stopwatch import Stopwatch
from treadle.outputs import Piece
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag
from treadle_common.text_files import read_text

if TYPE_CHECKING:
    from treadle.llm import LLM


@dataclass(frozen=True, kw_only=True)
class Options:
    """Continues each prompt. The prompts run as one batch, and the answers are printed in their order."""

    prompt: tuple[str, ...] = flag("The text to continue.", default=())
    prompt_file: Path | None = flag("More prompts, one on each line that is not blank.", default=None)
    prompt_jsonl: Path | None = flag('More, each line a JSON string or an object with a "prompt".', default=None)
    chat: bool | None = flag("Make each prompt a user's message, by the model's chat template.", default=None)
    json: bool = flag("Print a JSON object on one line for each prompt.", default=False)
    timing: bool | None = flag("Report times on stderr. Default: with a recipe or drafts.", default=None)
    sampling: SamplingFlags
    model: ModelFlags


def run(argv: list[str]) -> None:
    options = command.parse(Options, argv, "treadle generate --model NAME_OR_FOLDER --prompt TEXT [flags]")
    settings = options.model.configured[1]
    sampling = options.sampling.over(settings.sampling)
    is_chat = settings.chat if options.chat is None else options.chat
    llm, texts = options.model.load_with_input(lambda: _prompts(options), uses=[*RECIPE_REQUEST_KEYS])
    prompts = [_prompt(llm, text, is_chat, settings.prompt_cap) for text in texts]
    watch = Stopwatch(llm._engine)
    # On a terminal the answers show the progress, and a bar would draw over them.
    with progress.bar("Generating", len(prompts), "prompt", show=len(prompts) > 1 and not sys.stdout.isatty()) as bar:
        for piece in _in_order(watch.time(llm.stream(prompts, sampling)), on_finish=bar.update):
            if not options.json:
                print(piece.text, end="\n" if piece.output else "", flush=True)
            elif piece.output:
                print(json.dumps(dataclasses.asdict(piece.output)), flush=True)
    if options.timing or (options.timing is None and (options.model.recipe or options.model.set or settings.next_n)):
        for line in watch.report():
            logging.getLogger("treadle").info(line)


def _prompts(options: Options) -> list[str]:
    prompts = list(options.prompt)
    if "" in prompts:
        raise UserError("--prompt is empty; give it some text")
    for path, is_json in ((options.prompt_file, False), (options.prompt_jsonl, True)):
        if path is None:
            continue
        numbered = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
        lines = [_json_prompt(line, f"{path}, line {number}") if is_json else line for number, line in numbered]
        if not lines:
            raise UserError(f"{path} is empty; put a prompt on each line")
        prompts += lines
    if not prompts:
        raise UserError("there is no prompt; give --prompt or --prompt-file")
    return prompts


def _prompt(llm: "LLM", text: str, is_chat: bool, cap: int | None) -> str | Sequence[int]:
    prompt = llm.chat_prompt([{"role": "user", "content": text}]) if is_chat else text
    return llm._runtime.prompts.cut(prompt, cap, keep_end=is_chat)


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
