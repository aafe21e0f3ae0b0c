"""How pages store keys and values: as they are, in fp8, or as whole steps with a scale for each token and head.

The formats are those that vLLM's attention reads. An int4 byte holds two neighbouring channels, the first in its low
half, and the step that stands for zero replaces the last four bits of the scale.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.triton_api import cdiv, constant, jit, tl

FP8, INT8, INT4 = torch.float8_e4m3fn, torch.int8, torch.uint8
FP8_MOST = 448.0

_LEAST_SCALE = 1e-12  # of a head of zeros
_FP8_MOST, _LEAST = constant(FP8_MOST), constant(_LEAST_SCALE)


@dataclass(frozen=True, eq=False)
class Pages:
    """One layer's pages of keys and values. A head has `dim` channels, and zeros after them up to `stored_dim`."""

    keys: Tensor  # [pages, page_size, heads, stored_dim], or half as wide in INT4. Each page is contiguous
    values: Tensor
    dim: int
    scales: Tensor | None = None  # float32 [2, pages, heads, page_size]: a head's lie together, as they are read

    @classmethod
    def within(cls, block: Tensor, page_size: int, heads: int, dim: int) -> Self:
        """Views of `block` [2, pages, page_elements]. A page ends in its scales, so one copy moves both."""
        size = page_size * heads * _head_elements(dim, block.dtype)
        keys, values = block[..., :size].unflatten(2, (page_size, heads, -1))
        if block.is_floating_point():
            return cls(keys, values, dim)
        return cls(keys, values, dim, block[..., size:].view(torch.float32).unflatten(2, (heads, page_size)))

    @property
    def dtype(self) -> torch.dtype:
        return self.keys.dtype

    @property
    def stored_dim(self) -> int:
        return self.keys.shape[3] * (2 if self.dtype == INT4 else 1)

    @property
    def token_bytes(self) -> int:
        """The bytes that attention reads for each key that it sees."""
        return 2 * (self.keys[0, 0].nbytes + (0 if self.scales is None else self.scales[0, 0, :, 0].nbytes))

    def __getitem__(self, pages: slice) -> Self:
        scales = None if self.scales is None else self.scales[:, pages]
        return replace(self, keys=self.keys[pages], values=self.values[pages], scales=scales)

    def select(self, pages: Tensor) -> Self:
        scales = None if self.scales is None else self.scales.index_select(1, pages)
        return type(self)(self.keys.index_select(0, pages), self.values.index_select(0, pages), self.dim, scales)

    def clone(self) -> Self:
        scales = None if self.scales is None else self.scales.clone()
        return replace(self, keys=self.keys.clone(), values=self.values.clone(), scales=scales)

    def widened(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """The keys and the values as attention sees them, each [pages, page_size, heads, stored_dim]."""
        if self.scales is None:
            return self.keys.to(dtype), self.values.to(dtype)
        keys, values = _widen(torch.stack((self.keys, self.values)), self.scales.mT).to(dtype)
        return keys, values

    def read(self, cells: Tensor, dtype: torch.dtype) -> Tensor:
        """Keys and values at `cells` (page * page_size + offset), as the model made them: [N, 2, heads, dim]."""
        pages, offsets = cells // self.keys.shape[1], cells % self.keys.shape[1]
        if self.scales is None:
            both = torch.stack([side.flatten(0, 1).index_select(0, cells) for side in (self.keys, self.values)], 1)
        else:
            steps = torch.stack((self.keys[pages, offsets], self.values[pages, offsets]), 1)
            both = _widen(steps, self.scales[:, pages, :, offsets])
        return self.restore(both.to(dtype))

    def write(self, cells: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores keys and values, each [N, heads, dim], at `cells`."""
        pages, offsets = cells // self.keys.shape[1], cells % self.keys.shape[1]
        for side, (stored, new) in enumerate(((self.keys, keys), (self.values, values))):
            if self.scales is not None:
                turned = self.turn(new.float())
                new, scales = _to_int8(turned) if self.dtype == INT8 else _to_int4(turned / turn_size(self.stored_dim))
                self.scales[side, pages, :, offsets] = scales
            elif self.dtype == FP8:  # with no scale, so it saturates. torch copies it by index only as bytes
                stored, new = stored.view(torch.uint8), self.turn(new).clamp(-FP8_MOST, FP8_MOST).to(FP8)
                new = new.view(torch.uint8)
            else:
                new = self.turn(new)
            stored[pages, offsets] = new

    def turn(self, x: Tensor) -> Tensor:
        """Pads [..., dim] to [..., stored_dim], and for INT4 rotates it by a Hadamard matrix, which spreads outliers.

        Its entries are ±1, so rotating twice multiplies by `turn_size`. Pages hold their values over that size.
        """
        if self.dtype == INT4:
            return x @ _turning(self.dim, self.stored_dim, x.device, x.dtype)
        return x if self.dim == self.stored_dim else F.pad(x, (0, self.stored_dim - self.dim))

    def restore(self, x: Tensor) -> Tensor:
        """Undoes `turn`: widened keys or values, or a sum of them, go back to [..., dim]."""
        if self.dtype == INT4:
            return x @ _turning(self.dim, self.stored_dim, x.device, x.dtype).T
        return x if self.dim == self.stored_dim else x[..., : self.dim]


def page_elements(page_size: int, heads: int, dim: int, dtype: torch.dtype) -> int:
    """The size of a page of keys or of values, with its scales."""
    return page_size * heads * (_head_elements(dim, dtype) + (0 if dtype.is_floating_point else 4))


def _head_elements(dim: int, dtype: torch.dtype) -> int:
    """A head's stored size: a multiple of 16. FlashAttention 4 takes no other, and Triton would load single bytes."""
    return 16 * cdiv(dim, 32 if dtype == INT4 else 16)


def turn_size(stored_dim: int) -> int:
    """The channels that are turned together: the largest power of two that divides a head."""
    return stored_dim & -stored_dim


@cache
def _turning(dim: int, stored_dim: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.eye(stored_dim // turn_size(stored_dim))
        while len(matrix) < stored_dim:
            matrix = torch.kron(matrix, torch.tensor([[1.0, 1], [1, -1]]))
        return matrix[:dim].to(device, dtype)


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = (x.abs().amax(-1) / 127).clamp_min(_LEAST_SCALE)
    return (x / scales[..., None] + 0.5).floor().to(INT8), scales


def _to_int4(x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
    scales = ((high - low) / 15).clamp_min(_LEAST_SCALE)
    zero = (0.5 - low / scales).floor()
    steps = (x / scales + 0.5).floor().add(zero).clamp(0, 15).to(INT4)
    scales = (scales.view(torch.int32) & -16 | zero.int()).view(torch.float32)
    return steps[..., ::2] | steps[..., 1::2] << 4, scales[..., 0]


def _widen(steps: Tensor, scales: Tensor) -> Tensor:
    if steps.dtype == INT8:
        return steps * scales[..., None]
    bits = scales[..., None].view(torch.int32)
    return (torch.stack((steps & 15, steps >> 4), -1).flatten(-2) - (bits & 15)) * (bits & -16).view(torch.float32)


@jit()
def turn_heads(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """`Pages.turn` for float32 [heads, channels], in blocks of 2 ** STAGES."""
    column = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for stage in tl.static_range(STAGES):
        other = tl.gather(x, column ^ (1 << stage), 1)
        x = tl.where((column & (1 << stage)) == 0, x + other, other - x)
    return x


@jit()
def narrow_heads(x: tl.tensor, kind: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What `Pages.write` stores for turned heads, float32 [heads, channels], and their scales, where it has them."""
    scales = 1.0
    if kind == tl.uint8:
        low, high = tl.minimum(tl.min(x, 1, keep_dims=True), 0.0), tl.maximum(tl.max(x, 1, keep_dims=True), 0.0)
        scales = tl.maximum((high - low) / 15, _LEAST)
        zero = tl.floor(0.5 - low / scales)
        steps = tl.clamp(tl.floor(x / scales + 0.5) + zero, 0.0, 15.0).to(tl.int32)
        first, second = tl.split(tl.reshape(steps, (x.shape[0], x.shape[1] // 2, 2)))
        x = first | (second << 4)
        scales = ((scales.to(tl.int32, bitcast=True) & -16) | zero.to(tl.int32)).to(tl.float32, bitcast=True)
    elif kind == tl.int8:
        scales = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, _LEAST)
        x = tl.floor(x / scales + 0.5)
    elif kind == tl.float8e4nv:
        x = tl.clamp(x, -_FP8_MOST, _FP8_MOST)
    return x.to(kind), scales
