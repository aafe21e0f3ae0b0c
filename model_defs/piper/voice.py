"""A voice's three stages, and the logic that speaks a phrase through them."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.piper.config import VoiceConfig
from antiphon.model_defs.piper.flow import Flow
from antiphon.model_defs.piper.layers import speaker_inputs
from antiphon.model_defs.piper.phonemes import phoneme_ids
from antiphon.model_defs.piper.text_encoder import TextEncoder
from antiphon.model_defs.piper.vocoder import Vocoder
from antiphon.model_defs.text.normalise import load_grammar
from antiphon.model_defs.text.phrases import Phraser
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

RAMP_FRAMES = (32, 32, 64)  # a response's first chunks are short, so that it starts sooner
FLOW_FRAMES = 512  # the most in one call, which bounds how long it keeps other sessions waiting
PAD_TO = 16  # calls of one length can share a batch

Speak = Callable[[Samples, int], Awaitable[None]]  # takes a chunk of audio, and its rate


class Voice:
    """A network's stages, and which of its speakers they are called for."""

    def __init__(self, config: VoiceConfig, weights: Weights, setup: Setup) -> None:
        self.config = config
        self.rate = config.rate
        self.language = "en" if config.phoneme_ids is None else (config.language or "").partition("-")[0]
        self.english = self.language == "en"
        self._grammar = self.english and config.phoneme_ids is not None  # generated voices run without wetext
        if self._grammar:
            load_grammar()
        self.text = TextEncoder(config, weights, setup)
        self.flow = Flow(config, weights, setup)
        self.vocoder = Vocoder(config, weights, setup)
        self.speaker_inputs = speaker_inputs(config, config.default_speaker)
        weights.finish()

    def of_speaker(self, speaker: int) -> "Voice":
        """The voice of another speaker. It has the same stages, and so shares their batches."""
        other = copy.copy(self)
        other.speaker_inputs = speaker_inputs(self.config, speaker)
        return other

    def phraser(self, eager: bool = False) -> Phraser:
        """A new Phraser that spells text out as this voice needs it."""
        return Phraser(eager, self.english, self._grammar)


@dataclass(frozen=True)
class Utterance:
    """A phrase whose length is known and whose audio is not yet made."""

    sentences: list[tuple[int, Samples]]  # a noise counter, and the prior of every frame
    seconds: float


class Speaker:
    """Speaks one response. Its noise and its ramp run on from phrase to phrase, wherever the text was cut."""

    def __init__(self, s: SessionCore, voice: Voice, speed: float = 1.0, speak: Speak | None = None) -> None:
        self._s, self._voice, self._speed, self._speak = s, voice, float(speed), speak or s.speak
        self._sentences = 0
        self._chunks = 0

    @property
    def started(self) -> bool:
        return self._chunks > 0

    async def prepare(self, text: str) -> Utterance:
        voice, sentences = self._voice, []
        for ids in phoneme_ids(voice.config, text):
            inputs = _padded(np.array(ids)), len(ids), self._sentences, self._speed
            prior, frames = await self._s.call(voice.text, *inputs, *voice.speaker_inputs)
            sentences.append((self._sentences, prior[: len(ids)].repeat(frames[: len(ids)], 0)))
            self._sentences += 1
        return Utterance(sentences, sum(len(prior) for _, prior in sentences) * voice.vocoder.hop_samples / voice.rate)

    async def say(self, utterance: Utterance) -> None:
        for counter, prior in utterance.sentences:
            await self._stream(counter, prior)

    async def _stream(self, counter: int, prior: Samples) -> None:
        """Speaks a sentence. The vocoder runs on until its lag is out, so the last word is never left in it."""
        vocoder, frames, fed = self._voice.vocoder, len(prior), 0
        hop = vocoder.hop_samples
        latents = np.zeros((0, self._voice.config.width), np.float32)
        while (left := frames * hop + vocoder.lag_samples - fed * hop) > 0:
            size = RAMP_FRAMES[self._chunks] if self._chunks < len(RAMP_FRAMES) else vocoder.chunk_frames[-1]
            size = min([size, *(fit for fit in vocoder.chunk_frames if fit * hop >= left)])
            if len(latents) < min(fed + size, frames):
                more = await self._flow(counter, prior, len(latents), FLOW_FRAMES if self.started else size)
                latents = np.concatenate([latents, more])
            chunk = _padded(latents[fed : fed + size], size)
            audio = await self._s.call(vocoder, chunk, fed, frames, *self._voice.speaker_inputs)
            audio = audio[max(0, vocoder.lag_samples - fed * hop) : left]
            fed += size
            self._chunks += 1
            await self._speak(audio, self._voice.rate)

    async def _flow(self, counter: int, prior: Samples, start: int, count: int) -> Samples:
        flow = self._voice.flow
        first = max(0, start - flow.reach)
        window = prior[first : start + count + flow.reach]
        latents: Samples = await self._s.call(
            flow, _padded(window), len(window), first, counter, *self._voice.speaker_inputs
        )
        return latents[start - first : len(window) if first + len(window) == len(prior) else start - first + count]


def _padded(rows: NDArray[Any], size: int | None = None) -> NDArray[Any]:
    padded = np.zeros((size or -(-len(rows) // PAD_TO) * PAD_TO, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded
