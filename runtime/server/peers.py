"""How the workers of one server reach each other: counts in shared memory, and a Unix socket each."""

import mmap
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from antiphon.server.config import MOST_WORKERS

_TALLIES = 2


class Folder(NamedTuple):
    """A temporary folder that only the server's user can enter."""

    path: str

    @classmethod
    def create(cls, path: str) -> Self:
        Path(path, "tallies").write_bytes(bytes(8 * _TALLIES * MOST_WORKERS))
        return cls(path)

    @property
    def engine(self) -> str:
        return f"{self.path}/engine"

    def worker(self, index: int) -> str:
        return f"{self.path}/worker-{index}"


class Peers:
    """One worker's view of them all, itself included."""

    def __init__(self, folder: Folder, replica: int, index: int) -> None:
        self.folder, self.index, self.count = folder, index, index + 1
        self._replica = replica
        with open(Path(folder.path, "tallies"), "r+b") as file:
            numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.connections, self.held_bytes = (Tally(self, numbers[start::_TALLIES]) for start in range(_TALLIES))

    def listen(self) -> socket.socket:
        with suppress(FileNotFoundError):  # left by the worker that this one replaces
            Path(self.folder.worker(self.index)).unlink()
        return socket.create_server(self.folder.worker(self.index), family=socket.AF_UNIX)

    def new_id(self, kind: str) -> str:
        """An id for a call, which says where it is held."""
        return f"{id_prefix(kind, self._replica)}{self.index:02x}{secrets.token_hex(10)}"

    def holder_of(self, call_id: str) -> str | None:
        """The address of the worker that holds a call, if that is another one."""
        found = re.fullmatch(r"[a-z]+_[0-9a-f]{3}([0-9a-f]{2})[0-9a-f]{20}", call_id)
        index = int(found[1], 16) if found else self.index
        return self.folder.worker(index) if index != self.index and index < self.count else None


class Tally:
    """A count to which every worker adds its own part. With no lock, a limit on it can be passed by one each."""

    def __init__(self, peers: Peers, parts: "memoryview[int]") -> None:
        self._peers, self._parts, self._index = peers, parts, peers.index
        parts[self._index] = 0

    @property
    def own(self) -> int:
        return self._parts[self._index]

    @property
    def parts(self) -> list[int]:
        return self._parts[: self._peers.count].tolist()

    def add(self, number: int) -> None:
        self._parts[self._index] += number


def id_prefix(kind: str, replica: int) -> str:
    return f"{kind}_{replica:03x}"
