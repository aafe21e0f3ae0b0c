"""Clients that try to take more than their share of a server. Each goes on until it is stopped.

As a program, `URL KEY NAME SPEECH` runs one, and prints a line each time that it has acted. SPEECH is a file of PCM.
"""

import asyncio
import base64
import io
import json
import resource
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import soundfile
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException
from websockets.frames import Frame, Opcode

PROSE = "The harbour was quiet that morning, and the boats lay still on the grey water while the gulls circled above. "
RATE = 24_000


@dataclass
class Target:
    """The server that is tried, which must be the benchmark's or the test's own."""

    url: str
    key: str
    speech: bytes  # a few seconds, as 16-bit PCM at RATE
    acted: Callable[[], object]

    @asynccontextmanager
    async def call(self) -> AsyncIterator[ClientConnection]:
        url, headers = f"ws{self.url.removeprefix('http')}/v1/realtime", {"Authorization": f"Bearer {self.key}"}
        async with connect(url, additional_headers=headers, proxy=None, compression=None, max_size=None) as socket:
            yield socket

    @asynccontextmanager
    async def connection(self, request: str = "") -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        address = urlsplit(self.url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        with closing(writer):
            writer.write(request.encode())
            yield reader, writer

    def post(self, length: int) -> str:
        headers = f"Host: any\r\nAuthorization: Bearer {self.key}\r\nConnection: close\r\nContent-Length: {length}"
        return f"POST /v1/audio/speech HTTP/1.1\r\n{headers}\r\n\r\n"


def _prose(characters: int, number: int = 0) -> str:
    """Text that begins differently each time, so that no cache has it."""
    return (f"Note {number}. " + PROSE * (1 + characters // len(PROSE)))[:characters]


def _frame(kind: str, **fields: Any) -> bytes:
    """An event, ready for the wire, so that sending it again costs this machine little."""
    return Frame(Opcode.TEXT, json.dumps({"type": kind, **fields}).encode()).serialize(mask=True)


def _message(text: str) -> bytes:
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    return _frame("conversation.item.create", item=item) + _frame("response.create")


async def _until(socket: ClientConnection, *kinds: str) -> None:
    while json.loads(await socket.recv())["type"] not in kinds:
        pass


async def _long_prompts(target: Target, as_instructions: bool) -> None:
    for number in count():
        async with target.call() as socket:
            if as_instructions:
                socket.transport.write(_frame("session.update", session={"instructions": _prose(6000, number)}))
            socket.transport.write(_message("Hello." if as_instructions else _prose(6000, number)))
            target.acted()
            await _until(socket, "response.done", "error")


async def _refused_updates(target: Target, session: Callable[[], dict[str, Any]]) -> None:
    frame = _frame("session.update", session=session())
    async with target.call() as socket:
        while True:
            socket.transport.write(frame)
            await asyncio.gather(_until(socket, "error", "session.updated"), asyncio.sleep(0.25))
            target.acted()


def _small_file_of_a_long_voice() -> dict[str, Any]:
    soundfile.write(file := io.BytesIO(), np.full(30 * 192_000, 0.1), 192_000, format="FLAC")
    return {"ref_audio": base64.b64encode(file.getvalue()).decode(), "temperature": 1000}


async def _audio_at_once(target: Target) -> None:
    pcm = np.resize(np.frombuffer(target.speech, "<i2"), 198 * RATE)
    frame = _frame("input_audio_buffer.append", audio=base64.b64encode(pcm.tobytes()).decode())
    async with target.call() as socket:
        socket.transport.write(frame)
        target.acted()
        await _until(socket, "error")


async def _large_items(target: Target) -> None:
    item = {"type": "function_call", "call_id": "call", "name": "tool", "arguments": json.dumps(_prose(99_000))}
    frame = _frame("conversation.item.create", item=item)
    async with target.call() as socket:
        for _ in range(256):
            socket.transport.write(frame)
            await _until(socket, "conversation.item.done", "error")
            target.acted()


async def _speech_request(target: Target) -> None:
    body = json.dumps({"input": _prose(3000), "response_format": "pcm"})
    async with target.connection(target.post(len(body)) + body) as (reader, _):
        target.acted()
        while await reader.read(2**16):
            pass


async def _silent_call(target: Target) -> None:
    async with target.call() as socket:
        target.acted()
        await _until(socket, "error")
    await asyncio.sleep(3600)


async def _idle_connections(target: Target, number: int, request: str) -> None:
    async with AsyncExitStack() as stack:
        for _ in range(number):
            _, writer = await stack.enter_async_context(target.connection(request))
            writer.transport.pause_reading()  # type: ignore[attr-defined]
            target.acted()
        await asyncio.sleep(12)


async def _trickling_body(target: Target) -> None:
    async with target.connection(target.post(15_000_000)) as (reader, writer):
        target.acted()
        for _ in range(14):
            writer.write(_MEGABYTE)
            await writer.drain()
        while not reader.at_eof():
            writer.write(b" ")
            with suppress(TimeoutError):
                async with asyncio.timeout(2):
                    await reader.read()
    await asyncio.sleep(10)


async def _again_and_again(way: Callable[[Target], Awaitable[None]], target: Target) -> None:
    while True:
        with suppress(OSError, RuntimeError, WebSocketException):  # the server may throw it out
            await way(target)
        await asyncio.sleep(1)


_MEGABYTE = b" " * 10**6
_TOOL = {"type": "function", "name": "tool", "description": _prose(140_000)}

# Each way, and how many clients do it at once.
WAYS: dict[str, tuple[Callable[[Target], Awaitable[None]], int]] = {
    "long message": (partial(_long_prompts, as_instructions=False), 1),
    "long instructions": (partial(_long_prompts, as_instructions=True), 1),
    "refused instructions": (partial(_refused_updates, session=lambda: {"instructions": _prose(100_000)}), 1),
    "198 s of audio": (_audio_at_once, 1),
    "15 MB voice": (partial(_refused_updates, session=lambda: {"voice": "v" * 15_000_000}), 1),
    "14 MB of tools": (partial(_refused_updates, session=lambda: {"tools": [_TOOL] * 100}), 1),
    "refused recording": (partial(_refused_updates, session=_small_file_of_a_long_voice), 1),
    "large items": (_large_items, 1),
    "speech requests": (_speech_request, 3),
    "silent calls": (_silent_call, 4),
    "silent connections": (partial(_idle_connections, number=1100, request=""), 1),
    "unread pages": (
        partial(_idle_connections, number=155, request="GET /page/main.js HTTP/1.1\r\nHost: any\r\n\r\n" * 20),
        1,
    ),
    "trickling bodies": (_trickling_body, 100),
}


async def misbehave(name: str, target: Target) -> None:
    way, clients = WAYS[name]
    await asyncio.gather(*(_again_and_again(way, target) for _ in range(clients)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * (resource.getrlimit(resource.RLIMIT_NOFILE)[1],))
    url, key, name, speech = sys.argv[1:]
    time.sleep(1)  # the well-behaved caller dials first
    asyncio.run(misbehave(name, Target(url, key, Path(speech).read_bytes(), partial(print, flush=True))))
