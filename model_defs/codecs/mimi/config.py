"""Mimi's fixed figures, and the sizes that its file shows."""

from dataclasses import dataclass
from itertools import count
from typing import Self

from antiphon.model_defs.loading.checkpoint import reading
from antiphon.model_defs.loading.weights import Loaders

FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
RATE = 24_000
FRAME_SAMPLES = 1920
FRAME_STEPS = 2  # the transformers run at 25 Hz
CODEBOOKS = 8
STRIDES = (4, 5, 6, 8)  # in the encoder's order
HEAD_DIM = 64
ROPE_BASE = 10_000


@dataclass(frozen=True)
class Config:
    filters: int = 64  # channels at the audio's rate. Each stride doubles them
    width: int = 512
    heads: int = 8
    layers: int = 8
    hidden: int = 2048
    window: int = 250  # steps
    size: int = 2048  # entries in a codebook
    code_width: int = 256

    @classmethod
    def of(cls, source: str, loaders: Loaders) -> Self:
        """Reads the sizes from a file's tensors. None shows the window or a head's size, so those are the release's."""
        layer = "encoder_transformer.transformer.layers.{}.linear1.weight".format
        with reading(f"Mimi in {source}"):
            hidden, width = loaders[layer(0)]().shape
            size, code_width = loaders["quantizer.rvq_first.vq.layers.0._codebook.embedding_sum"]().shape
            return cls(
                filters=len(loaders["encoder.model.0.conv.conv.weight"]()),
                width=width,
                heads=max(width // HEAD_DIM, 1),
                layers=next(index for index in count() if layer(index) not in loaders),
                hidden=hidden,
                size=size,
                code_width=code_width,
            )


TINY = Config(filters=2, width=16, heads=2, layers=1, hidden=32, window=10, code_width=8)
