"""Latents to codes and back. Two branches code the same latent: one with the first codebook, one with the rest."""

import torch
from torch import Tensor

from antiphon.kernels.codebook import codebook_sum, nearest_codes, pack_codebooks
from antiphon.model_defs.codecs.mimi.config import CODEBOOKS, Config
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.loading.weights import Weights

# The file has 32 codebooks, and a flag from training beside each.
UNUSED = ("*._codebook._initialized", *(f"quantizer.rvq_rest.vq.layers.{n}._codebook.*" for n in ("[7-9]", "??")))

_BRANCHES = {"rvq_first": 1, "rvq_rest": CODEBOOKS - 1}
_LEAST_USAGE = 1e-5


class Quantiser:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._books = []
        inputs, tables = [], []
        for name, count in _BRANCHES.items():
            branch = weights / "quantizer" / name
            vectors = torch.stack([_vectors(branch / f"vq.layers.{n}._codebook", config) for n in range(count)])
            self._books.append(pack_codebooks(vectors))
            inputs.append(branch.get("input_proj.weight", config.code_width, config.width, 1)[..., 0])
            tables.append(vectors @ branch.get("output_proj.weight", config.width, config.code_width, 1)[..., 0].T)
        self._project = weights.linear(torch.cat(inputs))
        self._tables = torch.cat(tables)  # [8, size, width]: already projected, so that decoding is only a sum

    def encode(self, latents: Tensor) -> Tensor:
        """Quantises latents [N, width] to codes [N, 8]."""
        parts = self._project(latents).chunk(len(self._books), 1)
        return torch.cat([nearest_codes(part, books) for part, books in zip(parts, self._books, strict=True)], 1)

    def decode(self, codes: Tensor) -> Tensor:
        return codebook_sum(codes, self._tables)


def _vectors(weights: Weights, config: Config) -> Tensor:
    sums = weights.get("embedding_sum", config.size, config.code_width)
    if weights.source in GENERATED:  # noise is no count: half of it would be at the floor
        return sums
    return sums / weights.get("cluster_usage", config.size).clamp_min(_LEAST_USAGE)[:, None]
