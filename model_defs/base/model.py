"""The `Model` base class, and what a model is built from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np
import torch

from antiphon.model_defs.base.frame_session import FRAME_SECONDS
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.settings import Options, Settings
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import StageRate, Workload
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.events import Samples
from antiphon.scheduler.inputs import Note, PictureFormat
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.pages import PagePool, Prefix
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan
from antiphon.scheduler.tasks import Work

Sources = str | Mapping[str, str] | None  # of weights: one checkpoint, one for each part, or the default


def named_parts(weights: Sources, *names: str) -> dict[str, str]:
    """The source of each part that was given. A lone source is the first part's."""
    parts = {names[0]: weights} if isinstance(weights, str) else dict(weights or {})
    if unknown := parts.keys() - set(names):
        raise Unsupported(f"this model has no part named {min(unknown)!r}: its parts are {', '.join(names)}")
    return parts


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Enters inference mode and selects the device. Both belong to the thread, so each model thread needs it."""
    with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


class Precision(StrEnum):
    """The number format of a model's weights and arithmetic."""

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
    """Everything that a model is built from: its weights' source, its precision, the limits, and the session memory."""

    weights: Sources
    precision: Precision
    limits: Limits
    memory: Memory
    options: Mapping[str, Any] = field(default_factory=dict)  # checked, for the model's `options_type`

    @property
    def device(self) -> torch.device:
        return self.memory.device

    @property
    def heavy_batch(self) -> int:
        """The largest batch for a stage bound by arithmetic. On a CPU, a batch only keeps its first row waiting."""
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


class Model(ABC):
    """A speech model: its batched stages, and the coroutine that runs each session. See docs/adding-a-model.md."""

    kind: ClassVar[Kind]
    settings_type: ClassVar[type[Settings]] = Settings  # declares the settings that its sessions take
    options_type: ClassVar[type[Options]] = Options  # declares the options that a runtime takes for it
    input_rate: ClassVar[int] = 16_000
    output_rate: int
    live_per_core: ClassVar[float] = 2  # sets the default of `Limits.live_sessions` on a CPU, unless it is measured
    sessions: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 32}  # default slots; on CUDA, if `Limits.pages` is set
    short_seconds: ClassVar[float] = 30  # otherwise a GPU gets a slot for each call of this length that fits
    unit_seconds: ClassVar[float] = FRAME_SECONDS  # of audio that it takes in at a time
    clones: ClassVar[bool] = False  # its `voice` may be a recording to imitate
    writes: ClassVar[bool] = True  # an answer comes with its text
    transcribes: bool = False  # it sends `Heard`
    judges_turns: bool = False  # a model of turn-taking helps to end the caller's turns
    sees: ClassVar[bool] = False  # it can be shown pictures, unless its weights or options leave vision out
    picture_format: PictureFormat | None = None  # if it can, as it was loaded
    revises: ClassVar[bool] = False  # its settings can change in mid-call
    notes: ClassVar[frozenset[type[Note]]] = frozenset()  # the kinds of note that it acts on
    talk_settings: ClassVar[Mapping[str, Any]] = {}  # defaults of `antiphon talk`, for spoken input

    @abstractmethod
    def __init__(self, setup: Setup) -> None:
        """Loads the weights onto `setup.device`, and takes all per-session state from `setup.memory`."""

    @property
    @abstractmethod
    def stages(self) -> list[Stage]:
        """Every stage that a session may call."""

    @abstractmethod
    def plan(self, settings: Any) -> SessionPlan:
        """Prepares one session from checked settings, on the caller's thread. It may load a voice, or refuse."""

    def session_plan(
        self,
        settings: Settings,
        converse: Callable[[SessionCore], Work],
        pages: Mapping[PagePool, int] | None = None,
        kept: Mapping[PagePool, tuple[Hashable, int]] | None = None,
    ) -> SessionPlan:
        """The result of `plan`: a session that runs the coroutine `converse`, and reserves `pages`.

        `kept` has the key and the length of each prompt that stays at the start of the session's pages for life.
        """
        seed, live = settings.seed, settings.live
        prefixes = {pool: Prefix(key, tokens, live) for pool, (key, tokens) in (kept or {}).items()}
        seconds, pictures = settings.max_seconds, self.picture_format
        return SessionPlan(converse, self.kind, self.input_rate, pages or {}, seed, live, seconds, prefixes, pictures)

    def workload(self) -> Workload:
        """A typical call, for `antiphon plan`. By default, each graphed stage of a frame runs once in it."""
        recurring = (stage for stage in self.stages if stage.graphed and not (stage.prefill or stage.background))
        return Workload({stage: StageRate(1 / FRAME_SECONDS) for stage in recurring})

    @property
    def dictation(self) -> Callable[[str, bool], SessionPlan] | None:
        """For a model with a speech recogniser: plans a session that only transcribes, from (language, live)."""
        return None

    def revise(self, settings: Any) -> Note:
        """For a model that `revises`: a note that gives an open session these settings."""
        raise NotImplementedError

    @property
    def voice_names(self) -> list[str]:
        """The voices that it has at hand, with no download."""
        return []

    def names_voice(self, voice: str) -> bool:
        """For a model that clones: whether this is a voice that it loads itself, and not an audio file."""
        return False

    @classmethod
    def takes(cls, setting: str) -> bool:
        return setting in cls.settings_type.declared()

    @classmethod
    def generated_like(cls, weights: Sources, source: str) -> Sources:
        """Weights from the generated `source`, with whichever optional parts `weights` names."""
        return source

    @classmethod
    def speech_model(cls, weights: Sources) -> tuple[type["Model"], Sources]:
        """The model and weights that `antiphon say` loads for this one: its voice alone, if that is a model too."""
        return cls, weights
