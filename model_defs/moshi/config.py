"""The sizes of the two transformers. A checkpoint has no config, so they are read from its tensors."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Self

from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.llama import LlamaConfig

CODEBOOKS = 8  # for each side
CODES = 2048  # in a codebook. The next is its start token
STREAMS = 1 + 2 * CODEBOOKS  # text, the model's codes, and the user's
_EPS = 1e-8


@dataclass(frozen=True)
class Config:
    temporal: LlamaConfig  # its positions are the window, and its last token is the start of the text
    depth: LlamaConfig
    stored_steps: int = CODEBOOKS  # PersonaPlex has 8 more, which predict the user and are never needed

    @classmethod
    def of(cls, weights: Weights) -> Self:
        def measured(c: LlamaConfig, name: str, mlp: str) -> LlamaConfig:
            width, mlp_width = weights.shape(f"{name}.layers.0.{mlp}.linear_out.weight")
            layers = next(n for n in count() if not weights.has(f"{name}.layers.{n}.norm1.alpha"))
            heads = width // c.head_dim
            return replace(c, width=width, mlp_width=mlp_width, layers=max(1, layers), heads=heads, kv_heads=heads)

        temporal = measured(RELEASED.temporal, "transformer", "gating")
        return cls(
            replace(temporal, vocabulary=weights.shape("text_emb.weight")[0]),
            measured(RELEASED.depth, "depformer", "gating.0"),
            2 * CODEBOOKS if weights.has(f"linears.{CODEBOOKS}.weight") else CODEBOOKS,
        )


RELEASED = Config(
    LlamaConfig(32_001, 4096, 11_264, layers=32, heads=32, kv_heads=32, head_dim=128, positions=3000, eps=_EPS),
    LlamaConfig(CODES, 1024, 2816, layers=6, heads=16, kv_heads=16, head_dim=64, positions=CODEBOOKS, eps=_EPS),
)
TINY = Config(
    LlamaConfig(261, 64, 96, layers=2, heads=4, kv_heads=4, head_dim=16, positions=256, eps=_EPS),
    LlamaConfig(CODES, 32, 48, layers=1, heads=2, kv_heads=2, head_dim=16, positions=CODEBOOKS, eps=_EPS),
)
