"""What the flow remembers of an utterance, and which frames it keeps once that is full."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from antiphon.kernels import ConvWeight, stream_conv
from antiphon.kernels.chunk_attention import Chunk
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.codecs.token2wav.config import FRAMES_PER_CODE, MELS, FlowConfig

SPARE_FRAMES = 100  # attention keeps this many more than the voice has


class Caches(NamedTuple):
    """The flow's caches. Each has a leading axis of slots. In the DiT's, the next axis is the guidance branch."""

    frames: Tensor  # so far, the voice's included
    prompt_frames: Tensor
    speaker: Tensor
    code_edge: Tensor  # the last inputs of a causal convolution
    frame_edge: Tensor
    code_attention: Tensor
    frame_attention: Tensor
    dit_edges: Tensor
    dit_attention: Tensor

    @classmethod
    def allocate(cls, c: FlowConfig, zeros: Callable[..., Tensor], precision: Precision) -> Self:
        """Makes the caches through `zeros(*shape, dtype=...)`, which adds the axis of slots."""
        cells, width, dtype = c.prompt_codes * FRAMES_PER_CODE + SPARE_FRAMES, c.encoder_width, precision.codec_dtype
        # The largest by far, so it is halved even beside int8's float32 products. Its keys are normed, so they fit.
        dit_dtype = torch.float32 if precision is Precision.FLOAT32 else torch.float16
        return cls(
            frames=zeros(dtype=torch.int64),
            prompt_frames=zeros(dtype=torch.int64),
            speaker=zeros(MELS, dtype=dtype),
            code_edge=zeros(2, width, dtype=dtype),
            frame_edge=zeros(2 * FRAMES_PER_CODE, width, dtype=dtype),
            code_attention=zeros(c.code_blocks, cells // FRAMES_PER_CODE, 2 * width, dtype=dtype),
            frame_attention=zeros(c.frame_blocks, cells, 2 * width, dtype=dtype),
            dit_edges=zeros(2, c.steps, c.blocks, 2, 2, c.width, dtype=dtype),
            dit_attention=zeros(2, c.steps, c.blocks, 2, c.heads, cells, c.head_dim, dtype=dit_dtype),
        )


class Progress(NamedTuple):
    """Where each row stands, in frames. All are int64 [B]."""

    slots: Tensor
    before: Tensor
    prompt: Tensor
    counts: Tensor  # in this chunk: at least 1, and at most `prompt`

    @property
    def cached(self) -> Tensor:
        return torch.minimum(self.before, self.prompt + SPARE_FRAMES)

    def encoder_survivors(self, stride: int, cells: int) -> Tensor:
        """The encoder's next cache, [B, cells], indexing this one and then the chunk. An entry spans `stride` frames.

        The model's authors store entries oldest first, `stride` times over, and keep the first `prompt` and the last
        SPARE_FRAMES of that. So the frame blocks keep the voice and the newest frames, while the code blocks stop at
        the voice and the first 50 codes, unless the voice is under 2 s.
        """
        prompt, cached, counts = self.prompt[:, None], self.cached[:, None], self.counts[:, None]
        cell = torch.arange(cells, device=prompt.device)
        dropped = (cached + counts - prompt - SPARE_FRAMES).clamp_min(0)
        old = cached // stride
        entry = (cell + (cell >= prompt) * dropped) % ((cached + counts) // stride)
        return torch.where(entry < old, entry, entry - old + cells)

    def dit_chunk(self, frames: int, cells: int) -> Chunk:
        """The chunk's place in the DiT's cache, with two rows for each of these: the guidance branches.

        The model's authors store the newest chunk first, and keep the first `prompt` and the last SPARE_FRAMES.
        Read backwards, that is a fixed head and then a ring, which each chunk enters last frame first.
        """
        device = self.slots.device
        order = (self.before + self.counts - 1)[:, None] - torch.arange(frames, device=device)
        ring = SPARE_FRAMES + (order - SPARE_FRAMES) % self.prompt.clamp_min(1)[:, None]
        targets = torch.where(order < SPARE_FRAMES, order, ring)
        lanes = (2 * self.slots[:, None] + torch.arange(2, device=device)).flatten()
        return Chunk(lanes, twice(self.counts), twice(self.cached), twice(targets), cells)


class Edge:
    """Causal convolutions, to float32, over rows that end at different steps. Each is at least `reach` steps long."""

    def __init__(self, slots: Tensor, counts: Tensor, reach: int) -> None:
        self._slots = slots
        self._rows = torch.arange(len(slots), device=slots.device)[:, None]
        self._last = (counts[:, None] + torch.arange(-reach, 0, device=slots.device)).clamp_min(0)

    def convolve(self, x: Tensor, conv: ConvWeight, state: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(state.dtype)
        y = stream_conv(x, conv, state, self._slots, residual=residual, dtype=torch.float32)
        state[self._slots] = x[self._rows, self._last]  # in place of the padding that `stream_conv` has saved
        return y


def twice(x: Tensor, dim: int = 0) -> Tensor:
    """Repeats each entry along `dim` once."""
    return torch.stack((x, x), dim + 1).flatten(dim, dim + 1)
