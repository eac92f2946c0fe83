"""The host's account of the pages: which are in use or free, and which prefixes they hold."""

import abc
import bisect
import itertools
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from jaxspec.models.caches.window import Window

NO_PAGE = -1
"""In a table, at the places that a window has passed."""
Prefixes = Callable[[int], Hashable]
"""Names a sequence's prefix of some length. Equal names mean equal tokens."""
_TOKENS = operator.attrgetter("tokens")
_TOKEN_BYTES = 4
"""The index keeps tokens as the bytes of int32s, which are quick to slice and compare."""


def count_pages(tokens: int, page_size: int) -> int:
    """The pages that so many tokens take."""
    return -(-tokens // page_size)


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

    def prefixes(self, tokens: ArrayLike, pages: Sequence[int]) -> Prefixes:
        """Names for the prefixes of `tokens`, as far as `match` found them in `pages`."""
        parents = [self._root, *(self._entries[page] for page in pages)]
        data = np.asarray(tokens, np.int32).tobytes()

        def name(length: int) -> Hashable:
            end = length * _TOKEN_BYTES
            place = (end - 1) // self._size
            return parents[place], data[place * self._size : end]

        return name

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


class _Pool(abc.ABC):
    """Reference counts for a group's pages. Each is in just one of `users`, `idle` and `free`.

    Attributes:
        users: For each page in use, how many jobs hold it.
        idle: The pages that no job holds but that others can find, least recently used first.
    """

    def __init__(self, page_size: int) -> None:
        self.size, self._page_size = 0, page_size
        self.users: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()
        self.free: list[int] = []

    @abc.abstractmethod
    def is_known(self, page: int) -> bool:
        """Whether others can find it."""

    @abc.abstractmethod
    def _forget(self, page: int) -> list[int]:
        """Makes it unknown. Returns it, and the pages that were known only through it."""

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def grow(self, size: int) -> None:
        self.free += range(self.size, size)
        self.size = size

    def turns(self, span: range) -> Sequence[int]:
        """For each page that a prefill of `span` writes to, which of its new pages that is."""
        return range(count_pages(span.stop, self._page_size) - span.start // self._page_size)

    def take(self, count: int) -> list[int]:
        """Pages to write to: free ones first, then those longest unused."""
        while len(self.free) < count:
            self.unpublish(next(iter(self.idle)))
        pages = [self.free.pop() for _ in range(count)]
        self.users.update(pages)
        return pages

    def unpublish(self, page: int) -> None:
        """Sees to it that others cannot find a page."""
        if self.is_known(page):
            self._discard(self._forget(page))

    def hold(self, pages: Sequence[int]) -> None:
        """Adds a user to pages that are in use or idle."""
        for page in filter(NO_PAGE.__ne__, pages):
            self.idle.pop(page, None)
            self.users[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Takes a user from each page. The last are evicted first, since they need the others."""
        for page in filter(NO_PAGE.__ne__, reversed(pages)):
            if others := self.users.pop(page) - 1:
                self.users[page] = others
            elif self.is_known(page):
                self.idle[page] = None
            else:
                self.free.append(page)

    def _discard(self, unknown: Iterable[int]) -> None:
        for page in unknown:
            if page in self.idle:
                del self.idle[page]
                self.free.append(page)


class PagePool(_Pool):
    """The pages of the layers that see every token. Others can find any prefix in them."""

    def __init__(self, page_size: int) -> None:
        super().__init__(page_size)
        self.index = PrefixIndex(page_size)

    def is_known(self, page: int) -> bool:
        return page in self.index

    def publish(self, tokens: ArrayLike, pages: Sequence[int]) -> list[int]:
        """Lets others find `tokens`. Returns where: in `pages`, or in those that had them first."""
        found, replaced = self.index.add(tokens, pages)
        self._discard(replaced)
        return found

    def _forget(self, page: int) -> list[int]:
        return self.index.remove(page)


class WindowPool(_Pool):
    """The pages of the layers with one window. Others can find only those of a checkpoint."""

    def __init__(self, page_size: int, window: Window) -> None:
        super().__init__(page_size)
        self._window = window
        self._pages: dict[Hashable, int] = {}  # By the prefix that ends in the page.
        self._names: dict[int, list[Hashable]] = {}

    def is_known(self, page: int) -> bool:
        return page in self._names

    def turns(self, span: range) -> Sequence[int]:
        """A long prefill goes round a ring of pages, so it needs no more than one window's."""
        size = self._page_size
        sinks = max(count_pages(self._window.sinks, size) - span.start // size, 0)
        ring = count_pages(self._window.recent, size) + 1
        return [min(turn, sinks + (turn - sinks) % ring) for turn in super().turns(span)]

    def drop_passed(self, table: list[int], length: int) -> list[int]:
        """Takes the pages that a row of `length` no longer needs out of `table`, and gives them."""
        start, stop = self._window.passed_pages(length, self._page_size)
        passed = []
        while stop > start and table[stop := stop - 1] != NO_PAGE:
            passed.append(table[stop])
            table[stop] = NO_PAGE
        return passed

    def has(self, prefixes: Prefixes, length: int) -> bool:
        """Whether it has the window before `length`."""
        return all(name in self._pages for _, name in self._needed(prefixes, length))

    def find(self, prefixes: Prefixes, length: int) -> list[int]:
        """The table of a window that it `has`."""
        table = [NO_PAGE] * count_pages(length, self._page_size)
        for place, name in self._needed(prefixes, length):
            table[place] = self._pages[name]
        return table

    def publish(self, prefixes: Prefixes, length: int, table: Sequence[int]) -> list[int]:
        """Lets others find the window before `length`, which `table` holds. Returns its `find`."""
        for place, name in self._needed(prefixes, length):
            if name not in self._pages:
                self._pages[name] = table[place]
                self._names.setdefault(table[place], []).append(name)
        return self.find(prefixes, length)

    def _needed(self, prefixes: Prefixes, length: int) -> Iterator[tuple[int, Hashable]]:
        """The place and the name of each page that a row of `length` needs, the last first."""
        size = self._page_size
        count, (start, stop) = count_pages(length, size), self._window.passed_pages(length, size)
        for place in itertools.chain(
            range(count - 1, max(start, stop) - 1, -1), range(min(start, count))
        ):
            yield place, prefixes(min((place + 1) * size, length))

    def _forget(self, page: int) -> list[int]:
        for name in self._names.pop(page):
            del self._pages[name]
        return [page]
