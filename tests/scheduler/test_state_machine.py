"""Random sends, stops, sentinels, cancels and stalls, against a model of what each caller must hear."""

from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from toy import CADENCE, HOP, World, spoken

from antiphon import AtCapacity, Audio, Closed, Done, QueueFull, Reason, ResponseEnd

EVENTS, CHARACTERS, SESSIONS = 16, 200, 3


@dataclass
class Expected:
    text: str = ""
    open: bool = True
    cancelled: bool = False
    chunks: list = field(default_factory=list)


@dataclass
class Caller:
    session: object
    owed: list = field(default_factory=list)  # responses whose end has not been read
    ended: bool = False
    closed: bool = False
    may_cancel: bool = True
    events: int = 0
    done: Done = None


callers = st.runner().flatmap(lambda machine: st.sampled_from(machine.callers))
any_caller = precondition(lambda machine: machine.callers)


class Machine(RuleBasedStateMachine):
    @initialize(lookahead=st.booleans())
    def start(self, lookahead):
        self.world = World(lookahead, sessions=SESSIONS, output_events=EVENTS, input_characters=CHARACTERS)
        self.callers = []
        self.open(False)

    @rule(live=st.booleans())
    def open(self, live):
        if len(self.world.scheduler.sessions) == SESSIONS:
            with pytest.raises(AtCapacity):
                self.world.open(live=live)
        else:
            self.callers.append(Caller(self.world.open(live=live)))

    @any_caller
    @rule(caller=callers, length=st.integers(1, 64), start=st.integers(33, 1000))
    def send(self, caller, length, start):
        text = "".join(map(chr, range(start, start + length)))
        if caller.ended or caller.session.input.characters + length > CHARACTERS:
            with pytest.raises(Closed if caller.ended else QueueFull):
                self.world.send(caller.session, text)
            return
        self.world.send(caller.session, text)
        if not caller.owed or not caller.owed[-1].open:
            caller.owed.append(Expected())
        caller.owed[-1].text += text
        caller.may_cancel = True

    @any_caller
    @rule(caller=callers)
    def commit(self, caller):
        self.world.do(caller.session, caller.session.commit)
        self.close_request(caller)

    def close_request(self, caller):
        if caller.owed and caller.owed[-1].open:
            caller.owed[-1].open, caller.may_cancel = False, True

    @any_caller
    @rule(caller=callers)
    def sentinel(self, caller):
        self.world.send(caller.session, None)
        self.close_request(caller)
        caller.ended = True

    @any_caller
    @rule(caller=callers)
    def cancel(self, caller):
        self.world.do(caller.session, caller.session.cancel)
        current = next((expected for expected in caller.owed if not expected.cancelled), None)
        if current and caller.may_cancel:
            current.cancelled, current.open = True, False
            caller.may_cancel = False

    @any_caller
    @rule(caller=callers)
    def close(self, caller):
        caller.closed = caller.closed or not caller.session.ending
        caller.ended = True
        self.world.do(caller.session, caller.session.end, Reason.CLOSED)

    @rule(steps=st.integers(1, 200))
    def run(self, steps):
        for _ in range(steps):
            self.world.step()

    @rule(seconds=st.floats(0, 100))
    def stall(self, seconds):
        self.world.now += seconds

    @any_caller
    @rule(caller=callers, most=st.integers(1, 6))
    def read(self, caller, most):
        for event in self.world.read(caller.session, most):
            assert caller.done is None
            assert event.seq == caller.events
            caller.events += 1
            if isinstance(event, Audio):
                assert not caller.owed[0].cancelled
                caller.owed[0].chunks.append(event)
                assert caller.owed[0].text.startswith(spoken(caller.owed[0].chunks))
            elif isinstance(event, ResponseEnd):
                self.check_response(caller.owed.pop(0), event.reason)
                caller.may_cancel = True
            else:
                caller.done = event

    def check_response(self, expected, reason):
        assert reason == (Reason.CANCELLED if expected.cancelled else Reason.COMPLETE)
        assert all(len(chunk.samples) == CADENCE * HOP for chunk in expected.chunks[:-1])
        if not expected.cancelled:
            assert spoken(expected.chunks) == expected.text

    @invariant()
    def bounded(self):
        scheduler = self.world.scheduler
        slots = [session.slot for session in scheduler.sessions]
        assert sorted(slots + scheduler.free_slots) == list(range(1, SESSIONS + 1))
        pages = [page for session in scheduler.sessions for page in session.pages[self.world.pool].pages]
        assert len(set(pages)) == len(pages) == self.world.pool.size - self.world.pool.free
        for caller in self.callers:
            assert len(caller.session.output.entries) <= EVENTS
            assert caller.ended or not caller.session.done

    def teardown(self):
        if not hasattr(self, "world"):
            return
        for caller in self.callers:
            self.sentinel(caller)
            while not caller.done:
                self.world.settle()
                assert caller.session.output.entries, "the session hangs"
                self.read(caller, EVENTS)
            assert caller.done.reason == (Reason.CLOSED if caller.closed else Reason.COMPLETE)
            assert caller.closed or not caller.owed
        scheduler, pool = self.world.scheduler, self.world.pool
        assert len(scheduler.finished) == len(self.callers)
        assert (scheduler.sessions, scheduler.live, pool.free, pool.reserved) == (set(), set(), pool.size, 0)
        assert not self.world.step()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=250, stateful_step_count=60, derandomize=True, deadline=None)
