"""A model with no tensors, and a driver with a virtual clock, for testing the scheduler alone."""

from dataclasses import dataclass

import numpy as np

from antiphon.scheduler.events import Reason
from antiphon.scheduler.limits import CPU_PACE, Limits
from antiphon.scheduler.pages import PagePool
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import Kind, SessionPlan

CADENCE = 8  # frames in a chunk
HOP = 4
RATE = 100


@dataclass(eq=False)
class ToyStage:
    name: str
    seconds: float = 0.01
    max_batch: int = 64
    prefill: bool = False
    urgent: bool = False
    phase: int | None = None
    rows_per_token: int = 1
    packed: bool = False
    background: bool = False


class World:
    """Its model makes one frame for each character, valued as its code, and decodes every CADENCE frames."""

    def __init__(self, lookahead=False, pages=64, pace=CPU_PACE, **limits):
        self.scheduler = Scheduler(Limits(**{"sessions": 4} | limits), lookahead=lookahead, pace=pace)
        self.pool = PagePool("toy cache", pages)
        self.load, self.talker, self.codec = ToyStage("load"), ToyStage("talker"), ToyStage("codec")
        self.now = 0.0
        self.log = []  # (stage name, slots)
        self._codes = {}  # the device's state: slot -> frames still to make
        self._flight = None

    def open(self, converse=None, pages=4, kind=Kind.SPEECH, **plan):
        return self.scheduler.open(SessionPlan(converse or self.converse, kind, RATE, {self.pool: pages}, **plan))

    async def converse(self, s):
        while request := await s.request():
            await s.respond(request, self._speak(s, request))

    async def _speak(self, s, request):
        codes = []
        while (segment := await s.receive(request)) is not None:
            s.pages[self.pool].grow(len(segment))
            await s.call(self.load, segment)
            async for frame in s.repeat(self.talker):
                codes.append(frame)
                if len(codes) == CADENCE:
                    await s.speak(await s.call(self.codec, codes), RATE)
                    codes = []
        if codes:
            await s.speak(await s.call(self.codec, codes), RATE)
        return Reason.COMPLETE

    def send(self, session, piece):
        if piece is None:
            session.commit(sentinel=True)
        else:
            session.input.check_open()
            session.input.check_room(*((0, len(piece)) if isinstance(piece, str) else (len(piece) / RATE,)))
            session.put(piece, self.now)
        self.scheduler.touch(session)

    def do(self, session, action, *arguments):
        action(*arguments)
        self.scheduler.touch(session)

    def read(self, session, most=10**9):
        events = [session.read() for _ in range(min(most, len(session.output.entries)))]
        self.scheduler.touch(session)
        return events

    def step(self):
        """As the engine's: launch a wave, then deliver the one before it."""
        previous = self._flight
        wave = self.scheduler.next_wave(self.now, previous and previous[0])
        self._flight = (wave, [self._run(call) for call in wave]) if wave else None
        if wave:
            self.log.append((wave[0].stage.name, [call.task.session.slot for call in wave]))
            self.now += wave[0].stage.seconds
        if previous:
            self.scheduler.complete(*previous, self.now)
        return bool(wave or previous) or self.scheduler.wake_at() <= self.now

    def settle(self):
        while self.step():
            pass

    def drain(self, session):
        events = []
        while True:
            self.settle()
            if not (more := self.read(session)):
                return events
            events += more

    def _run(self, call):
        if call.stage is self.load:
            self._codes[call.task.session.slot] = [ord(character) for character in call.inputs[0]]
        elif call.stage is self.talker:
            codes = self._codes[call.task.session.slot]
            return (codes.pop(0), not codes) if codes else (-1, False)  # a row past its stop gives garbage
        elif call.stage is self.codec:
            return np.repeat(np.float32(call.inputs[0]), HOP)
        return None


def spoken(events):
    samples = [sample for event in events for sample in getattr(event, "samples", ())]
    assert len(samples) % HOP == 0
    return "".join(chr(int(code)) for code in samples[::HOP])
