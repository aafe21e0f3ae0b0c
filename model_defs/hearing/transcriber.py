"""Speech to text: Whisper as two stages, over no more of its 30 s window than the speech needs."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from antiphon.model_defs.base.memory import upload
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.sampler import Sampler, token_mask
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.networks import whisper
from antiphon.model_defs.networks.whisper import FRAME_SAMPLES, FRAMES, RATE, WhisperConfig
from antiphon.model_defs.text.tokenizer import byte_tokenizer, load_tokenizer
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import SessionCore

BASE = WhisperConfig(vocabulary=51_865, width=512, heads=8, encoder_layers=6, decoder_layers=6, mlp_width=2048)
TINY = replace(BASE, vocabulary=261, width=32, heads=2, encoder_layers=1, decoder_layers=1, mlp_width=64, positions=16)
PADDING_FRAMES = 100  # 2 s of silence, at least, follow the speech: with 1 s, Whisper begins to repeat itself
WINDOW_STEP_FRAMES = 50
TOKENS_PER_SECOND = 10  # the cap: about twice the rate of fast speech
_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
_END = "<|endoftext|>"


class Transcriber(Stage):
    """The speech recogniser. As a stage, it encodes a window of audio, and chooses the transcript's first token."""

    prefill = True
    rows_per_token = 16  # Whisper base's encoder has a sixteenth of the default thinker's weights

    def __init__(self, source: str, setup: Setup, name: str = "ear") -> None:
        self.name = f"{name}.encode"
        generation: dict[str, Any] = {}
        if source in GENERATED:
            config, loaders = TINY if source == "tiny" else BASE, None
            self.tokenizer = byte_tokenizer([_END, *_PROMPT])
        else:
            checkpoint = Checkpoint(source)
            with reading(source):
                config = WhisperConfig.from_json(checkpoint.json("config.json"))
                generation, loaders = checkpoint.json("generation_config.json"), checkpoint_loaders(checkpoint)
                self.tokenizer = load_tokenizer(checkpoint)
        weights = Weights(source, loaders, setup.device, setup.precision)
        self._mel = whisper.LogMel(config.mels, setup.device)
        self._encoder = whisper.Encoder(config, weights / "model.encoder")
        self._decoder = whisper.Decoder(config, weights / "model.decoder", setup.memory)
        weights.finish("proj_out.weight")

        prompt = _PROMPT if generation.get("is_multilingual", True) else (_PROMPT[0], _PROMPT[-1])
        self._prompt = upload([self.tokenizer.token_to_id(token) for token in prompt], setup.device)
        self.end: int = self.tokenizer.token_to_id(_END)
        self._most_tokens = config.positions // 2
        banned = [*(generation.get("suppress_tokens") or ()), *range(self.end + 1, config.vocabulary)]
        never_first = [*banned, *(generation.get("begin_suppress_tokens") or ())]
        stops, mask, self._first_mask = (
            token_mask(config.vocabulary, tokens, setup.device) for tokens in ([self.end], banned, never_first)
        )
        self._sampler = Sampler(setup.memory, name, stops, mask)
        self.step = self._sampler.step(self._decoder)
        self.max_batch = setup.heavy_batch
        self.pages = {kv.pool: kv.session_pages for kv in (self._decoder.text, self._decoder.audio)}

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros((3 * WINDOW_STEP_FRAMES, FRAME_SAMPLES), np.float32), 9)]

    def forward(self, slots: Tensor, audio: Tensor, caps: Tensor) -> tuple[Tensor, Tensor]:
        self._decoder.attend_to(slots, self._encoder(self._mel(audio.flatten(1))))
        self._sampler.begin(slots, caps)
        logits, positions = self._decoder(slots, self._prompt.repeat(len(slots)))
        return self._sampler.choose(slots, logits, positions, self._first_mask)

    async def transcribe(self, s: SessionCore, samples: Samples) -> str:
        """Transcribes up to 30 s. A short window is much cheaper, but can loop; then the whole window is used."""
        steps = math.ceil((len(samples) / FRAME_SAMPLES + PADDING_FRAMES) / WINDOW_STEP_FRAMES)
        frames = min(steps * WINDOW_STEP_FRAMES, FRAMES)
        cap = min(TOKENS_PER_SECOND * (len(samples) // RATE + 2), self._most_tokens)
        tokens = await self._decode(s, samples, frames, cap)
        if frames < FRAMES and (len(tokens) == cap or _starts_over(tokens)):
            tokens = await self._decode(s, samples, FRAMES, cap)
        text: str = self.tokenizer.decode(tokens)
        return text.strip()

    async def _decode(self, s: SessionCore, samples: Samples, frames: int, cap: int) -> list[int]:
        text, audio = s.pages[self._decoder.text.pool], s.pages[self._decoder.audio.pool]
        text.grow(len(self._prompt) + cap)
        audio.grow(frames)
        window = np.pad(samples, (0, frames * FRAME_SAMPLES - len(samples))).reshape(frames, FRAME_SAMPLES)
        tokens = [token async for token in s.repeat(self.step, await s.call(self, window, cap)) if token != self.end]
        text.trim(0)
        audio.trim(0)
        return tokens


def _starts_over(tokens: list[int]) -> bool:
    pairs = list(pairwise(tokens))
    return bool(pairs) and pairs[0] in pairs[1:]
