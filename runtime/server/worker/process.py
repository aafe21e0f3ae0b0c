"""The worker process, which holds the model and its engine."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from antiphon.api.backend import Backend
from antiphon.api.loop_waker import LoopWaker
from antiphon.audio.clips import read_clip
from antiphon.model_defs.base.settings import Settings
from antiphon.scheduler.errors import AntiphonError, AtCapacity, ModelError, Unsupported
from antiphon.scheduler.events import Audio
from antiphon.scheduler.session import Kind, SessionPlan
from antiphon.server.config import Config
from antiphon.server.metrics import EngineMetrics
from antiphon.server.tasks import fastest_loop
from antiphon.server.worker.channel import Channel
from antiphon.server.worker.interface import FromWorker, Message, ModelInfo, ToWorker, WorkerRequests, dispatch, stub
from antiphon.server.worker.session import WorkerSession

PLANNERS = 16  # threads: cloning one caller's voice must not hold up the next caller

log = logging.getLogger("antiphon")


class Worker(ToWorker, WorkerRequests):
    """Loads the model, and does for each session what the server's process asks."""

    def __init__(self) -> None:
        self.channel = Channel(self, self._orphaned)
        self.status: asyncio.Future[int] = asyncio.Future()  # of the process
        self.backend: Backend | None = None
        self._client: FromWorker = stub(self.channel.send)
        self._loop = asyncio.get_running_loop()
        self._waker = LoopWaker.of(self._loop)
        self._sessions: dict[int, WorkerSession] = {}
        self._wanted: set[int] = set()  # opening, and not yet closed
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._planners = ThreadPoolExecutor(PLANNERS)

    def request(self, number: int, request: Message) -> None:
        task = asyncio.create_task(self._answer(number, request))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def command(self, key: int, command: Message) -> None:
        if session := self._sessions.get(key):
            session.run(command)

    def reserve(self, key: int) -> None:
        self._wanted.add(key)

    def close(self, key: int) -> None:
        self._wanted.discard(key)
        if session := self._sessions.pop(key, None):
            self._closing.add(closing := asyncio.create_task(session.close()))
            closing.add_done_callback(self._closing.discard)

    async def load(self, config: Config) -> ModelInfo:
        backend = self.backend = await self._loop.run_in_executor(self._planners, self._load_and_warm_up, config)
        self._metrics, self._admitting = EngineMetrics(backend), asyncio.Lock()
        threading.Thread(target=self._watch, args=[backend], daemon=True).start()
        model = backend.model
        return ModelInfo(
            name=backend.name,
            kind=model.kind,
            input_rate=model.input_rate,
            output_rate=model.output_rate,
            settings=model.settings_type.declared(),
            notes=model.notes,
            clones=model.clones,
            revises=model.revises,
            judges_turns=model.judges_turns,
            transcribes=model.transcribes,
            picture_format=model.picture_format,
            voices=tuple(dict.fromkeys([*self._voices, *model.voice_names])),
            generated=backend.generated,
            limits=backend.limits,
        )

    async def open(self, key: int, settings: dict[str, Any]) -> None:
        backend = self.backend
        assert backend

        def admit() -> None:
            if key in self._wanted:
                self._sessions[key] = WorkerSession(key, backend, plan, self._client, self._waker)

        await self._with_room(lambda: backend.check_room(bool(settings.get("live"))))
        _, plan = await self._loop.run_in_executor(self._planners, self._plan, backend, settings)
        await self._with_room(admit)

    async def revise(self, key: int, settings: dict[str, Any], replay: list[Message] | None) -> bool:
        """Changes a session's settings: in mid-call, or by opening it again and giving it `replay`."""
        backend = self.backend
        assert backend
        checked, plan = await self._loop.run_in_executor(self._planners, self._plan, backend, settings)
        if replay is None:
            note = await self._loop.run_in_executor(self._planners, backend.model.revise, checked)
            if session := self._sessions.get(key):
                session.note(note)
            return True
        async with self._admitting:  # so that nobody takes its place in between
            session = self._sessions.get(key)
            return session is not None and await session.reopen(plan, replay)

    async def measure(self) -> bytes:
        return self._metrics.text()

    async def _answer(self, number: int, request: Message) -> None:
        try:
            self._client.answer(number, await dispatch(self, request), None)
        except AntiphonError as error:
            self._client.answer(number, None, error)
        except Exception as error:
            log.exception("the worker failed at a request")
            self._client.answer(number, None, ModelError(f"{type(error).__name__}: {error}"))

    def _load_and_warm_up(self, config: Config) -> Backend:
        backend = config.load()
        model = backend.model
        self._voices: dict[str, Any] = {}
        for name, _, path in (voice.partition("=") for voice in config.voices):
            if path and not model.clones:
                raise Unsupported(f"{backend.name} cannot clone a recording, so --voice takes only a name")
            self._voices[name] = read_clip(path) if path and not model.names_voice(path) else path or name
            backend.plan(backend.settings(voice=self._voices[name]))
        self._defaults: dict[str, Any] = {"voice": next(iter(self._voices), None), "instructions": config.instructions}
        self._defaults |= {"language": config.language, "voices": list(self._voices) if model.takes("voices") else None}
        log.info("warming up")
        with backend.start(self._plan(backend, {})[1], None if model.kind is Kind.FRAME else "Hello.") as session:
            if model.kind is not Kind.SPEECH:
                session.send(np.zeros(model.input_rate // 4, np.float32), model.input_rate)
            session.send(None)
            next((event for event in session if isinstance(event, Audio)), None)
            if session.done and session.done.error:
                raise session.done.error
        return backend

    def _plan(self, backend: Backend, given: dict[str, Any]) -> tuple[Settings, SessionPlan]:
        """Prepares a session, with the server's defaults. A voice is one of `ModelInfo.voices`, or samples."""
        given = self._defaults | {name: value for name, value in given.items() if value is not None}
        if given.get("read_aloud"):
            given["instructions"] = None
        if isinstance(voice := given["voice"], str):
            given["voice"] = self._voices.get(voice, voice)
        settings = backend.settings(**given)
        return settings, backend.plan(settings)

    async def _with_room(self, attempt: Callable[[], None]) -> None:
        """Tries an admission, and again once any closing sessions are free: a caller may hang up and dial at once."""
        async with self._admitting:
            if closing := set(self._closing):
                with suppress(AtCapacity):
                    return attempt()
                await asyncio.wait(closing)
            return attempt()

    def _watch(self, backend: Backend) -> None:
        backend.join()
        self._waker.call_soon(lambda: self._exit(1))

    def _orphaned(self) -> None:
        if not self.backend:  # a load cannot be interrupted
            os._exit(0)
        self._exit(0)

    def _exit(self, status: int) -> None:
        if not self.status.done():
            self.status.set_result(status)


async def _serve(descriptor: int) -> int:
    worker = Worker()
    await asyncio.get_running_loop().create_connection(lambda: worker.channel, sock=socket.socket(fileno=descriptor))
    status = await worker.status
    worker.channel.close()
    if worker.backend:
        worker.backend.close()
    return status


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):  # they may reach the whole group, and the parent has calls to drain
        signal.signal(stop, signal.SIG_IGN)
    logging.basicConfig(format="antiphon: %(message)s")
    log.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
    with asyncio.Runner(loop_factory=fastest_loop()) as runner:
        sys.exit(runner.run(_serve(int(sys.argv[1]))))
