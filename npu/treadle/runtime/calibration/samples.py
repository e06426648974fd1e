"""Text for calibration, which the model writes itself, so that no data set is needed."""

import random
from collections.abc import Sequence
from dataclasses import replace

from treadle.backends.interface import Setup
from treadle.backends.registry import BACKENDS
from treadle.backends.step import NO_SLOT, Chunk, Draw, Limits, Paged, Step, pages_for
from treadle.config.options import Options
from treadle.engine.sampling.sampler import NOT_FINITE, sample
from treadle.model.decoder import Decoder
from treadle.model.spec import Spec
from treadle.runtime import progress
from treadle.runtime.memory import Precision
from treadle.runtime.placement import RankInfo, place
from treadle.runtime.settings import resolve
from treadle.runtime.source import Source
from treadle_common.errors import TreadleError

SEQUENCES, LENGTH = 32, 256
_AT_ONCE = 16  # Enough to hide the reading of the weights. More would only enlarge the cache.


def sample_text(source: Source, threads: int) -> list[list[int]]:
    """Sequences of one length, from the int8 model at temperature 1. Each opens with a random token, for variety."""
    spec = replace(source.spec, predictor=None)
    length, chance = min(LENGTH, spec.context), random.Random(0)
    precision = Precision(settings := resolve(Options(model=source.folder, max_context=length)), source.dtype)
    place([(spec, precision)], settings, RankInfo())  # Refuses a model that is too big.
    limits = limits_for(spec, _AT_ONCE, length, 2 * _AT_ONCE)
    backend = BACKENDS["cpu"].make(Setup(limits, precision.dtype, precision.cache_dtype, threads=threads))
    with source.progress("Loading weights"):
        run = backend.prepare(Decoder(spec, source.loader(backend, "int8")).forward)

    opening = [token for token in source.tokenizer().encode("")[:1] if token < spec.vocabulary]
    sequences = [[*opening, chance.randrange(spec.vocabulary)][:length] for _ in range(SEQUENCES)]
    with progress.bar("Writing text to calibrate on", SEQUENCES * (length - len(sequences[0])), "token") as bar:
        for first in range(0, SEQUENCES, _AT_ONCE):
            batch, computed = sequences[first : first + _AT_ONCE], 0
            while len(batch[0]) < length:
                step, computed = step_for(batch, computed, limits, [None]), len(batch[0])
                for sequence, logits in zip(batch, run(step).logits, strict=True):
                    sequence.append(sample(logits, Draw(temperature=1, top_k=0, top_p=1, noise=chance.random())))
                    if sequence[-1] < 0:
                        raise TreadleError(NOT_FINITE)
                bar.update(len(batch))
    return sequences


def limits_for(spec: Spec, sequences: int, length: int, tokens: int) -> Limits:
    """Each sequence has its own pages throughout, and one slot."""
    states = {cache.state: pages_for(length) if isinstance(cache.state, Paged) else 1 for cache in spec.state()}
    return Limits(tokens, sequences, length, {state: sequences * count for state, count in states.items()})


def step_for(sequences: Sequence[Sequence[int]], start: int, limits: Limits, draws: Sequence[None]) -> Step:
    """Runs the sequences from `start` on."""
    chunks, count = [], pages_for(limits.context)
    for index, sequence in enumerate(sequences):
        pages, slots = (
            range(index * count, (index + 1) * count),
            [index if start else NO_SLOT, *[NO_SLOT] * (len(sequence) - start - 1), index],
        )
        chunks.append(
            Chunk(
                sequence[start:],
                start,
                [pages if isinstance(state, Paged) else slots for state in limits.blocks],
                draws,
            )
        )
    return Step(chunks)
