"""The stack that a user would assemble from the same weights: faster-whisper, CTranslate2 in int8, and Piper.

It gets each speed-up that its own documentation offers: greedy search, a cached system prompt and batched generation.
"""

import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ctranslate2
from faster_whisper import WhisperModel
from piper import PiperVoice
from transformers import AutoTokenizer

from antiphon.model_defs.cascade.model import PARTS
from antiphon.model_defs.cascade.settings import INSTRUCTIONS
from antiphon.model_defs.cascade.thinker import REPLY_TOKENS
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.piper.catalog import DEFAULT_VOICE, HUB_VOICES, hub_path
from antiphon.profiling.tables import Timing
from antiphon.scheduler.events import Samples


class Peer:
    def __init__(self, device: str, threads: int) -> None:
        ear = _converted(PARTS["ear"], ["tokenizer.json", "preprocessor_config.json"])
        self._ear = WhisperModel(ear, device, compute_type="int8", cpu_threads=threads)
        thinker = _converted(PARTS["thinker"], [])
        self._thinker = ctranslate2.Generator(thinker, device, compute_type="int8", intra_threads=threads)
        self._tokenizer = AutoTokenizer.from_pretrained(PARTS["thinker"])
        self._system = self._tokens([{"role": "system", "content": INSTRUCTIONS}], reply=False)
        files = [Checkpoint(HUB_VOICES).file(hub_path(DEFAULT_VOICE) + suffix) for suffix in ("", ".json")]
        self._voice = PiperVoice.load(files[0], files[1])

    def answer(self, question: Samples) -> Timing:
        """Answers as far as the first sentence. The thinker is stopped there, so that Piper has every core."""
        started = time.perf_counter()
        tokens: list[int] = []

        def sentence_ends(step: Any) -> bool:
            tokens.append(step.token_id)
            return bool(re.search(r"[^\d.][.!?]\s*$|\n", self._tokenizer.decode(tokens)))

        self._generate([self._prompt(question)], callback=sentence_ends)
        speech = self.say(self._tokenizer.decode(tokens, skip_special_tokens=True))
        total = time.perf_counter() - started
        return Timing(total - speech.total_seconds + speech.first_audio_seconds, total, speech.audio_seconds)

    def answer_all(self, questions: list[Samples]) -> Timing:
        """Answers all the questions, with their replies generated as one batch."""
        started = time.perf_counter()
        audio = sum(self.say(reply).audio_seconds for reply in self._generate(list(map(self._prompt, questions))))
        return Timing(float("nan"), time.perf_counter() - started, audio)

    def answer_in_threads(self, questions: list[Samples]) -> Timing:
        """Answers with a thread for each caller, as a simple server does."""
        started = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            audio = sum(timing.audio_seconds for timing in pool.map(self.answer_all, ([q] for q in questions)))
        return Timing(float("nan"), time.perf_counter() - started, audio)

    def say(self, text: str) -> Timing:
        started, first, audio = time.perf_counter(), 0.0, 0.0
        for chunk in self._voice.synthesize(text):
            first = first or time.perf_counter() - started
            audio += len(chunk.audio_float_array) / chunk.sample_rate
        return Timing(first, time.perf_counter() - started, audio)

    def _prompt(self, question: Samples) -> list[str]:
        segments, _ = self._ear.transcribe(question, language="en", beam_size=1, without_timestamps=True)
        heard = "".join(segment.text for segment in segments).strip()
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": heard}]
        return self._tokens(messages, reply=True)[len(self._system) :]

    def _generate(self, prompts: list[list[str]], **options: Any) -> list[str]:
        results = self._thinker.generate_batch(
            prompts, static_prompt=self._system, max_length=REPLY_TOKENS, include_prompt_in_result=False, **options
        )
        return [self._tokenizer.decode(result.sequences_ids[0], skip_special_tokens=True) for result in results]

    def _tokens(self, messages: list[dict[str, str]], reply: bool) -> list[str]:
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False)
        return list(self._tokenizer.tokenize(text))


def _converted(name: str, files: list[str]) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "antiphon"
    folder = cache / f"{name.replace('/', '--')}-ctranslate2-{ctranslate2.__version__}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            converter = ctranslate2.converters.TransformersConverter(name, copy_files=files)
            Path(converter.convert(f"{scratch}/model", quantization="int8")).rename(folder)
    return str(folder)
