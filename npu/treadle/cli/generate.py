"""`treadle generate`"""

import collections
import dataclasses
import json
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.console import Printer
from treadle.cli.loading import load_with_input
from treadle.cli.rows import Row, json_rows, text_rows
from treadle.cli.stopwatch import Stopwatch
from treadle.config.options import Options
from treadle.config.sampling import Sampling
from treadle.runtime import progress
from treadle.runtime.outputs import Piece
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import TreadleError, UserError
from treadle_common.flags import Given, flag

if TYPE_CHECKING:
    from treadle.runtime.requests import Generation
    from treadle.runtime.runtime import Runtime

_log = logging.getLogger("treadle")


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Continues each prompt. The prompts run as one batch, and the answers are printed in their order."""

    prompt: tuple[str, ...] = flag("The text to continue.", default=())
    prompt_file: Path | None = flag("More prompts, one on each line that is not blank.", default=None)
    prompt_jsonl: Path | None = flag(
        'More, as JSON lines with "prompt" or "messages", and their own settings.', default=None
    )
    chat: bool | None = flag("Make each prompt a user's message, by the model's chat template.", default=None)
    json: bool = flag("Print a JSON object on one line for each prompt.", default=False)
    timing: bool | None = flag("Report times on stderr. Default: with a recipe or drafts.", default=None)
    sampling: Given[Sampling]
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle generate --model NAME_OR_FOLDER --prompt TEXT [flags]")
    settings = resolve(flags.model)
    if dataclasses.replace(settings.sampling, **flags.sampling).logprobs is not None and not flags.json:
        raise UserError("--logprobs needs --json, which prints them")
    runtime, rows = load_with_input(settings, lambda: _rows(flags))
    watch, (ready, requests) = Stopwatch(runtime.engine), _requests(runtime, rows, flags)
    # On a terminal the answers show the progress, and a bar would draw over them.
    has_bar = len(requests) > 1 and not sys.stdout.isatty()
    printer = Printer(shows_reasoning=not has_bar)
    with progress.bar("Generating", len(requests), "prompt", show=has_bar) as bar:
        pieces = watch.time(runtime.stream(requests, on_error=lambda index, error: ready[index].fail(error)))
        for row, piece in _in_order(rows, ((ready[piece.index], piece) for piece in pieces), on_finish=bar.update):
            if not flags.json:
                if piece:
                    printer.write(piece)
                if not piece or piece.output:
                    printer.end_answer()
            elif not piece:
                print(json.dumps(row.label | {"error": str(row.error)}), flush=True)
            elif piece.output:
                print(json.dumps(row.label | dataclasses.asdict(piece.output)), flush=True)
    errors = [row.error for row in rows if row.error]
    is_timed = flags.timing or (flags.timing is None and (flags.model.recipe or flags.model.set or settings.next_n))
    for line in watch.report() if is_timed and len(errors) < len(rows) else ():
        _log.info(line)
    if errors:
        kind = UserError if all(isinstance(error, UserError) for error in errors) else TreadleError
        raise kind(f"{errors[0]} ({len(errors)} of {len(rows)} prompts failed)")


def _rows(flags: Flags) -> list[Row]:
    if "" in flags.prompt:
        raise UserError("--prompt is empty; give it some text")
    rows = [Row(f"--prompt number {number}", {"prompt": text}) for number, text in enumerate(flags.prompt, 1)]
    rows += text_rows(flags.prompt_file) if flags.prompt_file else []
    rows += json_rows(flags.prompt_jsonl) if flags.prompt_jsonl else []
    if not rows:
        raise UserError("there is no prompt; give --prompt or --prompt-file")
    return rows


def _requests(runtime: "Runtime", rows: list[Row], flags: Flags) -> tuple[list[Row], list["Generation"]]:
    """Returns the rows to which the requests' indices refer, and the requests."""
    default = dataclasses.replace(runtime.sampling, **flags.sampling)
    is_chat = runtime.settings.chat if flags.chat is None else flags.chat
    # No row is to blame for a mistake in the flags, or for a model that cannot chat.
    runtime.requests([[0]], default)
    if is_chat:
        runtime.prompts.chat([{"role": "user", "content": "Hello"}])
    asked = []
    for row in (row for row in rows if not row.error):
        try:
            if not flags.json and (unseen := row.fields.keys() & {"tools", "logprobs"}):
                raise UserError(f"{min(unseen)} needs --json, which prints the results")
            asked.append((row, row.prompt(is_chat), row.sampling(default)))
        except UserError as error:
            row.fail(error)
    ready, prompts, samplings = map(list, zip(*asked, strict=True)) if asked else ([], [], [])
    return ready, runtime.requests(prompts, samplings, on_error=lambda index, error: ready[index].fail(error))


def _in_order(
    rows: list[Row], pieces: Iterator[tuple[Row, Piece]], on_finish: Callable[[int], object]
) -> Iterator[tuple[Row, Piece | None]]:
    """Passes on the first unfinished row's pieces as they come, and keeps the others' until their turn.

    A row that has failed ends with None.
    """
    kept: dict[Row, collections.deque[Piece]] = collections.defaultdict(collections.deque)
    for row in rows:
        while True:
            while not (kept[row] or row.error) and (news := next(pieces, None)):
                owner, piece = news
                on_finish(int(piece.output is not None))  # Even 0 redraws the clock.
                kept[owner].append(piece)
            due = kept[row].popleft() if kept[row] else None
            yield row, due
            if not due or due.output:
                break
        del kept[row]
    collections.deque(pieces, maxlen=0)  # Lets the stream end.
