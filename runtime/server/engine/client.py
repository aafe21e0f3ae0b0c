"""A worker's handle on the engine. It owns the life of every session, whatever its protocol."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import numpy as np

from antiphon.scheduler.errors import ModelError, Unsupported
from antiphon.scheduler.events import Audio, Event
from antiphon.scheduler.session import Kind
from antiphon.server.channel import Channel
from antiphon.server.engine.interface import FromEngine, ModelInfo
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import Unavailable, code_of
from antiphon.server.metrics import Metrics
from antiphon.server.tasks import within

LAST_WORDS_SECONDS = 10  # for an answer to finish, once the drain has given its session the sentinel
FAREWELL_SECONDS = 2  # for clients to be told why their sessions have ended
BEAT_SECONDS = 0.002

log = logging.getLogger("antiphon")


class EngineClient(FromEngine):
    """Opens sessions on the engine, once it has been connected."""

    def __init__(self, metrics: Metrics) -> None:
        self.state = "loading"  # then ready, and last draining or failed
        self.stopping = asyncio.Event()
        self.sessions: dict[int, RemoteSession] = {}
        self._metrics = metrics
        self._model: ModelInfo | None = None
        self._empty = asyncio.Event()
        self._empty.set()

    @property
    def model(self) -> ModelInfo:
        if not self._model:
            raise Unavailable("the model is still loading")
        return self._model

    @property
    def dictation(self) -> ModelInfo:
        """The model, as it is to a session that only transcribes."""
        if not self.model.dictation:
            raise Unsupported(
                f"{self.model.name} has no speech recogniser: serve cascade, or minicpm-o or personaplex with an ear"
            )
        return self.model.dictation

    async def connect(self, address: str, model: ModelInfo, keys: Iterator[int]) -> None:
        """Connects to the loaded engine. `keys` numbers this worker's sessions."""
        self._channel, self._keys = Channel("the engine", BEAT_SECONDS), keys
        self._channel.receiver = self
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: self._channel, address)
        except OSError:
            raise self._channel.stopped() from None
        self._watching = asyncio.create_task(self._fail_with_the_engine())
        self._model, self.state = model, "ready" if self.state == "loading" else self.state

    @asynccontextmanager
    async def open(self, route: str, **settings: Any) -> AsyncIterator[RemoteSession]:
        """Opens a session for the block. `settings` are those of `Runtime.open`; None is the server's default.

        `voice` must come from voices.py. With `read_aloud`, the session is a speech model's, and with `dictation` it
        only transcribes.
        """
        model, started = self.dictation if settings.get("dictation") else self.model, time.monotonic()
        if self.state != "ready":
            raise self._channel.stopped() if self.state == "failed" else Unavailable("the server is shutting down")
        kind = Kind.SPEECH if settings.get("read_aloud") else model.kind
        if model.kind is Kind.SPEECH:
            settings.pop("read_aloud", None)
        elif kind is Kind.SPEECH and not model.reads_aloud:
            raise Unsupported(f"{model.name} holds conversations, and does not read text aloud: use /v1/realtime")
        session = RemoteSession(next(self._keys), kind, model, self._channel, self._metrics)
        with self._holding(session):
            await session.open(settings)
            self._metrics.opened.labels(route).inc()
            try:
                yield session
            finally:
                _log(route, session, time.monotonic() - started)

    def refuse_sessions(self) -> None:
        self.stopping.set()
        self.state = "failed" if self.state == "failed" else "draining"

    async def drain(self, seconds: float) -> None:
        """Waits for the sessions to end. Those that outlast the wait may still finish an answer."""
        if self.state != "failed":
            await self._until_empty(seconds)
            for session in self.sessions.values():
                session.finish()
            await self._until_empty(LAST_WORDS_SECONDS)
            for session in self.sessions.values():
                session.abort(Unavailable("the server is shutting down"))
        await self._until_empty(FAREWELL_SECONDS)

    def fail(self, message: str) -> None:
        """Tells every caller that the engine is lost."""
        self.state = "failed"
        for session in self.sessions.values():
            session.abort(ModelError(message))

    def event(self, key: int, event: Event) -> None:
        if session := self.sessions.get(key):
            session.deliver(event)

    def audio(self, key: int, samples: bytes, rate: int) -> None:
        if session := self.sessions.get(key):
            session.deliver_audio(Audio(np.frombuffer(samples, np.float32), rate))

    def cancelled(self, key: int, serial: int) -> None:
        if session := self.sessions.get(key):
            session.cancelled(serial)

    @contextmanager
    def _holding(self, session: RemoteSession) -> Iterator[None]:
        """Registers a session, and releases it at the end. It awaits nothing, so a cancel cannot skip the release."""
        self.sessions[session.key] = session
        self._empty.clear()
        try:
            yield
        finally:
            session.close()
            del self.sessions[session.key]
            if not self.sessions:
                self._empty.set()

    async def _until_empty(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await within(seconds, self._empty.wait())

    async def _fail_with_the_engine(self) -> None:
        await self._channel.lost.wait()
        self.fail(str(self._channel.stopped()))


def _log(route: str, session: RemoteSession, seconds: float) -> None:
    done, first = session.done, session.first_audio_seconds
    end = "closed" if not done else code_of(done.error) if done.error else done.reason
    log.info(
        "session=%d route=%s end=%s seconds=%.1f heard_seconds=%.1f spoken_seconds=%.1f responses=%d "
        "first_audio_ms=%s underruns=%d",
        *(session.key, route, end, seconds, session.heard_seconds, session.spoken_seconds, session.response),
        *("-" if first is None else round(first * 1000), session.underruns),
    )
