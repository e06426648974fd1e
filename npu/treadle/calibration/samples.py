"""Text for calibration, which the model writes itself, so that no data set is needed."""

import dataclasses
import random
from collections.abc import Sequence

from treadle import progress
from treadle.engine.sampler import sample
from treadle.models.decoder import Decoder
from treadle.placement import Seat, make_backend, place
from treadle.settings import Settings
from treadle.source import Source
from treadle.step import Draw, Step, pages_for

SEQUENCES, LENGTH = 32, 256
_AT_ONCE = 16  # Enough to hide the reading of the weights. More would only enlarge the cache.


def sample_text(source: Source, threads: int) -> list[list[int]]:
    """Sequences of one length, from the int8 model at temperature 1. Each opens with a random token, for variety."""
    spec = dataclasses.replace(source.spec, predictor=None)
    length, chance = min(LENGTH, spec.context), random.Random(0)
    settings = Settings(quant="int8", device="cpu", threads=threads, max_context=length, max_batch_size=_AT_ONCE)
    placement = place(spec, source.dtype, settings, Seat())
    backend, at_once = make_backend(placement, settings), placement.limits.pages // pages_for(length)
    with source.progress("Loading weights"):
        run = backend.prepare(Decoder(spec, source.weights(backend)).forward)

    tokenizer = source.tokenizer()
    opening = [token for token in tokenizer.encode("")[:1] if token < spec.vocabulary]
    sequences = [[*opening, chance.randrange(spec.vocabulary)][:length] for _ in range(SEQUENCES)]
    with progress.bar("Writing text to calibrate on", SEQUENCES * (length - len(sequences[0])), "token") as bar:
        for first in range(0, SEQUENCES, at_once):
            batch, computed = sequences[first : first + at_once], 0
            while len(batch[0]) < length:
                step, computed = step_for(batch, computed, length), len(batch[0])
                for sequence, logits in zip(batch, run(step), strict=True):
                    sequence.append(sample(logits, Draw(temperature=1, top_k=0, top_p=1, noise=chance.random())))
                bar.update(len(batch))
    return sequences


def step_for(sequences: Sequence[Sequence[int]], start: int, length: int) -> Step:
    """Runs the sequences from `start` on, each in pages for `length` tokens, and asks for their last logits."""
    step, pages = Step(), pages_for(length)
    for index, sequence in enumerate(sequences):
        step.append(0, sequence[start:], start, range(index * pages, (index + 1) * pages), outputs=1)
    return step
