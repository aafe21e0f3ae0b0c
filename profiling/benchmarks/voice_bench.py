"""The default models beside the peer stack, on real weights. Each side has a process, and they take turns."""

import logging
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch

import antiphon
from antiphon.api.backend import Backend
from antiphon.api.session import Session
from antiphon.engine.threads import default_threads
from antiphon.model_defs.cascade.model import PARTS
from antiphon.profiling.microphone import Microphone
from antiphon.profiling.peers.llama_cpp import LlamaServer, llama_server
from antiphon.profiling.tables import Row, Timing
from antiphon.scheduler.events import Samples

QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue during the day?",
    "How do I make a good cup of tea?",
    "Can you tell me something about elephants?",
    "What should I wear when it is raining outside?",
    "Who wrote the play Romeo and Juliet?",
    "How far away is the moon from the earth?",
    "What is a good way to learn a new language?",
)
SENTENCE = (
    "The quick brown fox jumps over the lazy dog while seven small children watch quietly from the old wooden fence."
)
PASSAGE = " ".join([SENTENCE, *QUESTIONS])
REST_SECONDS = 0.3  # lets the other side's idle threads stop spinning
FLAT_MB = 50

log = logging.getLogger("antiphon")
_side: Any = None  # of a worker process


class Ours:
    def __init__(self, model: str, device: str) -> None:
        self._backend = Backend(model, device=device)

    def answer(self, question: Samples) -> Timing:
        with self._backend.open(seed=0, temperature=0) as session:
            return _timed(session, question)

    def call(self, question: Samples) -> Timing:
        """Hears a question in real time. The time is from the end of its speech."""

        def speak() -> None:
            with suppress(antiphon.Closed):
                for frame in microphone:
                    session.send(frame)
                session.send(None)

        with ThreadPoolExecutor(1) as caller, self._backend.open(seed=0, temperature=0, live=True) as session:
            microphone = Microphone(question)
            caller.submit(speak)
            first = next(event for event in session if isinstance(event, antiphon.Audio))
            return Timing(microphone.since_speech(), float("nan"), len(first.samples) / first.rate)

    def answer_all(self, questions: list[Samples]) -> Timing:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            audio = sum(timing.audio_seconds for timing in pool.map(self.answer, questions))
        return Timing(float("nan"), time.perf_counter() - started, audio)

    def say(self, text: str) -> Timing:
        with self._backend.open(seed=0) as session:
            return _timed(session, text)

    def record(self, text: str) -> Samples:
        import soxr

        with self._backend.open(seed=0, voice="en_US-john-medium", text=text) as session:
            session.send(None)
            chunks = [event for event in session if isinstance(event, antiphon.Audio)]
        return np.pad(soxr.resample(np.concatenate([chunk.samples for chunk in chunks]), chunks[0].rate, 16_000), 8000)

    def converse(self, questions: list[Samples]) -> tuple[list[float], float]:
        """Resident megabytes after each turn of one session, and this process's peak since it began."""
        import psutil

        resident = []
        with self._backend.open(seed=0) as session:
            for question in questions:
                _timed(session, question)
                resident.append(psutil.Process().memory_info().rss / 1e6)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return resident, peak / 1e6

    def profile(self) -> list[Row]:
        """Each stage's steps and time since the last call."""
        usage = self._backend.engine.usage
        rows = [
            {"stage": name, "steps": u.steps, "mean_batch": u.rows / u.steps, "seconds": u.seconds}
            for name, u in usage.items()
        ]
        usage.clear()
        return rows


def _timed(session: Session, request: Samples | str) -> Timing:
    started, first, audio = time.perf_counter(), 0.0, 0.0
    session.send(request)
    session.commit()
    for event in session:
        if isinstance(event, antiphon.Audio):
            first = first or time.perf_counter() - started
            audio += len(event.samples) / event.rate
        elif isinstance(event, antiphon.ResponseEnd):
            break
    if not audio:
        raise RuntimeError(f"a request got no audio, and the session's ending is {session.done}")
    return Timing(first, time.perf_counter() - started, audio)


