"""One reply, written and spoken ahead of its delivery, so that it can begin before the caller's turn has ended."""

from collections import deque

from antiphon.model_defs.cascade.history import Item
from antiphon.model_defs.cascade.writing import Deliver, Writer, Writing
from antiphon.model_defs.piper.voice import Speaker, Voice
from antiphon.model_defs.text.captions import Captions
from antiphon.model_defs.text.phrases import Phrase
from antiphon.scheduler.errors import AntiphonError
from antiphon.scheduler.events import Reason, Samples, Text
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.session import SessionCore


class Answer:
    """Starts at once, and waits after its first audio. Without `deliver`, it leaves no trace."""

    def __init__(self, s: SessionCore, writer: Writer, writing: Writing, voice: Voice | None, speed: float) -> None:
        self.writing, self.voice = writing, voice
        self.first_token_at: float | None = None
        self.first_audio_at: float | None = None
        self.error: AntiphonError | None = None
        self._s, self._writer = s, writer
        self._ready: deque[Text | tuple[Samples, int]] = deque()
        s.expect_response()
        self._task = s.spawn(self._speak(voice, speed) if voice else self._write(self._type))
        self._task.request = Request()  # so that its work is due as a response's is, and not as listening is

    def stop(self) -> None:
        self._task.stop()

    async def deliver(self, item: Item) -> Reason:
        """Sends the reply as it is made, and adds its words to `item`."""
        s, item.captions = self._s, Captions() if self.voice else None
        while await s.more(self._ready, self._task):
            if isinstance(piece := self._ready[0], Text):
                item.text += piece.text
                if item.captions:
                    item.captions.add(piece)
                await s.emit(piece)
            else:
                self.first_audio_at = self.first_audio_at or s.now
                await s.speak(*piece)
            self._ready.popleft()
        reason: Reason = self._task.result
        return reason

    async def _write(self, deliver: Deliver) -> Reason:
        async def timed(text: str) -> None:
            if self.writing.report.output_tokens:
                self.first_token_at = self.first_token_at or self._s.now
            if text:
                await deliver(text)

        try:
            return await self._writer.write(self.writing, timed)
        except AntiphonError as error:
            self.error = error
            return Reason.ERROR

    async def _type(self, text: str) -> None:
        self._ready.append(Text(text))
        await self._s.until(lambda: not self._ready)

    async def _play(self, samples: Samples, rate: int) -> None:
        self._ready.append((samples, rate))
        await self._s.until(lambda: not self._ready)

    async def _speak(self, voice: Voice, speed: float) -> Reason:
        """Speaks the reply as it is written. The thinker stays in its batch while the voice speaks finished phrases."""
        s, phraser, phrases = self._s, voice.phraser(eager=True), deque[Phrase]()
        speaker = Speaker(s, voice, speed, self._play)

        async def deliver(text: str) -> None:
            phrases.extend(phraser.feed(text))
            await s.until(lambda: speaker.started or not phrases)  # until its first audio, the voice goes first

        async def write() -> Reason:
            reason = await self._write(deliver)
            phrases.extend(phraser.flush())
            return reason

        writing = s.spawn(write())
        while await s.more(phrases, writing):
            utterance = await speaker.prepare(phrases[0].spoken)
            self._ready.append(Text(phrases[0].text, seconds=utterance.seconds))
            await speaker.say(utterance)
            phrases.popleft()
        reason: Reason = writing.result
        return reason
