"""Soaks two workers in callers who vanish, stall, cancel, resume or behave, and checks what the last two get."""

import asyncio
import base64
import json
import logging
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from antiphon.model_defs.registry import find_model
from antiphon.profiling.load.one_call import calls_for
from antiphon.profiling.load.served import Served, served
from antiphon.profiling.tables import Row
from antiphon.scheduler.errors import AntiphonError, AtCapacity
from antiphon.scheduler.session import Kind
from antiphon.server.tasks import within

CALLERS = 6
SESSIONS = 8  # few enough that those kept for a resume now and then fill the server
RESUME_SECONDS = 3
PATIENCE_SECONDS = 60  # for one call
SETTLE_SECONDS = 0.5  # for the last sockets to close
WARM_SHARE = 0.15  # of the time, before memory is first read: caches and allocators grow until their first use is over
GROWTH_MIB = 64  # what glibc takes from the system at a time

_TEXT = "The quick brown fox jumps over the lazy dog. It does so twice."
_PIECE = base64.b64encode(np.random.default_rng(0).integers(-9000, 9000, 1920).astype("<i2").tobytes()).decode()
_FRAMES = 12
_TAKE_AN_EAR = "minicpm-o", "moshi", "personaplex"

log = logging.getLogger("antiphon")


class _Caller:
    """A caller in the duplex dialect, since only that can resume."""

    def __init__(self, url: str, kind: Kind) -> None:
        self.audio_bytes, self.answered = 0, False
        self._url, self._kind = url.replace("http", "ws", 1) + "/v1/duplex?autostart=0", kind
        self._number = 0

    async def open(self) -> None:
        self.socket = await self._connect()
        await self.send("session.update", session={"sample_rate_hz": 24_000, "seed": 0})
        self._keys = await self.until("session.created")

    async def resume(self) -> None:
        self.socket = await self._connect()
        keys = {name: self._keys[name] for name in ("session_id", "resume_token")}
        await self.send("session.resume", **keys, last_received_server_event_seq=self._number)
        self._keys = await self.until("session.resumed")

    async def send(self, kind: str, /, **fields: Any) -> None:
        await self.socket.send(json.dumps({"type": kind, **fields}))

    async def request(self) -> None:
        if self._kind is Kind.FRAME:
            for _ in range(_FRAMES):
                await self.send("input_audio_buffer.append", audio=_PIECE)
            await self.send("input_audio_buffer.commit")
        else:
            item = {"role": "user", "content": [{"type": "input_text", "text": _TEXT}]}
            await self.send("conversation.item.create", item=item)
            await self.send("response.create")

    async def until(self, kind: str) -> dict[str, Any]:
        while True:
            event: dict[str, Any] = json.loads(await self.socket.recv())
            if number := event.get("server_event_seq"):
                if number != self._number + 1:
                    raise AntiphonError(f"event {number} came after event {self._number}")
                self._number = number
            if event["type"] == "response.output_audio.delta":
                self.audio_bytes += len(base64.b64decode(event["delta"]))
            self.answered |= event["type"] == "response.done"
            if event["type"] == kind:
                return event
            if event["type"] == "error" and (code := event["error"]["code"]) != "response_not_active":
                raise (AtCapacity if code == "resource_exhausted" else AntiphonError)(event["error"]["message"])

    async def close(self) -> None:
        await self.send("session.close")
        await self.until("session.closed")

    def vanish(self) -> None:
        self.socket.transport.abort()

    async def _connect(self) -> ClientConnection:
        return await connect(self._url, proxy=None, compression=None, open_timeout=PATIENCE_SECONDS)


async def _behave(caller: _Caller, dice: random.Random) -> None:
    await caller.request()
    await caller.until("response.done")
    await caller.close()


async def _resume(caller: _Caller, dice: random.Random) -> None:
    await caller.request()
    await caller.send("session.heartbeat")  # its answer shows that the input is in: a resume does not resend that
    await caller.until("session.heartbeat_ack")
    caller.vanish()
    await asyncio.sleep(dice.uniform(0, 0.3))
    await caller.resume()
    if not caller.answered:
        await caller.until("response.done")
    await caller.close()


async def _vanish(caller: _Caller, dice: random.Random) -> None:
    if dice.random() < 0.8:
        await caller.request()
        await asyncio.sleep(dice.uniform(0, 0.3))


async def _stall(caller: _Caller, dice: random.Random) -> None:
    """Asks for more audio, and reads none of it."""
    caller.socket.transport.pause_reading()
    with suppress(ConnectionClosed):
        for _ in range(dice.randint(1, 6)):
            await caller.request()
            await asyncio.sleep(dice.uniform(0, 0.5))


async def _cancel(caller: _Caller, dice: random.Random) -> None:
    await caller.request()
    await asyncio.sleep(dice.uniform(0, 0.2))
    await caller.send("response.cancel")
    await caller.until("response.done")
    await caller.close()


