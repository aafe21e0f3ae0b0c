"""What the server costs: its CPU for each frame, and what it adds to the library's latency, on an empty model."""

import asyncio
import base64
import json
import logging
import random
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from antiphon.api.runtime import Runtime
from antiphon.audio.files import pcm16
from antiphon.engine.process import short_collections
from antiphon.model_defs.base.frame_session import FRAME_SECONDS
from antiphon.profiling.load.empty_model import RATE, Empty
from antiphon.profiling.load.remote_dialer import PATIENCE_SECONDS
from antiphon.profiling.load.served import Served, served
from antiphon.profiling.tables import Row
from antiphon.scheduler.events import Audio
from antiphon.scheduler.limits import Limits
from antiphon.server.tasks import fastest_loop

CALLERS = 50, 200  # the target is for the last
CPU_CALLERS = 150  # what one worker is given by default
TARGET_MS = 10
CALL_SECONDS = 4, 8  # a caller then dials again, so that first audio is timed under the full load

_RELEASED = Path(__file__).resolve().parents[2] / "build" / "released"  # `make build/released`
_ENGINE_MODULES = {"antiphon.server.engine.process", "antiphon._server.host"}  # now, and as released
_HALF = "direct, with one replica's callers"  # fewer callers make smaller batches
_MODEL = f"{Empty.__module__}:{Empty.__name__}"
_RAY_TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex()}  # or Ray would write one in the home folder
_FRAME = np.random.default_rng(0).uniform(-0.3, 0.3, round(RATE * FRAME_SECONDS)).astype(np.float32)
_EVENT = {"type": "input_audio_buffer.append", "audio": base64.b64encode(pcm16(_FRAME).tobytes()).decode()}
_APPEND = Frame(Opcode.TEXT, json.dumps(_EVENT).encode()).serialize(mask=True)

_Signal = Callable[[], object]
_Dial = Callable[[_Signal], AbstractAsyncContextManager[_Signal]]  # told how to report a frame, gives how to send one

log = logging.getLogger("antiphon")


@short_collections()
def run(device: torch.device, crowds: tuple[int, ...] = CALLERS, rounds: int = 2, seconds: float = 15) -> list[Row]:
    latencies = [row for callers in crowds for row in _compare(callers, rounds, seconds)]
    return [*latencies, *cpu_rows(min(CPU_CALLERS, crowds[-1]), rounds, seconds / 2)]


def _serving(callers: int, *flags: str) -> AbstractContextManager[Served]:
    limit = f"--limit=sessions={2 * callers}"
    return served("-m", "antiphon.serve", f"--model={_MODEL}", "--device=cpu", "--port=0", limit, *flags, **_RAY_TOKEN)


def cpu_rows(callers: int, rounds: int, seconds: float) -> list[Row]:
    """Each server's CPU for a frame in and out, under the same steady calls. Two of them need what may be absent."""
    servers: dict[str, Callable[[], AbstractContextManager[Served]]] = {
        "bare echo": partial(served, "-m", "antiphon.profiling.load.echo_server"),
        "direct": partial(_serving, callers),
    }
    if _RELEASED.is_dir():
        program = f"from antiphon.profiling.serve_bench import serve_empty; serve_empty({callers})"
        servers["released"] = partial(served, "-c", program, PYTHONPATH=str(_RELEASED))
    if find_spec("ray"):
        servers |= {"two replicas": partial(_serving, callers, "--replicas=2"), _HALF: servers["direct"]}
    crowds = {name: callers // 2 if name == _HALF else callers for name in servers}
    costs: dict[str, list[_Cpu]] = {name: [] for name in servers}
    for _ in range(rounds):  # in turns, as the machine's speed drifts
        for name, start in servers.items():
            log.info("timing the CPU of: %s", name)
            with start() as server, asyncio.Runner(loop_factory=fastest_loop()) as runner:
                costs[name].append(runner.run(_cpu_per_frame(server, crowds[name], seconds)))
    mean = {name: _Cpu(*(1e6 * np.mean(each, 0)).tolist()) for name, each in costs.items()}
    released, direct = mean.get("released"), mean["direct"]
    return [
        {
            "server": name,
            "callers": crowds[name],
            "outside_engine_us": cpu.outside_engine,
            "all_us": cpu.all,
            "outside_over_released": released and cpu.outside_engine / released.outside_engine,
            "all_over_direct": cpu.all / direct.all,
        }
        for name, cpu in mean.items()
    ]


class _Cpu(NamedTuple):
    outside_engine: float  # all but the threads that the engine's process runs beside its event loop
    all: float

    @classmethod
    def of(cls, server: Served) -> Self:
        total = engine = 0.0
        for process in server.processes():
            total += (own := sum(process.cpu_times()[:2]))
            if _ENGINE_MODULES & set(process.cmdline()):
                engine += own - sum(t.user_time + t.system_time for t in process.threads() if t.id == process.pid)
        return cls(total - engine, total)


async def _cpu_per_frame(server: Served, callers: int, seconds: float) -> _Cpu:
    ramp, answered = min(2.0, seconds), list[float]()

    async def caller(number: int) -> None:
        await asyncio.sleep(ramp * number / callers + random.Random(number).uniform(0, FRAME_SECONDS))
        frames = round((seconds + 2 * ramp) / FRAME_SECONDS)
        answered.extend(at + took for at, took in await _call(partial(_over_the_wire, server.url), frames))

    async def reading(after: float) -> tuple[float, _Cpu]:
        await asyncio.sleep(after)
        return await asyncio.to_thread(lambda: (time.perf_counter(), _Cpu.of(server)))

    calls = asyncio.gather(*map(caller, range(callers)))
    (start, before), (end, after) = await asyncio.gather(reading(1.5 * ramp), reading(1.5 * ramp + seconds))
    await calls
    frames = sum(start <= at < end for at in answered)
    return _Cpu(*((late - early) / frames for early, late in zip(before, after, strict=True)))


def _compare(callers: int, rounds: int, seconds: float) -> list[Row]:
    """Times both sides in turns. The callers' own work, here on the same machine, counts against the server."""
    limits = Limits(sessions=2 * callers)
    with _serving(callers) as server, Runtime(Empty, device="cpu", limits=limits) as runtime:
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
        yield partial(session.send, _FRAME, RATE)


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
            if b'"response.output_audio.delta"' in head or b'"input_audio_buffer.append"' in head:  # or its echo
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
