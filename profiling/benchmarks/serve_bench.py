"""What the server adds to the library's latency: the same paced calls to a model of empty stages, made both ways."""

import asyncio
import base64
import json
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial

import numpy as np
import torch
from torch import Tensor
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from antiphon.api.backend import Backend
from antiphon.api.runtime import Runtime
from antiphon.engine.process import short_collections
from antiphon.model_defs.base.frame_session import FRAME_SECONDS, FrameSession
from antiphon.model_defs.base.model import Model, Setup
from antiphon.model_defs.base.settings import Settings
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.load.remote_dialer import PATIENCE_SECONDS
from antiphon.profiling.load.served import served
from antiphon.profiling.tables import Row
from antiphon.scheduler.events import Audio, Samples
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan
from antiphon.server.config import Config
from antiphon.server.main import serve
from antiphon.server.tasks import fastest_loop

CALLERS = 50, 100, 200  # the target is for the last
TARGET_MS = 10
CALL_SECONDS = 4, 8  # a caller then dials again, so that first audio is timed under the full load

_RATE = 24_000
_FRAME = np.zeros(round(_RATE * FRAME_SECONDS), np.float32)
_EVENT = {"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(2 * len(_FRAME))).decode()}
_APPEND = Frame(Opcode.TEXT, json.dumps(_EVENT).encode()).serialize(mask=True)

_Signal = Callable[[], object]
_Dial = Callable[[_Signal], AbstractAsyncContextManager[_Signal]]  # told how to report a frame, gives how to send one


class _Nothing(Stage):
    name = "empty"

    def forward(self, slots: Tensor) -> Tensor:
        return slots


class _Echo(FrameSession):
    def __init__(self, s: SessionCore, stage: Stage) -> None:
        super().__init__(s, _RATE)
        self._stage = stage

    async def answer(self, samples: Samples) -> tuple[Samples, str]:
        await self._s.call(self._stage)
        return samples, ""


class _Empty(Model):
    kind = Kind.FRAME
    input_rate = output_rate = _RATE

    def __init__(self, setup: Setup) -> None:
        self._stage = _Nothing()

    @property
    def stages(self) -> list[Stage]:
        return [self._stage]

    def plan(self, settings: Settings) -> SessionPlan:
        return self.session_plan(settings, lambda s: _Echo(s, self._stage).run())


def serve_empty(callers: int) -> None:
    serve(Config(load=partial(Backend, _Empty, device="cpu", limits=Limits(sessions=2 * callers)), port=0))


@short_collections()
def run(device: torch.device, crowds: tuple[int, ...] = CALLERS, rounds: int = 2, seconds: float = 15) -> list[Row]:
    return [row for callers in crowds for row in _compare(callers, rounds, seconds)]


def _compare(callers: int, rounds: int, seconds: float) -> list[Row]:
    """Times both sides in turns. The callers' own work, here on the same machine, counts against the server."""
    program = f"from {__name__} import serve_empty; serve_empty({callers})"
    with served("-c", program) as server, Runtime(_Empty, device="cpu", limits=Limits(sessions=2 * callers)) as runtime:
        sides = {partial(_in_process, runtime): _Times(), partial(_over_the_wire, server.url): _Times()}
        for _ in range(rounds):
            for dial, times in sides.items():
                with asyncio.Runner(loop_factory=fastest_loop()) as runner:
                    runner.run(_crowd(dial, times, callers, seconds))
    library, wire = sides.values()
    return [
        _row("first audio", callers, library.first, wire.first),
        _row("every frame", callers, library.every, wire.every),
    ]


class _Times:
    def __init__(self) -> None:
        self.first: list[float] = []
        self.every: list[float] = []


async def _crowd(dial: _Dial, times: _Times, callers: int, seconds: float) -> None:
    """Runs the callers. Nothing is timed until every caller is in, or once they all begin to hang up."""
    dice, ramp = random.Random(0), min(2.0, seconds / 4)
    full = time.perf_counter() + ramp
    end = full + seconds

    async def caller() -> None:
        await asyncio.sleep(dice.uniform(0, ramp))
        length = dice.uniform(0, min(CALL_SECONDS[1], seconds))
        while (left := end - time.perf_counter()) > 0:
            latencies = await _call(dial, 1 + int(min(length, left + 4 * FRAME_SECONDS) / FRAME_SECONDS))
            times.first += [seconds for sent, seconds in latencies[:1] if full < sent < end]
            times.every += [seconds for sent, seconds in latencies if full < sent < end]
            length = dice.uniform(*CALL_SECONDS)

    await asyncio.gather(*(caller() for _ in range(callers)))


async def _call(dial: _Dial, frames: int) -> list[tuple[float, float]]:
    """Holds one call. Returns when each frame was sent, and how long its audio took."""
    sent, latencies, answered = deque[float](), list[tuple[float, float]](), asyncio.Event()

    def hear() -> None:
        latencies.append((sent[0], time.perf_counter() - sent.popleft()))
        if len(latencies) == frames:
            answered.set()

    async with asyncio.timeout(frames * FRAME_SECONDS + PATIENCE_SECONDS), dial(hear) as say:
        started = time.perf_counter()
        for frame in range(frames):
            await asyncio.sleep(started + frame * FRAME_SECONDS - time.perf_counter())
            sent.append(time.perf_counter())
            say()
        await answered.wait()
    return latencies


@asynccontextmanager
async def _in_process(runtime: Runtime, hear: _Signal) -> AsyncIterator[_Signal]:
    async def listen() -> None:
        async for event in session:
            if isinstance(event, Audio):
                hear()

    async with asyncio.TaskGroup() as tasks, await runtime.aopen(live=True) as session:
        tasks.create_task(listen())
        yield partial(session.send, _FRAME, _RATE)


@asynccontextmanager
async def _over_the_wire(url: str, hear: _Signal) -> AsyncIterator[_Signal]:
    uri = parse_uri(f"ws{url.removeprefix('http')}/v1/realtime")
    caller = _Caller(ClientProtocol(uri), hear)
    transport, _ = await asyncio.get_running_loop().create_connection(lambda: caller, uri.host, uri.port)
    with closing(transport):
        transport.write(caller.greeting)
        await caller.created.wait()
        yield partial(transport.write, _APPEND)


class _Caller(asyncio.Protocol):
    """A Realtime client that decodes nothing. A whole one costs as much as the server, whose cores it shares."""

    def __init__(self, socket: ClientProtocol, hear: _Signal) -> None:
        self._socket, self._hear = socket, hear
        socket.send_request(socket.connect())
        self.greeting, self.created = b"".join(socket.data_to_send()), asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._socket.receive_data(data)
        for frame in self._socket.events_received():
            head = bytes(frame.data[:40]) if isinstance(frame, Frame) else b""
            if b'"response.output_audio.delta"' in head:
                self._hear()
            elif b'"session.created"' in head:
                self.created.set()


def _row(figure: str, callers: int, library: list[float], wire: list[float]) -> Row:
    (ours_50, ours_99), (wire_50, wire_99) = (1000 * np.percentile(side, [50, 99]) for side in (library, wire))
    return {
        "figure": figure,
        "callers": callers,
        "samples": len(wire),
        "library_p50_ms": float(ours_50),
        "server_p50_ms": float(wire_50),
        "library_p99_ms": float(ours_99),
        "server_p99_ms": float(wire_99),
        "added_p99_ms": float(wire_99 - ours_99),
        "met": bool(wire_99 - ours_99 < TARGET_MS),
    }
