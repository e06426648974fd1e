"""A device that answers as late as it may."""

import collections

from treadle.backends.step import Late, Result, Step


class LateDevice:
    """Wraps a `RunStep` that draws every row that has a `Draw`. A step runs only once it or a later one is read."""

    def __init__(self, run_step):
        self._run_step, self._queue, self._drawn = run_step, collections.deque(), []
        self.launched = []
        self.depths = []
        """How many steps were under way at each wait."""

    def __call__(self, step):
        results = []
        self.launched.append(step)
        self._queue.append((step, results))

        def wait():
            self.depths.append(len(self._queue))
            while not results:
                self._run(*self._queue.popleft())
            if len(results[0].logits):
                assert not self._queue, "the next step may overwrite these logits"
            return results[0]

        return Late(wait)

    def _run(self, step, results):
        chunks = [
            chunk._replace(token_ids=[self._drawn[~each] if each < 0 else each for each in chunk.token_ids])
            for chunk in step.chunks
        ]
        result = self._run_step(Step(chunks))
        self._drawn = [*result.tokens.values()]
        results.append(Result(result.logits.copy(), result.tokens))
