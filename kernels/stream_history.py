"""A stream's window: the history that its slot holds, then the new steps. Kernels read it without building it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, jit, tl, use_triton
from antiphon.kernels.support.tuning import tuned

WINDOW_VARIES = ["slots_ptr", "start_ptr", "length_ptr", "rate", "lag", "steps", "history"]


@dataclass(frozen=True, eq=False)
class Live:
    """The part of a window that is inside its utterance. The rest reads as zero, which is a convolution's padding.

    Index w of a window with H steps of history is position start * rate - lag - H + w; inside is [0, length * rate).
    """

    start: Tensor  # int32 [B], frames
    length: Tensor  # int32 [B], frames
    rate: int  # steps per frame at this layer
    lag: int  # steps by which this layer's input trails the stream


@checked("state")
def stream_delay(x: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    """Delays x [B, T, C] by the H steps of `state` [S, H, C]."""
    if not use_triton(x):
        return stream_delay_reference(x, state, slots)
    rows, steps, channels = x.shape
    y = x.new_empty(x.shape)
    window = window_arguments(x, state, slots, None)
    _delay[lambda s: (rows, cdiv(channels, s["BLOCK"]), cdiv(steps, s["BLOCK"]))](**window, y_ptr=y)
    save_history(window)
    return y


def window_arguments(x: Tensor, state: Tensor | None, slots: Tensor, live: Live | None) -> dict[str, Any]:
    """What every kernel needs to read the window, which is never built."""
    if state is not None and not (state[0].is_contiguous() and state.dtype == x.dtype):
        raise ValueError("each slot's state must be contiguous, and have the input's dtype")
    return {
        "x_ptr": x.contiguous(),
        "state_ptr": state,
        "slots_ptr": slots.contiguous(),
        "start_ptr": None if live is None else live.start.contiguous(),
        "length_ptr": None if live is None else live.length.contiguous(),
        "rate": 0 if live is None else live.rate,
        "lag": 0 if live is None else live.lag,
        "steps": x.shape[1],
        "history": 0 if state is None else state.shape[1],
        "slot_stride": None if state is None else state.stride(0),
        "CHANNELS": x.shape[2],
    }


def save_history(window: dict[str, Any]) -> None:
    """Saves the window's end as the history, in a launch of its own, as other programs read the old history."""
    if window["history"]:
        rows, _, channels = window["x_ptr"].shape
        _advance[lambda s: (rows, cdiv(channels, s["BLOCK"]))](**window)


def stream_delay_reference(x: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    return slide(x, state, slots, None)[:, : x.shape[1]]


def slide(x: Tensor, state: Tensor | None, slots: Tensor, live: Live | None) -> Tensor:
    """Returns the window, [B, H + T, C], and saves its end as the new state."""
    window = x.clone() if state is None else torch.cat((state.index_select(0, slots), x), 1)
    if live is not None:
        silence(window, live, live.lag + window.shape[1] - x.shape[1])
    if state is not None:
        state.index_copy_(0, slots, window[:, x.shape[1] :])
    return window


def silence(window: Tensor, live: Live, behind: int) -> None:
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


@jit()
def live_span(
    start_ptr: tl.tensor | None,
    length_ptr: tl.tensor | None,
    row: tl.tensor,
    rate: tl.tensor,
    behind: tl.tensor,
    width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The window indices [first, end) that hold signal."""
    if length_ptr is None:
        first = 0
        end = width
    elif start_ptr is None:
        first = behind
        end = tl.minimum(behind + tl.load(length_ptr + row).to(tl.int32) * rate, width)
    else:
        origin = behind - tl.load(start_ptr + row).to(tl.int64) * rate  # a length may be "unknown yet": 2**31 - 1
        first = tl.minimum(tl.maximum(origin, 0), width).to(tl.int32)
        end = tl.minimum(tl.maximum(origin + tl.load(length_ptr + row).to(tl.int64) * rate, 0), width).to(tl.int32)
    return first, end


@jit()
def read_window(
    past: tl.tensor | None,
    fresh: tl.tensor,
    history: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    index: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Loads window[index, channel], where `past` and `fresh` point to a row's state and to its x."""
    at = index * CHANNELS + channel
    pointers = fresh - history * CHANNELS + at
    if past is not None:
        # Choosing between whole tiles of pointers, not between their bases, keeps the loads 16 bytes wide.
        pointers = tl.where(index < history, past + at, pointers)
    return tl.load(pointers, (index >= first) & (index < end) & (channel < CHANNELS), 0.0)


@tuned(BLOCK=(32, 64), num_warps=(4, 8))
@jit(varying=WINDOW_VARIES)
def _delay(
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
    y_ptr: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    step = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    past = state_ptr + tl.load(slots_ptr + row) * slot_stride
    first, end = live_span(start_ptr, length_ptr, row, rate, lag + history, history + steps)
    y = read_window(past, x_ptr + row * steps * CHANNELS, history, first, end, step, channel, CHANNELS)
    tl.store(y_ptr + (row * steps + step) * CHANNELS + channel, y, (step < steps) & (channel < CHANNELS))


@tuned(BLOCK=(32,), num_warps=(4,))  # scratch rows would all write one history
@jit(varying=WINDOW_VARIES)
def _advance(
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
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Shifts a row's history. One program owns some channels for all of it, and moves them down oldest first."""
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    past = state_ptr + tl.load(slots_ptr + row) * slot_stride
    first, end = live_span(start_ptr, length_ptr, row, rate, lag + history, history + steps)
    for base in range(0, history, BLOCK):
        index = base + tl.arange(0, BLOCK)[:, None]
        kept = read_window(past, x_ptr + row * steps * CHANNELS, history, first, end, steps + index, channel, CHANNELS)
        tl.debug_barrier()  # with fewer steps than history, one thread overwrites what another reads
        tl.store(past + index * CHANNELS + channel, kept, (index < history) & (channel < CHANNELS))
