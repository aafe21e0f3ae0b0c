"""Speech to text: Whisper as two stages, over no more of its 30 s window than the speech needs."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.model_defs.base.memory import upload
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.sampler import Sampler, token_mask
from antiphon.model_defs.base.stage import Outputs, Stage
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
ONE_STEP_FRAMES = 400  # 8 s
LEAST_PEAK = 0.1  # quieter speech is amplified, by up to 40 dB: Whisper mishears it
TOKENS_PER_SECOND = 10  # the cap: about twice the rate of fast speech
_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
_END, _PREVIOUS = "<|endoftext|>", "<|startofprev|>"
_NO_SPEECH = "<|nospeech|>", "<|nocaptions|>"  # one token, whose name depends on the checkpoint


class Decoded(NamedTuple):
    """One pass of Whisper over a window."""

    tokens: list[int]
    no_speech: float  # the probability that the sound was something else
    languages: NDArray[np.float32]  # the probability of each of `Transcriber.languages`
    expected: float  # the probability that the first word is one of its `Hint`'s


class Hint(NamedTuple):
    """Words that Whisper is primed to hear."""

    context: str  # it is told that this was said just before
    first_words: tuple[str, ...]


class Transcriber(Stage):
    """The speech recogniser. As a stage, it encodes a window of audio, and chooses the transcript's first token."""

    prefill = True
    rows_per_token = 16  # Whisper base's encoder has a sixteenth of the default thinker's weights

    def __init__(self, source: str, setup: Setup, name: str = "ear") -> None:
        self.name, self.trained = f"{name}.encode", source not in GENERATED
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

        multilingual = generation.get("is_multilingual", True)
        prompt = _PROMPT if multilingual else (_PROMPT[0], _PROMPT[-1])
        self._prompt = upload([self.tokenizer.token_to_id(token) for token in prompt], setup.device)
        self._language_place = upload([token == _PROMPT[1] for token in prompt], setup.device).bool()
        self._context = self._expected = self._prompt[:0]
        names = generation.get("lang_to_id") or [_PROMPT[1]] if multilingual else [_PROMPT[1]]
        self.languages = [name.strip("<|>") for name in names]
        self._language_tokens = upload([self.tokenizer.token_to_id(name) or 0 for name in names], setup.device)
        self._no_speech = next(filter(None, map(self.tokenizer.token_to_id, _NO_SPEECH)), None)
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
        return [(np.zeros((3 * WINDOW_STEP_FRAMES, FRAME_SAMPLES), np.float32), 9, 0)]

    def primed(self, name: str, hint: Hint) -> Self:
        """Another stage on the same weights and pages, which is primed by `hint`."""

        def encode(text: str) -> list[int]:
            return list(self.tokenizer.encode(f" {text}", add_special_tokens=False).ids)

        other, device = copy.copy(self), self._prompt.device
        other.name = name
        other._context = upload([self.tokenizer.token_to_id(_PREVIOUS), *encode(hint.context)], device)
        other._expected = upload(sorted({encode(word)[0] for word in hint.first_words}), device)
        return other

    def forward(self, slots: Tensor, audio: Tensor, caps: Tensor, language: Tensor) -> tuple[Tensor, ...]:
        """Returns (token, stop), and then the rest of a `Decoded`. `language` is an index of `languages`."""
        return self._begin(slots, self._encoder(self._mel(audio.flatten(1))), caps, language)

    def _begin(self, slots: Tensor, frames: Tensor, caps: Tensor, language: Tensor) -> tuple[Tensor, ...]:
        self._decoder.attend_to(slots, frames)
        self._sampler.begin(slots, caps)
        prompt = torch.where(self._language_place, self._language_tokens[language, None], self._prompt)
        hidden, positions = self._decoder.read(
            slots, torch.cat([self._context.expand(len(slots), -1), prompt], 1).flatten()
        )
        opening, logits = self._decoder.logits(torch.stack((hidden[:, len(self._context)], hidden[:, -1]))).unbind()
        no_speech = opening.float().softmax(1)[:, self._no_speech] if self._no_speech else caps * 0.0
        languages = opening[:, self._language_tokens].float().softmax(1)
        expected = logits.float().masked_fill(self._first_mask, -torch.inf).softmax(1)[:, self._expected].sum(1)
        return *self._sampler.choose(slots, logits, positions, self._first_mask), no_speech, languages, expected

    def cap(self, samples: Samples) -> int:
        """The most tokens that this much speech can have."""
        return min(TOKENS_PER_SECOND * (len(samples) // RATE + 2), self._most_tokens)

    async def decode(
        self,
        s: SessionCore,
        samples: Samples,
        language: str,
        cap: int,
        whole: bool = False,
        enough: Callable[[list[int]], bool] = lambda _: False,
    ) -> Decoded:
        """Runs Whisper on up to 30 s: on its `whole` window, or else on one that is just long enough.

        It stops early once it has `enough` tokens.
        """
        steps = math.ceil((len(samples) / FRAME_SAMPLES + PADDING_FRAMES) / WINDOW_STEP_FRAMES)
        frames = FRAMES if whole else min(steps * WINDOW_STEP_FRAMES, FRAMES)
        text, audio = s.pages[self._decoder.text.pool], s.pages[self._decoder.audio.pool]
        text.grow(len(self._context) + len(self._prompt) + cap + 1)
        audio.grow(frames)
        samples = samples * np.float32(max(1, LEAST_PEAK / abs(samples).max(initial=LEAST_PEAK / 100)))
        window = np.pad(samples, (0, frames * FRAME_SAMPLES - len(samples))).reshape(frames, FRAME_SAMPLES)
        token, stop, *odds = await self._encode(s, window, cap, self.languages.index(language))
        tokens: list[int] = []
        async for each in (decoding := s.repeat(self.step, (token, stop))):
            tokens += [each] if each != self.end else []
            if enough(tokens):
                decoding.leave()
        text.trim(0)
        audio.trim(0)
        return Decoded(tokens, *odds)

    async def _encode(self, s: SessionCore, window: Samples, cap: int, language: int) -> Any:
        """Calls this stage. A CPU takes a long window half a layer at a time, so that live sessions get in between."""
        if self._prompt.device.type != "cpu" or len(window) <= ONE_STEP_FRAMES or not s.others_are_live:
            return await s.call(self, window, cap, language)
        for part in (lambda audio: self._mel(audio.flatten(1)), *self._encoder.parts()):
            window = await s.call(_Part(self, partial(_without_slots, part)), window)
        return await s.call(_Part(self, self._begin), window, cap, language)


class _Part(Stage):
    """A piece of another stage's work, for one call."""

    def __init__(self, whole: Stage, run: Callable[..., Outputs]) -> None:
        self.name, self.prefill, self.background, self._run = whole.name, whole.prefill, whole.background, run

    def forward(self, slots: Tensor, *inputs: Tensor) -> Outputs:
        return self._run(slots, *inputs)


def _without_slots(part: Callable[[Tensor], Tensor], slots: Tensor, x: Tensor) -> Tensor:
    return part(x)
