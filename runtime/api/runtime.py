"""A loaded model and the engine that serves its sessions."""

import asyncio
import inspect
import os
import secrets
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from numpy.typing import NDArray

from antiphon.api.checks import as_json, check_flag, check_number, check_text
from antiphon.api.session import Session
from antiphon.audio.clips import read_clip
from antiphon.engine.devices import (
    card_name,
    check_backends,
    choose_attention,
    choose_device,
    choose_kv_cache,
    choose_precision,
    free_bytes,
)
from antiphon.engine.loop import Engine
from antiphon.engine.process import dismiss_workers, keep_freed_memory
from antiphon.engine.runner import Runner, cuda_capture, uncaptured
from antiphon.engine.sizing import sessions_that_fit, short_call
from antiphon.engine.startup import prepare, set_cuda_arithmetic
from antiphon.kernels.support.tuning import tuning
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Clip, Options, Setup, computing_on
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.registry import MODELS
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.limits import CPU_PACE, GPU_PACE, Limits
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import SessionPlan

Source = str | os.PathLike[str]

_EVERY_MODEL = {"seed", "live", "max_seconds"}


class NoiseWarning(UserWarning):
    """The weights are generated, so the output is noise."""


@dataclass(frozen=True)
class Stats:
    sessions: int
    live_sessions: int
    free_slots: int
    free_pages: int  # held by no session, over all of the model's paged caches
    steps: int  # batches run so far


