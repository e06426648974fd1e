"""Drafts from a smaller model, or from an MTP layer."""

from collections.abc import Sequence

from treadle.backends.step import Chunk, Draw, RunStep, Step
from treadle.engine.drafting.drafter import Drafter, Progress
from treadle.engine.sampling.sampler import sample

_GREEDY = Draw(0.0, 0, 1.0, 0.0)


class ModelDrafter(Drafter):
    """Its state lies in the same blocks as the model's, so it follows every step."""

    def __init__(self, next_n: int, run_step: RunStep, *, is_mtp: bool, vocabulary: int) -> None:
        """`vocabulary` is what both models know. An MTP layer is given, at each position, the token after it."""
        super().__init__(next_n)
        self._run_step, self._shift, self._vocabulary = run_step, int(is_mtp), vocabulary

    def draft(self, batch: Sequence[Progress]) -> None:
        shift, spans = self._shift, []
        for each in batch:
            end = each.request.computed + (each.room > 0 and not shift)
            # A request that has ended has no next token, and any will do.
            spans.append((each, [*each.request.token_ids[each.start + shift : end + shift], 0][: end - each.start]))
        while spans:
            step = Step([self._chunk(*span) for span in spans])
            wanting, spans = [span for span in spans if span[0].room], []
            for (each, tokens), output, draw in zip(wanting, self._run_step(step).rows(), step.draws, strict=True):
                if 0 <= (token := sample(output, draw or _GREEDY)) < self._vocabulary:
                    each.request.drafts.append(token)
                    after = each._replace(start=each.start + len(tokens), room=each.room - 1)
                    spans += [(after, [token])] * (after.room > 0)

    def _chunk(self, progress: Progress, tokens: list[int]) -> Chunk:
        request, start, room, cache = progress
        # With the noise that the model will draw with, a draft agrees more often.
        draws = [request.draw(len(request.token_ids) + len(request.drafts)) or _GREEDY] if room else []
        known = [token if token < self._vocabulary else 0 for token in tokens]
        # An MTP layer also names the place of the token that will read its state.
        return Chunk(
            known, start, cache.tables(request, start, start + len(tokens) + self._shift), draws, request.replica
        )
