"""One session's conversation. The model advances a second at a time, and decides for itself when to speak."""

import numpy as np

from antiphon.kernels.duplex_policy import Cue
from antiphon.model_defs.hearing.monitor import Monitor
from antiphon.model_defs.minicpm_o.context import Context
from antiphon.model_defs.minicpm_o.ear import UNIT_SAMPLES
from antiphon.model_defs.minicpm_o.feed import Feed, Mark, Second
from antiphon.model_defs.minicpm_o.reply import Reply, SpeechStages
from antiphon.model_defs.minicpm_o.settings import MiniCpmSettings
from antiphon.model_defs.minicpm_o.vocabulary import Vocabulary
from antiphon.scheduler.events import Listened, Reason
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.session import SessionCore

SPEECH_RMS = 0.003
PATIENCE_UNITS = 5  # of silence after a commit, in which speech may still get an answer
REPLY_TOKENS = 1024  # and one more for each character of the user's text, which it may be reading aloud
LEAD_SECONDS = 0.5  # live: the next unit starts at least this long before playback would run dry
STALL_SECONDS = 1.25  # live: how long a unit that has nothing to play waits for its second

_SILENCE = Second(np.zeros(UNIT_SAMPLES, np.float32))


class Call:
    """A session's conversation, a unit at a time."""

    def __init__(
        self,
        s: SessionCore,
        context: Context,
        feed: Feed,
        vocabulary: Vocabulary,
        speech: SpeechStages | None,
        cap: int | None,
        monitor: Monitor | None,
        settings: MiniCpmSettings,
    ) -> None:
        self._s, self._context, self._feed = s, context, feed
        self._vocabulary, self._speech, self._cap = vocabulary, speech, cap
        self._feeding = s.spawn(feed.run())
        self._cues = Cue(0)  # for the next unit
        self._monitor, self._settings = monitor, settings  # if not live, the monitor hears each unit in its turn
        self._forced = settings.listen_first  # units that are still to be listened through
        self._yielding = False  # to a caller who has interrupted, and is still speaking
        self._spoken_to = False  # since its last turn began
        self._answered: Request | None = None  # the latest to have had a response before its commit

    async def run(self) -> None:
        feed = self._feed
        while await self._input():
            if feed.marks:
                await self._answer(feed.marks[0])
                feed.marks.popleft()
            elif feed.second:
                (request, second), feed.second = feed.second, None
                await self._hear(second, request)
        if self._monitor:
            await self._monitor.finish()

    async def _input(self) -> bool:
        """Waits for a mark or a second. False when there will be no more."""
        feed = self._feed
        await self._s.until(lambda: feed.marks or feed.second or self._feeding.done)
        return bool(feed.marks or feed.second)

    async def _hear(self, second: Second, request: Request) -> None:
        """Hears a second before its request's commit. A turn that begins here is a response of its own."""
        if tokens := await self._begin(second, request):
            self._answered = request
            await self._speak(self._s.input.split(request), tokens)

    async def _answer(self, mark: Mark) -> None:
        """Answers a committed request, with any silence it needs. Text forces an answer, and speech allows one."""
        s, request, patience = self._s, mark.request, PATIENCE_UNITS
        if (tail := mark.tail) is not None:
            mark.tail = None
            await self._hear(tail, request)
        if self._monitor and not s.live:
            await self._monitor.end_speech()
        self._context.show(mark.pictures)
        self._spoken_to |= bool(mark.pictures)
        if mark.text:
            if Cue.LISTEN in self._cues:  # a cancelled turn is closed before anything is written after it
                await self._context.unit(_SILENCE.samples, self._cues)
            await self._context.read(mark.text)
            self._cues = Cue.TEXT
        while patience and (mark.text or self._spoken_to) and not request.cancelled:
            await self._await_second(request, s.now + STALL_SECONDS if self._forced else s.now)
            second = self._second(hurry=False)
            if not (self._forced or second.hushed):
                patience -= 1
            if tokens := await self._begin(second, request):
                await self._speak(request, tokens, len(mark.text))
                return
        if request.cancelled:
            self._interrupt()
        if request is self._answered and not request.cancelled and request.tag is None:
            s.input.forget(request)
        else:
            await s.respond(request, _say_nothing())

    async def _speak(self, request: Request, tokens: list[int], characters: int = 0) -> None:
        s, generated = self._s, self._s.output.generated_seconds
        reply = Reply(s, self._vocabulary, self._speech, self._cap or REPLY_TOKENS + characters)
        self._spoken_to, reply.unit = False, tokens
        responding = s.spawn(s.respond(request, reply.deliver()))
        second = _SILENCE
        while True:
            await s.until(lambda: reply.unit is None or request.cancelled)
            if not reply.over:
                due = s.now if reply.worded else s.now + STALL_SECONDS
                playing = s.output.generated_seconds > generated
                await self._await_second(request, s.deadline - LEAD_SECONDS if playing else due)
            if reply.over or request.cancelled:
                break
            if (second := self._second(hurry=bool(self._speech))).hushed:
                s.drop(request)
                break
            self._cues |= Cue.CLOSE if reply.overdue else 0
            reply.unit = await self._unit(second)
        await s.until(lambda: responding.done)
        self._context.answering = False
        if not reply.over:
            self._interrupt()
        if second.hushed:
            await self._begin(second, request)

    async def _await_second(self, request: Request, due: float) -> None:
        """Waits for the caller's next second, or until silence must stand in: if not live, only after a commit."""
        s, feed = self._s, self._feed
        if not s.live:
            await s.until(lambda: feed.marks or feed.second or request.cancelled)
        elif not any(mark.tail is not None for mark in feed.marks):
            await s.until_at_most(due, lambda: feed.second or self._feeding.done or request.cancelled)

    def _second(self, hurry: bool) -> Second:
        """The next second to hear. Only playback may `hurry` the caller's audio: units that race would shred it."""
        if (second := self._feed.take()) is not None:
            return second
        return self._feed.hurry() if hurry else _SILENCE

    async def _begin(self, second: Second, request: Request) -> list[int]:
        """Runs a unit outside any turn. Returns its tokens if they open one, and none if it listens."""
        if request.cancelled:
            self._interrupt()
        self._yielding &= self._feed.caller_speaking
        forced = bool(self._forced) or second.hushed or self._yielding or Cue.LISTEN in self._cues
        barge_ins = self._feed.barge_ins
        tokens = await self._unit(second)
        opens = set(tokens) - {self._vocabulary.controls.turn_eos}
        if opens and self._feed.barge_ins != barge_ins:  # the caller began to speak while the turn was being opened
            self._interrupt()
            return []
        if self._settings.report_listening and not opens:
            await self._s.emit(Listened(forced))
        return tokens if opens and not request.cancelled else []

    async def _unit(self, second: Second) -> list[int]:
        cues, self._cues = self._cues, Cue(0)
        if self._monitor and not self._s.live:
            await self._monitor.hear(second.samples)
        self._context.show(second.pictures)
        if not self._settings.silence_gate:
            cues |= Cue.SPEECH
        if second.pictures or np.sqrt(np.mean(np.square(second.samples))) >= SPEECH_RMS:
            cues, self._spoken_to = cues | Cue.SPEECH, True
        if self._forced or second.hushed or self._yielding:
            cues, self._forced = cues | Cue.LISTEN, max(0, self._forced - 1)
        return await self._context.unit(second.samples, cues)

    def _interrupt(self) -> None:
        """Makes the next unit listen, which ends any open turn, and leaves all that came before unanswered."""
        self._cues, self._spoken_to, self._context.answering = Cue.LISTEN | Cue.FORGET, False, False
        self._yielding = self._feed.caller_speaking and bool(self._feed.barge_ins)


async def _say_nothing() -> Reason:
    return Reason.EMPTY
