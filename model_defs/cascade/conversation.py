"""One session of `cascade`: it keeps the history, and answers each turn that the listener hands on."""

import json
from dataclasses import dataclass
from itertools import count

from antiphon.model_defs.base.notes import AddItem, DeleteItem, call_key, reply_key, result_key
from antiphon.model_defs.cascade.answer import Answer
from antiphon.model_defs.cascade.history import History, Item
from antiphon.model_defs.cascade.listener import Listener, NewSettings, Turn
from antiphon.model_defs.cascade.utterance import Ears
from antiphon.model_defs.cascade.writing import Brief, Writer, Writing
from antiphon.model_defs.piper.model import read_aloud
from antiphon.model_defs.piper.voice import Voice
from antiphon.scheduler.events import Reason, ResponseStarted, ToolCall, TurnReport
from antiphon.scheduler.inputs import ToolResult
from antiphon.scheduler.session import SessionCore


@dataclass(frozen=True)
class Revision(NewSettings):
    """All of a session's settings, ready for use."""

    brief: Brief
    voices: tuple[Voice, ...]  # the default first
    aloud: bool
    speed: float

    def __len__(self) -> int:
        return 1 + len(self.brief.instructions) // 4


class Conversation:
    """Answers the turns that its `Listener` finds, and may begin an answer during the pause before one ends."""

    def __init__(self, s: SessionCore, ears: Ears, writer: Writer, settings: Revision, most_characters: int) -> None:
        self._s, self._writer, self._settings = s, writer, settings
        self._listener, self._history = Listener(s, ears, settings), History(s, most_characters)
        self._responses, self._calls = count(), count()
        self._early: Answer | None = None  # to the listener's guess
        self._guess: Turn | None = None

    async def run(self) -> None:
        s, listener = self._s, self._listener
        listening = s.spawn(listener.run())
        await self._writer.follow(self._settings.brief)
        while listener.steps or not listening.done:
            await s.until(lambda: listener.steps or listener.guess is not self._guess or listening.done)
            if listener.steps:
                await self._take(listener.steps[0])
                listener.steps.popleft()
            else:
                self._answer_early(listener.guess)

    async def _take(self, step: object) -> None:
        if isinstance(step, Turn):
            await self._respond(step)
            return
        if not isinstance(step, Item):  # which may be the very words that were guessed
            self._answer_early(None)
        match step:
            case Item():
                self._history.add(step)
            case AddItem():
                self._history.add(Item.of(step), step.after)
            case DeleteItem():
                self._history.delete(step.key)
            case ToolResult():
                result = json.loads(step.json)
                text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
                self._history.add(
                    Item(result_key(step.call_id), "tool", text.encode(errors="replace").decode(), step.call_id)
                )
            case Revision():
                self._settings = step
                await self._writer.follow(step.brief)

    def _answer_early(self, guess: Turn | None) -> None:
        """Begins the answer to what the caller has said so far, in place of any earlier one."""
        if self._early:
            self._early.stop()
        self._guess, self._early = guess, None
        if guess and guess.words:
            history = self._history.copy()
            history.add(guess.words)
            self._early = self._answer(history, guess.language)

    def _answer(self, history: History, language: str) -> Answer:
        writing = Writing(history.instructions, history.messages(), TurnReport())
        voice = self._voice(language) if self._settings.aloud else None
        return Answer(self._s, self._writer, writing, voice, self._settings.speed)

    def _voice(self, language: str) -> Voice:
        voices = self._settings.voices
        return next((voice for voice in voices if voice.language == language), voices[0])

    async def _respond(self, turn: Turn) -> None:
        s, history, aside = self._s, self._history, turn.aside
        assert turn.request
        reply = Item(reply_key(next(self._responses)), "assistant", "", request=turn.request)
        if aside:
            history = history.copy(keep=aside.items is None)
            for item in aside.items or ():
                history.add(Item.of(item))
        messages, early, self._early = history.messages(), self._early, None
        if early and (aside or early.writing.messages != messages or early.error or turn.request.cancelled):
            early.stop()
            early = None
        self._guess = None
        if aside and aside.verbatim:
            await s.respond(turn.request, self._read(" ".join(item.text for item in aside.items or ()), turn.language))
        elif not (
            aside or (messages and (turn.fresh or (turn.request.tag is not None and messages[-1].role != "assistant")))
        ):
            if early:
                early.stop()
            await s.respond(turn.request, _say_nothing())
        else:
            answer = early or self._answer(history, turn.language)
            history.add(reply)
            turn.request.report = answer.writing.report
            await s.respond(turn.request, self._deliver(turn, answer, history, reply))
            answer.stop()
            history.forget(answer.writing.dropped)

    async def _deliver(self, turn: Turn, answer: Answer, history: History, reply: Item) -> Reason:
        s, report = self._s, answer.writing.report
        assert turn.request
        report.ended_by, report.end_of_turn = turn.ended_by, turn.since_input(turn.ended_at) or 0.0
        try:
            if self._settings.detection:
                await s.emit(ResponseStarted())
            reason = await answer.deliver(reply)
        finally:
            times = turn.transcribed_at, answer.first_token_at, answer.first_audio_at
            report.transcript, report.first_token, report.first_audio = map(turn.since_input, times)
        turn.request.error = answer.error
        for name, arguments in answer.writing.calls:
            used = {item.call_id for item in self._history.items}  # a client may have replayed an earlier session's
            call_id = next(fresh for number in self._calls if (fresh := f"call_{number}") not in used)
            await s.emit(ToolCall(call_id, name, json.loads(arguments)))
            history.add(Item(call_key(call_id), "call", arguments, call_id, name))
        return reason

    async def _read(self, text: str, language: str) -> Reason:
        segments = iter([text])

        async def receive() -> str | None:
            return next(segments, None)

        return await read_aloud(self._s, self._voice(language), receive, self._settings.speed)


async def _say_nothing() -> Reason:
    return Reason.EMPTY
