"""Which session holds which KV page. The tensors are elsewhere: they follow `edits` and `copies` before each launch."""

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

from antiphon.scheduler.errors import AtCapacity, ContextFull

PAGE_TOKENS = 16
SCRATCH = 0  # the page, and the slot, that padding and discarded rows write to
CACHED_PREFIXES = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Prefix(NamedTuple):
    """A prompt that stays at the start of a session's pages for life. Equal ones reserve their full pages once."""

    key: Hashable
    tokens: int
    live: bool  # live sessions do not wait for others to read a prompt, so each kind may have its own copy


class PagePool:
    """Pages 1 to `size`, with reference counts and a cache of prefixes that sessions share."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.reserved = 0
        self.edits: dict[tuple[int, int], int] = {}  # (slot, place in its table) -> page
        self.copies: list[tuple[int, int]] = []  # (from, to), in order
        self._unused = list(range(size, SCRATCH, -1))  # a stack, so that the same few pages stay warm
        self._holders: Counter[int] = Counter()  # sessions
        self._cachers: Counter[int] = Counter()  # prefixes
        self._prefixes: dict[Hashable, tuple[list[int], int]] = {}  # pages and tokens, least recently used first
        self._keepers: dict[Prefix, list[PageTable]] = {}
        self._wanted: deque[int] = deque(maxlen=8 * CACHED_PREFIXES)  # hashes of the prefixes asked for lately
        self._repeated: set[Hashable] = set()  # cached prefixes that were asked for more than once

    @property
    def free(self) -> int:
        """The number of pages that no session holds. A cached prefix gives way as soon as its pages are needed."""
        return self.size - len(self._holders)

    def unshared(self, pages: int, prefix: Prefix | None) -> int:
        """How many of a session's `pages` no other session has reserved for the same prefix."""
        return pages - prefix.tokens // PAGE_TOKENS if prefix and prefix in self._keepers else pages

    def extend(self, count: int) -> None:
        self._unused[:0] = range(self.size + count, self.size, -1)
        self.size += count

    def shed(self) -> list[int]:
        """Drops the cached prefixes that only one session has asked for. Returns the pages that now hold nothing."""
        for key in self._prefixes.keys() - self._repeated:
            self._evict(key)
        return sorted(self._unused)

    def _take(self) -> int:
        while not self._unused:
            self._evict(next(iter(self._prefixes)))
        page = self._unused.pop()
        self._holders[page] += 1
        return page

    def _drop(self, page: int, counts: Counter[int]) -> None:
        counts[page] -= 1
        if not counts[page]:
            del counts[page]
            if page not in self._holders and page not in self._cachers:
                self._unused.append(page)

    def _evict(self, key: Hashable) -> None:
        pages, _ = self._prefixes.pop(key)
        self._repeated.discard(key)
        for page in pages:
            self._drop(page, self._cachers)


class PageTable:
    """One session's pages in one pool. Its reservation means that growing never finds the pool empty."""

    def __init__(self, pool: PagePool, slot: int, reserved: int, prefix: Prefix | None = None) -> None:
        self.pages: list[int] = []
        self.most_tokens = reserved * PAGE_TOKENS
        self._pool = pool
        self._slot = slot
        self._prefix = prefix
        self._holds_prefix = False
        pool.reserved += pool.unshared(reserved, prefix)
        if prefix:
            pool._keepers.setdefault(prefix, []).append(self)

    def grow(self, tokens: int) -> None:
        if tokens > self.most_tokens:
            raise ContextFull(f"the {self._pool.name} needs {tokens} tokens of context and has {self.most_tokens}")
        for _ in range(pages_for(tokens) - len(self.pages)):
            self._append(self._pool._take())

    def reserve(self, tokens: int) -> None:
        """Raises its reservation to `tokens`, if the pool has that much to spare."""
        pool, more = self._pool, pages_for(tokens) - pages_for(self.most_tokens)
        if more > pool.size - pool.reserved:
            raise AtCapacity(f"the {pool.name} has no room for a context of {tokens:,} tokens (limit: pages)")
        if more > 0:
            pool.reserved += more
            self.most_tokens += more * PAGE_TOKENS

    def trim(self, tokens: int) -> None:
        """Keeps the first `tokens`, and leaves the table ready to be written from there on."""
        pool = self._pool
        while len(self.pages) > pages_for(tokens):
            self._pop()
        last = self.pages[-1] if self.pages else SCRATCH
        if tokens % PAGE_TOKENS and pool._holders[last] + pool._cachers[last] > 1:  # shared pages are never written
            self._pop()
            self._append(pool._take())
            pool.copies.append((last, self.pages[-1]))

    def drop(self, index: int) -> None:
        """Gives back one full page. Those after it move down."""
        self._pool._drop(self.pages.pop(index), self._pool._holders)
        for place, page in enumerate([*self.pages[index:], SCRATCH], index):
            self._pool.edits[self._slot, place] = page

    def share(self, key: Hashable, tokens: int) -> None:
        """Offers this table, which holds exactly `tokens`, to later sessions."""
        pool, self._holds_prefix = self._pool, True
        if key not in pool._prefixes:
            pool._prefixes[key] = (list(self.pages), tokens)
            pool._cachers.update(self.pages)
            if hash(key) in pool._wanted:
                pool._repeated.add(key)
            pool._wanted.append(hash(key))
            if len(pool._prefixes) > CACHED_PREFIXES:
                pool._evict(next(iter(pool._prefixes)))
            self.trim(tokens)

    def adopt(self, key: Hashable) -> bool:
        """Starts this empty table from a shared prefix, if there is one.

        A prefix that it has reserved with other sessions comes from one of them, as the cache may have lost it.
        """
        pool, prefix = self._pool, self._prefix
        if prefix and (keeper := next((table for table in pool._keepers[prefix] if table._holds_prefix), None)):
            pages, tokens = keeper.pages[: pages_for(prefix.tokens)], prefix.tokens
        elif key in pool._prefixes and pool._prefixes[key][1] <= self.most_tokens:
            pages, tokens = pool._prefixes[key] = pool._prefixes.pop(key)
        else:
            return False
        self._holds_prefix = True
        pool._repeated |= {key} & pool._prefixes.keys()
        pool._holders.update(pages)
        for page in pages:
            self._append(page)
        self.trim(tokens)
        return True

    def release(self) -> None:
        self.trim(0)
        pool, prefix = self._pool, self._prefix
        if prefix:
            pool._keepers[prefix].remove(self)
            if not pool._keepers[prefix]:
                del pool._keepers[prefix]
        pool.reserved -= pool.unshared(pages_for(self.most_tokens), prefix)

    def _append(self, page: int) -> None:
        self._pool.edits[self._slot, len(self.pages)] = page
        self.pages.append(page)

    def _pop(self) -> None:
        self._pool._drop(self.pages.pop(), self._pool._holders)
        self._pool.edits[self._slot, len(self.pages)] = SCRATCH
