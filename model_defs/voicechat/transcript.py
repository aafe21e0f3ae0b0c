"""The transcript head: a greedy RNN-T decoder on the conformer's output, which writes down the caller's words."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat.config import TranscriptConfig

FRAME_TOKENS = 10  # at most, as in NVIDIA's decoder


class TranscriptHead:
    """Decodes one frame for every row. Each takes all FRAME_TOKENS steps, so a graph can hold it. Always float32."""

    def __init__(self, c: TranscriptConfig, encoder_width: int, weights: Weights, memory: Memory) -> None:
        def affine(name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
            return joint.exact(f"{name}.weight", outputs, inputs), joint.exact(f"{name}.bias", outputs)

        predictor, joint = weights / "rnnt_decoder.prediction", weights / "rnnt_joint"
        self.pieces, self.blank, self._width = c.pieces, len(c.pieces), c.width
        self._embedding = predictor.exact("embed.weight", self.blank + 1, c.width)
        lstm, gates = predictor / "dec_rnn.lstm", 4 * c.width
        self._layers = [
            [lstm.exact(f"weight_{side}_l{layer}", gates, c.width) for side in ("ih", "hh")]
            + [lstm.exact(f"bias_{side}_l{layer}", gates) for side in ("ih", "hh")]
            for layer in range(c.layers)
        ]
        self._of_frame = affine("enc", c.joint_width, encoder_width)
        self._of_state = affine("pred", c.joint_width, c.width)
        # The index of the last layer depends on whether it was trained with dropout.
        self._out = affine(f"joint_net.{1 if joint.has('joint_net.1.bias') else 2}", self.blank + 1, c.joint_width)
        # A state is each layer's hidden and cell. The first comes from an input of zeros, and slots start as zeros.
        zeros = self._embedding.new_zeros(1, 2 * c.layers * c.width)
        self._first = self._predict(zeros[:, : c.width], zeros)
        self._states = memory.slot_state(zeros.shape[1])

    def __call__(self, slots: Tensor, encoded: Tensor, frame: Tensor) -> Tensor:
        """The frame's tokens, int64 [B, FRAME_TOKENS], with blanks after the last. `frame` counts them from 0."""
        state = torch.where(frame[:, None] == 0, self._first, self._states[slots])
        heard, tokens = F.linear(encoded.float(), *self._of_frame), []
        for _ in range(FRAME_TOKENS):  # a blank leaves the state as it is, so only blanks follow it
            tokens.append(token := self.logits(heard, state).argmax(1))
            state = torch.where(token[:, None] == self.blank, state, self._predict(self._embedding[token], state))
        self._states[slots] = state
        return torch.stack(tokens, 1)

    def logits(self, heard: Tensor, state: Tensor) -> Tensor:
        top = state[:, -2 * self._width : -self._width]
        return F.linear(F.linear(top, *self._of_state).add_(heard).relu_(), *self._out)

    def _predict(self, x: Tensor, state: Tensor) -> Tensor:
        before, after = state.split(self._width, 1), list[Tensor]()
        for index, weights in enumerate(self._layers):
            x, cell = torch.lstm_cell(x, before[2 * index : 2 * index + 2], *weights)
            after += x, cell
        return torch.cat(after, 1)
