"""What a server is started with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

from antiphon.api.checks import check_number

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
    opening_seconds: float = 10.0  # for a request's body, or a first message that the server waits for
    idle_seconds: float = 300.0
    resume_seconds: float = 30.0
    journal_bytes: int = 8 * 2**20  # of events kept for a resume
    drain_seconds: float = 30.0

    def __post_init__(self) -> None:
        for limit in fields(self):
            check_number(
                f"limit {limit.name}", getattr(self, limit.name), above=True, most=2**31, whole=limit.type == "int"
            )


BURST_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of `antiphon serve`."""

    load: Callable[[], Backend]  # pickled, and called in the worker process
    voices: tuple[str, ...] = ()  # NAME or NAME=FILE. The first is the default
    instructions: str | None = None
    language: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # beside the server's own
    limits: ServerLimits = field(default_factory=ServerLimits)
    resumes: bool = True  # whether callers are given resume tokens
    device: str | None = None
    replicas: int | None = None
    ray_address: str | None = None
