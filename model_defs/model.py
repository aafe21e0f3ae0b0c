"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

import torch

from antiphon.model_defs.memory import Memory
from antiphon.model_defs.sampler import Sampling
from antiphon.model_defs.stage import Stage
from antiphon.scheduler.events import Samples
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.pages import PagePool
from antiphon.scheduler.session import Kind, Plan, Session
from antiphon.scheduler.tasks import Work


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"  # the matrices of autoregressive stages, on x86; everything else stays float32

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self is Precision.BFLOAT16 else torch.float32


@dataclass(frozen=True)
class Setup:
    """Everything that a model is built from."""

    weights: str | Mapping[str, str] | None
    precision: Precision
    limits: Limits
    memory: Memory

    @property
    def device(self) -> torch.device:
        return self.memory.device

    @property
    def heavy_batch(self) -> int:
        """For stages bound by arithmetic: on a CPU, a batch of them only keeps its most urgent row waiting."""
        return 1 if self.device.type == "cpu" else 32


@dataclass(frozen=True, eq=False)
class Clip:
    """A recording of a voice to imitate. Mono."""

    samples: Samples
    rate: int


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Runtime.open`, checked for type and range. None leaves the choice to the model."""

    seed: int = 0
    live: bool = False
    max_seconds: float | None = None
    text: str | None = None  # the runtime sends it; a model only makes room
    audio: bool = True
    instructions: str | None = None
    voice: str | Clip | None = None  # a Clip if, and only if, the model clones
    listen_first: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def voice_name(self) -> str | None:
        assert not isinstance(self.voice, Clip)
        return self.voice

    def sampling(self, defaults: Sampling) -> Sampling:
        return defaults._replace(**{name: v for name in Sampling._fields if (v := getattr(self, name)) is not None})


class Model(ABC):
    kind: ClassVar[Kind]
    settings: ClassVar[frozenset[str]]  # the options it takes, beyond seed, live, max_seconds and text
    live_per_core: ClassVar[float]  # sets the default of `Limits.live_sessions` on a CPU
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 32}  # the default of `Limits.sessions`
    clones: ClassVar[bool] = False  # its `voice` is a recording to imitate, and not a name
    input_rate: ClassVar[int] = 16_000
    output_rate: int

    @abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @property
    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def plan(self, options: Options) -> Plan:
        """Prepares one session, on the caller's thread. It may load a voice, and may refuse."""

    def _plan(self, options: Options, converse: Callable[[Session], Work], pages: Mapping[PagePool, int]) -> Plan:
        return Plan(converse, self.kind, self.input_rate, pages, options.seed, options.live, options.max_seconds)
