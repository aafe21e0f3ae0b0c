"""Streaming convolution for codecs, channels last, with each session's history kept in its slot."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class ConvWeight:
    """Made by `pack_conv` or `pack_conv_transpose`."""

    weight: Tensor  # [stride * Cout, Cin, 1, taps], channels last: in memory, [stride * Cout, taps, Cin]
    bias: Tensor | None  # [stride * Cout]
    dilation: int
    stride: int

    @property
    def reach(self) -> int:
        """The steps of history it needs."""
        return (self.weight.shape[3] - 1) * self.dilation

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        bias = None if self.bias is None else self.bias.to(device, dtype)
        return replace(self, weight=self.weight.to(device, dtype), bias=bias)


@dataclass(frozen=True, eq=False)
class Live:
    """The part of a window that is inside its utterance. The rest reads as zero, which is a convolution's padding.

    Index w of a window with H steps of history is position start * rate - lag - H + w; inside is [0, length * rate).
    """

    start: Tensor  # int32 [B], frames
    length: Tensor  # int32 [B], frames
    rate: int  # steps per frame at this layer
    lag: int  # steps by which this layer's input trails the stream


def pack_conv(weight: Tensor, bias: Tensor | None, dilation: int = 1) -> ConvWeight:
    """Packs the weight of a `conv1d`, [Cout, Cin, K]."""
    return ConvWeight(_pack(weight.permute(0, 2, 1)), None if bias is None else bias.contiguous(), dilation, 1)


def pack_conv_transpose(weight: Tensor, bias: Tensor | None, stride: int) -> ConvWeight:
    """Packs the weight of a `conv_transpose1d`, [Cin, Cout, K], as a convolution with one output per phase."""
    inputs, outputs, size = weight.shape
    if size % stride:
        raise ValueError(f"a transposed convolution's size ({size}) must be a multiple of its stride ({stride})")
    phases = weight.reshape(inputs, outputs, size // stride, stride).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    return ConvWeight(_pack(phases), None if bias is None else bias.repeat(stride), 1, stride)


def _pack(weight: Tensor) -> Tensor:
    return weight.contiguous().unsqueeze(1).permute(0, 3, 1, 2)


def stream_conv(
    x: Tensor,
    conv: ConvWeight,
    state: Tensor,
    slots: Tensor,
    *,
    live: Live | None = None,
    slope: float = 1.0,
    skip: int | None = None,
    residual: Tensor | None = None,
    tanh: bool = False,
) -> Tensor:
    """[B, T, Cin] to [B, T * stride, Cout]. With window = cat(state[slots], x), and `state` [S, H >= reach, Cin]:

        y[t] = bias + sum_j W_j leaky_relu(window[t + j * dilation], slope) + window[t + skip] + residual[t]

    then tanh if asked. The last H steps of the window become the new state.
    """
    if state.shape[1] < conv.reach:
        raise ValueError(f"the state holds {state.shape[1]} steps, but the convolution reaches back {conv.reach}")
    if skip is not None and not (0 <= skip <= state.shape[1] and conv.weight.shape[0] == x.shape[2]):
        raise ValueError("a skip must lie within the history, and needs an output of the input's shape")
    return stream_conv_reference(x, conv, state, slots, live=live, slope=slope, skip=skip, residual=residual, tanh=tanh)


def stream_delay(x: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    """Delays x [B, T, C] by the H steps of `state` [S, H, C]."""
    return stream_delay_reference(x, state, slots)


def stream_conv_reference(
    x: Tensor,
    conv: ConvWeight,
    state: Tensor,
    slots: Tensor,
    *,
    live: Live | None = None,
    slope: float = 1.0,
    skip: int | None = None,
    residual: Tensor | None = None,
    tanh: bool = False,
) -> Tensor:
    rows, steps, _ = x.shape
    window = _slide(x, state, slots, live)
    read = window[:, : steps + conv.reach]
    if slope != 1:
        read = F.leaky_relu(read, slope, inplace=skip is None)
    # As an image of height 1 the window is already channels last, the layout in which oneDNN is fastest.
    y = F.conv2d(read.unsqueeze(1).permute(0, 3, 1, 2), conv.weight, conv.bias, dilation=(1, conv.dilation))
    y = y.permute(0, 2, 3, 1).reshape(rows, steps * conv.stride, -1)
    if skip is not None:
        y += window[:, skip : skip + steps]
    if residual is not None:
        y += residual
    return y.tanh_() if tanh else y


def stream_delay_reference(x: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    return _slide(x, state, slots, None)[:, : x.shape[1]]


def _slide(x: Tensor, state: Tensor, slots: Tensor, live: Live | None) -> Tensor:
    """Returns the window, [B, H + T, C], and saves its end as the new state."""
    window = torch.cat((state.index_select(0, slots), x), 1)
    if live is not None:
        _silence(window, live, live.lag + state.shape[1])
    state.index_copy_(0, slots, window[:, x.shape[1] :])
    return window


def _silence(window: Tensor, live: Live, behind: int) -> None:
    width = window.shape[1]
    if not window.is_cpu:
        position = live.start[:, None] * live.rate - behind + torch.arange(width, device=window.device)
        window.masked_fill_(((position < 0) | (position >= live.length[:, None] * live.rate))[..., None], 0)
        return
    for row, (start, length) in enumerate(zip(live.start.tolist(), live.length.tolist(), strict=True)):
        first = behind - start * live.rate
        if first > 0:
            window[row, :first].zero_()
        if (end := first + length * live.rate) < width:
            window[row, max(end, 0) :].zero_()
