"""A loaded model and its running engine: the one way in which the API, the server and the benchmarks open sessions."""

import os
import secrets
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from antiphon.api.checks import check_flag, check_number, check_setting, check_text
from antiphon.api.session import ControlledSession
from antiphon.audio.clips import read_clip
from antiphon.engine import devices
from antiphon.engine.loop import Engine
from antiphon.engine.process import keep_freed_memory
from antiphon.engine.runner import Runner, cuda_capture, uncaptured
from antiphon.engine.sizing import Footprint, check_fit, released_size, short_call
from antiphon.engine.startup import prepare, set_cuda_arithmetic
from antiphon.engine.threads import ThreadGovernor, default_threads
from antiphon.kernels.support.tuning import tuning
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Clip, Model, Setup, Sources, computing_on
from antiphon.model_defs.base.settings import Settings
from antiphon.model_defs.base.threads import call_c, stop_openmp_threads
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.registry import MODELS, find_model, name_of
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.limits import CPU_PACE, GPU_PACE, Limits
from antiphon.scheduler.scheduler import Scheduler
from antiphon.scheduler.session import SessionPlan

Source = str | os.PathLike[str]

OPTION_CHARACTERS = 10_000

# The defaults of `Runtime.open` that are not None. They ask for nothing, so a model that lacks the setting takes them.
_NO_OPS = {"audio": True, "listen_first": 0, "pin_prompt": False}


class NoiseWarning(UserWarning):
    """The weights are generated, so the output is noise."""


@dataclass(frozen=True)
class Stats:
    """How much of a runtime is in use."""

    sessions: int
    live_sessions: int
    free_slots: int
    free_pages: int  # held by no session, over all of the model's paged caches
    steps: int  # batches run so far


