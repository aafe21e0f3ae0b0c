"""A picture to a few of the thinker's embeddings: the SigLIP tower, and the resampler."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from antiphon.kernels.linear import Linear
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.minicpm_o.config import VisionConfig
from antiphon.scheduler.inputs import MOST_PICTURE_ASPECT, PictureFormat

UNIT_PICTURES = 4  # at most
RESAMPLER_HEAD_DIM = 128
RESAMPLER_EPS = 1e-6


class Vision(Stage):
    """The vision encoder's stage. It leaves each picture's embeddings in `seen`, for the thinker.

    Every picture is padded to one number of patches, so that cameras of any shape share a batch and a graph.
    """

    name = "vision"
    graphed = True

    def __init__(self, c: VisionConfig, width: int, weights: Weights, setup: Setup) -> None:
        self.format, self.queries, self._grid = PictureFormat(c.side, c.patch), c.queries, c.grid
        self.max_batch = min(16, setup.heavy_batch)
        self.seen = setup.memory.slot_state(UNIT_PICTURES, c.queries, width, dtype=setup.precision.dtype, fill=None)
        self._patches, longest = _most_patches(self.format)
        self.tower = Tower(c, weights / "vpm")
        self.resampler = Resampler(c, width, longest, weights / "resampler")
        self._order = torch.arange(self._patches, device=setup.device)

    def examples(self) -> list[tuple[Any, ...]]:
        pixels = np.random.default_rng(0).integers(0, 256, (self.format.side, self.format.side, 3), np.uint8)
        return [self.inputs(pixels, 0)]

    def inputs(self, pixels: NDArray[np.uint8], index: int) -> tuple[Any, ...]:
        """A call's inputs, for a resized picture that is to be the unit's `index`th."""
        side = self.format.patch
        rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
        patches = np.zeros((self._patches, 3 * side * side), np.uint8)
        cut = pixels.reshape(rows, side, columns, 3 * side).swapaxes(1, 2)
        patches[: rows * columns] = cut.reshape(rows * columns, -1)
        return patches, _places(rows, columns, self._grid, self._patches), rows * columns, index

    def forward(self, slots: Tensor, patches: Tensor, places: Tensor, count: Tensor, index: Tensor) -> Tensor:
        real = (self._order < count.clamp_min(1)[:, None])[:, None, None]  # the keys that attention may see
        self.seen[slots, index] = self.resampler(self.tower(patches, places[..., 0], real), places[..., 1:], real)
        return count


class Tower:
    """SigLIP's vision transformer, whose positions are looked up for a picture of any shape."""

    def __init__(self, c: VisionConfig, weights: Weights) -> None:
        weight, bias = weights.affine("embeddings.patch_embedding", c.width, 3, c.patch, c.patch)
        self._embed = Linear(weight.permute(0, 2, 3, 1).flatten(1), bias)
        self._positions = weights.get("embeddings.position_embedding.weight", c.grid**2, c.width)
        self._layers = [_Layer(c, weights / "encoder.layers" / index) for index in range(c.layers)]
        self._norm, self._eps = weights.affine("post_layernorm", c.width), c.eps

    def __call__(self, patches: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """Encodes uint8 patches [B, N, pixels] to [B, N, width]."""
        x = self._embed((patches / 127.5 - 1).to(self._positions.dtype)) + self._positions[positions]
        for layer in self._layers:
            layer.add_to(x, real)
        return _norm(x, self._norm, self._eps)


class _Layer:
    def __init__(self, c: VisionConfig, weights: Weights) -> None:
        self._norms = [weights.affine(f"layer_norm{number}", c.width) for number in (1, 2)]
        weight, bias = zip(*(weights.affine(f"self_attn.{n}_proj", c.width, c.width) for n in "qkv"), strict=True)
        self._qkv = weights.linear(torch.cat(weight), torch.cat(bias))
        self._out = weights.linear(*weights.affine("self_attn.out_proj", c.width, c.width))
        self._up = weights.linear(*weights.affine("mlp.fc1", c.mlp_width, c.width))
        self._down = weights.linear(*weights.affine("mlp.fc2", c.width, c.mlp_width))
        self._heads, self._eps = c.heads, c.eps

    def add_to(self, x: Tensor, real: Tensor) -> None:
        qkv = self._qkv(_norm(x, self._norms[0], self._eps))
        q, k, v = qkv.unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        x += self._out(F.scaled_dot_product_attention(q, k, v, real).transpose(1, 2).flatten(2))
        x += self._down(F.gelu(self._up(_norm(x, self._norms[1], self._eps)), approximate="tanh"))


class Resampler:
    """One attention, from learned queries to a picture's patches. `longest` is the most patches on a side."""

    def __init__(self, c: VisionConfig, width: int, longest: int, weights: Weights) -> None:
        self._heads, dtype = max(1, width // RESAMPLER_HEAD_DIM), weights.precision.dtype
        self._widen = weights.linear(weights.get("kv_proj.weight", width, c.width))
        self._norm, self._last_norm = weights.affine("ln_kv", width), weights.affine("ln_post", width)
        weight = weights.exact("attn.in_proj_weight", 3 * width, width)
        bias = weights.exact("attn.in_proj_bias", 3 * width)
        query_norm = weights.exact("ln_q.weight", width), weights.exact("ln_q.bias", width)
        queries = _norm(weights.exact("query", c.queries, width), query_norm, RESAMPLER_EPS)
        self._queries = self._split(F.linear(queries, weight[:width], bias[:width]).to(dtype)[None])
        # A key is the projection of a patch plus its position's code. The code's share is worked out here, once.
        code, of_keys = _position_code(longest, width // 2).to(weights.device), weight[width : 2 * width]
        self._across, self._down = (F.linear(code, half).to(dtype) for half in of_keys.chunk(2, 1))
        self._kv = weights.linear(weight[width:].to(dtype, copy=True), bias[width:].to(dtype))
        self._out = weights.linear(*weights.affine("attn.out_proj", width, width))
        self._project = weights.linear(weights.get("proj", width, width).T.contiguous())

    def __call__(self, patches: Tensor, places: Tensor, real: Tensor) -> Tensor:
        """Turns [B, N, the tower's width] into [B, queries, width]. `places` [B, N, 2] are columns and rows."""
        keys, values = self._kv(_norm(self._widen(patches), self._norm, RESAMPLER_EPS)).chunk(2, 2)
        keys = keys + self._across[places[..., 0]] + self._down[places[..., 1]]
        queries = self._queries.expand(len(patches), -1, -1, -1)
        x = F.scaled_dot_product_attention(queries, self._split(keys), self._split(values), real)
        x = self._out(x.transpose(1, 2).flatten(2))
        return self._project(_norm(x, self._last_norm, RESAMPLER_EPS))

    def _split(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (self._heads, -1)).transpose(1, 2)


def _norm(x: Tensor, affine: tuple[Tensor, Tensor], eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], *affine, eps)


def _position_code(count: int, channels: int) -> Tensor:
    """Sines and then cosines of each position, [count, channels]."""
    frequencies = 10_000 ** -(torch.arange(channels // 2, dtype=torch.float64) / (channels // 2))
    angles = torch.outer(torch.arange(count, dtype=torch.float64), frequencies)
    return torch.cat([angles.sin(), angles.cos()], 1).float()


@lru_cache(64)
def _places(rows: int, columns: int, grid: int, patches: int) -> NDArray[np.int64]:
    """For each patch: its row in the tower's table of positions, its column, and its row. [patches, 3]."""
    # With float32 steps, as in OpenBMB's code: exact fractions would put some patches in the next bucket.
    edges, steps = torch.arange(1 / grid, 1.0, 1 / grid), (1 / torch.tensor([rows, columns])).tolist()
    down, across = (torch.bucketize(torch.arange(0, 1 - 1e-6, step), edges, right=True).numpy() for step in steps)
    row, column = np.divmod(np.arange(rows * columns), columns)
    places = np.zeros((patches, 3), np.int64)
    places[: rows * columns] = np.stack([down[row] * grid + across[column], column, row], 1)
    return places


def _most_patches(wanted: PictureFormat) -> tuple[int, int]:
    """The most patches in any picture, rounded up for the attention kernel, and the most on one side."""
    side, patch, stretch = wanted.side, wanted.patch, math.sqrt(MOST_PICTURE_ASPECT)
    heights = range(int(side / stretch), int(side * stretch) + 1)
    grids = [(round(height / patch), round(side**2 / height / patch)) for height in heights]
    return -(-max(rows * columns for rows, columns in grids) // 16) * 16, max(map(max, grids))
