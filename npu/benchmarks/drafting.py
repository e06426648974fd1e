"""What drafting by lookup gains on an edit that copies most of its prompt, and costs where nothing repeats."""

import itertools
import time
from dataclasses import dataclass

from treadle import LLM, Sampling
from treadle.runtime import progress
from treadle_common import command
from treadle_common.errors import TreadleError
from treadle_common.flags import flag

_CODE = '''def summarise(readings, limit=100):
    """Returns the count, the mean and the peak of the readings that lie under the limit."""
    kept = [reading for reading in readings if reading is not None and reading < limit]
    if not kept:
        raise ValueError("there is no reading under the limit")
    total = sum(kept)
    peak = max(kept)
    print(f"kept {len(kept)} of {len(readings)} readings, with a peak of {peak}")
    return {"count": len(kept), "mean": total / len(kept), "peak": peak}
'''
_TASKS = {
    "Rename a function": f"Rename this function to describe, and give the whole of it.\n\n```python\n{_CODE}```",
    "Write a story": "Write a story about a lighthouse keeper who finds a map.",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Greedy decoding with and without drafts, in turns. The time is from the first token to the last."""

    model: str = flag("A hub name or a folder.", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    next_n: int = flag("Most drafts in a step.", default=11, minimum=1)
    rounds: int = flag("How often each runs; the median counts.", default=5, minimum=1)


def measure(argv: list[str]) -> None:
    options = command.parse(Options, argv, "drafting [flags]")
    models = LLM(options.model), LLM(options.model, next_n=options.next_n, drafter="lookup")
    print("| Task | New tokens | Plain, tokens/s | With lookup | Ratio | Drafts accepted |\n|---|--:|--:|--:|--:|--:|")
    for name, task in _TASKS.items():
        print(f"| {name} | {_row(*models, task, options.rounds)} |", flush=True)


def _row(plain: LLM, drafting: LLM, task: str, rounds: int) -> str:
    prompt = plain.chat_prompt([{"role": "user", "content": task}])
    answers: set[tuple[int, ...]] = set()

    def one_round() -> tuple[float, float]:
        """The two answers take turns every few tokens, so that both meet the same drift."""
        streams = [llm.stream([prompt], Sampling(max_new_tokens=140)) for llm in (plain, drafting)]
        pieces, seconds = [[next(stream)] for stream in streams], [0.0, 0.0]
        while not all(own[-1].output for own in pieces):
            for index, stream in enumerate(streams):
                start = time.perf_counter()
                pieces[index] += itertools.islice(stream, 24)
                seconds[index] += time.perf_counter() - start
        answers.update(tuple(own[-1].output.token_ids) for own in pieces if own[-1].output)
        bar.update()
        return (len(pieces[0]) - 1) / seconds[0], (len(pieces[1]) - 1) / seconds[1]

    engine = drafting._runtime.engine
    engine.accepted = engine.drafted = 0
    with progress.bar("Measuring", rounds, "round") as bar:
        without, using = sorted((one_round() for _ in range(rounds)), key=lambda pair: pair[1] / pair[0])[rounds // 2]
    if len(answers) != 1:
        raise TreadleError("drafting changed the answer")
    accepted = f"{engine.accepted // rounds} of {engine.drafted // rounds}"
    return f"{len(answers.pop())} | {without:.1f} | {using:.1f} | {using / without:.2f}x | {accepted}"


if __name__ == "__main__":
    command.run("drafting", measure)
