"""`LLM`'s calls when every rank makes them: each gets the answers to its own prompts, and equal calls run once."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from treadle.distributed.ranks import describe_error, restore_error
from treadle.runtime.executor import Executor
from treadle_common.errors import TreadleError, UserError


class JointCalls:
    def __init__(self, executor: Executor) -> None:
        self._executor, self.ranks, self._busy = executor, executor.ranks, threading.Lock()

    @contextlib.contextmanager
    def gather(self, own: Callable[[], Any]) -> Iterator[tuple[list[Any], int]]:
        """For the length of a call: the different arguments that the ranks have, and which is this rank's."""
        if not self._busy.acquire(blocking=False):
            raise UserError("with several ranks an LLM takes one call at a time; finish or close the open stream")
        try:
            with self.ranks.together():
                arguments = own()
            everyone = self.ranks.all_gather(arguments)
            distinct = [each for rank, each in enumerate(everyone) if everyone.index(each) == rank]
            yield distinct, distinct.index(everyone[self.ranks.rank])
        finally:
            self._busy.release()

    def relay(self, work: Callable[[], Iterator[Any]]) -> Generator[Any, None, None]:
        """Rank 0 does the work while the others run its steps. All yield what it yields, and raise what it raises."""
        if self.ranks.rank:
            while (message := self._executor.follow())[0] == "item":
                yield message[1]
            if message[1]:
                raise restore_error(message[1])
            return
        problem = None
        try:
            for item in work():
                self._executor.tell("item", item)
                yield item
        except TreadleError as error:
            problem = describe_error(error)
            raise
        finally:
            if not self._executor.is_in_step:
                self._executor.tell("end", problem)