class _Worker(ProcessPoolExecutor):
    def __init__(self, side: str, device: torch.device, thinker: LlamaServer | None = None) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._remembers = bool(thinker)
        log.info("loading %s", side)
        self.submit(_load, side, device, thinker).result()

    def __call__(self, method: str, *arguments: Any) -> Any:
        if self._remembers:
            self.submit(_call, "forget").result()
        time.sleep(REST_SECONDS)
        return self.submit(_call, method, *arguments).result()


def _load(side: str, device: torch.device, thinker: LlamaServer | None) -> None:
    global _side
    if thinker:
        from antiphon.profiling.peers.cascade_peer import Peer

        _side = Peer(device.type, default_threads(), thinker)
    else:
        _side = Ours(side, str(device))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_side, method)(*arguments)


def run(device: torch.device, rounds: int = 3, turns: int = 100) -> list[Row]:
    with (
        llama_server(PARTS["thinker"], default_threads()) as thinker,
        _Worker("the peer", device, thinker) as peer,
        _Worker("piper", device) as piper,
        _Worker("cascade", device) as cascade,
    ):
        questions = [piper("record", text) for text in QUESTIONS]

        def measure(what: str, ours: _Worker, method: str, inputs: list[Any], *others: str) -> list[list[Timing]]:
            log.info("measuring %s", what)
            calls = [(ours, method), *((peer, name) for name in (method, *others))]
            for side, name in calls:
                side(name, inputs[0])  # warms it
            ours("profile")
            timings = [[side(name, given) for side, name in calls] for given in inputs]
            profiles.extend({"profile of": what} | row for row in ours("profile"))
            return [list(column) for column in zip(*timings, strict=True)]

        profiles: list[Row] = []
        live = measure("a live caller", cascade, "call", questions * (1 + rounds // 4), "call_early")
        alone = measure("one caller", cascade, "answer", questions * rounds)
        crowd = measure("8 callers", cascade, "answer_all", [questions] * rounds, "answer_in_threads")
        sentence = measure("a sentence", piper, "say", [SENTENCE] * 5 * rounds)
        passage = measure("a passage", piper, "say", [PASSAGE] * 3 * rounds)
        log.info("measuring memory over %d turns", turns)
        resident, peak = cascade("converse", [questions[turn % len(questions)] for turn in range(turns)])

    first = [[timing.first_audio_seconds * 1e3 for timing in side] for side in (*alone, *sentence, *live)]
    total = [[timing.total_seconds for timing in side] for side in crowd]
    speed = [[timing.audio_seconds / timing.total_seconds for timing in side] for side in passage]
    audio = [statistics.median(timing.audio_seconds for timing in side) for side in crowd]
    growth = max(resident[turns * 3 // 4 :]) - max(resident[: turns // 2])
    return [
        _ratio("live end of speech to first audio, ms; peer waits 700 ms", first[4], first[5], 2.5),
        _ratio("live end of speech to first audio, ms; peer works in the pause", first[4], first[6], 1),
        _ratio("a recording to first audio, ms", first[0], first[1], 2),
        _ratio("8 callers all answered, s; peer batched", total[0], total[1], 1.5),
        _ratio("8 callers all answered, s; peer threaded", total[0], total[2], 1.5),
        _ratio("piper, first audio of 20 words, ms", first[2], first[3], 3),
        _ratio("piper, audio seconds per second", speed[0], speed[1], 1.2, more_is_better=True),
        {"figure": "peak memory of cascade, MB", "ours": peak, "target": 3000, "met": peak < 3000},
        {"figure": "growth after half the turns, MB", "ours": growth, "target": FLAT_MB, "met": growth < FLAT_MB},
        *({"turn": turn, "resident_mb": resident[turn - 1]} for turn in (1, turns // 4, turns // 2, turns)),
        {"work": "8 callers, seconds of speech", "ours": audio[0], "peer batched": audio[1], "peer threaded": audio[2]},
        {"llama.cpp was built for": thinker.features},
        *profiles,
    ]


def _ratio(figure: str, ours: list[float], peer: list[float], target: float, more_is_better: bool = False) -> Row:
    one, other = statistics.median(ours), statistics.median(peer)
    ratio = one / other if more_is_better else other / one
    return {"figure": figure, "ours": one, "peer": other, "ratio": ratio, "target": target, "met": ratio >= target}