class Backend:
    """Loads a model and starts its engine. It takes the arguments of `Runtime`, which is its public face."""

    def __init__(
        self,
        model: str | type[Model],
        *,
        weights: Source | Mapping[str, Source] | None = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        limits: Limits | None = None,
        kv_cache: str | None = None,
        attention: str | None = None,
        eager: bool | None = None,
        unchecked: bool | None = None,
        options: Mapping[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        kind = find_model(model)
        if not isinstance(limits, Limits | None):
            raise InvalidInput(f"limits must be an antiphon.Limits, not {type(limits).__name__}")
        options = check_options(kind, options)
        threads = None if threads is None else check_number("threads", threads, least=1, most=1024, whole=True)
        eager = _switch("eager", eager, os.environ.get("ANTIPHON_EAGER"))
        unchecked = _switch("unchecked", unchecked, os.environ.get("ANTIPHON_UNCHECKED"))
        pages, where, sources = devices.choose_kv_cache(kv_cache), devices.choose_device(device), check_sources(weights)
        cuda, chosen = where.type == "cuda", devices.choose_precision(precision, where)
        flashinfer = devices.choose_attention(attention, where, pages) == "flashinfer"
        devices.check_backends(where, chosen, flashinfer, pages)
        if cuda:
            set_cuda_arithmetic()
        limits = limits or Limits()
        live = sessions = limits.sessions or kind.sessions[where.type]
        # Counted on meta tensors, before anything is downloaded. Given `sessions`, an outside model is spared it.
        if cuda and not limits.pages and (not limits.sessions or name_of(kind) in MODELS):
            count = partial(Footprint, kind, released_size(kind, sources), limits, options)
            footprint, free = count(chosen, pages), devices.free_bytes(where)
            if not _has_folder(sources):  # which may be smaller than the released checkpoint, and needs no download
                check_fit(name_of(kind), footprint, free, devices.has_fp8(where), count)
            live = sessions = limits.sessions or footprint.sessions_that_fit(free)
        elif not (cuda or limits.sessions):
            live = min(sessions, max(1, round(kind.live_per_core * (threads or default_threads()))))
        self.name = name_of(kind)
        self.live_is_a_guess = not (limits.live_sessions or limits.sessions)
        self.limits = replace(limits, sessions=sessions, live_sessions=limits.live_sessions or live)
        self.generated = any(source in GENERATED for source in _each(sources))

        memory = Memory(sessions, where, limits.pages, pages, flashinfer)
        self.setup = Setup(sources, chosen, self.limits, memory, options)
        with computing_on(where):
            self.model = kind(self.setup)
            if not hasattr(self.model, "output_rate"):
                raise Unsupported(f"the model {self.name} does not define output_rate")
            if pages and not memory.caches:
                raise Unsupported(f"{self.name} has no pages, so kv_cache does not apply")
            short = short_call(self.model) if cuda and len(memory.caches) > 1 else None
            memory.allocate_pages(devices.free_bytes(where), short)
            if cuda:
                runner = Runner(where, uncaptured if eager else cuda_capture())
                prepare(runner, self.model.stages, memory, tuning(devices.card_name(where)), check=not unchecked)
            else:
                runner = Runner(where, None)
                keep_freed_memory()
                stop_openmp_threads()
        # A CPU runs a step to its end before launch returns, so there a lookahead could only waste one.
        self.engine = Engine(
            Scheduler(self.limits, lookahead=cuda, pace=GPU_PACE if cuda else CPU_PACE), runner, memory
        )
        self.engine.governor = None if cuda else ThreadGovernor(threads or default_threads(), fixed=bool(threads))
        self.engine.start()
        weakref.finalize(self, self.engine.stop).atexit = False

    def settings(self, **given: Any) -> Settings:
        """The model's settings, from a caller's values, each checked. None means the default."""
        declared, most = self.model.settings_type.declared(), self.limits.input_characters
        given = {name: value for name, value in given.items() if value is not None}
        lacking = given.keys() - declared.keys()
        if refused := [name for name in lacking if not (np.isscalar(given[name]) and given[name] == _NO_OPS.get(name))]:
            raise Unsupported(f"{self.name} does not support the setting {', '.join(sorted(refused))}")
        checked = {
            name: self._voice(value) if name == "voice" else check_setting(name, value, declared[name], most)
            for name, value in given.items()
            if name in declared
        }
        return self.model.settings_type(**{"seed": secrets.randbits(63)} | checked)  # type: ignore[arg-type]

    def plan(self, settings: Settings) -> SessionPlan:
        """Prepares a session without admitting it. It is slow if it has to load or clone a voice."""
        plan = self.model.plan(settings)
        if getattr(settings, "voice", None) is not None or self.model.clones:  # it may have been loaded just now
            stop_openmp_threads()
        return plan

    def start(self, plan: SessionPlan, text: str | None = None) -> ControlledSession:
        """Admits a session and sends its seeded `text`, or raises AtCapacity. It never blocks."""
        return ControlledSession(self, self.engine, plan, text)

    def open(self, **given: Any) -> ControlledSession:
        return self.start(self.plan(self.settings(**given)), given.get("text"))

    def check_room(self, live: bool) -> None:
        """Raises AtCapacity if no slot is free, so that a caller need not prepare a session first."""
        self.engine.scheduler.check_room(live)

    def limit_live_sessions(self, most: int) -> None:
        self.limits = self.engine.scheduler.limits = replace(self.limits, live_sessions=most)

    def pulse(self) -> int:
        """A count that is higher at the next call, unless the engine's thread has hung."""
        self.engine.wake()
        return self.engine.turns

    def give_back_memory(self) -> None:
        """If no session is open, returns what past ones used to the system. Prompts that were wanted twice stay."""
        with self.engine.lock:
            if not self.engine.scheduler.sessions:
                for cache in self.engine.memory.caches if self.setup.device.type == "cpu" else ():
                    cache.give_back()
                call_c("malloc_trim", 0)

    def stage_seconds(self) -> dict[str, float]:
        """The time that the engine has spent in each stage so far."""
        return {name: usage.seconds for name, usage in list(self.engine.usage.items())}

    def observe(self, callback: Callable[[str, int, float], object] | None) -> None:
        """Has the engine's thread call this with each batch's stage, rows and seconds."""
        self.engine.observe = callback

    def stats(self) -> Stats:
        engine, scheduler = self.engine, self.engine.scheduler
        with engine.lock:
            return Stats(
                sessions=len(scheduler.sessions),
                live_sessions=len(scheduler.live),
                free_slots=len(scheduler.free_slots),
                free_pages=sum(cache.pool.free for cache in engine.memory.caches),
                steps=sum(usage.steps for usage in list(engine.usage.values())),
            )

    def join(self) -> None:
        """Waits until the engine has stopped, by `close` or by a failure."""
        self.engine.join()

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _voice(self, voice: object) -> str | Clip:
        if self.model.clones:
            if isinstance(voice, str | os.PathLike) and self.model.names_voice(name := os.fsdecode(voice)):
                return name
            return Clip(*read_clip(voice))
        if isinstance(voice, tuple | os.PathLike):
            raise Unsupported(f"{self.name} cannot clone a recording: its voice must be a name")
        check_text("voice", voice, self.limits.input_characters)
        return str(voice)


def _each(sources: Sources) -> list[str | None]:
    return list(sources.values()) if isinstance(sources, Mapping) else [sources]


def _has_folder(sources: Sources) -> bool:
    return any(source and os.path.exists(source) for source in _each(sources))


def _switch(name: str, argument: bool | None, variable: str | None) -> bool:
    """The argument if it was given, and otherwise whether its environment variable is 1."""
    if argument is None:
        return variable == "1"
    check_flag(name, argument)
    return argument


def check_options(kind: type[Model], options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A caller's options for this model, each checked against its declaration."""
    if not isinstance(options, Mapping | None):
        raise InvalidInput(f"options must be a mapping, not {type(options).__name__}")
    declared = kind.options_type.declared()
    if unknown := [name for name in options or () if name not in declared]:
        known = f"its options are {', '.join(declared)}" if declared else "it has none"
        raise Unsupported(f"{name_of(kind)} has no option {unknown[0]!r}: {known}")
    given = {name: value for name, value in (options or {}).items() if value is not None}
    return {name: check_setting(name, value, declared[name], OPTION_CHARACTERS) for name, value in given.items()}


def check_sources(weights: Source | Mapping[str, Source] | None) -> Sources:
    """A caller's `weights` as strings. Generated ones bring a warning."""

    def one(source: object) -> str:
        if not isinstance(source, str | os.PathLike) or not source:
            raise InvalidInput(f"weights must be a hub id, a folder, 'random' or 'tiny', not {source!r}")
        if source in GENERATED:
            warnings.warn(f"weights={source!r} are untrained: THE OUTPUT IS NOISE", NoiseWarning, stacklevel=5)
        return os.path.expanduser(source) if isinstance(source, str) else os.path.abspath(os.path.expanduser(source))

    if isinstance(weights, Mapping):
        return {part: one(source) for part, source in weights.items()}
    return None if weights is None else one(weights)
