"""`treadle eval`"""

import dataclasses
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.loading import load, load_with_input
from treadle.config.options import Options
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag
from treadle_common.text_files import read_text

if TYPE_CHECKING:
    from treadle.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Scores a text with the model as the flags run it, and with the same model unquantised in float32."""

    text_file: Path = flag("The text, in UTF-8.")
    window: int = flag("Tokens in a window, whose second half is scored.", default=512, minimum=4)
    windows: int = flag("How many windows, from the start of the text.", default=8, minimum=1)
    baseline: str | None = flag(
        "The source of a converted --model, at --revision.",
        default=None,
        metavar="NAME_OR_FOLDER",
    )
    json: bool = flag("Print one JSON object.", default=False)
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle eval --model NAME_OR_FOLDER --text-file PATH [flags]")
    # With a baseline, which is the one that may come from the hub, --revision is the baseline's.
    options = dataclasses.replace(flags.model, revision=None if flags.baseline else flags.model.revision)
    runtime, text = load_with_input(resolve(options, uses=(), picks_adapters=False), lambda: read_text(flags.text_file))
    size = flags.window
    if runtime.source.manifest and not flags.baseline:
        raise UserError(f"{runtime.source.name} is converted; name the model that it came from with --baseline")
    if size > runtime.prompts.context:
        raise UserError(f"--window {size} is more than the context of {runtime.prompts.context} tokens")
    # The first window has the tokenizer's opening tokens, such as a BOS; the others need them too.
    token_ids, opening = runtime.prompts.tokenizer.encode(text), runtime.prompts.tokenizer.encode("")[:1]
    starts = range(0, len(token_ids) - size + 1, size)[: flags.windows]
    if not starts:
        raise UserError(f"{flags.text_file} has {len(token_ids)} tokens, less than a window of {size}; lower --window")
    if len(starts) < flags.windows:
        logging.getLogger("treadle").warning("the text fills only %d of %d windows", len(starts), flags.windows)
    runtime.prompts.check_ids(token_ids, str(flags.text_file))
    windows = [opening + token_ids[start + len(opening) : start + size] for start in starts]

    from treadle.bench.quality import measure  # Imports torch, which --help should not wait for.

    quality = measure(runtime.logits, _baseline(flags, runtime).logits, windows)
    if flags.json:
        print(json.dumps(dataclasses.asdict(quality)))
        return
    print(f"tokens scored    {quality.tokens}")
    print(f"perplexity       {quality.perplexity:.3f} (float32: {quality.float32_perplexity:.3f})")
    print(f"KL divergence    {quality.kl_divergence:.5f}")
    print(f"top-1 agreement  {quality.top1_agreement:.1%}")


def _baseline(flags: Flags, runtime: "Runtime") -> "Runtime":
    """On this rank alone, whatever the recipe."""
    shared = {name: getattr(flags.model, name) for name in ("revision", "vocab_file", "device", "backend", "threads")}
    name = flags.baseline or os.fspath(runtime.settings.model)
    baseline = load(resolve(Options(model=name, quant="none", dtype="float32", max_context=flags.window, **shared)))
    if baseline.source.manifest:
        raise UserError(f"{name} is converted; name the model that it came from with --baseline")
    if baseline.source.spec.vocabulary != runtime.source.spec.vocabulary:
        raise UserError(f"{name} and {runtime.source.name} have different vocabularies")
    return baseline