class Runtime:
    """Loads `model` and starts its engine. See docs/api.md for the arguments."""

    def __init__(
        self,
        model: str = "cascade",
        *,
        weights: Source | Mapping[str, Source] | None = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        limits: Limits | None = None,
        kv_cache: str | None = None,
        attention: str | None = None,
    ) -> None:
        if not isinstance(model, str) or model not in MODELS:
            raise Unsupported(f"there is no model {model!r}: the models are {', '.join(MODELS)}")
        if not isinstance(limits, Limits | None):
            raise InvalidInput(f"limits must be an antiphon.Limits, not {type(limits).__name__}")
        pages = choose_kv_cache(kv_cache)
        where, kind, sources = choose_device(device), MODELS[model], _sources(weights)
        cuda, chosen = where.type == "cuda", choose_precision(precision, where)
        flashinfer = choose_attention(attention, where, pages) == "flashinfer"
        check_backends(where, chosen, flashinfer)
        if cuda:
            set_cuda_arithmetic()
        limits = limits or Limits()
        live = sessions = limits.sessions or kind.sessions[where.type]
        if cuda and not (limits.sessions or limits.pages):
            live = sessions = sessions_that_fit(kind, sources, chosen, limits, pages, free_bytes(where))
        elif not (cuda or limits.sessions):
            live = min(sessions, round(kind.live_per_core * torch.get_num_threads()))
        self._limits = replace(limits, sessions=sessions, live_sessions=limits.live_sessions or live)
        self._name = model

        memory = Memory(sessions, where, limits.pages, pages, flashinfer)
        self._setup = Setup(sources, chosen, self._limits, memory)
        self._generated = any(s in GENERATED for s in (sources.values() if isinstance(sources, Mapping) else [sources]))
        with computing_on(where):
            self._model = kind(self._setup)
            if pages and not memory.caches:
                raise Unsupported(f"{model} has no pages, so kv_cache does not apply")
            short = short_call(self._model) if cuda and len(memory.caches) > 1 else None
            memory.allocate_pages(free_bytes(where), short)
            eager = os.environ.get("ANTIPHON_EAGER") == "1"  # so that a profiler sees each launch
            runner = Runner(where, (uncaptured if eager else cuda_capture()) if cuda else None)
            if cuda:
                prepare(runner, self._model.stages, memory, tuning(card_name(where)))
            else:
                keep_freed_memory()
                dismiss_workers()
        # A CPU runs a step to its end before launch returns, so there a lookahead could only waste one.
        scheduler = Scheduler(self._limits, lookahead=cuda, pace=GPU_PACE if cuda else CPU_PACE)
        self._engine = Engine(scheduler, runner, memory)
        self._engine.start()
        weakref.finalize(self, self._engine.stop).atexit = False

    @property
    def limits(self) -> Limits:
        return self._limits

    def open(
        self,
        *,
        text: str | None = None,
        instructions: str | None = None,
        voice: Source | tuple[NDArray[Any], int] | None = None,
        audio: bool = True,
        live: bool = False,
        listen_first: int = 0,
        pin_prompt: bool = False,
        chunk_frames: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        max_seconds: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        audio_temperature: float | None = None,
        audio_top_k: int | None = None,
        on_finish: Callable[[Session], object] | None = None,
        **unknown: object,
    ) -> Session:
        """Starts a session, or raises AtCapacity at once. A setting that the model lacks is refused by name."""
        if unknown:
            raise Unsupported(f"{self._name} does not support the setting {', '.join(sorted(unknown))}")
        if on_finish is not None and (not callable(on_finish) or inspect.iscoroutinefunction(on_finish)):
            raise InvalidInput(f"on_finish must be a plain function, as it runs on a thread, not {on_finish!r}")
        options = self._options(
            seed=seed,
            live=live,
            max_seconds=max_seconds,
            text=text,
            audio=audio,
            instructions=instructions,
            voice=voice,
            listen_first=listen_first,
            pin_prompt=pin_prompt,
            chunk_frames=chunk_frames,
            tools=tools,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            audio_temperature=audio_temperature,
            audio_top_k=audio_top_k,
        )
        return self._start(self._plan(options), text, on_finish)

    async def aopen(self, **settings: Any) -> Session:
        """`open`, off the event loop: the first use of a voice loads it."""

        def close_unwanted(opened: asyncio.Future[Session]) -> None:
            if not opened.cancelled() and not opened.exception():
                opened.result()._ask_to_close()

        opening = asyncio.ensure_future(asyncio.to_thread(self.open, **settings))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(close_unwanted)
            raise

    def stats(self) -> Stats:
        engine, scheduler = self._engine, self._engine.scheduler
        with engine.lock:
            return Stats(
                sessions=len(scheduler.sessions),
                live_sessions=len(scheduler.live),
                free_slots=len(scheduler.free_slots),
                free_pages=sum(cache.pool.free for cache in engine.memory.caches),
                steps=sum(usage.steps for usage in list(engine.usage.values())),
            )

    def close(self) -> None:
        """Closes every session and stops the engine."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)

    def _options(self, *, seed: Any = None, voice: object = None, tools: object = None, **settings: Any) -> Options:
        options = self._checked(
            Options(
                seed=secrets.randbits(63) if seed is None else seed,
                voice=None if voice is None else self._voice(voice),
                tools=None if tools is None else as_json("tools", tools),
                **settings,
            )
        )
        given = {field.name for field in fields(options) if getattr(options, field.name) != field.default}
        if refused := given - self._model.settings - _EVERY_MODEL:
            raise Unsupported(f"{self._name} does not support the setting {', '.join(sorted(refused))}")
        return options

    def _plan(self, options: Options) -> SessionPlan:
        plan = self._model.plan(options)
        if options.voice is not None or self._model.clones:  # it may have been loaded just now
            dismiss_workers()
        return plan

    def _start(
        self, plan: SessionPlan, text: str | None, on_finish: Callable[[Session], object] | None = None
    ) -> Session:
        session = Session(self, self._engine, plan, on_finish)
        if text and text.strip():
            session._send_text(text, whole_turn=True)
        return session

    def _voice(self, voice: object) -> str | Clip:
        if self._model.clones:
            if isinstance(voice, str | os.PathLike) and self._model.names_voice(name := os.fsdecode(voice)):
                return name
            return Clip(*read_clip(voice))
        if isinstance(voice, tuple | os.PathLike):
            raise Unsupported(f"{self._name} cannot clone a recording: its voice must be a name")
        check_text("voice", voice, self._limits.input_characters)
        return str(voice)

    def _checked(self, options: Options) -> Options:
        for name in ("audio", "live", "pin_prompt"):
            check_flag(name, getattr(options, name))
        for name in ("text", "instructions", "tools"):
            if (text := getattr(options, name)) is not None:
                check_text(name, text, self._limits.input_characters)
        ranges: dict[str, dict[str, Any]] = {
            "seed": {"whole": True, "most": 2**63 - 1},
            "listen_first": {"whole": True, "most": 3600},
            "chunk_frames": {"whole": True, "least": 1, "most": 250},
            "max_seconds": {"above": True, "most": 10**9},
            "temperature": {"most": 100},
            "top_k": {"whole": True, "most": 10**7},
            "top_p": {"above": True, "most": 1},
            "repetition_penalty": {"least": 0.01, "most": 100},
        }
        ranges |= {f"audio_{name}": ranges[name] for name in ("temperature", "top_k")}
        given = {name: number for name in ranges if (number := getattr(options, name)) is not None}
        return replace(options, **{name: check_number(name, number, **ranges[name]) for name, number in given.items()})


def _sources(weights: Source | Mapping[str, Source] | None) -> str | dict[str, str] | None:
    def one(source: object) -> str:
        if not isinstance(source, str | os.PathLike) or not source:
            raise InvalidInput(f"weights must be a hub id, a folder, 'random' or 'tiny', not {source!r}")
        if source in GENERATED:
            warnings.warn(f"weights={source!r} are untrained: THE OUTPUT IS NOISE", NoiseWarning, stacklevel=4)
        return os.path.expanduser(source) if isinstance(source, str) else os.path.abspath(os.path.expanduser(source))

    if isinstance(weights, Mapping):
        return {part: one(source) for part, source in weights.items()}
    return None if weights is None else one(weights)
