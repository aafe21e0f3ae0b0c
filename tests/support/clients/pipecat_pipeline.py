"""Pipecat's OpenAI services in real pipelines, with a transport whose two ends are the caller."""

import asyncio
import sys
from importlib.util import find_spec
from types import SimpleNamespace

from caller import INSTRUCTIONS, KEY, OPENING, RATE, run

# Pipecat imports its resampler whether it needs it or not, and not every index has that package.
# These pipelines run at the protocol's rate throughout, so it is never called.
if not find_spec("pipecat_resampler"):
    sys.modules["pipecat_resampler"] = SimpleNamespace(Resampler=type(None), StreamResampler=type(None))

from pipecat.frames.frames import (
    EndFrame,
    InputAudioRawFrame,
    LLMRunFrame,
    OutputAudioRawFrame,
    TranscriptionFrame,
    TTSSpeakFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAIRealtimeTTSService, OpenAITTSService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner


class Microphone(BaseInputTransport):
    def __init__(self, caller):
        super().__init__(TransportParams(audio_in_enabled=True))
        self._caller = caller

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self._capturing = self.create_task(self._capture())

    async def cancel(self, frame):
        await self.cancel_task(self._capturing)
        await super().cancel(frame)

    async def _capture(self):
        async for pcm in self._caller.microphone():
            await self.push_audio_frame(InputAudioRawFrame(pcm, RATE, 1))


class Loudspeaker(BaseOutputTransport):
    def __init__(self, caller):
        super().__init__(TransportParams(audio_out_enabled=True))
        self._caller = caller

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_frame(self, frame):
        if not isinstance(frame, OutputAudioRawFrame):
            return False
        await self._caller.play(frame.audio)
        return True


class Transcriptions(FrameProcessor):
    """The user's aggregator reports these only once the reply is playing."""

    def __init__(self, caller):
        super().__init__()
        self._caller = caller

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, TranscriptionFrame):
            self._caller.heard.append(frame.text)
        await self.push_frame(frame, direction)


def realtime_url(url):
    return url.replace("http", "ws", 1) + "/v1/realtime"


async def work(caller, processors, frames):
    worker = PipelineWorker(Pipeline(processors), params=PipelineParams(audio_in_sample_rate=RATE))
    worker.add_event_handler("on_pipeline_error", lambda _, frame: caller.errors.append(frame.error))
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await worker.queue_frames(frames)
    return worker, asyncio.create_task(runner.run())


async def hold_call(caller, llm, opening, script):
    user, assistant = LLMContextAggregatorPair(LLMContext([opening]))
    assistant.add_event_handler(
        "on_assistant_turn_stopped", lambda _, message: caller.replied(message.content, interrupted=message.interrupted)
    )
    processors = [Microphone(caller), user, Transcriptions(caller), llm, Loudspeaker(caller), assistant]
    worker, running = await work(caller, processors, [LLMRunFrame()])
    await script()
    await worker.cancel()
    await running


async def converse(caller, url):
    settings = OpenAIRealtimeLLMService.Settings(system_instruction=INSTRUCTIONS)
    llm = OpenAIRealtimeLLMService(base_url=realtime_url(url), api_key=KEY, settings=settings)
    await hold_call(caller, llm, {"role": "user", "content": OPENING}, caller.converse)


async def live(caller, url):
    llm = OpenAILiveLLMService(base_url=url.replace("http", "ws", 1) + "/v1/live/sessions", api_key=KEY)
    await hold_call(caller, llm, {"role": "developer", "content": OPENING}, caller.ask_once)


async def transcribe(caller, url):
    """The caller's own frames stand in for a voice activity detector, which the service for files needs."""
    question = InputAudioRawFrame(caller.question, RATE, 1)
    frames = [VADUserStartedSpeakingFrame(), question, VADUserStoppedSpeakingFrame()]
    worker, running = await work(
        caller, [OpenAISTTService(base_url=f"{url}/v1", api_key=KEY), Transcriptions(caller)], frames
    )
    await caller.until(lambda: caller.heard)
    await worker.cancel()
    await running
    stt = OpenAIRealtimeSTTService(base_url=realtime_url(url), api_key=KEY, turn_detection={"type": "server_vad"})
    worker, running = await work(caller, [Microphone(caller), stt, Transcriptions(caller)], [])
    await asyncio.sleep(1)
    await caller.dictate()
    await worker.cancel()
    await running


async def read_aloud(caller, service, text):
    """A frame for each sentence, so that the Realtime service has several responses open at once."""
    sentences = [TTSSpeakFrame(sentence) for sentence in text.splitlines()]
    _, running = await work(caller, [service, Loudspeaker(caller)], [*sentences, EndFrame()])
    await running


async def speech(caller, url, text):
    await read_aloud(caller, OpenAITTSService(base_url=f"{url}/v1", api_key=KEY), text)


async def realtime_speech(caller, url, text):
    await read_aloud(caller, OpenAIRealtimeTTSService(base_url=realtime_url(url), api_key=KEY), text)


run(converse, speech, realtime_speech, live, transcribe)
