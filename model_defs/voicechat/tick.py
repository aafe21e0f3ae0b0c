"""One frame for every row, as one graph: perception, thinker, talker, codec."""

from typing import Any

import numpy as np
from torch import Tensor

from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.voicechat.codec import Codec
from antiphon.model_defs.voicechat.perception import FRAME_SAMPLES, Perception
from antiphon.model_defs.voicechat.talker import Talker
from antiphon.model_defs.voicechat.thinker import Thinker


class Tick(Stage):
    """The stage of one frame."""

    name = "tick"
    graphed = True
    max_batch = 128

    def __init__(self, perception: Perception, thinker: Thinker, talker: Talker, codec: Codec) -> None:
        self.perception, self.thinker, self.talker, self.codec = perception, thinker, talker, codec

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(FRAME_SAMPLES, np.float32), np.zeros(2, np.int64), 20, 9)]

    def forward(
        self, slots: Tensor, samples: Tensor, last: Tensor, position: Tensor, frame: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the frame's samples, and its text and function tokens. The talker gets only the text."""
        tokens = self.thinker(slots, self.perception(slots, samples), last, position)
        return self.codec(slots, self.talker(slots, tokens[:, 0], frame)), tokens
