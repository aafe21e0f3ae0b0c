"""A frame model whose one stage does nothing, so that a benchmark of it times only what is around a model."""

from torch import Tensor

from antiphon.model_defs.base.frame_session import FrameSession
from antiphon.model_defs.base.model import Model, Setup
from antiphon.model_defs.base.settings import Settings
from antiphon.model_defs.base.stage import Stage
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

RATE = 24_000


class _Nothing(Stage):
    name = "empty"

    def forward(self, slots: Tensor) -> Tensor:
        return slots


class _Echo(FrameSession):
    def __init__(self, s: SessionCore, stage: Stage) -> None:
        super().__init__(s, RATE)
        self._stage = stage

    async def answer(self, samples: Samples) -> tuple[Samples, str]:
        await self._s.call(self._stage)
        return samples, ""


class Empty(Model):
    kind = Kind.FRAME
    input_rate = output_rate = RATE

    def __init__(self, setup: Setup) -> None:
        self._stage = _Nothing()

    @property
    def stages(self) -> list[Stage]:
        return [self._stage]

    def plan(self, settings: Settings) -> SessionPlan:
        return self.session_plan(settings, lambda s: _Echo(s, self._stage).run())
