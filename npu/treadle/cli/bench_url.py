"""`treadle bench --url`"""

import dataclasses
import importlib.util
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.bench.load import PERCENTILES, Result, Target, random_prompts
from treadle.runtime import progress
from treadle_common import command, flags
from treadle_common.errors import TreadleError, UserError
from treadle_common.flags import flag

_log = logging.getLogger("treadle")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Measures an OpenAI-style server's throughput and latency, for each number of clients."""

    url: str = flag("The server, such as http://127.0.0.1:8000.", metavar="URL")
    model: str | None = flag("The model's name there. Default: the first that it lists.", default=None)
    api_key: str | None = flag("The server's key. Default: $TREADLE_API_KEY.", default=None)
    clients: tuple[int, ...] = flag("How many clients send at once.", default=(1, 4, 16), minimum=1, maximum=1024)
    rounds: int = flag("How many requests each client sends.", default=4, minimum=1)
    prompt_tokens: int = flag("The length of a prompt, in words of about one token.", default=128, minimum=1)
    new_tokens: int = flag("The length of an answer.", default=128, minimum=2)
    timeout: float = flag("A request fails after this many seconds of silence.", default=600, minimum=0.001)
    plot: Path | None = flag("Draw latency against throughput in this .png, .svg or .pdf file.", default=None)
    json: bool = flag("Print one JSON object.", default=False)


def is_meant(argv: Sequence[str]) -> bool:
    """Whether `treadle bench` was given --url, which may stand in a flagfile."""
    if any(argument.partition("=")[0] == "--url" for argument in argv):
        return True
    try:
        flags.parse(Options, argv)
    except (UserError, flags.HelpRequested):
        return False
    return True


def run(argv: list[str]) -> None:
    options = command.parse(Options, argv, "treadle bench --url URL [flags]")
    if options.plot:
        _check_plot(options.plot)
    target = Target(options.url, options.api_key or os.environ.get("TREADLE_API_KEY"), options.timeout)
    model = options.model or target.first_model()
    results = []
    with progress.bar("Measuring", 1 + sum(options.clients) * options.rounds, "request") as bar:
        target.run(model, random_prompts(1, options.prompt_tokens), 2, 1, bar.update)  # The warm-up.
        for clients in options.clients:
            prompts = random_prompts(clients * options.rounds, options.prompt_tokens)
            results.append(target.run(model, prompts, options.new_tokens, clients, bar.update))
    report = {"url": options.url, "model": model, "runs": [dataclasses.asdict(result) for result in results]}
    print(json.dumps(report) if options.json else _table(results))
    if any(result.new_tokens < (result.requests - result.failed) * options.new_tokens for result in results):
        _log.warning("some answers were shorter than --new-tokens; the server may not know ignore_eos")
    if options.plot:
        from treadle.bench.load_plot import write_plot  # matplotlib takes a second to import.

        write_plot(results, model, options.plot)
    if errors := [result.first_error for result in results if result.failed]:
        raise TreadleError(f"{sum(result.failed for result in results)} of the requests failed; the first: {errors[0]}")


def _check_plot(path: Path) -> None:
    """Before the measurement, which may take minutes."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UserError(f"--plot: there is no folder {path.parent}")
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib; install the extra: pip install 'treadle[serve]'")


def _table(results: Sequence[Result]) -> str:
    ranks = [f"p{rank}" for rank in PERCENTILES]
    width = 9 * len(ranks)
    lines = [
        f"{'':>27}{'first token, ms':>{width}}{'between tokens, ms':>{width}}",
        f"{'clients':>7}{'failed':>8}{'tokens/s':>12}" + "".join(f"{rank:>9}" for rank in ranks * 2),
    ]
    for result in results:
        sets = (result.first_token_ms, result.inter_token_ms)
        cells = "".join(f"{each[rank]:>9.1f}" if each else f"{'-':>9}" for each in sets for rank in ranks)
        lines.append(f"{result.clients:>7}{result.failed:>8}{result.tokens_per_second:>12.1f}{cells}")
    return "\n".join(lines)
