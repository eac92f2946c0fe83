"""The host's account of the pages: which are in use or free, and which prefixes they hold."""

import bisect
import operator
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

_TOKENS = operator.attrgetter("tokens")
_TOKEN_BYTES = 4
"""The index keeps tokens as the bytes of int32s, which are quick to slice and compare."""


@dataclass(eq=False)
class _Entry:
    """A page whose first slots hold `tokens`, after those of its ancestors.

    Only a full page has children. They are sorted, and no child is a prefix of another.
    """

    page: int
    tokens: bytes
    parent: "_Entry | None"
    children: list["_Entry"] = field(default_factory=list)

    def closest(self, tokens: bytes) -> tuple["_Entry", int]:
        """The child that has most of its start in common with `tokens`, and how many bytes."""
        place = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        if place < len(self.children) and self.children[place].tokens.startswith(tokens):
            return self.children[place], len(tokens)
        nearby = self.children[max(place - 1, 0) : place + 1]
        scored = [(child, _in_common(child.tokens, tokens)) for child in nearby]
        return max(scored, key=operator.itemgetter(1), default=(self, 0))


class PrefixIndex:
    """Finds the pages that hold the longest known prefix: a trie with a page at each node."""

    def __init__(self, page_size: int) -> None:
        self._size, self._root = page_size * _TOKEN_BYTES, _Entry(-1, b"", None)
        self._entries: dict[int, _Entry] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def match(self, tokens: ArrayLike) -> tuple[list[int], int]:
        """The pages with the longest prefix, and its length, which may end inside the last."""
        entry, pages, length, data = self._root, [], 0, np.asarray(tokens, np.int32).tobytes()
        while length == len(pages) * self._size:
            entry, count = entry.closest(data[length : length + self._size])
            if not count:
                break
            pages.append(entry.page)
            length += count
        return pages, length // _TOKEN_BYTES

    def add(self, tokens: ArrayLike, pages: Sequence[int]) -> tuple[list[int], list[int]]:
        """Notes that `pages` hold `tokens`.

        Returns the pages that `match` now finds for them, and the shorter pages that were replaced.
        """
        parent, found, replaced, data = self._root, [], [], np.asarray(tokens, np.int32).tobytes()
        for start, page in zip(range(0, len(data), self._size), pages, strict=False):
            own = data[start : start + self._size]
            entry, count = parent.closest(own)
            if count < len(own):
                place = bisect.bisect_left(parent.children, own, key=_TOKENS)
                before = parent.children[place - 1] if place else None
                if before is not None and own.startswith(before.tokens):
                    replaced += self.remove(before.page)
                entry = self._entries[page] = _Entry(page, own, parent)
                bisect.insort(parent.children, entry, key=_TOKENS)
            parent = entry
            found.append(entry.page)
        return found, [page for page in replaced if page not in self]

    def remove(self, page: int) -> list[int]:
        """Forgets a page and those that follow it, and returns them all."""
        gone = [first := self._entries[page]]
        assert first.parent is not None
        siblings = first.parent.children
        del siblings[bisect.bisect_left(siblings, first.tokens, key=_TOKENS)]
        for entry in gone:
            gone += entry.children
            del self._entries[entry.page]
        return [entry.page for entry in gone]


def _in_common(first: bytes, second: bytes) -> int:
    """The bytes of the whole tokens that both begin with."""
    size = min(len(first), len(second))
    differing_bits = (int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * _TOKEN_BYTES) * _TOKEN_BYTES


class PagePool:
    """Reference counts for the pages. Each is in just one of `users`, `idle` and `free`.

    Attributes:
        users: For each page in use, how many jobs hold it.
        idle: The pages that no job holds but that `index` lists, least recently used first.
    """

    def __init__(self, page_size: int) -> None:
        self.size, self.index = 0, PrefixIndex(page_size)
        self.users: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()
        self.free: list[int] = []

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def grow(self, size: int) -> None:
        self.free += range(self.size, size)
        self.size = size

    def take(self, count: int) -> list[int]:
        """Pages to write to: free ones first, then those longest unused."""
        while len(self.free) < count:
            self._discard(self.index.remove(next(iter(self.idle))))
        pages = [self.free.pop() for _ in range(count)]
        self.users.update(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        """Adds a user to pages that are in use or idle."""
        for page in pages:
            self.idle.pop(page, None)
            self.users[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Takes a user from each page. The last are evicted first, since they need the others."""
        for page in reversed(pages):
            if others := self.users.pop(page) - 1:
                self.users[page] = others
            elif page in self.index:
                self.idle[page] = None
            else:
                self.free.append(page)

    def publish(self, tokens: ArrayLike, pages: Sequence[int]) -> list[int]:
        """Lets others find `tokens`. Returns where: in `pages`, or in those that had them first."""
        found, replaced = self.index.add(tokens, pages)
        self._discard(replaced)
        return found

    def _discard(self, unknown: Iterable[int]) -> None:
        for page in unknown:
            if page in self.idle:
                del self.idle[page]
                self.free.append(page)
