"""A crowd of callers, paced in real time, who keep a model speaking and note what a listener would hear."""

import asyncio
import math
import random
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, cycle

import numpy as np

from antiphon.api.runtime import Runtime
from antiphon.audio.playback import Playout
from antiphon.model_defs.base.frame_session import FRAME_SECONDS
from antiphon.model_defs.registry import DEFAULT_SPEECH_MODEL
from antiphon.pictures import require_sight
from antiphon.profiling.load.dialers import Call, Dial, Dialer
from antiphon.scheduler.errors import AntiphonError, AtCapacity
from antiphon.scheduler.events import Audio, Done, ResponseEnd, Samples
from antiphon.scheduler.inputs import Picture, PictureFormat
from antiphon.scheduler.session import Kind
from antiphon.server.tasks import until_first

WAIT_SECONDS = 3.0  # a longer wait for first audio counts as a gap
RAMP_SECONDS = 2.0  # over which the callers arrive, or a fifth of a short call
BEAT_SECONDS = 0.2  # between the pieces from a turn model's microphone

QUESTION = "Can you tell me something about elephants?"
SENTENCE = "The quick brown fox jumps over the lazy dog, while seven small children watch from the old wooden fence."
PERSONA = "You are agent {:06}. Reply in one short sentence."  # of 50 characters

_personas = count()  # no two callers share one, in any probe, so that each prompt is read afresh


class Player(Playout):
    """One caller's player, which counts its gaps and its waits for first audio. Times are seconds on any one clock."""

    def __init__(self) -> None:
        super().__init__()
        self.waits: list[float] = []  # for each response's first audio
        self.gaps = 0
        self.asked_at: float | None = None  # while a response is awaited

    def ask(self, now: float) -> None:
        self.asked_at, self.dry_at = now, None

    def hear(self, now: float, seconds: float) -> None:
        self.settle(now)
        if self.asked_at is not None:
            self.waits.append(now - self.asked_at)
        self.asked_at = None
        self.add(now, seconds)

    def settle(self, now: float) -> None:
        """Counts the silence up to now. A call's end needs it too, or audio that never came would be no gap."""
        if self.ran_dry(now) or (self.asked_at is not None and now > self.asked_at + WAIT_SECONDS):
            self.gaps += 1

    def end(self) -> float:
        """Ends the response, and returns when it will have been played."""
        played, self.dry_at, self.asked_at = self.dry_at or 0.0, None, None
        return played


@dataclass
class Caller:
    player: Player = field(default_factory=Player)
    late: list[float] = field(default_factory=list)  # how far behind its own pace each piece was sent
    failure: AntiphonError | None = None

    @property
    def served(self) -> bool:
        return bool(self.player.waits) and not self.player.gaps and not self.failure

    @property
    def refused(self) -> bool:
        return isinstance(self.failure, AtCapacity)


def crowd(dialer: Dialer, callers: int, seconds: float, dial: Dial | None = None, asks: str = QUESTION) -> list[Caller]:
    """Runs callers who each hold one call of `seconds`, as `dial` has it, with a seed and by default a persona each."""
    dice, ramp = random.Random(callers), min(RAMP_SECONDS, seconds / 5)
    question = (
        spoken_question(dialer.model.input_rate, dialer.generated, asks) if dialer.model.takes("detection") else None
    )

    async def one(seed: int) -> Caller:
        caller = Caller()
        persona = PERSONA.format(next(_personas)) if dialer.model.takes("instructions") else None
        persona = (dial and dial.instructions) or persona
        await asyncio.sleep(ramp * (seed + dice.random()) / callers)
        try:
            async with dialer.call(replace(dial or Dial(), seed=seed, instructions=persona)) as call:
                await _Conversation(dialer, call, caller, question).hold(
                    seconds, dial.pictures_per_second if dial else None
                )
        except AntiphonError as error:
            caller.failure = error
        return caller

    async def everyone() -> list[Caller]:
        return await asyncio.gather(*map(one, range(callers)))

    return dialer.run(everyone())


