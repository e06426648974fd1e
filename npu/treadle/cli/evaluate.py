"""`treadle eval`"""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.shared_flags import ModelFlags
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag
from treadle_common.text_files import read_text

if TYPE_CHECKING:
    from treadle.llm import LLM


@dataclass(frozen=True, kw_only=True)
class Options:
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
    model: ModelFlags


def run(argv: list[str]) -> None:
    options = command.parse(Options, argv, "treadle eval --model NAME_OR_FOLDER --text-file PATH [flags]")
    # With a baseline, which is the one that may come from the hub, --revision is the baseline's.
    flags = dataclasses.replace(options.model, revision=None if options.baseline else options.model.revision)
    llm, text = flags.load_with_input(lambda: read_text(options.text_file))
    size = options.window
    if llm._runtime.source.manifest and not options.baseline:
        raise UserError(f"{llm._runtime.source.name} is converted; name the model that it came from with --baseline")
    if size > llm.max_context:
        raise UserError(f"--window {size} is more than the context of {llm.max_context} tokens")
    # The first window has the tokenizer's opening tokens, such as a BOS; the others need them too.
    token_ids, opening = llm.encode(text), llm.encode("")[:1]
    starts = range(0, len(token_ids) - size + 1, size)[: options.windows]
    if not starts:
        raise UserError(
            f"{options.text_file} has {len(token_ids)} tokens, less than a window of {size}; lower --window"
        )
    if len(starts) < options.windows:
        logging.getLogger("treadle").warning("the text fills only %d of %d windows", len(starts), options.windows)
    windows = [opening + token_ids[start + len(opening) : start + size] for start in starts]

    from treadle.measure.quality import measure  # Imports torch, which --help should not wait for.

    quality = measure(llm.logits, _baseline(options, llm).logits, windows)
    if options.json:
        print(json.dumps(dataclasses.asdict(quality)))
        return
    print(f"tokens scored    {quality.tokens}")
    print(f"perplexity       {quality.perplexity:.3f} (float32: {quality.float32_perplexity:.3f})")
    print(f"KL divergence    {quality.kl_divergence:.5f}")
    print(f"top-1 agreement  {quality.top1_agreement:.1%}")


def _baseline(options: Options, llm: "LLM") -> "LLM":
    """On this rank alone, whatever the recipe."""
    shared = {name: getattr(options.model, name) for name in ("revision", "vocab_file", "device", "backend", "threads")}
    name = options.baseline or llm._runtime.source.name
    flags = ModelFlags(model=name, quant="none", dtype="float32", max_context=options.window, **shared)
    baseline = flags.load()
    if baseline._runtime.source.manifest:
        raise UserError(f"{flags.model} is converted; name the model that it came from with --baseline")
    if baseline._runtime.source.spec.vocabulary != llm._runtime.source.spec.vocabulary:
        raise UserError(f"{flags.model} and {llm._runtime.source.name} have different vocabularies")
    return baseline
