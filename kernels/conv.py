"""Convolution for codecs, channels last: over a stream with its history in the slot, or over a whole window.

The weight's dtype is that of the products: the input is rounded to it after its activation. Sums are float32.
"""

import platform
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.stream_history import (
    WINDOW_VARIES,
    Live,
    live_span,
    read_window,
    save_history,
    silence,
    slide,
    window_arguments,
)
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.snake import half_snake_, half_snaked, snaked
from antiphon.kernels.support.triton_api import cdiv, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import Arguments, tuned

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_SNAKE_EPSILON = 1e-9
_MULTIPROCESSORS = 132  # an H100's. A GB200 has only a few more
_LEAST_SPLITS = 4  # fewer do not repay the launch that sums them
_LEAST_PRODUCTS = 4  # tile products in each split


@dataclass(frozen=True, eq=False)
class ConvWeight:
    """A convolution's weight and bias, as `pack_conv`, `pack_conv_strided` or `pack_conv_transpose` lays them out."""

    weight: Tensor  # [stride * Cout, Cin, 1, taps], channels last: in memory, [stride * Cout, taps, Cin]
    bias: Tensor | None  # [stride * Cout]
    dilation: int
    stride: int
    fold: int = 1  # input steps that it reads as one step, with that many times the channels
    short: bool = False  # it gets a few steps a call, for which oneDNN would lay the weight out anew each time

    @property
    def reach(self) -> int:
        """The steps of history it needs."""
        return (self.weight.shape[3] - 1) * self.dilation

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @cached_property
    def for_onednn(self) -> tuple[Any, ...]:
        """The weight in oneDNN's own layout, which it would otherwise make on every call; the bias; the geometry."""
        geometry = [0, 0], [1, 1], [1, self.dilation], 1  # padding, stride, dilation, groups
        typical = [1, self.weight.shape[1], 1, self.reach + 1024]
        return torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, typical), self.bias, *geometry

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        bias = None if self.bias is None else self.bias.to(device, dtype)
        return replace(self, weight=self.weight.to(device, dtype), bias=bias)

    def multiplying_in(self, dtype: torch.dtype) -> Self:
        """The same convolution with its weight rounded to `dtype`. The bias joins a float32 sum, so it is kept."""
        return replace(self, weight=self.weight.to(dtype))


def pack_snake(alpha: Tensor) -> Tensor:
    """Packs the constants of x + sin(alpha * x) ** 2 / alpha as [2, C]: the frequencies, then the gains."""
    return torch.stack((alpha.float(), 1 / (alpha.float() + _SNAKE_EPSILON)))


def pack_conv(weight: Tensor, bias: Tensor | None, dilation: int = 1) -> ConvWeight:
    """Packs the weight of a `conv1d`, [Cout, Cin, K]."""
    return ConvWeight(_pack(weight.permute(0, 2, 1)), None if bias is None else bias.contiguous(), dilation, 1)


def pack_conv_strided(weight: Tensor, bias: Tensor | None, stride: int) -> ConvWeight:
    """Packs the weight of a strided `conv1d`, [Cout, Cin, K], as a plain one over groups of `stride` steps."""
    if weight.shape[2] % stride:
        raise ValueError(f"a convolution of size {weight.shape[2]} is no whole number of strides of {stride}")
    grouped = weight.permute(0, 2, 1).reshape(len(weight), -1, stride * weight.shape[1])
    return ConvWeight(_pack(grouped), None if bias is None else bias.contiguous(), 1, 1, stride)


def pack_conv_transpose(weight: Tensor, bias: Tensor | None, stride: int, *, centred: bool = False) -> ConvWeight:
    """Packs the weight of a `conv_transpose1d`, [Cin, Cout, K], as a convolution with one output per phase.

    `centred` is for `window_conv`, which then gives the result of a padding of (K - stride) / 2.
    """
    size = weight.shape[2]
    if centred and (size < stride or (size - stride) % 2):
        raise ValueError(f"a transposed convolution of size {size} and stride {stride} has no centre")
    before = (stride - size) // 2 % stride if centred else 0  # zeros that make the padding a whole number of steps
    weight = F.pad(weight, (before, -(before + size) % stride))
    phases = weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    return ConvWeight(_pack(phases), None if bias is None else bias.repeat(stride), 1, stride)


