"""The engine's side of the workers: it admits their sessions, and passes on their commands."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from antiphon.api.loop_waker import LoopWaker
from antiphon.scheduler.errors import AtCapacity
from antiphon.server.channel import Channel, Message, stub
from antiphon.server.config import ServerLimits
from antiphon.server.engine.hosted_session import HostedSession
from antiphon.server.engine.interface import EngineRequests, FromEngine, ToEngine
from antiphon.server.engine.served_model import ServedModel
from antiphon.server.errors import Idle
from antiphon.server.tasks import in_thread

Result = TypeVar("Result")

PLANNERS = 16  # threads: cloning one caller's voice must not hold up the next caller
TRIM_SECONDS = 1.0  # with no session, before freed memory goes back to the system


class Host:
    """What all workers share: the model, and the places for sessions."""

    def __init__(self, model: ServedModel, limits: ServerLimits) -> None:
        self.model, self.backend = model, model.backend
        self.sessions: set[HostedSession] = set()
        self.admitting = asyncio.Lock()
        self.waker = LoopWaker.of(asyncio.get_running_loop())
        self._limits = limits
        self._planners = ThreadPoolExecutor(PLANNERS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._trimming: asyncio.TimerHandle | None = None

    async def prepare(self, work: Callable[[dict[str, Any]], Result], settings: dict[str, Any]) -> Result:
        return await in_thread(self._planners, work, settings)

    def check_room_soon(self, live: bool) -> None:
        """Refuses at once if `admit` would, so that a full server plans nothing."""
        if not (self._closing or self.admitting.locked() or (live and self._silent_session())):
            self._check_room(live)

    async def admit(self, live: bool, attempt: Callable[[], None]) -> None:
        """Tries an admission. If all is taken, it waits for sessions that are closing, or ends one that never spoke."""
        async with self.admitting:
            with suppress(AtCapacity):
                self._check_room(live)
                return attempt()
            if self._closing:  # a caller may hang up and dial at once
                await asyncio.wait(set(self._closing))
            elif live and (silent := self._silent_session()):
                seconds = self._limits.opening_seconds
                cause = f"it had sent the model nothing in {seconds:g} s, and another caller needed its place"
                await silent.end(Idle(f"the session has ended: {cause} (limit: opening_seconds)"))
            self._check_room(live)
            return attempt()

    def release(self, session: HostedSession) -> None:
        self.sessions.discard(session)
        self._closing.add(closing := asyncio.create_task(session.close()))
        closing.add_done_callback(self._closing.discard)
        if self._trimming:
            self._trimming.cancel()
        self._trimming = asyncio.get_running_loop().call_later(TRIM_SECONDS, self.backend.give_back_memory)

    def keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _check_room(self, live: bool) -> None:
        """Refuses if no slot is free. Batch work also leaves a slot for each live place, if it has as many itself."""
        self.backend.check_room(live)
        slots, places = self.backend.limits.sessions or 0, self.backend.limits.live_sessions or 0
        most = max(slots - places, places)
        if not live and sum(not (each.live or each.done) for each in self.sessions) >= most:
            raise AtCapacity(f"all {most} sessions for batch work are in use (limit: sessions)")

    def _silent_session(self) -> HostedSession | None:
        """The oldest live session that has had no input at all, if it has had `opening_seconds` for that."""
        since = time.monotonic() - self._limits.opening_seconds
        silent = (each for each in self.sessions if each.live and each.silent_since <= since and not each.done)
        return min(silent, key=lambda each: each.silent_since, default=None)


class WorkerLink(ToEngine, EngineRequests):
    """One worker's sessions. They all close if it goes."""

    def __init__(self, host: Host) -> None:
        self.channel = Channel("a worker")
        self.channel.receiver = self
        self._host = host
        self._worker: FromEngine = stub(self.channel.send)
        self._sessions: dict[int, HostedSession] = {}
        self._wanted: set[int] = set()  # opening or open, and not yet closed
        host.keep(asyncio.create_task(self._close_all_at_the_end()))

    def command(self, key: int, command: Message) -> None:
        if session := self._sessions.get(key):
            session.run(command)

    def audio(self, key: int, samples: bytes) -> None:
        if session := self._sessions.get(key):
            session.audio(samples)

    def reserve(self, key: int) -> None:
        self._wanted.add(key)

    def close(self, key: int) -> None:
        self._wanted.discard(key)
        if session := self._sessions.pop(key, None):
            self._host.release(session)

    async def open(self, key: int, settings: dict[str, Any]) -> None:
        host, live = self._host, bool(settings.get("live"))

        def admit() -> None:
            if key in self._wanted:
                self._sessions[key] = HostedSession(key, host.backend, plan, self._worker, host.waker)
                host.sessions.add(self._sessions[key])

        host.check_room_soon(live)
        plan = await host.prepare(host.model.plan, settings)
        await host.admit(live, admit)

    async def revise(self, key: int, settings: dict[str, Any], replay: list[Message] | None) -> bool:
        """Changes a session's settings: in mid-call, or by opening it again and giving it `replay`."""
        host = self._host
        if replay is None:
            note = await host.prepare(host.model.revise, settings)
            if session := self._sessions.get(key):
                session.note(note)
            return True
        plan = await host.prepare(host.model.plan, settings)
        async with host.admitting:  # so that nobody takes its place in between
            session = self._sessions.get(key)
            return session is not None and await session.reopen(plan, replay)

    async def _close_all_at_the_end(self) -> None:
        await self.channel.lost.wait()
        for key in list(self._wanted):
            self.close(key)
