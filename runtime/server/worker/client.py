"""Starts the worker process, and owns the life of every session on it, whatever its protocol."""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np

from antiphon.scheduler.errors import AntiphonError, ModelError, Unsupported
from antiphon.scheduler.events import Audio, Event
from antiphon.scheduler.session import Kind
from antiphon.server.config import Config
from antiphon.server.errors import Unavailable, code_of
from antiphon.server.metrics import Metrics
from antiphon.server.worker.channel import Channel
from antiphon.server.worker.interface import FromWorker, Message, ModelInfo, ToWorker, WorkerRequests, stub
from antiphon.server.worker.remote_session import RemoteSession

LAST_WORDS_SECONDS = 10  # for an answer to finish, once the drain has given its session the sentinel
FAREWELL_SECONDS = 2  # for clients to be told why their sessions have ended

log = logging.getLogger("antiphon")


class WorkerClient(FromWorker):
    """The server's handle on the worker process."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.metrics = Metrics()
        self.state = "loading"  # then ready, and last draining or failed
        self.failure: AntiphonError | None = None
        self.failed, self.stopping = asyncio.Event(), asyncio.Event()
        self._model: ModelInfo | None = None
        self._sessions: dict[int, RemoteSession] = {}
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._numbers = count(1)
        self._requests: WorkerRequests = stub(self._request)
        self._empty = asyncio.Event()
        self._empty.set()

    @property
    def model(self) -> ModelInfo:
        if not self._model:
            raise self.failure or Unavailable("the model is still loading")
        return self._model

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the worker for the length of the block. The model loads meanwhile, so that /health can say so."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "antiphon.server.worker.process", str(theirs.fileno())]
            self._process = await asyncio.create_subprocess_exec(
                *command, pass_fds=[theirs.fileno()], stdin=asyncio.subprocess.DEVNULL
            )
        self._channel = Channel(self, lambda: self._fail(ModelError("the engine has stopped")))
        self._worker: ToWorker = stub(self._channel.send)
        await asyncio.get_running_loop().create_connection(lambda: self._channel, sock=ours)
        self._loading = asyncio.create_task(self._load())
        try:
            yield
        finally:
            self._loading.cancel()
            self.state = "stopped"
            self._channel.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), LAST_WORDS_SECONDS)
            with suppress(ProcessLookupError):
                self._process.kill()

    async def ready(self) -> None:
        """Waits for the model, and raises what kept it from loading."""
        await asyncio.shield(self._loading)
        if self.failure:
            raise self.failure

    @asynccontextmanager
    async def open(self, route: str, **settings: Any) -> AsyncIterator[RemoteSession]:
        """Opens a session for the block. `settings` are those of `Runtime.open`; None is the server's default.

        `voice` must come from voices.py. With `read_aloud`, the session is a speech model's.
        """
        model, key, started = self.model, next(self._numbers), time.monotonic()
        if self.state != "ready":
            raise self.failure or Unavailable("the server is shutting down")
        kind = Kind.SPEECH if settings.get("read_aloud") else model.kind
        if model.kind is Kind.SPEECH:
            settings.pop("read_aloud", None)
        elif kind is Kind.SPEECH and "read_aloud" not in model.settings:
            raise Unsupported(f"{model.name} holds conversations, and does not read text aloud: use /v1/realtime")
        session = RemoteSession(key, kind, model, self._worker, self._requests, self._channel.writable, self.metrics)
        session.seed = settings.get("seed")
        with self._holding(session):
            await self._requests.open(key, settings)
            self.metrics.opened.labels(route).inc()
            try:
                yield session
            finally:
                _log(route, session, time.monotonic() - started)

    async def measure(self) -> bytes:
        """The metrics of both processes, in Prometheus' text format."""
        engine = await self._requests.measure() if self._model and not self.failure else b""
        return self.metrics.text() + engine

    async def drain(self) -> None:
        """Refuses new sessions and waits for the rest. Those that outlast the wait may still finish an answer."""
        self.stopping.set()
        if not self.failure:
            self.state = "draining"
            log.info("draining %d sessions", len(self._sessions))
            await self._until_empty(self.config.limits.drain_seconds)
            for session in self._sessions.values():
                session.finish()
            await self._until_empty(LAST_WORDS_SECONDS)
            for session in self._sessions.values():
                session.abort(Unavailable("the server is shutting down"))
        await self._until_empty(FAREWELL_SECONDS)

    def answer(self, number: int, result: object, error: AntiphonError | None) -> None:
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_exception(error) if error else answer.set_result(result)

    def event(self, key: int, event: Event) -> None:
        if session := self._sessions.get(key):
            session.deliver(event)

    def audio(self, key: int, samples: bytes, rate: int) -> None:
        self.event(key, Audio(np.frombuffer(samples, np.float32), rate))

    def cancelled(self, key: int, serial: int) -> None:
        if session := self._sessions.get(key):
            session.cancelled(serial)

    @contextmanager
    def _holding(self, session: RemoteSession) -> Iterator[None]:
        """Registers a session, and releases it at the end. It awaits nothing, so a cancel cannot skip the release."""
        self._sessions[session.key] = session
        self._empty.clear()
        self._worker.reserve(session.key)
        try:
            yield
        finally:
            session.close()
            del self._sessions[session.key]
            if not self._sessions:
                self._empty.set()

    async def _request(self, request: Message) -> Any:
        if self.failure:
            raise self.failure
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.Future()
        self._worker.request(number, request)
        try:
            return await answer
        finally:
            del self._answers[number]

    async def _load(self) -> None:
        try:
            self._model = await self._requests.load(self.config)
        except AntiphonError as error:
            self._fail(error)
        if self.state == "loading":
            self.state = "ready"

    async def _until_empty(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._empty.wait(), seconds)

    def _fail(self, error: AntiphonError) -> None:
        if self.state not in ("failed", "stopped"):
            self.state, self.failure = "failed", error
            for number in self._answers:
                self.answer(number, None, error)
            for session in self._sessions.values():
                session.abort(error)
            self.failed.set()


def _log(route: str, session: RemoteSession, seconds: float) -> None:
    done, first = session.done, session.first_audio_seconds
    end = "closed" if not done else code_of(done.error) if done.error else done.reason
    log.info(
        "session=%d route=%s end=%s seconds=%.1f heard_seconds=%.1f spoken_seconds=%.1f responses=%d "
        "first_audio_ms=%s underruns=%d",
        *(session.key, route, end, seconds, session.heard_seconds, session.spoken_seconds, session.response),
        *("-" if first is None else round(first * 1000), session.underruns),
    )
