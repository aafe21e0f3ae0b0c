"""A worker's process: it accepts connections on the shared port, and runs the app for them on uvicorn."""

import asyncio
import gc
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import uvicorn
from prometheus_client import Metric
from starlette.types import ASGIApp

from antiphon.engine.process import return_large_blocks, short_collections
from antiphon.model_defs.base.threads import call_c
from antiphon.server.app import make_app
from antiphon.server.channel import Channel, stub
from antiphon.server.children import run_child
from antiphon.server.config import Config
from antiphon.server.context import Worker
from antiphon.server.engine.client import FAREWELL_SECONDS
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.peers import Folder, Peers
from antiphon.server.transport.doorway import Doorway
from antiphon.server.transport.listening import tls_context
from antiphon.server.transport.websocket import WebSocketWire
from antiphon.server.worker_interface import WorkerControl, WorkerStart

TIDY_SECONDS = 2.0
YOUNG_OBJECTS = 100_000  # more than a full worker's calls hold. They leave no cycles, so a collection is rare
MOST_UNCOLLECTED_CALLS = 16
HEADER_BYTES = 2**16


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the supervisor. Uvicorn's own handlers would close every WebSocket at once."""
        yield


class _Process(WorkerStart, WorkerControl):
    def __init__(self, supervisor: Channel) -> None:
        self._supervisor = supervisor
        self._serving: asyncio.Task[None] | None = None

    def start(self, config: Config, index: int, folder: str, listener: int) -> None:
        worker = self._worker = Worker(
            config, Peers(Folder(folder), config.replica, index), stub(self._supervisor.request)
        )
        # Uvicorn itself accepts only the other workers, whose requests have already passed the guards.
        server = self._server = _Uvicorn(_settings(make_app(worker, guarded=False)))
        public = _settings(make_app(worker))

        def protocol(state: dict[str, object]) -> asyncio.Protocol:
            return public.http_protocol_class(config=public, server_state=server.server_state, app_state=state)  # type: ignore[call-arg]

        self._doorway = Doorway(socket.socket(fileno=listener), protocol, tls_context(config), worker)
        self._serving = asyncio.create_task(server.serve([worker.peers.listen()]))
        self._tidying = asyncio.create_task(self._tidy())

    async def attach(self, model: ModelInfo, workers: int) -> None:
        self._worker.peers.count, keys = workers, count(1 + self._worker.peers.index, workers)
        await self._worker.engine.connect(self._worker.peers.folder.engine, model, keys)

    async def refuse_sessions(self) -> int:
        self._worker.engine.refuse_sessions()
        return len(self._worker.engine.sessions)

    async def pulse(self) -> int:
        return time.monotonic_ns()

    async def drain(self) -> None:
        await self._worker.engine.drain(self._worker.config.limits.drain_seconds)

    async def fail(self, message: str) -> None:
        self._worker.engine.fail(message)

    async def measure(self) -> list[Metric]:
        return self._worker.metrics.collect()

    async def stop(self) -> None:
        if self._serving:
            self._doorway.close()
            self._server.should_exit = True
            await self._serving

    async def _tidy(self) -> None:
        """Frees the cycles that uvicorn and aiortc leave: when the last client has gone, or WebRTC's pile up."""
        tidied, worker = 0, self._worker
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            idle = not (self._doorway.admitted or worker.engine.sessions)
            if (idle and tidied != self._doorway.admissions) or worker.uncollected_calls >= MOST_UNCOLLECTED_CALLS:
                tidied, worker.uncollected_calls = self._doorway.admissions if idle else tidied, 0
                gc.collect()
                call_c("malloc_trim", 0)


def _settings(app: ASGIApp) -> uvicorn.Config:
    settings = uvicorn.Config(
        app,
        http="h11",  # httptools puts no bound on a request's headers
        h11_max_incomplete_event_size=HEADER_BYTES,
        ws=WebSocketWire,
        lifespan="off",
        log_config=None,  # or it would log every query string, and so any key in it
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=FAREWELL_SECONDS,
    )
    settings.load()
    return settings


async def _main(supervisor: Channel) -> int:
    process = supervisor.receiver = _Process(supervisor)
    return_large_blocks()
    with short_collections(YOUNG_OBJECTS):
        await supervisor.lost.wait()
        await process.stop()
    return 0


if __name__ == "__main__":
    run_child(_main)
