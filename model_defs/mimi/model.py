"""Mimi as a model of its own: a loopback that encodes each frame, and answers with what the codes decode to."""

import logging
from typing import Any

import numpy as np
from torch import Tensor

from antiphon.model_defs.base.frame_session import FrameSession
from antiphon.model_defs.base.model import Model, Setup
from antiphon.model_defs.base.settings import (
    Settings,
)
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, RATE, Mimi
from antiphon.model_defs.codecs.mimi.layouts import either_layout
from antiphon.model_defs.loading.checkpoint import reading
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.events import Samples
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

HUB = "kyutai/mimi"

log = logging.getLogger("antiphon")


class Tick(Stage):
    """The stage that encodes a frame, and decodes its codes."""

    name = "tick"
    graphed = True
    max_batch = 512

    def __init__(self, mimi: Mimi) -> None:
        self._mimi = mimi

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(FRAME_SAMPLES, np.float32),)]

    def forward(self, slots: Tensor, samples: Tensor) -> Tensor:
        return self._mimi.decode(slots, self._mimi.encode(slots, samples))


class Call(FrameSession):
    """A loopback session. The codec holds nothing back, so it never needs to be fed silence."""

    def __init__(self, s: SessionCore, tick: Tick) -> None:
        super().__init__(s, RATE)
        self._tick = tick

    async def answer(self, samples: Samples) -> tuple[Samples, str]:
        return await self._s.call(self._tick, samples), ""


class Loopback(Model):
    kind = Kind.FRAME
    live_per_core = 1
    writes = False
    input_rate = output_rate = RATE

    def __init__(self, setup: Setup) -> None:
        source = setup.weights or HUB
        if not isinstance(source, str):
            raise Unsupported("this model is one checkpoint, and has no parts to name: give a hub id or a folder")
        log.info("loading Mimi (%s)", source)
        with reading(source):
            self.tick = Tick(Mimi(source, setup.memory, dtype=setup.precision.codec_dtype, layout=either_layout))

    @property
    def stages(self) -> list[Stage]:
        return [self.tick]

    def plan(self, settings: Settings) -> SessionPlan:
        return self.session_plan(settings, lambda s: Call(s, self.tick).run())
