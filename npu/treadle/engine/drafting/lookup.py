"""Drafts from the request's own tokens."""

import weakref
from collections.abc import Sequence

from treadle.engine.drafting.drafter import Drafter, Progress
from treadle.engine.request import Request


class Lookup(Drafter):
    """Finds the last tokens earlier in the sequence, and drafts what followed them there.

    A draft that fails has cost a row, so a short match, which is often chance, earns few drafts or none.
    """

    _KEY_TOKENS = 4

    def __init__(self, next_n: int) -> None:
        super().__init__(next_n)
        self._indexes: weakref.WeakKeyDictionary[Request, tuple[int, dict[tuple[int, ...], int]]]
        self._indexes = weakref.WeakKeyDictionary()

    def draft(self, batch: Sequence[Progress]) -> None:
        for request, _, room, _ in batch:
            if not room:
                continue
            tokens, size = request.token_ids, self._KEY_TOKENS
            indexed, ends = self._indexes.get(request) or (size, {})
            ends.update((tuple(tokens[end - size : end]), end) for end in range(indexed, len(tokens)))
            self._indexes[request] = max(indexed, len(tokens)), ends
            if (end := ends.get(tuple(tokens[-size:]))) is None:
                continue
            count = 1
            while count < room and size + count <= end and tokens[end - size - count] == tokens[-size - count]:
                count += 1
            # Past the end of the sequence, the repeat goes on.
            request.drafts = [tokens[end + ahead % (len(tokens) - end)] for ahead in range(count)]
