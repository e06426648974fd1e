"""Times a stream of pieces, step by step."""

import collections
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from treadle.runtime.outputs import Piece
from treadle.runtime.timing import summarize

if TYPE_CHECKING:
    from treadle.engine.encoder import EncoderEngine
    from treadle.engine.engine import Engine


class Stopwatch:
    def __init__(self, engine: "Engine | EncoderEngine") -> None:
        self._engine = engine
        self._times: list[float] = []
        self._tokens: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        """For each prompt, how many tokens came at each of the times."""

    def time(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        start, step = time.perf_counter(), None
        for piece in pieces:
            if step != self._engine.steps:
                step = self._engine.steps
                self._times.append(time.perf_counter() - start)
            self._tokens[piece.index][len(self._times) - 1] += 1
            yield piece

    def report(self) -> Iterator[str]:
        """The steps of the longest answer, the drafts' fate and, for several prompts, the throughput."""
        longest, engine = max(self._tokens.values(), key=collections.Counter.total), self._engine
        ends = [self._times[step] for step in longest]
        seconds = [end - start for start, end in zip([0.0, *ends], ends, strict=False)]
        timing = summarize(seconds, list(longest.values()))
        yield timing.describe()
        if engine.drafted:
            yield f"{engine.accepted} of {engine.drafted} drafts accepted ({engine.accepted / engine.drafted:.0%})" + (
                f"; {timing.decode_tokens / timing.decode_steps:.2f} tokens a step" if timing.decode_steps else ""
            )
        if len(self._tokens) > 1:
            tokens = sum(counts.total() for counts in self._tokens.values())
            yield f"{tokens} tokens for {len(self._tokens)} prompts, {tokens / self._times[-1]:.1f} a second"