def _pack(weight: Tensor) -> Tensor:
    return weight.contiguous().unsqueeze(1).permute(0, 3, 1, 2)


@checked("state")
def stream_conv(
    x: Tensor,
    conv: ConvWeight,
    state: Tensor | None,
    slots: Tensor,
    *,
    live: Live | None = None,
    slope: float = 1.0,
    elu: bool = False,
    skip: int | None = None,
    residual: Tensor | None = None,
    tanh: bool = False,
    gelu: bool = False,
    half_snake: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Convolves [B, T, Cin] to [B, T * stride, Cout]. With `state` [S, H >= reach, Cin], window = cat(state[slots], x):

        y[t] = bias + sum_j W_j leaky_relu(window[t + j * dilation], slope) + window[t + skip] + residual[t]

    then tanh, GELU or a `half_snake` (from `pack_snake`, for the first Cout // 2 channels) if asked. The last H steps
    of the window become the new state; None is a state of no steps. `elu` takes the place of leaky ReLU. To a
    strided convolution, x and the state are [., T / fold, fold * Cin]. The output has the weight's dtype, unless
    `dtype` names another.
    """
    history = 0 if state is None else state.shape[1]
    if history < conv.reach:
        raise ValueError(f"the state holds {history} steps, but the convolution reaches back {conv.reach}")
    if x.shape[1] % conv.fold:
        raise ValueError(f"{x.shape[1]} steps are no whole number of strides of {conv.fold}")
    if elu and slope != 1:
        raise ValueError("ELU goes without a slope")
    if skip is not None and not (0 <= skip <= history and conv.fold == 1 and conv.weight.shape[0] == x.shape[2]):
        raise ValueError("a skip must lie within the history, and needs an output of the input's shape")
    if tanh + gelu + (half_snake is not None) > 1:
        raise ValueError("the output goes through one activation at most")
    if half_snake is not None and (conv.stride != 1 or half_snake.shape != (2, len(conv.weight) // 2)):
        raise ValueError("a half snake needs a frequency and a gain for half of the outputs, and a stride of 1")
    options: dict[str, Any] = {"slope": slope, "elu": elu, "skip": skip, "residual": residual}
    options |= {"tanh": tanh, "gelu": gelu, "half_snake": half_snake, "dtype": dtype}
    if not use_triton(x):
        return stream_conv_reference(x, conv, state, slots, live=live, **options)
    window = window_arguments(_folded(x, conv), state, slots, live)
    y = _launch(window, conv, **options)
    save_history(window)
    return y


def _folded(x: Tensor, conv: ConvWeight) -> Tensor:
    return x if conv.fold == 1 else x.reshape(len(x), -1, conv.fold * x.shape[2])


@checked()
def window_conv(
    x: Tensor,
    conv: ConvWeight,
    lengths: Tensor,
    *,
    slope: float = 1.0,
    snake: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Convolves [B, T, Cin] to [B, T * stride, Cout], centred, with zeros before each row and after its `lengths`.

    The input goes through leaky ReLU or a `snake` from `pack_snake`. Past a row's end, the output means nothing.
    It has the weight's dtype, unless `dtype` names another.
    """
    if conv.reach % 2:
        raise ValueError(f"a convolution that reaches back {conv.reach} has no centre")
    if snake is not None and (slope != 1 or snake.shape != (2, x.shape[2])):
        raise ValueError("a snake needs a frequency and a gain for each channel, and goes without a slope")
    if not use_triton(x):
        return window_conv_reference(x, conv, lengths, slope=slope, snake=snake, residual=residual, dtype=dtype)
    window = dict.fromkeys(("state_ptr", "slots_ptr", "slot_stride", "start_ptr")) | {
        "x_ptr": x.contiguous(),
        "length_ptr": lengths.contiguous(),
        "rate": 1,
        "lag": 0,
        "steps": x.shape[1],
        "history": conv.reach // 2,
        "CHANNELS": x.shape[2],
    }
    return _launch(window, conv, slope=slope, snake=snake, residual=residual, dtype=dtype)


def _launch(
    window: dict[str, Any],
    conv: ConvWeight,
    *,
    slope: float,
    residual: Tensor | None,
    dtype: torch.dtype | None,
    elu: bool = False,
    snake: Tensor | None = None,
    skip: int | None = None,
    tanh: bool = False,
    gelu: bool = False,
    half_snake: Tensor | None = None,
) -> Tensor:
    x: Tensor = window["x_ptr"]
    rows, steps, channels = x.shape
    outputs, _, _, taps = conv.weight.shape
    y = x.new_empty((rows, steps * conv.stride, outputs // conv.stride), dtype=dtype or conv.weight.dtype)
    splits = _splits(rows * steps, outputs, taps * cdiv(channels, _block_in(x)))
    shared: dict[str, Any] = {
        "partial_ptr": x.new_empty(splits * y.numel() if splits > 1 else 1, dtype=torch.float32),
        "half_snake_ptr": None if half_snake is None else half_snake.contiguous(),
        "y_ptr": y,
        "total": rows * steps,
        "OUTPUTS": outputs,
        "TANH": tanh,
        "GELU": gelu,
    }
    _convolve[lambda s: (cdiv(rows * steps, s["BLOCK_STEPS"]), cdiv(outputs, s["BLOCK_OUT"]), splits)](
        **window,
        **shared,
        weight_ptr=conv.weight.permute(0, 2, 3, 1).contiguous(),
        bias_ptr=conv.bias,
        snake_ptr=None if snake is None else snake.contiguous(),
        residual_ptr=None if residual is None else residual.contiguous(),
        taps=taps,
        dilation=conv.dilation,
        skip=skip,
        slope=None if slope == 1 else float(slope),
        ELU=elu,
    )
    if splits > 1:
        _sum_splits[lambda s: (cdiv(y.numel(), s["BLOCK"]),)](**shared, splits=splits)
    return y


def _splits(steps: int, outputs: int, products: int) -> int:
    """How many programs share the `products` of each tile, so that a short, deep convolution fills the card.

    It never grows with `steps`. So a warm-up at one row compiles `_sum_splits` for every layer that can need it.
    """
    tiles = cdiv(steps, 128) * cdiv(outputs, 64)
    splits = min(cdiv(_MULTIPROCESSORS, tiles), products // _LEAST_PRODUCTS)
    return splits if splits >= _LEAST_SPLITS else 1


def stream_conv_reference(
    x: Tensor,
    conv: ConvWeight,
    state: Tensor | None,
    slots: Tensor,
    *,
    live: Live | None = None,
    slope: float = 1.0,
    elu: bool = False,
    skip: int | None = None,
    residual: Tensor | None = None,
    tanh: bool = False,
    gelu: bool = False,
    half_snake: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = _folded(x, conv)
    rows, steps, _ = x.shape
    window = _widened(slide(x, state, slots, live))
    read = window[:, : steps + conv.reach]
    if elu:
        read = F.elu(read, inplace=skip is None)
    if slope != 1:
        read = F.leaky_relu(read, slope, inplace=skip is None)
    skipped = None if skip is None else window[:, skip : skip + steps]
    if _onednn_takes(window, conv) and skipped is not None and rows == 1 and slope != 1:
        y = skipped  # `read` is a copy, so the sum can go in the window
        torch.ops.mkldnn._convolution_pointwise_.binary(
            _image(y), _image(read), *conv.for_onednn, "add", None, None, [], None
        )
    else:
        y = _unpadded_conv(read, conv)
        if skipped is not None:
            y += skipped
    if residual is not None:
        y += residual
    if half_snake is not None:
        half_snake_(y, half_snake)
    return (y.tanh_() if tanh else F.gelu(y) if gelu else y).to(dtype or conv.weight.dtype)


def window_conv_reference(
    x: Tensor,
    conv: ConvWeight,
    lengths: Tensor,
    *,
    slope: float = 1.0,
    snake: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = _widened(x)
    rows, steps, channels = x.shape
    centre = conv.reach // 2
    window = x.new_empty((rows, steps + conv.reach, channels))
    middle = window[:, centre : centre + steps]
    if snake is None:
        F.leaky_relu(middle.copy_(x), slope, inplace=True)
    else:
        torch.addcmul(x, (x * snake[0]).sin_().square_(), snake[1], out=middle)
    silence(window, Live(torch.zeros_like(lengths), lengths.clamp_max(steps), 1, 0), centre)
    y = _unpadded_conv(window, conv)
    return (y if residual is None else y.add_(residual)).to(dtype or conv.weight.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.element_size() == 2 else x


def _onednn_takes(x: Tensor, conv: ConvWeight) -> bool:
    return _ONEDNN and x.is_cpu and conv.weight.dtype == torch.float32 and not conv.short


def _unpadded_conv(x: Tensor, conv: ConvWeight) -> Tensor:
    y: Tensor
    if conv.weight.element_size() == 2:  # rounded operands and a float32 result, which torch has no operator for
        x, conv = x.to(conv.weight.dtype).float(), replace(conv.to(x.device, torch.float32), short=True)
    if conv.short:
        taps = x.unfold(1, conv.reach + 1, 1)[..., :: conv.dilation].transpose(2, 3).flatten(2).contiguous()
        y = F.linear(taps, conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)
        return y.view(len(x), taps.shape[1] * conv.stride, -1)
    if _onednn_takes(x, conv):
        y = torch.ops.mkldnn._convolution_pointwise(_image(x), *conv.for_onednn, "none", [], "")
    else:
        y = F.conv2d(_image(x), conv.weight, conv.bias, dilation=(1, conv.dilation))
    return y.permute(0, 2, 3, 1).reshape(len(x), (x.shape[1] - conv.reach) * conv.stride, -1)


def _image(x: Tensor) -> Tensor:
    """Views [B, T, C] as an image of height 1. It is then channels last, the layout in which oneDNN is fastest."""
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def _block(size: int, most: int) -> int:
    return min(max(next_power_of_2(size), 16), most)


def _block_in(x: Tensor) -> int:
    """The channels in one tile product: at most 128 bytes of each step."""
    return _block(x.shape[2], 128 // x.element_size())


def _blocks_out(given: Arguments) -> tuple[int, int]:
    """The candidate widths of an output tile. Registers have room for the wider only with 16-bit operands."""
    return _block(given["OUTPUTS"], 64), _block(given["OUTPUTS"], 256 // given["weight_ptr"].element_size())


@jit()
def _activated(
    y: tl.tensor,
    half_snake_ptr: tl.tensor | None,
    output: tl.tensor,
    OUTPUTS: tl.constexpr,
    TANH: tl.constexpr,
    GELU: tl.constexpr,
) -> tl.tensor:
    if TANH:
        y = 2 * tl.sigmoid(2 * y) - 1
    if GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    if half_snake_ptr is not None:
        y = half_snaked(y, half_snake_ptr, output, OUTPUTS // 2)
    return y


@tuned(
    BLOCK_STEPS=lambda s: (128, 256 // s["weight_ptr"].element_size()),
    BLOCK_IN=lambda s: (_block_in(s["x_ptr"]),) * 2,
    BLOCK_OUT=_blocks_out,
    num_warps=lambda s: (8, 16 // s["weight_ptr"].element_size()),
    num_stages=(3, 3),
    maxnreg=(255, 255),  # left to itself, ptxas stops at 80 registers on sm_100 and spills
)
@jit(varying=[*WINDOW_VARIES, "total", "taps", "dilation", "skip"])
def _convolve(
    x_ptr: tl.tensor,
    state_ptr: tl.tensor | None,
    slots_ptr: tl.tensor | None,
    start_ptr: tl.tensor | None,
    length_ptr: tl.tensor | None,
    rate: tl.tensor,
    lag: tl.tensor,
    steps: tl.tensor,
    history: tl.tensor,
    slot_stride: tl.tensor | None,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    snake_ptr: tl.tensor | None,
    half_snake_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    y_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    total: tl.tensor,
    taps: tl.tensor,
    dilation: tl.tensor,
    skip: tl.tensor | None,
    slope: tl.tensor | None,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ELU: tl.constexpr,
    TANH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """An implicit matrix product. A tile runs over the steps of all rows, so that short chunks fill it too.

    The grid's last axis splits the taps and channels. That is a branch and not a constant, so it compiles nothing more.
    """
    split, splits = tl.program_id(2), tl.num_programs(2)
    flat = tl.program_id(0) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)[:, None]
    output = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    row = tl.minimum(flat, total - 1) // steps
    step = flat % steps
    past = None if state_ptr is None else state_ptr + tl.load(slots_ptr + row) * slot_stride
    fresh = x_ptr + row.to(tl.int64) * steps * CHANNELS
    first, end = live_span(start_ptr, length_ptr, row, rate, lag + history, history + steps)

    y = tl.zeros((BLOCK_STEPS, BLOCK_OUT), tl.float32)
    blocks: tl.constexpr = (CHANNELS + BLOCK_IN - 1) // BLOCK_IN
    for i in range(split * taps * blocks // splits, (split + 1) * taps * blocks // splits):
        tap = i // blocks
        channel = i % blocks * BLOCK_IN + tl.arange(0, BLOCK_IN)
        x = read_window(past, fresh, history, first, end, step + tap * dilation, channel[None, :], CHANNELS)
        if slope is not None:
            x = tl.where(x < 0, x.to(tl.float32) * slope, x.to(tl.float32))
        if ELU:
            x = tl.where(x < 0, tl.exp(tl.minimum(x.to(tl.float32), 0.0)) - 1, x.to(tl.float32))
        if snake_ptr is not None:
            x = snaked(x.to(tl.float32), snake_ptr, channel[None, :], CHANNELS)
        at = (output * taps + tap) * CHANNELS + channel[:, None]
        weight = tl.load(weight_ptr + at, (output < OUTPUTS) & (channel[:, None] < CHANNELS), 0.0)
        # Plain tf32 keeps 10 bits of a float32. Three products recover the rest. The setting leaves 16-bit ones alone.
        y = tl.dot(x.to(weight.dtype), weight, y, input_precision="tf32x3")

    target = flat.to(tl.int64) * OUTPUTS + output
    inside = (flat < total) & (output < OUTPUTS)
    if split == 0:  # which alone adds the terms that are not products
        if bias_ptr is not None:
            y += tl.load(bias_ptr + output, output < OUTPUTS, 0.0).to(tl.float32)
        if skip is not None:
            y += read_window(past, fresh, history, first, end, step + skip, output, CHANNELS).to(tl.float32)
        if residual_ptr is not None:
            y += tl.load(residual_ptr + target, inside, 0.0).to(tl.float32)
    if splits == 1:
        tl.store(y_ptr + target, _activated(y, half_snake_ptr, output, OUTPUTS, TANH, GELU), inside)
    else:
        tl.store(partial_ptr + split * total * OUTPUTS + target, y, inside)


@tuned(BLOCK=(256,), num_warps=(2,))  # the largest batch, which tuning runs, seldom splits
@jit(varying=["total", "splits"])
def _sum_splits(
    partial_ptr: tl.tensor,
    half_snake_ptr: tl.tensor | None,
    y_ptr: tl.tensor,
    total: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    TANH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the splits' sums in a fixed order, so that every run gives the same bits, and applies the activation."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < total * OUTPUTS
    y = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        y += tl.load(partial_ptr + split * total * OUTPUTS + index, inside, 0.0)
    tl.store(y_ptr + index, _activated(y, half_snake_ptr, index % OUTPUTS, OUTPUTS, TANH, GELU), inside)
