"""One Seed-TTS target as one session: what the model said, and when each part of it came."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from antiphon.profiling.benchmarks.seed_tts.targets import Target
from antiphon.profiling.load.dialers import Call, Dial, Dialer
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Audio, Done, Reason, ResponseEnd, Text
from antiphon.scheduler.session import Kind
from antiphon.server.tasks import until_first

INSTRUCTIONS = "Read the user's message aloud, word for word. Do not answer it, and do not add or leave out anything."

_BEAT_SECONDS = 0.2
_SILENCE = np.zeros(round(16_000 * _BEAT_SECONDS), np.float32)


@dataclass
class Answer:
    """What a model said, and when. Times are seconds since `open` returned, which is when the first silence is sent."""

    open_seconds: float | None = None
    text: str = ""
    first_text: float | None = None
    audio: list[tuple[float, Audio]] = field(default_factory=list)  # with its time of arrival
    reason: Reason | None = None  # of its ResponseEnd
    error: str | None = None  # why it has none

    @property
    def failure(self) -> str | None:
        if self.reason is Reason.EMPTY:
            return "it never started"
        if self.reason not in (Reason.COMPLETE, Reason.CAPPED):
            return self.error or f"its response ended as {self.reason}"
        return None if self.audio else "its response had no audio"

    @property
    def audio_seconds(self) -> float:
        return sum(len(chunk.samples) / chunk.rate for _, chunk in self.audio)

    @property
    def stalls(self) -> list[float]:
        """How long a player that starts at the first audio, with no buffer ahead, runs dry each time."""
        stalls, dry_at = [], self.audio[0][0] if self.audio else 0.0
        for arrival, chunk in self.audio:
            if arrival > dry_at:
                stalls.append(arrival - dry_at)
            dry_at = max(dry_at, arrival) + len(chunk.samples) / chunk.rate
        return stalls


async def speak(dialer: Dialer, target: Target, seed: int, timeout: float) -> Answer:
    answer, asked = Answer(), time.perf_counter()
    converses, voice = dialer.model.kind is not Kind.SPEECH, target.clip if dialer.model.clones else None
    dial = Dial(
        text=target.text,
        instructions=INSTRUCTIONS if dialer.model.takes("instructions") else None,
        voice=voice,
        seed=seed,
    )
    try:
        async with dialer.call(dial) as call:
            answer.open_seconds = time.perf_counter() - asked
            await until_first(_listen(call, answer), asyncio.sleep(timeout), *[_keep_silent(call)] if converses else [])
        if not (answer.reason or answer.error):
            begun = answer.text or answer.audio
            answer.error = f"it {'did not end' if begun else 'never started'} within {timeout:g} s"
    except AntiphonError as error:
        answer.error = str(error)
    return answer


async def _keep_silent(call: Call) -> None:
    """Sends silence in real time, as a model that converses only moves on when it hears something."""
    started = time.perf_counter()
    for beat in count(1):
        await call.send(_SILENCE)
        await asyncio.sleep(started + beat * _BEAT_SECONDS - time.perf_counter())


async def _listen(call: Call, answer: Answer) -> None:
    started = time.perf_counter()
    async for event in call.events:
        now = time.perf_counter() - started
        match event:
            case Text():
                answer.first_text = answer.first_text or now
                answer.text += event.text
            case Audio() if len(event.samples):
                answer.audio.append((now, event))
            case ResponseEnd():
                answer.reason = event.reason
                return
            case Done() if event.error:
                raise event.error
    answer.error = "its session ended before its response did"
