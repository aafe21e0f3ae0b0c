"""A whole model outside antiphon: it answers the caller's audio with an echo that dies away."""

from typing import Annotated

import numpy as np
import torch

from antiphon.modeling import FrameSession, Kind, Model, Range, Settings, Stage

RATE = 16_000
FRAME_SAMPLES = 1280  # 80 ms


class EchoSettings(Settings):
    decay: Annotated[float, Range(0, 0.9)] = 0.5  # the loudness of each repeat


class Delay(Stage):
    """Adds each session's last output to its new frame, for a whole batch of sessions at once."""

    name = "delay"
    graphed = True

    def __init__(self, memory):
        self.last = memory.slot_state(FRAME_SAMPLES)  # [slots, samples], zeroed for each new session

    def examples(self):
        return [(np.zeros(FRAME_SAMPLES, np.float32), 0.5)]

    def forward(self, slots, samples, decay):
        output = torch.lerp(samples, self.last[slots], decay[:, None])
        self.last[slots] = output
        return output


class EchoSession(FrameSession):
    def __init__(self, session, delay, decay):
        super().__init__(session, RATE)
        self.session, self.delay, self.decay = session, delay, decay

    async def answer(self, samples):
        return await self.session.call(self.delay, samples, self.decay), ""  # audio, and no text


class Echo(Model):
    kind = Kind.FRAME
    settings_type = EchoSettings
    input_rate = output_rate = RATE

    def __init__(self, setup):
        self.delay = Delay(setup.memory)

    @property
    def stages(self):
        return [self.delay]

    def plan(self, settings):
        return self.session_plan(settings, lambda session: EchoSession(session, self.delay, settings.decay).run())
