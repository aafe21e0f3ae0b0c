"""The loops of `cpu_ops`, which Numba compiles. Each row's result depends on that row alone."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.integer[Any]]


def _compiled(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function now. Its sums may be reordered, so that they can use vector instructions."""
    options = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except RuntimeError:  # no folder can be written, so there is no cache
            return numba.njit(signature, **options)(function)

    return decorate


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _exp(x: float) -> float:
    """e ** x within float32's precision, for x up to 80. Unlike a call of libm, it leaves a loop vectorised."""
    t = min(max(np.float64(x), -104.0), 80.0) * (1 / 256)
    y = 1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040 + t * (1 / 40320))))
    y = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * y)))
    for _ in range(8):
        y *= y
    return float(y)


@_compiled("(f4[:, ::1], i8)")
def spread(x: Floats, stages: int) -> tuple[Floats, Floats]:
    """Applies a Hadamard matrix of ones to each 2 ** `stages` channels. Returns the rows over their peaks, and those.

    The channels come out in another order, which is the same for all rows of one width.
    """
    out, peaks, half = np.empty_like(x), np.empty(len(x), np.float32), x.shape[1] // 2
    scratch = np.empty((2, x.shape[1]), np.float32)
    for row in range(len(x)):
        source = x[row]
        for stage in range(stages):
            sums, differences = scratch[stage % 2, :half], scratch[stage % 2, half:]
            for i in range(half):
                sums[i], differences[i] = source[2 * i] + source[2 * i + 1], source[2 * i] - source[2 * i + 1]
            source = scratch[stage % 2]
        bits, most = source.view(np.int32), np.int32(1 << 23)  # magnitudes have the order of their bits
        for i in range(len(bits)):
            most = max(most, np.int32(bits[i] & 0x7FFFFFFF))
        peaks.view(np.int32)[row] = most
        scale = np.float32(1) / peaks[row]
        for i in range(len(source)):
            out[row, i] = source[i] * scale
    return out, peaks


@_compiled("(f4[:, ::1], f4[::1], f4[::1])")
def rescale(y: Floats, scales: Floats, bias: Floats) -> None:
    for row in range(len(y)):
        values, scale = y[row], scales[row]
        for i in range(len(values)):
            values[i] = values[i] * scale + bias[i]


@_compiled("(f4[:, ::1], optional(f4[:, ::1]), f4[::1], f4)")
def rms_norm(x: Floats, residual: Floats | None, weight: Floats, eps: float) -> tuple[Floats, Floats]:
    normed, total = np.empty_like(x), x.copy()
    for row in range(len(x)):
        values, squares = total[row], np.float32(0)
        if residual is not None:
            added = residual[row]
            for i in range(len(values)):
                values[i] += added[i]
        for i in range(len(values)):
            squares += values[i] * values[i]
        scale = np.float32(1 / math.sqrt(squares / len(values) + eps))
        for i in range(len(values)):
            normed[row, i] = values[i] * scale * weight[i]
    return normed, total


@_compiled("(f4[:, ::1],)")
def swiglu(gate_up: Floats) -> Floats:
    width = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), width), np.float32)
    for row in range(len(out)):
        gate, up = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            out[row, i] = gate[i] / np.float32(1 + _exp(-gate[i])) * up[i]
    return out


@_compiled("(f4[:, ::1], i8[::1], f4[:, :, :, ::1], f4[:, :, :, ::1], f4[:, ::1], f4[:, ::1])")
def rope_write(qkv: Floats, cells: Integers, keys: Floats, values: Floats, cos: Floats, sin: Floats) -> Floats:
    """Empty `cos` and `sin` rotate nothing."""
    _, page_size, kv_heads, dim = keys.shape
    heads, half = qkv.shape[1] // dim - 2 * kv_heads, dim // 2
    queries = np.empty((len(qkv), heads, dim), np.float32)
    for token in range(len(qkv)):
        page, offset = divmod(cells[token], page_size)
        if not 0 <= page < len(keys):
            raise IndexError("a cell lies outside the pages")
        for head in range(heads + 2 * kv_heads):
            x, side = qkv[token, head * dim : (head + 1) * dim], keys if head < heads + kv_heads else values
            out = queries[token, head] if head < heads else side[page, offset, (head - heads) % kv_heads]
            if len(cos) and head < heads + kv_heads:
                for i in range(half):
                    out[i] = x[i] * cos[token, i] + x[i + half] * sin[token, i]
                    out[i + half] = x[i + half] * cos[token, i + half] + x[i] * sin[token, i + half]
            else:
                for i in range(dim):
                    out[i] = x[i]
    return queries


@_compiled("(f4[:, :, ::1], f4[:, :, :, ::1], f4[:, :, :, ::1], i4[:], i8, b1, i8, f4[:, :, ::1])")
def attend(
    q: Floats, keys: Floats, values: Floats, pages: Integers, length: int, causal: bool, window: int, out: Floats
) -> None:
    """Adds the attention of one row's queries to `out`."""
    (count, heads, dim), (_, page_size, kv_heads, _) = q.shape, keys.shape
    if length > len(pages) * page_size:
        raise IndexError("a row is longer than its page table")
    scores, group, scale = np.empty((heads, length), np.float32), heads // kv_heads, np.float32(dim**-0.5)
    for query in range(count):
        end = length - (count - 1 - query) * causal
        start = max(0, end - window) if window else 0
        if end <= 0:  # a padding row
            continue
        for at in range(start, end):
            key = keys[pages[at // page_size], at % page_size]
            for head in range(heads):
                one, other, total = q[query, head], key[head // group], np.float32(0)
                for i in range(dim):
                    total += one[i] * other[i]
                scores[head, at] = total * scale
        for head in range(heads):
            odds, total = scores[head, start:end], np.float32(0)
            most = odds.max()
            for i in range(len(odds)):
                odds[i] = _exp(odds[i] - most)
            for i in range(len(odds)):
                total += odds[i]
            for i in range(len(odds)):
                odds[i] /= total
        for at in range(start, end):
            value = values[pages[at // page_size], at % page_size]
            for head in range(heads):
                one, other, share = out[query, head], value[head // group], scores[head, at]
                for i in range(dim):
                    one[i] += share * other[i]
