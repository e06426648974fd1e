"""One group's blocks."""

import collections
from collections.abc import Sequence


class Pool:
    """A released block with a key keeps its contents until nothing else is left to hand out.

    Blocks that were never used come after empty ones, so the cache touches memory only as it fills.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._untouched_from = 0
        self._empty: list[int] = []
        self._reusable: collections.OrderedDict[int, None] = collections.OrderedDict()  # Next to go first.
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self._holders)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._untouched_from < self.total:
            block = self._untouched_from
            self._untouched_from += 1
        else:
            block, _ = self._reusable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        return self.hold(block)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def __getitem__(self, key: bytes) -> int:
        return self._block_of[key]

    def hold(self, block: int) -> int:
        self._reusable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Lets others find a block that will not change again."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # From the end, so that a sequence's start, which more prompts share, is evicted last.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._reusable[block] = None
                    self._reusable.move_to_end(block, last=not evict_first)
                else:
                    self._empty.append(block)
