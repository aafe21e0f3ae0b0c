"""Accepts connections on the port that the workers share, and bounds those that have not shown the key."""

import asyncio
import errno
import resource
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from antiphon.scheduler.errors import AtCapacity
from antiphon.server.context import Worker

DEFER_SECONDS = 0.004  # for which a busier worker leaves a new connection to the others
OWN_FILES = 64  # that the process needs for itself
MOST_STRANGERS = 2048


class Visit:
    """One connection. It is a stranger whenever it has no admitted request under way."""

    def __init__(self, doorway: "Doorway") -> None:
        self.doorway = doorway
        self.connecting: asyncio.Task[None] | None = None
        self.transport: asyncio.Transport | None = None
        self.was_admitted = False
        self.unadmitted_requests = 0  # since the last that was admitted

    def end(self) -> None:
        if self.connecting:
            self.connecting.cancel()
        elif self.transport and self.was_admitted:  # a slow reader still gets the end of its response
            self.transport.close()
        elif self.transport:
            self.transport.abort()


class Doorway:
    """Starts to accept at once. A stranger has `opening_seconds`, and the oldest goes when there are too many."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[dict[str, object]], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        worker: Worker,
    ) -> None:
        self.admissions = 0
        self._listener, self._protocol, self._tls = listener, protocol, tls
        self._limits, self._connections = worker.config.limits, worker.peers.connections
        files = _raise_file_limit() - OWN_FILES
        self._most_strangers = min(files // 4, MOST_STRANGERS)
        self._most_admitted = files - self._most_strangers
        self._strangers: dict[Visit, asyncio.TimerHandle] = {}  # oldest first
        self._loop, self._closed = asyncio.get_running_loop(), False
        listener.setblocking(False)
        self._watch()

    @property
    def admitted(self) -> int:
        return self._connections.own

    @contextmanager
    def admitting(self, visit: Visit) -> Iterator[None]:
        """Counts a request that has passed the guards, for the length of the block. Raises AtCapacity."""
        if sum(self._connections.parts) >= (most := self._limits.connections):
            raise AtCapacity(f"all {most} connections are in use (limit: connections)")
        if self.admitted >= self._most_admitted:
            raise AtCapacity("the server has as many connections as it may open files (ulimit -n)")
        self._forget(visit)
        visit.was_admitted, visit.unadmitted_requests = True, 0
        self.admissions += 1
        self._connections.add(1)
        try:
            yield
        finally:
            self._connections.add(-1)
            self.renew(visit)

    def renew(self, visit: Visit) -> None:
        """Gives a stranger `opening_seconds` for its next request."""
        self._forget(visit)
        if not (visit.transport and visit.transport.is_closing()):
            self._strangers[visit] = self._loop.call_later(self._limits.opening_seconds, self._dismiss, visit)

    def close(self) -> None:
        self._closed = True
        self._loop.remove_reader(self._listener)

    def _watch(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener, self._on_waiting)

    def _on_waiting(self) -> None:
        if self.admitted > min(self._connections.parts):
            self._loop.remove_reader(self._listener)
            self._loop.call_later(DEFER_SECONDS, self._accept_late)
        else:
            self._accept()

    def _accept_late(self) -> None:
        self._watch()
        self._accept()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # or the listener would stay ready, and we would spin
                self._loop.remove_reader(self._listener)
                self._loop.call_later(0.1, self._watch)
            return
        if len(self._strangers) >= self._most_strangers:
            self._dismiss(next(iter(self._strangers)))
        self.renew(visit := Visit(self))
        visit.connecting = asyncio.create_task(self._connect(visit, connection))

    async def _connect(self, visit: Visit, connection: socket.socket) -> None:
        try:
            with suppress(OSError):  # such as a failed TLS handshake
                visit.transport, _ = await self._loop.connect_accepted_socket(
                    lambda: self._protocol({"visit": visit}), connection, ssl=self._tls
                )
        finally:
            visit.connecting = None

    def _dismiss(self, visit: Visit) -> None:
        self._forget(visit)
        visit.end()

    def _forget(self, visit: Visit) -> None:
        if timer := self._strangers.pop(visit, None):
            timer.cancel()


def _raise_file_limit() -> int:
    """Raises this process's limit on open files as far as it may, and returns it."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, 2 * (resource.getrlimit(resource.RLIMIT_NOFILE)[1],))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**20 if soft == resource.RLIM_INFINITY else soft
