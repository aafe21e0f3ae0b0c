"""Convolution over a stream in which each output channel reads one input channel, or a few neighbouring ones."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.stream_history import WINDOW_VARIES, live_span, read_window, save_history, slide, window_arguments
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.layer_norm import layer_normed
from antiphon.kernels.support.snake import half_snake_, half_snaked
from antiphon.kernels.support.triton_api import cdiv, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

NORM_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class DepthwiseWeight:
    """A depthwise convolution's weight and bias, as `pack_depthwise` or `pack_depthwise_transpose` lays them out."""

    weight: Tensor  # [taps, Cin / Cout, stride, Cout], oldest tap first
    bias: Tensor  # [Cout]

    @property
    def reach(self) -> int:
        """The steps of history it needs."""
        return len(self.weight) - 1

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] * self.weight.shape[3]


def pack_depthwise(weight: Tensor, bias: Tensor) -> DepthwiseWeight:
    """Packs the weight of a `conv1d` with a group for each output, [Cout, Cin / Cout, K]."""
    return DepthwiseWeight(weight.permute(2, 1, 0).unsqueeze(2).contiguous(), bias.contiguous())


def pack_depthwise_transpose(weight: Tensor, bias: Tensor, stride: int) -> DepthwiseWeight:
    """Packs the weight of a `conv_transpose1d` with a group for each output, [Cin, 1, K]."""
    if weight.shape[1] != 1 or weight.shape[2] % stride or len(weight) % len(bias):
        raise ValueError(f"{list(weight.shape)} is no {len(bias)} groups of whole strides of {stride}")
    phases = weight.reshape(len(bias), len(weight) // len(bias), -1, stride).flip(2)
    return DepthwiseWeight(phases.permute(2, 1, 3, 0).contiguous(), bias.contiguous())


@checked("state")
def stream_depthwise(
    x: Tensor,
    conv: DepthwiseWeight,
    state: Tensor,
    slots: Tensor,
    *,
    norm: Tensor | None = None,
    half_snake: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Convolves [B, T, Cin] to [B, T * stride, Cout], causally, with the history in `state` [S, reach, Cin].

    Then, if asked, LayerNorm with the gain and bias in `norm` [2, Cout], and a `half_snake` as in `stream_conv`.
    The weight and all arithmetic are float32. The output has the input's dtype, unless `dtype` names another.
    """
    taps, _, stride, outputs = conv.weight.shape
    if x.shape[2] != conv.inputs or state.shape[1:] != (conv.reach, conv.inputs):
        raise ValueError(f"the convolution takes {conv.inputs} channels, and a state of {conv.reach} steps")
    if norm is not None and norm.shape != (2, outputs):
        raise ValueError("a norm needs a gain and a bias for each output")
    if half_snake is not None and half_snake.shape != (2, outputs // 2):
        raise ValueError("a half snake needs a frequency and a gain for half of the outputs")
    if not use_triton(x):
        return stream_depthwise_reference(x, conv, state, slots, norm=norm, half_snake=half_snake, dtype=dtype)
    rows, steps, _ = x.shape
    y = x.new_empty((rows, steps * stride, outputs), dtype=dtype)
    window = window_arguments(x, state, slots, None)
    _convolve_depthwise[lambda s: (cdiv(steps * stride, s["BLOCK_STEPS"]), rows)](
        **window,
        weight_ptr=conv.weight,
        bias_ptr=conv.bias,
        norm_ptr=None if norm is None else norm.contiguous(),
        half_snake_ptr=None if half_snake is None else half_snake.contiguous(),
        y_ptr=y,
        epsilon=NORM_EPSILON,
        OUTPUTS=outputs,
        TAPS=taps,
        STRIDE=stride,
        BLOCK_OUT=next_power_of_2(outputs),
    )
    save_history(window)
    return y


def stream_depthwise_reference(
    x: Tensor,
    conv: DepthwiseWeight,
    state: Tensor,
    slots: Tensor,
    *,
    norm: Tensor | None = None,
    half_snake: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    (rows, steps, _), (_, _, stride, outputs) = x.shape, conv.weight.shape
    members = slide(x, state, slots, None).unflatten(2, (1, outputs, -1)).movedim(4, 0).contiguous()
    y = conv.bias.expand(rows, steps, stride, outputs).clone(memory_format=torch.contiguous_format)
    for tap, weights in enumerate(conv.weight):
        for member, weight in zip(members[:, :, tap : tap + steps], weights, strict=True):
            y.addcmul_(member, weight)
    y = y.flatten(1, 2)
    if norm is not None:
        y = F.layer_norm(y, (outputs,), norm[0], norm[1], NORM_EPSILON)
    return (y if half_snake is None else half_snake_(y, half_snake)).to(dtype or x.dtype)


@tuned(
    sm_100=1,
    BLOCK_STEPS=lambda s: (cdiv(1024, s["BLOCK_OUT"]), cdiv(2048, s["BLOCK_OUT"])),
    num_warps=(8, 8),
    maxnreg=(128, 128),  # left to itself, ptxas stops at 40 registers and spills
)
@jit(varying=WINDOW_VARIES)
def _convolve_depthwise(
    x_ptr: tl.tensor,
    state_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    start_ptr: tl.tensor | None,
    length_ptr: tl.tensor | None,
    rate: tl.tensor,
    lag: tl.tensor,
    steps: tl.tensor,
    history: tl.tensor,
    slot_stride: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor | None,
    half_snake_ptr: tl.tensor | None,
    y_ptr: tl.tensor,
    epsilon: tl.tensor,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Computes every channel of a few output steps, as the norm needs them all."""
    members: tl.constexpr = CHANNELS // OUTPUTS
    row = tl.program_id(1).to(tl.int64)
    step = tl.program_id(0) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)[:, None]
    output = tl.arange(0, BLOCK_OUT)[None, :]
    real = output < OUTPUTS
    past, fresh = state_ptr + tl.load(slots_ptr + row) * slot_stride, x_ptr + row * steps * CHANNELS
    first, end = live_span(start_ptr, length_ptr, row, rate, lag + history, history + steps)

    y = tl.zeros((BLOCK_STEPS, BLOCK_OUT), tl.float32) + tl.load(bias_ptr + output, real, 0.0)
    for i in range(TAPS * members):
        index, channel = step // STRIDE + i // members, output * members + i % members
        x = read_window(past, fresh, history, first, end, index, channel, CHANNELS)
        y += x * tl.load(weight_ptr + (i * STRIDE + step % STRIDE) * OUTPUTS + output, real, 0.0)

    if norm_ptr is not None:
        y = layer_normed(y, norm_ptr, norm_ptr + OUTPUTS, output, epsilon, OUTPUTS)
    if half_snake_ptr is not None:
        y = half_snaked(y, half_snake_ptr, output, OUTPUTS // 2)
    tl.store(y_ptr + (row * steps * STRIDE + step) * OUTPUTS + output, y, real & (step < steps * STRIDE))
