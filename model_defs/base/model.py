"""What the engine asks of a model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

import numpy as np
import torch

from antiphon.model_defs.base.frame_session import FRAME_SECONDS
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.notes import TurnDetection
from antiphon.model_defs.base.sampler import Sampling
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import StageRate, Workload
from antiphon.scheduler.events import Samples
from antiphon.scheduler.inputs import Note
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.pages import PagePool, Prefix
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan
from antiphon.scheduler.tasks import Work


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """For any thread that runs a model: both settings belong to the thread."""
    with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"  # the matrices of autoregressive stages, on x86; everything else stays float32
    FP8 = "fp8"  # the large matrices, on CUDA; everything else is as with BFLOAT16

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self in (Precision.BFLOAT16, Precision.FP8) else torch.float32

    @property
    def codec_dtype(self) -> torch.dtype:
        """What a codec's decoder multiplies in. Not bfloat16, whose three fewer bits cost 19 dB."""
        return torch.float32 if self.dtype == torch.float32 else torch.float16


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

    def digest(self) -> bytes:
        return hashlib.sha256(self.samples.tobytes() + str(self.rate).encode()).digest()

    def at(self, rate: int) -> Samples:
        if rate == self.rate:
            return self.samples
        import soxr

        return np.asarray(soxr.resample(self.samples, self.rate, rate))


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Runtime.open`, checked for type and range. None leaves the choice to the model."""

    seed: int = 0
    live: bool = False
    max_seconds: float | None = None
    text: str | None = None  # the runtime sends it; a model only makes room
    audio: bool = True
    instructions: str | None = None
    voice: str | Clip | None = None
    listen_first: int = 0
    pin_prompt: bool = False
    chunk_frames: int | None = None
    tools: str | None = None  # as JSON
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    audio_temperature: float | None = None
    audio_top_k: int | None = None
    # Only the server gives these.
    read_aloud: bool = False  # the session is a speech model's, in this model's voice
    detection: TurnDetection | None = None
    report_listening: bool = False
    # Only benchmarks give this. The call takes and reads the pages of one this old, which hold nonsense.
    age_seconds: float = 0.0

    @property
    def voice_name(self) -> str | None:
        assert not isinstance(self.voice, Clip)
        return self.voice

    def sampling(self, defaults: Sampling) -> Sampling:
        return defaults._replace(**{name: v for name in Sampling._fields if (v := getattr(self, name)) is not None})


class Model(ABC):
    kind: ClassVar[Kind]
    settings: ClassVar[frozenset[str]]  # the options it takes, beyond seed, live and max_seconds
    live_per_core: ClassVar[float]  # sets the default of `Limits.live_sessions` on a CPU
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 32}  # on CUDA, only beside `Limits.pages`
    short_seconds: ClassVar[float] = 30  # otherwise a card gets a slot for each call of this length that fits
    clones: ClassVar[bool] = False  # its `voice` may be a recording to imitate
    writes: ClassVar[bool] = True  # an answer comes with its text
    revises: ClassVar[bool] = False  # its options can change in mid-call
    notes: ClassVar[frozenset[type[Note]]] = frozenset()
    input_rate: ClassVar[int] = 16_000
    output_rate: int

    @abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @property
    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def plan(self, options: Options) -> SessionPlan:
        """Prepares one session, on the caller's thread. It may load a voice, and may refuse."""

    def workload(self) -> Workload:
        """By default a frame model's, whose every stage but prefill runs once a frame."""
        return Workload(
            {stage: StageRate(1 / FRAME_SECONDS) for stage in self.stages if stage.graphed and not stage.prefill}
        )

    def revise(self, options: Options) -> Note:
        """For a model that `revises`: a note that gives an open session these options."""
        raise NotImplementedError

    @property
    def voice_names(self) -> list[str]:
        """The voices that it has at hand, with no download."""
        return []

    def names_voice(self, voice: str) -> bool:
        """For a model that clones: whether this is a voice that it loads itself, and not an audio file."""
        return False

    def _plan(
        self,
        options: Options,
        converse: Callable[[SessionCore], Work],
        pages: Mapping[PagePool, int],
        kept: Mapping[PagePool, tuple[Hashable, int]] | None = None,
    ) -> SessionPlan:
        """`kept` has the key and the length of each prompt that stays at the start of the session's pages for life."""
        live = options.live
        prefixes = {pool: Prefix(key, tokens, live) for pool, (key, tokens) in (kept or {}).items()}
        return SessionPlan(
            converse, self.kind, self.input_rate, pages, options.seed, live, options.max_seconds, prefixes
        )
