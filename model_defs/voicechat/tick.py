"""One frame for every row, as one graph: perception, transcript, thinker, talker, codec."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.voicechat.codec import Codec
from antiphon.model_defs.voicechat.perception import FRAME_SAMPLES, Perception
from antiphon.model_defs.voicechat.talker import Talker
from antiphon.model_defs.voicechat.thinker import FREE, Thinker
from antiphon.model_defs.voicechat.transcript import TranscriptHead


class Tick(Stage):
    """The stage of one frame."""

    name = "tick"
    graphed = True
    max_batch = 128

    def __init__(
        self, perception: Perception, transcript: TranscriptHead | None, thinker: Thinker, talker: Talker, codec: Codec
    ) -> None:
        self.perception, self.transcript = perception, transcript
        self.thinker, self.talker, self.codec = thinker, talker, codec

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(FRAME_SAMPLES, np.float32), np.zeros(2, np.int64), FREE, 20, 9)]

    def forward(
        self, slots: Tensor, samples: Tensor, last: Tensor, forced: Tensor, position: Tensor, frame: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the frame's samples, and its tokens: text, function, and then those of the caller's transcript.

        `forced` replaces the text token, unless it is FREE. The talker gets only that token.
        """
        heard, encoded = self.perception(slots, samples)
        tokens = self.thinker(slots, heard, last, position)
        tokens[:, 0] = torch.where(forced == FREE, tokens[:, 0], forced)
        speech = self.codec(slots, self.talker(slots, tokens[:, 0], frame))
        return speech, torch.cat([tokens, self.transcript(slots, encoded, frame)], 1) if self.transcript else tokens
