"""The engine's process: it loads the runtime, and does for each session what the sockets' process asks."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from antiphon.api.loop_waker import LoopWaker
from antiphon.api.runtime import Runtime
from antiphon.audio.clips import read_clip
from antiphon.model_defs.base.model import Options
from antiphon.scheduler.errors import AntiphonError, AtCapacity, ModelError, Unsupported
from antiphon.scheduler.events import Audio
from antiphon.scheduler.session import Kind, SessionPlan
from antiphon.server.config import Config
from antiphon.server.metrics import EngineMetrics
from antiphon.server.worker.channel import Channel, ModelInfo, fastest_loop
from antiphon.server.worker.session import WorkerSession

PLANNERS = 16  # threads: cloning one caller's voice must not hold up the next caller

log = logging.getLogger("antiphon")


class Host:
    def __init__(self) -> None:
        self.pipe = Channel(self, self._orphaned)
        self.status: asyncio.Future[int] = asyncio.Future()  # of the process
        self.runtime: Runtime | None = None
        self._loop = asyncio.get_running_loop()
        self._waker = LoopWaker.of(self._loop)
        self._sessions: dict[int, WorkerSession] = {}
        self._wanted: set[int] = set()  # opening, and not yet closed
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._planners = ThreadPoolExecutor(PLANNERS)

    def on_call(self, number: int, name: str, *arguments: Any) -> None:
        task = asyncio.create_task(self._answer(number, getattr(self, f"_{name}")(*arguments)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def on_do(self, key: int, name: str, *arguments: Any) -> None:
        if hosted := self._sessions.get(key):
            hosted.do(name, *arguments)

    def on_reserve(self, key: int) -> None:
        self._wanted.add(key)

    def on_close(self, key: int) -> None:
        self._wanted.discard(key)
        if hosted := self._sessions.pop(key, None):
            self._closing.add(closing := asyncio.create_task(hosted.close()))
            closing.add_done_callback(self._closing.discard)

    async def _answer(self, number: int, work: Coroutine[Any, Any, object]) -> None:
        try:
            self.pipe.send("answer", number, await work, None)
        except AntiphonError as error:
            self.pipe.send("answer", number, None, error)
        except Exception as error:
            log.exception("the engine's process failed at a request")
            self.pipe.send("answer", number, None, ModelError(f"{type(error).__name__}: {error}"))

    async def _load(self, config: Config) -> ModelInfo:
        runtime = self.runtime = await self._loop.run_in_executor(self._planners, self._warm, config)
        self._metrics, self._admitting = EngineMetrics(runtime), asyncio.Lock()
        threading.Thread(target=self._watch, args=[runtime], daemon=True).start()
        model = runtime._model
        return ModelInfo(
            name=runtime._name,
            kind=model.kind,
            input_rate=model.input_rate,
            output_rate=model.output_rate,
            settings=model.settings,
            notes=model.notes,
            clones=model.clones,
            revises=model.revises,
            voices=tuple(dict.fromkeys([*self._voices, *model.voice_names])),
            generated=runtime._generated,
            limits=runtime.limits,
        )

    def _warm(self, config: Config) -> Runtime:
        runtime = config.load()
        self._voices: dict[str, Any] = {}
        for name, _, path in (voice.partition("=") for voice in config.voices):
            if path and not runtime._model.clones:
                raise Unsupported(f"{runtime._name} cannot clone a recording, so --voice takes only a name")
            self._voices[name] = read_clip(path) if path and not runtime._model.names_voice(path) else path or name
            runtime._plan(runtime._options(voice=self._voices[name]))
        self._defaults = {"voice": next(iter(self._voices), None), "instructions": config.instructions}
        log.info("warming up")
        kind = runtime._model.kind
        with runtime._start(self._plan(runtime, {})[1], None if kind is Kind.FRAME else "Hello.") as session:
            if kind is not Kind.SPEECH:
                session.send(np.zeros(runtime._model.input_rate // 4, np.float32), runtime._model.input_rate)
            session.send(None)
            next((event for event in session if isinstance(event, Audio)), None)
            if session.done and session.done.error:
                raise session.done.error
        return runtime

    def _plan(self, runtime: Runtime, settings: dict[str, Any]) -> tuple[Options, SessionPlan]:
        """The sockets' process gives a voice only as one of `ModelInfo.voices`, or as samples."""
        settings = self._defaults | {name: value for name, value in settings.items() if value is not None}
        if settings.get("read_aloud"):
            settings["instructions"] = None
        if isinstance(voice := settings["voice"], str):
            settings["voice"] = self._voices.get(voice, voice)
        options = runtime._options(**settings)
        return options, runtime._plan(options)

    async def _open(self, key: int, settings: dict[str, Any]) -> None:
        runtime = self.runtime
        assert runtime

        def admit() -> None:
            if key in self._wanted:
                self._sessions[key] = WorkerSession(
                    key, runtime._start(plan, options.text), plan, self.pipe, self._waker
                )

        await self._with_room(lambda: runtime._engine.scheduler.check_room(bool(settings.get("live"))))
        options, plan = await self._loop.run_in_executor(self._planners, self._plan, runtime, settings)
        await self._with_room(admit)

    async def _with_room(self, attempt: Callable[[], None]) -> None:
        """A caller who hangs up and dials again must find the room that the engine frees only after its step."""
        async with self._admitting:
            closing = set(self._closing)
            with suppress(*[AtCapacity] * bool(closing)):
                return attempt()
            await asyncio.wait(closing)
            return attempt()

    async def _revise(self, key: int, settings: dict[str, Any], replay: list[tuple[Any, ...]] | None) -> bool:
        """Changes a session's settings: in mid-call, or by opening it again and giving it `replay`."""
        runtime = self.runtime
        assert runtime
        options, plan = await self._loop.run_in_executor(self._planners, self._plan, runtime, settings)
        if replay is None:
            note = await self._loop.run_in_executor(self._planners, runtime._model.revise, options)
            if hosted := self._sessions.get(key):
                hosted.note(note)
            return True
        async with self._admitting:  # so that nobody takes its place in between
            hosted = self._sessions.get(key)
            return hosted is not None and await hosted.reopen(lambda plan: runtime._start(plan, None), plan, replay)

    async def _measure(self) -> bytes:
        return self._metrics.text()

    def _watch(self, runtime: Runtime) -> None:
        runtime._engine.join()
        self._waker.call_soon(lambda: self._exit(1))

    def _orphaned(self) -> None:
        if not self.runtime:  # a load cannot be interrupted
            os._exit(0)
        self._exit(0)

    def _exit(self, status: int) -> None:
        if not self.status.done():
            self.status.set_result(status)


async def _serve(descriptor: int) -> int:
    host = Host()
    await asyncio.get_running_loop().create_connection(lambda: host.pipe, sock=socket.socket(fileno=descriptor))
    status = await host.status
    host.pipe.close()
    if host.runtime:
        host.runtime.close()
    return status


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):  # they may reach the whole group, and the parent has calls to drain
        signal.signal(stop, signal.SIG_IGN)
    logging.basicConfig(format="antiphon: %(message)s")
    log.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
    with asyncio.Runner(loop_factory=fastest_loop()) as runner:
        sys.exit(runner.run(_serve(int(sys.argv[1]))))
