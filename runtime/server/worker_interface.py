"""The messages between the supervisor and a worker."""

from typing import Protocol

from prometheus_client import Metric

from antiphon.server.config import Config
from antiphon.server.engine.interface import ModelInfo


class WorkerStart(Protocol):
    """A worker's first message. `listener` is the descriptor of the port, which it has inherited."""

    def start(self, config: Config, index: int, folder: str, listener: int, /) -> None: ...


class WorkerControl(Protocol):
    """The supervisor's requests."""

    async def attach(self, model: ModelInfo, workers: int, /) -> None: ...  # the engine is ready
    async def refuse_sessions(self) -> int: ...  # returns how many are open
    async def pulse(self) -> int: ...
    async def drain(self) -> None: ...
    async def fail(self, message: str, /) -> None: ...
    async def measure(self) -> list[Metric]: ...


class SupervisorRequests(Protocol):
    """A worker's requests."""

    async def measure(self) -> bytes: ...  # of all processes, in Prometheus' text format
