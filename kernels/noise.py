"""Noise as a pure function of (key, counter, index), with the same bits in torch and in Triton.

The method is SplitMix64: a position on a lattice of odd strides, put through a 64-bit mixer.
"""

import math

from torch import Tensor

from ._triton import jit, tl

# As int64, which wraps as uint64 does and is the only 64-bit integer that torch computes with.
_INDEX_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_COUNTER_STRIDE = 0xD1B54A32D192ED03 - 2**64
_MIX_A = 0xBF58476D1CE4E5B9 - 2**64
_MIX_B = 0x94D049BB133111EB - 2**64


def noise_key(seeds: Tensor, stream: int) -> Tensor:
    """int64 [B] keys that give each `stream` of the same seeds its own noise."""
    return seeds ^ (stream * _INDEX_STRIDE % 2**63)


def uniform(keys: Tensor, counters: Tensor, index: Tensor) -> Tensor:
    """float32 [B, M], strictly between 0 and 1. `keys` and `counters` are [B]; `index` is int64 [B, M] or [M]."""
    origin = _mix(keys.clone()).add_(counters, alpha=_COUNTER_STRIDE)
    bits = _mix(origin.unsqueeze(1).add(index, alpha=_INDEX_STRIDE))
    # The top 23 bits, signed, name an interval whose midpoint float32 holds exactly.
    return bits.bitwise_right_shift_(41).float().mul_(2.0**-23).add_(0.5 + 2.0**-24)


def normal(keys: Tensor, counters: Tensor, index: Tensor) -> Tensor:
    """float32 [B, M], standard normal, within 5.3 of zero."""
    return uniform(keys, counters, index).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def _mix(x: Tensor) -> Tensor:
    """In place. The masks turn torch's arithmetic shifts into logical ones."""
    x.bitwise_xor_((x >> 30).bitwise_and_(2**34 - 1)).mul_(_MIX_A)
    return x.bitwise_xor_((x >> 27).bitwise_and_(2**37 - 1)).mul_(_MIX_B)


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
