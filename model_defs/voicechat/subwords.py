"""The talker's embedding of a text token, made from its characters by a T5Gemma encoder.

It depends on the id alone, but is computed each tick: a table of all tokens would cost 37 TFLOP at load.
"""

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from antiphon.kernels.linear import Linear
from antiphon.kernels.sandwich_norm import sandwich_norm
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.rotary import Rotary, frequencies
from antiphon.model_defs.voicechat.config import TalkerConfig
from antiphon.model_defs.voicechat.gemma import EPS, LOCAL_THETA, SCORE_SCALE, Layer, gain

_SOFT_CAP = 50.0
_UNSEEN = -1e4  # added to a capped score. Finite, for a token that has no characters


class Subwords:
    def __init__(self, c: TalkerConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        g, device, special = c.speller, weights.device, "bos_eos_emb.special_flags"
        size = weights.shape(special)[0] if weights.has(special) else c.vocabulary
        spellings, self._blank = _spell(tokenizer, size)
        self._spellings = spellings.to(device)
        characters = weights.exact("embed_tokens.weight", self._blank + 1, g.width) * g.width**0.5
        self._characters = characters.to(weights.precision.dtype)

        encoder, norms = weights / "backbone.encoder", ("pre_self_attn_layernorm", "post_self_attn_layernorm")
        self._layers = [Layer(g, encoder / "layers" / index, norms) for index in range(g.layers)]
        self._norm, self._head = gain(encoder, "norm", g.width), (g.heads, g.head_dim)
        places = torch.arange(spellings.shape[1], device=device)
        self._rotation = Rotary(frequencies(LOCAL_THETA, g.head_dim), device)(places)
        self._project = Linear(weights.exact("proj_embedding.weight", g.width, g.width))

        # The release's flags do not follow from its tokenizer: they mark the pad token as the end of a turn.
        continues = weights.buffer("subword_flag_emb.is_continuation", torch.arange(size + 1) % 2)[:size]
        self._kinds = continues * 3 + weights.buffer(special, torch.arange(size) % 3)
        by_continuation = weights.exact("subword_flag_emb.cont_emb.weight", 2, g.width)
        by_role = weights.exact("bos_eos_emb.special_emb.weight", 3, g.width)
        self._flags = (by_continuation[:, None] + by_role).flatten(0, 1)

    def flags(self, tokens: Tensor) -> Tensor:
        """The part of the embedding that is not from the characters."""
        return self._flags[self._kinds[tokens]]

    def __call__(self, tokens: Tensor) -> Tensor:
        """Embeds tokens [B] as float32 [B, width]."""
        spellings = self._spellings[tokens]
        present = spellings != self._blank
        mask = (~present * _UNSEEN)[:, None, None]
        cos, sin = self._rotation

        def attend(qkv: Tensor) -> Tensor:
            parts = qkv.float().view(*spellings.shape, 3, *self._head).permute(2, 0, 3, 1, 4)
            q, k = torch.addcmul(parts[:2] * cos, parts[:2].roll(self._head[1] // 2, -1), sin)
            scores = (q @ k.mT).mul_(SCORE_SCALE / _SOFT_CAP).tanh_()
            mixed = mask.add(scores, alpha=_SOFT_CAP).softmax(-1) @ parts[2]
            return mixed.transpose(1, 2).reshape(len(qkv), -1).to(qkv.dtype)

        x, branch = self._characters.index_select(0, spellings.flatten()), None
        for layer in self._layers:
            x, branch = layer(x, branch, attend)
        x = sandwich_norm(x, self._norm, EPS, branch)[0].float().view(*spellings.shape, -1)
        shares = present / present.sum(1, keepdim=True).clamp_min(1)
        return self._project((shares[:, None] @ x)[:, 0]) + self.flags(tokens)


def _spell(tokenizer: Tokenizer, size: int) -> tuple[Tensor, int]:
    """Each token's characters, int32 [size, longest], and the blank that pads them, which is the alphabet's size."""
    tokens = sorted((index, token) for token, index in tokenizer.get_vocab().items())
    alphabet = {token: place for place, token in enumerate(token for _, token in tokens if len(token) == 1)}
    spelt = {index: [alphabet[c] for c in token if c in alphabet] for index, token in tokens if index < size}
    table = np.full((size, max(map(len, spelt.values()))), len(alphabet), np.int32)
    for index, characters in spelt.items():
        table[index, : len(characters)] = characters
    return torch.from_numpy(table), len(alphabet)
