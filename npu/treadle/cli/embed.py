"""`treadle embed`"""

import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from treadle.cli.loading import load
from treadle.cli.rows import text_rows
from treadle.config.options import Options
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Prints a line of JSON for each text, in their order: its embedding or, with --query, a reranker's score."""

    prompt: tuple[str, ...] = flag("A text to embed.", default=())
    prompt_file: Path | None = flag("More texts, one on each line that is not blank.", default=None)
    prompt_name: str | None = flag("Which of the model's own prompts goes before each text.", default=None)
    dimensions: int | None = flag("Keep only the first so many values.", default=None, minimum=1)
    query: str | None = flag("For a reranker, what the texts are scored against.", default=None)
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle embed --model NAME_OR_FOLDER --prompt TEXT [flags]")
    if "" in flags.prompt:
        raise UserError("--prompt is empty; give it some text")
    if flags.query is not None and (flags.prompt_name or flags.dimensions):
        raise UserError("--prompt-name and --dimensions are for embeddings, and cannot go with --query")
    rows = text_rows(flags.prompt_file) if flags.prompt_file else []
    if not (texts := [*flags.prompt, *(row.fields["prompt"] for row in rows)]):
        raise UserError("there is no text; give --prompt or --prompt-file")
    runtime = load(resolve(flags.model, uses=()), generates=False)
    embedder, query = runtime.embedder, flags.query
    if embedder.is_reranker and query is None:
        raise UserError(f"{runtime.source.name} is a reranker, and gives no embeddings; give it a --query")
    if query is None:
        make = functools.partial(embedder.embeddings, prompt_name=flags.prompt_name, dimensions=flags.dimensions)
    else:
        make = functools.partial(embedder.scores, query)
    for index, row in enumerate(runtime.pooled(texts, make, show=not sys.stdout.isatty())):
        result = {"embedding": row.tolist()} if query is None else {"score": row.item()}
        print(json.dumps({"index": index, **result}))
