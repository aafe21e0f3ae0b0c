"""From the backbone's state to a frame's codes. Always float32: less would pick neighbouring codes.

Each pass draws, from a mixture of Gaussians, the part of the frame's latent that is not coded yet, and codes it with
the next few codebooks. The passes after it see the sum of all codes so far.
"""

from itertools import pairwise

import torch
from torch import Tensor

from antiphon.kernels import normal, sample
from antiphon.kernels.codebook import codebook_sum, nearest_codes, pack_codebooks
from antiphon.kernels.linear import Linear
from antiphon.kernels.sandwich_norm import sandwich_norm
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.sampler import Sampling, stream_keys
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat.config import TalkerConfig
from antiphon.model_defs.voicechat.gemma import EPS, FeedForward, gain

_ITERATIONS = 8


def schedule(codebooks: int, exponent: float) -> list[tuple[int, int]]:
    """The codebooks of each pass, as (first, end). An iteration that would fix none is no pass."""
    done = torch.arange(_ITERATIONS + 1) / _ITERATIONS
    left = ((1 - done**exponent) ** (1 / exponent) * codebooks).ceil().long()
    return list(pairwise(sorted(set((codebooks - left).tolist()))))


class Mixture:
    def __init__(self, c: TalkerConfig, weights: Weights, memory: Memory, vectors: Tensor, embed: Linear) -> None:
        """`vectors` is [codebooks, size, latent], and `embed` takes a sum of them to the backbone's width."""
        m, width, stack = c.mixture, c.backbone.width, weights / "mlp_stack"
        self._blocks = [
            FeedForward(stack / index, width, m.mlp_width, ("pre_norm", "post_norm"), float32=True)
            for index in range(m.layers)
        ]
        self._norm = gain(stack, str(m.layers), width)
        outputs = {"logits": m.components, "else": c.latent, "logs": 1}
        self._head = Linear(torch.cat([weights.exact(f"proj_{n}.weight", size, width) for n, size in outputs.items()]))
        self._sizes = list(outputs.values())
        self._down = weights.exact("proj_mus.weight", m.components * m.rank, width).view(-1, m.rank, width)
        self._up = weights.exact("low_mat", m.components, c.latent, m.rank)

        self._passes = [pack_codebooks(vectors[first:end]) for first, end in schedule(c.codebooks, m.exponent)]
        self._settings = torch.tensor([Sampling(temperature=1.0, top_p=m.top_p)], device=weights.device)
        self._noise_index = torch.arange(len(self._passes) * c.latent, device=weights.device)
        self._c, self._embed, self._memory = c, embed, memory

    def __call__(self, hidden: Tensor, slots: Tensor, frame: Tensor) -> Tensor:
        """Draws a frame's codes, int64 [B, codebooks], from float32 [B, branches, width]."""
        passes, shared_settings = len(self._passes), torch.zeros_like(slots)
        keys = stream_keys(self._memory, slots, "talker component")
        noise = normal(stream_keys(self._memory, slots, "talker latent"), frame, self._noise_index)
        noise = noise.mul_(self._c.mixture.noise_scale).view(len(slots), passes, -1)
        counters = frame * passes + self._noise_index[:passes, None]

        codes: list[Tensor] = []
        for index, books in enumerate(self._passes):
            x = self._guided(hidden)
            logits, rest, log_std = self._head(x).split_with_sizes(self._sizes, 1)
            component = sample(logits, shared_settings, self._settings, keys, counters[index])
            mean = self._up.index_select(0, component) @ (self._down.index_select(0, component) @ x[..., None])
            std = log_std.clamp_min(self._c.mixture.min_log_std).exp_()
            codes.append(nearest_codes(torch.addcmul(rest, mean[..., 0] + noise[:, index], std), books))
            if index + 1 < passes:
                hidden = hidden + self._embed(codebook_sum(codes[-1], books.vectors))[:, None]
        return torch.cat(codes, 1)

    def _guided(self, hidden: Tensor) -> Tensor:
        x, branch = hidden.flatten(0, 1), None
        for block in self._blocks:
            x, branch = block(x, branch)
        x = sandwich_norm(x, self._norm, EPS, branch)[0].view_as(hidden)
        return x[:, 0].lerp(x[:, 1], -self._c.guidance) if self._c.guidance else x[:, 0]
