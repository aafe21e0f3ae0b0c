"""What a server is started with."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, NamedTuple

from antiphon.api.checks import check_number
from antiphon.scheduler.errors import InvalidInput

if TYPE_CHECKING:
    from antiphon.api.backend import Backend


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """The server's bounds, beside the runtime's `Limits`."""

    message_bytes: int = 15 * 2**20  # of a WebSocket message or a request's body
    message_values: int = 200_000  # commas and brackets in its JSON
    nesting: int = 32
    messages_per_second: int = 500  # on one socket, which may save up BURST_SECONDS of them
    connections: int = 4096
    client_bytes: int = 256 * 2**20  # held for all clients together, outside the engine
    busy_share: float = 0.2  # of a socket's time, for which the server works on its messages
    opening_seconds: float = 10.0  # for a request, a stall in its body, or a first message that the server waits for
    idle_seconds: float = 300.0
    resume_seconds: float = 30.0
    journal_bytes: int = 8 * 2**20  # of events kept for a resume
    drain_seconds: float = 30.0
    hang_seconds: float = 7.0  # for which the engine may make no progress

    def __post_init__(self) -> None:
        for limit in fields(self):
            check_number(
                f"limit {limit.name}", getattr(self, limit.name), above=True, most=2**31, whole=limit.type == "int"
            )


BURST_SECONDS = 20
MOST_WORKERS = 64
FRONT_HEADER = "x-antiphon-front"


class IceServer(NamedTuple):
    """A STUN or TURN server."""

    url: str
    username: str | None
    password: str | None

    @classmethod
    def parse(cls, text: str) -> IceServer:
        found = re.fullmatch(r"(stun|turns?):(?:([^:]+):(.+)@)?([\w.-]+(?::\d+)?(?:\?transport=(?:udp|tcp))?)", text)
        if not found:
            raise InvalidInput("--ice-server must be like stun:HOST:3478 or turn:USER:PASSWORD@HOST:3478")
        return cls(f"{found[1]}:{found[4]}", found[2], found[3])


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of `antiphon serve`."""

    load: Callable[[], Backend] | None  # pickled, and called in the engine's process. A worker gets None
    voices: tuple[str, ...] = ()  # NAME or NAME=FILE. The first is the default
    instructions: str | None = None
    language: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # beside the server's own
    limits: ServerLimits = field(default_factory=ServerLimits)
    resumes: bool = True  # whether callers are given resume tokens
    workers: int | None = None  # by default, as many as the engine's live sessions need
    tls_cert: str | None = None
    tls_key: str | None = None
    ice_servers: tuple[IceServer, ...] = field(default=(), repr=False)
    signing_key: bytes = field(default_factory=secrets.token_bytes, repr=False)  # of client secrets
    front_key: str | None = field(default=None, repr=False)  # a replica answers only requests that bear it
    replica: int = 0  # which of the replicas this server is
    device: str | None = None
    replicas: int | None = None
    ray_address: str | None = None
