"""The thinker, which reads the sum of three channels, and writes text and tool calls."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.nemotron import Nemotron, NemotronConfig
from antiphon.scheduler.errors import Unsupported

FREE = -1  # in place of a forced token


@dataclass(frozen=True)
class ThinkerConfig:
    backbone: NemotronConfig
    vocabulary: int
    gains: tuple[float, float, float] = (1.0, 1.0, 2.0)  # of the user's audio, the text and the function channel

    @classmethod
    def from_json(cls, own: dict[str, Any], base: dict[str, Any]) -> Self:
        """Reads the sizes from `own`, the checkpoint's section, and `base`, its base language model's config."""
        if own.get("fuse_method") not in (None, "add") or not own.get("use_function_head", True):
            raise Unsupported("the checkpoint must have fuse_method 'add' and use_function_head")
        user, text, function = (own.get(f"duplex_{name}_channel_weight", 1.0) for name in ("user", "text", "function"))
        return cls(NemotronConfig.from_json(base), base["vocab_size"], (user, text, function))


_PATTERN = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
RELEASED_THINKER = ThinkerConfig(NemotronConfig(_PATTERN, 4480, 128, 80, 128, 8, 40, 8, 128, "relu2", 15_680), 131_072)
TINY_THINKER = ThinkerConfig(NemotronConfig("M-*", 64, 4, 8, 16, 2, 4, 2, 16, "relu2", 96), 279)


class Thinker:
    def __init__(self, c: ThinkerConfig, weights: Weights, setup: Setup, tokens: int, pad: int) -> None:
        shape = c.vocabulary, c.backbone.width
        self.backbone = Nemotron(c.backbone, weights / "llm", setup, "thinker", tokens)
        self._embedding = weights.get("embed_tokens.weight", *shape)
        self.heads = weights.linear(torch.cat([weights.get(f"{n}_head.weight", *shape) for n in ("lm", "function")]))
        self._gains, self._pad = c.gains, pad

    def embed_prompt(self, tokens: Tensor) -> Tensor:
        """Embeds a prompt, which takes the place of the user's audio."""
        return self._fuse(self._embedding[tokens[:, 0]], torch.full_like(tokens, self._pad).expand(-1, 2))

    def __call__(self, slots: Tensor, heard: Tensor, last: Tensor, position: Tensor) -> Tensor:
        """Steps from the `last` text and function tokens, [B, 2], to the next. Both are greedy."""
        kv = self.backbone.kv
        kv.lengths[slots] = position
        hidden = self.backbone(self._fuse(heard, last), kv.append(slots, (1,) * len(slots)))
        return self.heads(hidden).view(len(slots), 2, -1).argmax(2)

    def _fuse(self, heard: Tensor, last: Tensor) -> Tensor:
        (text, function), gains = self._embedding[last].unbind(1), self._gains
        return (heard * gains[0]).add_(text, alpha=gains[1]).add_(function, alpha=gains[2])
