"""The fastest stack that we could assemble from the same weights: CTranslate2's Whisper, llama.cpp in Q8_0, and Piper.

It has our short cuts: Whisper's short window, greedy search, a cached system prompt, speech from the first phrase, and
a thinker that waits while the first audio is made.
"""

import json
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count

import ctranslate2
import httpx
import numpy as np
import onnxruntime
import psutil
from faster_whisper.feature_extractor import FeatureExtractor
from piper import PiperVoice

from antiphon.model_defs.base.notes import TurnDetection
from antiphon.model_defs.cascade.model import PARTS
from antiphon.model_defs.cascade.settings import INSTRUCTIONS
from antiphon.model_defs.cascade.thinker import REPLY_TOKENS
from antiphon.model_defs.cascade.utterance import DRAFT_PAUSE
from antiphon.model_defs.hearing.segmenter import frames_in
from antiphon.model_defs.hearing.transcriber import PADDING_FRAMES, TOKENS_PER_SECOND, WINDOW_STEP_FRAMES
from antiphon.model_defs.hearing.vad import packaged_file
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.networks.whisper import FRAME_SAMPLES, RATE
from antiphon.model_defs.piper.catalog import DEFAULT_VOICE, HUB_VOICES, hub_path
from antiphon.model_defs.text.phrases import Phraser
from antiphon.model_defs.text.tokenizer import load_tokenizer
from antiphon.profiling.microphone import Microphone
from antiphon.profiling.peers.llama_cpp import SLOTS, LlamaServer, cached
from antiphon.profiling.tables import Timing
from antiphon.scheduler.events import Samples

_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Peer:
    def __init__(self, device: str, threads: int, thinker: LlamaServer) -> None:
        converter = ctranslate2.converters.TransformersConverter(PARTS["ear"])
        ear = cached(PARTS["ear"], f"ctranslate2-{ctranslate2.__version__}", lambda to: converter.convert(str(to)))
        self._ear = ctranslate2.models.Whisper(str(ear), device, compute_type="int8", intra_threads=threads)
        self._mel, self._words = FeatureExtractor(), load_tokenizer(Checkpoint(PARTS["ear"]))
        self._thinker = psutil.Process(thinker.pid)
        self._used = set(range(SLOTS))
        fresh = httpx.Limits(max_keepalive_connections=0)  # the server may close an old connection as it is reused
        self._http = httpx.Client(base_url=thinker.url, timeout=600, trust_env=False, limits=fresh)
        files = [Checkpoint(HUB_VOICES).file(hub_path(DEFAULT_VOICE) + suffix) for suffix in ("", ".json")]
        self._voice = PiperVoice.load(files[0], files[1])
        alone = onnxruntime.SessionOptions()
        alone.intra_op_num_threads = 1
        self._vad = onnxruntime.InferenceSession(packaged_file().with_name("silero_vad_16k_op15.onnx"), alone)

    def forget(self) -> None:
        """Leaves only the system prompt in llama.cpp's slots, as it would remember a question from an earlier round."""
        while self._used:
            self._http.post("/v1/chat/completions", json=_request("?", self._used.pop()) | {"max_tokens": 1})

    def answer(self, question: Samples, wanted: Callable[[], bool] = lambda: True) -> Timing:
        """Answers as far as the first phrase, unless that is no longer `wanted`."""
        started, phraser = time.perf_counter(), Phraser(eager=True)
        with closing(self._reply(self._hear([question])[0])) as pieces:
            phrases = next((done for text in pieces if (done := phraser.feed(text)) or not wanted()), None)
            if not wanted():
                return Timing(math.nan, math.nan, 0)
            self._thinker.suspend()
            try:
                before, speech = time.perf_counter() - started, self.say((phrases or phraser.flush())[0].spoken)
            finally:
                self._thinker.resume()
        return Timing(before + speech.first_audio_seconds, before + speech.total_seconds, speech.audio_seconds)

    def call(self, question: Samples, early: bool = False) -> Timing:
        """Hears a question in real time, and answers after our usual pause. If `early`, it works during that pause."""
        microphone, wait = Microphone(question), frames_in(TurnDetection.silence_seconds)
        heard, state, quiet = np.zeros(64, np.float32), np.zeros((2, 1, 128), np.float32), -math.inf
        began = 0  # the number of samples when the present pause began

        def still_quiet(since: int) -> bool:
            return began == since

        with ThreadPoolExecutor(1) as worker:
            for frame in microphone:
                heard = np.concatenate([heard, frame])
                odds, state = self._vad.run(None, {"input": heard[None, -576:], "state": state, "sr": np.array(RATE)})
                quiet = 0 if odds.item() > (0.35 if quiet == 0 else 0.5) else quiet + 1
                began = began if quiet else len(heard)
                if quiet == (DRAFT_PAUSE if early else wait):
                    speech = heard[: len(heard) - (int(quiet) - DRAFT_PAUSE) * len(frame)]
                    answer = worker.submit(self.answer, speech, partial(still_quiet, began))
                if quiet == wait:
                    audio = answer.result().audio_seconds
                    return Timing(microphone.since_speech(), math.nan, audio)
        raise RuntimeError("the peer heard no speech")

    def call_early(self, question: Samples) -> Timing:
        return self.call(question, early=True)

    def answer_all(self, questions: list[Samples], first_slot: int = 0) -> Timing:
        """Answers all the questions one stage at a time, with Whisper and the thinker each on one batch."""
        started = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            replies = list(pool.map("".join, map(self._reply, self._hear(questions), count(first_slot))))
        audio = sum(self.say(reply).audio_seconds for reply in replies)
        return Timing(math.nan, time.perf_counter() - started, audio)

    def answer_in_threads(self, questions: list[Samples]) -> Timing:
        """Answers with a thread for each caller, as a simple server does."""
        started = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            timings = pool.map(self.answer_all, ([question] for question in questions), range(len(questions)))
            audio = sum(timing.audio_seconds for timing in timings)
        return Timing(math.nan, time.perf_counter() - started, audio)

    def say(self, text: str) -> Timing:
        started, first, audio = time.perf_counter(), 0.0, 0.0
        for chunk in self._voice.synthesize(text):
            first = first or time.perf_counter() - started
            audio += len(chunk.audio_float_array) / chunk.sample_rate
        return Timing(first, time.perf_counter() - started, audio)

    def _hear(self, questions: list[Samples]) -> list[str]:
        longest = max(map(len, questions))
        size = math.ceil((longest / FRAME_SAMPLES + PADDING_FRAMES) / WINDOW_STEP_FRAMES) * WINDOW_STEP_FRAMES
        mels = np.stack([self._mel(np.pad(q, (0, size * FRAME_SAMPLES - len(q))), padding=0) for q in questions])
        results = self._ear.generate(
            ctranslate2.StorageView.from_array(np.ascontiguousarray(mels)),
            [_PROMPT] * len(questions),
            beam_size=1,
            max_length=2 * TOKENS_PER_SECOND * (longest // RATE + 2),  # it generates at most half of this
        )
        return [self._words.decode(result.sequences_ids[0]).strip() for result in results]

    def _reply(self, words: str, slot: int = 0) -> Generator[str, None, None]:
        self._used.add(slot)
        with self._http.stream("POST", "/v1/chat/completions", json=_request(words, slot)) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[5:])["choices"][0]["delta"].get("content") or ""


def _request(words: str, slot: int) -> dict[str, object]:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": words}]
    return {"messages": messages, "stream": True, "temperature": 0, "max_tokens": REPLY_TOKENS, "id_slot": slot}