_WAYS: dict[str, Callable[[_Caller, random.Random], Awaitable[None]]] = {
    "well-behaved": _behave,
    "resumed": _resume,
    "vanished": _vanish,
    "stalled": _stall,
    "cancelled": _cancel,
}
_WHOLE = ("well-behaved", "resumed")  # these must get every sample


def run(model: str, device: str, seconds: float, webrtc: bool = False) -> list[Row]:
    """With `webrtc`, some calls send UDP to this machine's own network address."""
    kind = find_model(model).kind
    weights = "model=tiny,ear=tiny" if model in _TAKE_AN_EAR else "tiny"
    limits = (f"--limit=sessions={SESSIONS}", f"--limit=resume_seconds={RESUME_SECONDS}")
    flags = ("--model", model, "--weights", weights, "--device", device, "--port", "0", "--workers", "2", *limits)
    with served("-m", "antiphon.serve", *flags) as server:
        soak, empty = _Soak(server, kind, webrtc), server.metrics()
        warm = asyncio.run(soak.spell(seconds * WARM_SHARE))
        last = asyncio.run(soak.spell(seconds * (1 - WARM_SHARE)))

    def row(figure: str, before: float, after: float, slack: float = 0) -> Row:
        return {"figure": figure, "before": round(before), "after": round(after), "passed": after - before <= slack}

    rows = [
        {"callers": way, "calls": soak.calls[way], "failed": soak.failed[way]}
        | {"passed": soak.calls[way] > 0 and not soak.failed[way]}
        for way in soak.ways
    ]
    for name in ("slots_free", "pages_free", "client_bytes"):
        before, after = empty[f"antiphon_{name}"], last[f"antiphon_{name}"]
        rows.append(row(name, before, after) | {"passed": before == after})
    for process, prefix in (("workers", "process"), ("engine", "antiphon_engine_process")):
        if (resident := f"{prefix}_resident_memory_bytes") in last:  # only Linux tells
            rows.append(row(f"{process}: resident MiB", warm[resident] / 2**20, last[resident] / 2**20, GROWTH_MIB))
            rows.append(row(f"{process}: open files", empty[f"{prefix}_open_fds"], last[f"{prefix}_open_fds"], 2))
    return [*rows, row("tracebacks in the log", 0, server.tracebacks)]


class _Soak:
    def __init__(self, server: Served, kind: Kind, webrtc: bool) -> None:
        self._others = calls_for(server.model(), webrtc)
        self.ways = [*_WAYS, *self._others]
        self.calls, self.failed = Counter[str](), Counter[str]()
        self._server, self._kind = server, kind
        self._dice = random.Random(0)
        self._whole_bytes = 2 * 1920 * _FRAMES if kind is Kind.FRAME else 0

    async def spell(self, seconds: float) -> dict[str, float]:
        """Runs the callers for a while. Returns the server's metrics once they have gone."""
        if not self._whole_bytes:  # what a caller gets who has the server to itself
            async with self._dialled() as caller:
                await _behave(caller, self._dice)
            self._whole_bytes = caller.audio_bytes
        end = time.monotonic() + seconds
        await asyncio.gather(*(self._call_until(end) for _ in range(CALLERS)))
        end = time.monotonic() + PATIENCE_SECONDS
        while self._server.metrics()["antiphon_sessions"] and time.monotonic() < end:
            await asyncio.sleep(0.1)
        await asyncio.sleep(SETTLE_SECONDS)
        return self._server.metrics()

    async def _call_until(self, end: float) -> None:
        while time.monotonic() < end:
            way = min(self.ways, key=lambda way: (self.calls[way], self._dice.random()))
            self.calls[way] += 1
            try:
                await self._call(way)
            except AtCapacity:
                self.calls[way] -= 1
                await asyncio.sleep(0.1)
            except (AntiphonError, ConnectionClosed, OSError, httpx.HTTPError) as error:
                self.failed[way] += 1
                log.warning("a %s call failed: %s", way, str(error) or type(error).__name__)
            log.info("%d calls, and %.0f s of this spell to go", self.calls.total(), end - time.monotonic())

    async def _call(self, way: str) -> None:
        if way in self._others:
            return await within(PATIENCE_SECONDS, self._others[way](self._server.url, self._kind))
        async with self._dialled() as caller:
            await _WAYS[way](caller, self._dice)
        if way in _WHOLE and caller.audio_bytes != self._whole_bytes:
            raise AntiphonError(f"it got {caller.audio_bytes} bytes of audio, and not {self._whole_bytes}")
        return None

    @asynccontextmanager
    async def _dialled(self) -> AsyncIterator[_Caller]:
        caller = _Caller(self._server.url, self._kind)
        async with asyncio.timeout(PATIENCE_SECONDS):
            try:
                await caller.open()
                yield caller
            finally:
                with suppress(AttributeError):  # it never connected
                    caller.vanish()
