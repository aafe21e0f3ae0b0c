"""One bound on the memory that the workers hold for clients. At the bound, whoever holds the most gives way."""

import os
import time
from collections.abc import Callable
from weakref import WeakMethod, WeakSet

from antiphon.scheduler.errors import AtCapacity
from antiphon.server.peers import Tally

BULK_BYTES = 2**20  # of one message or body, after which it shares BULK_BYTES_PER_SECOND with others that are as large
# A MiB costs a worker about 8 ms, which on a machine with few cores it takes from the engine.
BULK_BYTES_PER_SECOND = min(32, 4 * (os.cpu_count() or 1)) * 2**20
LEAST_SPARE_BYTES = 2**15


class Ledger:
    """One worker's accounts."""

    def __init__(self, most_bytes: int, held: Tally) -> None:
        self._most, self._held = most_bytes, held
        self._accounts: WeakSet[Account] = WeakSet()
        self._bulk_free_at = 0.0

    def account(self, give_way: Callable[[AtCapacity], None], spare: bool = False) -> "Account":
        """A new account. `give_way` is a method of its owner's that frees memory, or ends the call with that error.

        What is `spare` can go without ending a call, and so goes first.
        """
        self._accounts.add(account := Account(self, give_way, spare))
        return account

    def bulk_wait(self, arrived: int, so_far: int) -> float:
        """The seconds to wait before reading more of a message, of which `arrived` bytes have just come."""
        if so_far <= BULK_BYTES:
            return 0.0
        now = time.monotonic()
        self._bulk_free_at = max(now, self._bulk_free_at) + arrived / BULK_BYTES_PER_SECOND
        return self._bulk_free_at - now

    def add(self, size: int) -> None:
        self._held.add(size)
        if size > 0 and sum(parts := self._held.parts) > self._most and self._held.own > self._most / len(parts):
            cause = f"the server holds {self._most:,} bytes for its clients, and this one has the most"
            largest = max(self._accounts, key=lambda each: (each.spare and each.size > LEAST_SPARE_BYTES, each.size))
            largest.give_way(AtCapacity(f"{cause} (limit: client_bytes)"))


class Account:
    """The bytes that one object holds for a client. They count for as long as that object keeps its account."""

    def __init__(self, ledger: Ledger, give_way: Callable[[AtCapacity], None], spare: bool) -> None:
        self.size, self.spare = 0, spare
        self._ledger, self._give_way = ledger, WeakMethod(give_way)

    def set(self, size: int) -> None:
        if more := size - self.size:
            self.size = size
            self._ledger.add(more)

    def give_way(self, error: AtCapacity) -> None:
        self.set(0)
        if give_way := self._give_way():
            give_way(error)

    def __del__(self) -> None:
        self.set(0)
