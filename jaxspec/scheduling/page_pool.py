"""The host's account of which pages are in use, worth keeping, or free."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from jaxspec.scheduling.prefix_index import PrefixIndex


class PagePool:
    """Each page is in just one of `users`, `idle` and `free`.

    Attributes:
        users: How many hold each page that is in use.
        idle: Those that none holds but the index knows, longest unused first.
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
        """Takes a user away. A sequence's last pages then go first, as they need the others."""
        for page in reversed(pages):
            self.users[page] -= 1
            if self.users[page]:
                continue
            del self.users[page]
            if page in self.index:
                self.idle[page] = None
            else:
                self.free.append(page)

    def publish(self, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Lets others find `tokens` in `pages`."""
        self._discard(self.index.add(tokens, pages))

    def _discard(self, unknown: Iterable[int]) -> None:
        for page in unknown:
            if page in self.idle:
                del self.idle[page]
                self.free.append(page)
