"""Noise as a pure function of (key, counter, index), with the same bits in torch and in Triton.

The method is SplitMix64: a position on a lattice of odd strides, put through a 64-bit mixer.
"""

import math
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.support.triton_api import jit, tl

# As int64, which wraps as uint64 does and is the only 64-bit integer that torch computes with.
_INDEX_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_COUNTER_STRIDE = 0xD1B54A32D192ED03 - 2**64
_MIX_A = 0xBF58476D1CE4E5B9 - 2**64
_MIX_B = 0x94D049BB133111EB - 2**64


def noise_key(seeds: Tensor, stream: int) -> Tensor:
    """Derives int64 [B] keys that give each `stream` of the same seeds its own noise."""
    return seeds ^ (stream * _INDEX_STRIDE % 2**63)


def uniform(keys: Tensor, counters: Tensor, index: Tensor) -> Tensor:
    """Uniform noise, float32 [B, M], in the open (0, 1). `keys` and `counters` are [B]; `index` is [B, M] or [M]."""
    if keys.is_cpu:  # a sampler asks for a few dozen values, and a numpy call costs a fifth of a torch one
        bits = torch.from_numpy(_bits(keys.numpy(), counters.long().numpy(), index.numpy()))
    else:
        bits = _bits(keys, counters.long(), index)
    return bits.float().mul_(2.0**-23).add_(0.5 + 2.0**-24)  # the midpoint of an interval, exact in float32


def normal(keys: Tensor, counters: Tensor, index: Tensor) -> Tensor:
    """Standard normal noise, float32 [B, M], within 5.3 of zero."""
    return uniform(keys, counters, index).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def _bits(keys: Any, counters: Any, index: Any) -> Any:
    """23 signed bits for each index, from int64 tensors or arrays alike."""
    origin = _mix(keys) + counters * _COUNTER_STRIDE
    return _mix(origin[:, None] + index * _INDEX_STRIDE) >> 41


def _mix(x: Any) -> Any:
    for shift, multiplier in ((30, _MIX_A), (27, _MIX_B)):
        high = x >> shift
        high &= (1 << 64 - shift) - 1  # makes the arithmetic shift a logical one
        high ^= x
        high *= multiplier
        x = high
    return x


@jit()
def _mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    return (x ^ (x >> 27)) * 0x94D049BB133111EB


@jit()
def noise_origin(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """The part of `uniform` that a row computes once."""
    return _mix_bits(key.to(tl.uint64)) + counter.to(tl.uint64) * 0xD1B54A32D192ED03


@jit()
def uniform_at(origin: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = _mix_bits(origin + index.to(tl.uint64) * 0x9E3779B97F4A7C15).to(tl.int64)
    return (bits >> 41).to(tl.int32).to(tl.float32) * 2.0**-23 + (0.5 + 2.0**-24)
