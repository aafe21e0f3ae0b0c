"""LiveKit's OpenAI plugin in a real AgentSession. The caller takes the place of a room, so no LiveKit server runs."""

import asyncio
import time

from caller import INSTRUCTIONS, KEY, OPENING, RATE, run
from livekit import rtc
from livekit.agents import Agent, AgentSession
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins import openai


class Microphone(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="caller")
        self._frames = caller.microphone()

    async def __anext__(self):
        pcm = await anext(self._frames)
        return rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2)


class Loudspeaker(io.AudioOutput):
    def __init__(self, caller):
        super().__init__(label="caller", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE)
        self._caller = caller
        self._playing = None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._playing:
            self._frames, self._position = asyncio.Queue(), 0.0
            self._playing = asyncio.create_task(self._play())
            self.on_playback_started(created_at=time.time())
        self._frames.put_nowait(frame)

    def flush(self):
        super().flush()
        if self._playing:
            self._frames.put_nowait(None)

    def clear_buffer(self):
        if self._playing:
            self._playing.cancel()
            self._finish(interrupted=True)

    async def _play(self):
        while frame := await self._frames.get():
            self._position += frame.duration
            await self._caller.play(bytes(frame.data))
        self._finish(interrupted=False)

    def _finish(self, *, interrupted):
        self._playing = None
        self.on_playback_finished(playback_position=self._position, interrupted=interrupted)


async def start(caller, session):
    session.output.audio = Loudspeaker(caller)
    session.on("error", lambda event: caller.errors.append(str(event.error)))
    await session.start(Agent(instructions=INSTRUCTIONS), record=False)


def following(caller, llm):
    session = AgentSession(llm=llm)
    session.input.audio = Microphone(caller)

    @session.on("user_input_transcribed")
    def transcribed(event):
        if event.is_final:
            caller.heard.append(event.transcript)

    @session.on("conversation_item_added")
    def added(event):
        if event.item.type == "message" and event.item.role == "assistant":
            caller.replied(event.item.text_content, interrupted=event.item.interrupted)

    return session


@http_context.open()  # what LiveKit's worker opens around a job
async def converse(caller, url):
    session = following(caller, openai.realtime.RealtimeModel(base_url=f"{url}/v1", api_key=KEY))
    await start(caller, session)
    session.generate_reply(instructions=OPENING)  # the usual greeting: a response before any input
    await caller.converse()
    await session.aclose()


async def speech(caller, url, text):
    session = AgentSession(tts=openai.TTS(base_url=f"{url}/v1", api_key=KEY))
    await start(caller, session)
    await session.say(text)
    await session.aclose()


@http_context.open()
async def live(caller, url):
    session = following(caller, openai.realtime.GPTLiveModel(base_url=f"{url}/v1", api_key=KEY))
    await start(caller, session)
    session.generate_reply(instructions=OPENING)
    await caller.ask_once()
    await session.aclose()


@http_context.open()
async def transcribe(caller, url):
    def frame(pcm):
        return rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2)

    where = {"base_url": f"{url}/v1", "api_key": KEY}
    recognised = await openai.STT(**where, model="whisper-1", use_realtime=False).recognize(frame(caller.question))
    caller.heard.append(recognised.alternatives[0].text)
    stream = openai.STT(**where, use_realtime=True).stream()

    async def speak():
        async for pcm in caller.microphone():
            stream.push_frame(frame(pcm))

    async def listen():
        async for event in stream:
            if event.type == "final_transcript":
                caller.heard.append(event.alternatives[0].text)

    tasks = [asyncio.create_task(work()) for work in (speak, listen)]
    await caller.dictate()
    for task in tasks:
        task.cancel()
    await stream.aclose()


run(converse, speech, live, transcribe)