class _Conversation:
    """One caller's behaviour. A frame model hears noise. The others are asked again once an answer has been played."""

    def __init__(self, dialer: Dialer, call: Call, caller: Caller, question: Samples | None) -> None:
        self._dialer = dialer
        self._kind, self._rate = dialer.model.kind, dialer.model.input_rate
        self._call, self._caller, self._player, self._question = call, caller, caller.player, question
        self._unsaid: Samples = np.zeros(0, np.float32)

    async def hold(self, seconds: float, pictures_per_second: float | None) -> None:
        async def hang_up() -> None:
            await asyncio.sleep(seconds)
            deadline = _now() + WAIT_SECONDS + len(self._unsaid) / self._rate
            while not self._player.waits and _now() < deadline:  # so that a short call is still answered
                await asyncio.sleep(FRAME_SECONDS)

        microphone = [] if self._kind is Kind.SPEECH else [self._microphone()]
        camera = [self._camera(pictures_per_second)] if pictures_per_second else []
        await until_first(*camera, self._listen(), hang_up(), *microphone)
        self._player.settle(_now())

    async def _camera(self, per_second: float) -> None:
        picture = _picture(require_sight(self._dialer.name, self._dialer.picture_format))
        while True:
            await self._call.send(picture)
            await asyncio.sleep(1 / per_second)

    async def _microphone(self) -> None:
        beat = FRAME_SECONDS if self._kind is Kind.FRAME else BEAT_SECONDS
        size, started = round(beat * self._rate), _now()
        room = _noise(self._rate, 2).reshape(-1, size) if self._kind is Kind.FRAME else np.zeros((1, size), np.float32)
        for number, piece in zip(count(), cycle(room)):
            await asyncio.sleep(started + number * beat - _now())
            self._caller.late.append(max(0.0, _now() - started - number * beat))
            if len(self._unsaid):
                piece, self._unsaid = np.pad(self._unsaid[:size], (0, size))[:size], self._unsaid[size:]
                if not len(self._unsaid):
                    self._player.ask(_now())
            await self._call.send(piece)

    async def _listen(self) -> None:
        await self._ask()
        async for event in self._call.events:
            if isinstance(event, Audio):
                self._player.hear(_now(), len(event.samples) / event.rate)
            elif isinstance(event, ResponseEnd) and self._kind is not Kind.FRAME:
                await asyncio.sleep(max(self._player.end() - _now(), FRAME_SECONDS))
                await self._ask()
            elif isinstance(event, Done):
                if event.error:
                    raise event.error
                self._player.end()  # it has reached its max_seconds
                return
        raise AntiphonError("the server hung up")

    async def _ask(self) -> None:
        if self._question is not None:
            self._unsaid = self._question
            return
        self._player.ask(_now())
        if self._kind is not Kind.FRAME:
            await self._call.send(SENTENCE if self._kind is Kind.SPEECH else QUESTION)


def _now() -> float:
    return asyncio.get_running_loop().time()


@cache
def _noise(rate: int, seconds: float) -> Samples:
    return np.random.default_rng(0).uniform(-0.3, 0.3, math.ceil(rate * seconds)).astype(np.float32)


@cache
def _picture(wanted: PictureFormat) -> Picture:
    """Noise from a camera of 640 by 480."""
    width, height = wanted.size(640, 480)
    return Picture(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@cache
def spoken_question(rate: int, generated: bool, text: str = QUESTION) -> Samples:
    """A spoken question, for a model that answers only speech. Generated weights take any sound for it."""
    if generated:
        return _noise(rate, 1)
    import soxr

    with Runtime(DEFAULT_SPEECH_MODEL, device="cpu") as voice, voice.open(text=text, seed=0) as session:
        session.send(None)
        chunks = [event for event in session if isinstance(event, Audio)]
    return np.asarray(soxr.resample(np.concatenate([chunk.samples for chunk in chunks]), chunks[0].rate, rate))
