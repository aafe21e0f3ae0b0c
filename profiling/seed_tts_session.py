"""One Seed-TTS target as one session: what the model said, and when each part of it came."""

import time
from dataclasses import dataclass, field

import numpy as np

from antiphon._runtime import Runtime
from antiphon._session import Session
from antiphon.profiling.seed_tts_list import Target
from antiphon.scheduler.errors import AntiphonError, Closed
from antiphon.scheduler.events import Audio, Done, Reason, ResponseEnd, Text
from antiphon.scheduler.session import Kind

INSTRUCTIONS = "Read the user's message aloud, word for word. Do not answer it, and do not add or leave out anything."

_BEAT_SECONDS = 0.2
_SILENCE = np.zeros(round(16_000 * _BEAT_SECONDS), np.float32)


@dataclass
class Answer:
    """Times are seconds since `open` returned, which is when the first silence is sent."""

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


def speak(runtime: Runtime, target: Target, seed: int, timeout: float) -> Answer:
    answer, model, asked = Answer(), runtime._model, time.perf_counter()
    live = model.kind is not Kind.SPEECH
    try:
        with runtime.open(
            text=target.text,
            instructions=INSTRUCTIONS if live else None,
            voice=target.clip if model.clones else None,
            seed=seed,
            live=live,
        ) as session:
            answer.open_seconds = time.perf_counter() - asked
            _listen(session, answer, live, timeout)
    except AntiphonError as error:
        answer.error = str(error)
    return answer


def _listen(session: Session, answer: Answer, live: bool, timeout: float) -> None:
    """A live model only moves on when it hears something, so it is sent silence in real time."""
    started, beat = time.perf_counter(), 0.0
    while (now := time.perf_counter() - started) < timeout:
        try:
            if now >= beat:
                beat += _BEAT_SECONDS if live else timeout
                session.send(_SILENCE if live else None)
            event = session.receive(max(min(beat, timeout) - now, 0))
        except TimeoutError:
            continue
        except Closed:  # what is left to read says why
            beat = timeout
            continue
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
            case Done():
                answer.error = str(event.error or f"its session ended as {event.reason} before its response did")
                return
    answer.error = f"it {'did not end' if answer.text or answer.audio else 'never started'} within {timeout:g} s"
