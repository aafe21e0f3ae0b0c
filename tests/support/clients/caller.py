"""The person at the far end of a stock client, and the command line that the drivers share.

    DRIVER converse URL FOLDER     speaks FOLDER/request.pcm, then FOLDER/interruption.pcm over the answer
    DRIVER live URL FOLDER         hears a greeting over Live, speaks FOLDER/interruption.pcm, and hears the answer
    DRIVER transcribe URL FOLDER   has FOLDER/interruption.pcm transcribed, as a file and then as a stream
    DRIVER OTHER URL FOLDER TEXT   has TEXT read aloud

Each leaves report.json in FOLDER, and in played-N.pcm what was played after N of the caller's turns were heard.
All audio is mono 16-bit PCM at 24 kHz.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

RATE = 24_000
BYTES_A_SECOND = 2 * RATE
FRAME_BYTES = BYTES_A_SECOND // 50
KEY = "unused"  # the clients insist on having one
OPENING = "Say hello."
INSTRUCTIONS = "You are a helpful assistant."
# LiveKit mutes the caller for the first 3 s of the agent's speech, while echo cancellers settle.
PATIENCE_SECONDS = 3.5
DEADLINE_SECONDS = 240


class Caller:
    def __init__(self, folder):
        self.heard = []
        self.replies = []
        self.errors = []
        self.folder = folder
        self._played = defaultdict(bytearray)
        self._unspoken = bytearray()
        self._quiet_at = 0.0

    async def microphone(self):
        """Frames in real time, and silence when there is nothing to say."""
        due = time.monotonic()
        while True:
            frame = bytes(self._unspoken[:FRAME_BYTES]).ljust(FRAME_BYTES, b"\0")
            del self._unspoken[:FRAME_BYTES]
            yield frame
            due += FRAME_BYTES / BYTES_A_SECOND
            await asyncio.sleep(due - time.monotonic())

    def keep(self, pcm):
        self._played[len(self.heard)] += pcm

    async def play(self, pcm):
        """Takes as long as a loudspeaker would."""
        self.keep(pcm)
        self._quiet_at = max(self._quiet_at, time.monotonic() - 0.02) + len(pcm) / BYTES_A_SECOND
        await asyncio.sleep(self._quiet_at - time.monotonic())

    def replied(self, text, *, interrupted):
        """For when the client says that a reply has been played out, or cut off."""
        self.replies.append({"text": text, "interrupted": interrupted, "after_turns": len(self.heard)})

    async def converse(self):
        """Hears the greeting out, asks for something long, talks over the answer, and hears the next one out."""
        await self.until(lambda: self.replies)
        self._unspoken += (self.folder / "request.pcm").read_bytes()
        await self.until(lambda: len(self._played[1]) > PATIENCE_SECONDS * BYTES_A_SECOND or len(self.replies) > 1)
        self._unspoken += (self.folder / "interruption.pcm").read_bytes()
        await self.until(lambda: self.replies[-1]["after_turns"] > 1)

    async def ask_once(self):
        """Hears the greeting out, asks, and hears the answer out."""
        await self.until(lambda: self.replies)
        self._unspoken += self.question
        await self.until(lambda: len(self.replies) > 1)
        await asyncio.sleep(0.5)

    async def dictate(self):
        """Says the question into the microphone, and waits for its transcript."""
        before = len(self.heard)
        self._unspoken += self.question
        await self.until(lambda: len(self.heard) > before)

    @property
    def question(self):
        return (self.folder / "interruption.pcm").read_bytes()

    async def until(self, condition):
        while not (condition() or self.errors):
            await asyncio.sleep(0.02)

    def save(self):
        report = {"heard": self.heard, "replies": self.replies, "errors": self.errors}
        (self.folder / "report.json").write_text(json.dumps(report))
        for turns, pcm in self._played.items():
            (self.folder / f"played-{turns}.pcm").write_bytes(pcm)
        print(report)


def _stay_on_loopback(event, arguments):
    """Each of these clients has a cloud as its default, and a driver that missed a setting must not reach it."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"the client tried to reach {host}")


def run(*scenarios):
    name, url, folder, *rest = sys.argv[1:]
    scenario = {scenario.__name__: scenario for scenario in scenarios}[name]
    caller = Caller(Path(folder))
    sys.addaudithook(_stay_on_loopback)
    try:
        asyncio.run(asyncio.wait_for(scenario(caller, url, *rest), DEADLINE_SECONDS))
    finally:
        caller.save()
