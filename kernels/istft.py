"""A vocoder's last step: from predicted log magnitudes and phases to samples, by a short inverse STFT."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.stream_history import WINDOW_VARIES, live_span, read_window, save_history, slide, window_arguments
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.sine import sine
from antiphon.kernels.support.triton_api import cdiv, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import tuned

SILENT = -60.0  # a log magnitude, and so what the frames before a stream hold
_LOUDEST = 100.0  # magnitude


def fourier_basis(size: int) -> Tensor:
    """A DFT's basis under a Hann window, [size + 2, size]: real parts, then imaginary. Row 0 is the window itself."""
    spectra = torch.fft.rfft(torch.hann_window(size, dtype=torch.float64).diag(), dim=0)
    return torch.cat((spectra.real, spectra.imag)).float().contiguous()


@checked()
def inverse_stft(x: Tensor, basis: Tensor, lengths: Tensor, hop: int, limit: float) -> Tensor:
    """Turns spectra, float32 [B, T, size + 2], into samples [B, (T - 1) * hop]. Row b has `lengths[b]` centred frames.

    With x = (a, b), the magnitudes are min(exp(a), 100) and the phases are sin(b). Samples are clamped to `limit`.
    """
    size = _checked_size(x, basis, hop)
    if not use_triton(x):
        return inverse_stft_reference(x, basis, lengths, hop, limit)
    rows, frames, _ = x.shape
    y = x.new_empty((rows, (frames - 1) * hop))
    _overlap_add[lambda s: (cdiv(frames - 1, s["BLOCK_HOPS"]), rows)](
        x.contiguous(),
        basis.contiguous(),
        lengths.contiguous(),
        y,
        frames,
        float(limit),
        _LOUDEST,
        SIZE=size,
        HOP=hop,
        BLOCK_BINS=next_power_of_2(size // 2 + 1),
    )
    return y


@checked("state")
def stream_inverse_stft(x: Tensor, basis: Tensor, state: Tensor, slots: Tensor, hop: int) -> Tensor:
    """Turns spectra, float32 [B, T, size + 2], into samples [B, T * hop], from half a hop before the first new frame.

    With x = (a, b), the magnitudes are 1 / (exp(-a) + 1 / 100) and the phases are b. Each frame's samples are clipped
    to the window's height. `state` [S, size / hop, size + 2] holds the frames before, and starts as `SILENT`.
    """
    size = _checked_size(x, basis, hop)
    if state.shape[1:] != (size // hop, size + 2) or hop == 1:
        raise ValueError(f"the state must hold {size // hop} frames, and the hop be even")
    if not use_triton(x):
        return stream_inverse_stft_reference(x, basis, state, slots, hop)
    rows, frames, _ = x.shape
    y = x.new_empty((rows, frames * hop))
    window = window_arguments(x, state, slots, None)
    _overlap_add_stream[lambda s: (cdiv(frames + 1, s["BLOCK_HOPS"]), rows)](
        **window,
        basis_ptr=basis.contiguous(),
        y_ptr=y,
        silent=SILENT,
        loudest=_LOUDEST,
        HOP=hop,
        BLOCK_BINS=next_power_of_2(size // 2 + 1),
    )
    save_history(window)
    return y


def _checked_size(x: Tensor, basis: Tensor, hop: int) -> int:
    size = basis.shape[1]
    if x.shape[2] != size + 2 or size % (2 * hop) or hop != next_power_of_2(hop):
        raise ValueError(f"frames must hold {size + 2} values, and the hop be a power of 2 that divides {size // 2}")
    return size


def inverse_stft_reference(x: Tensor, basis: Tensor, lengths: Tensor, hop: int, limit: float) -> Tensor:
    frames, size = x.shape[1], basis.shape[1]
    outside = (torch.arange(frames, device=x.device) >= lengths[:, None])[..., None]
    levels, angles = x.unflatten(2, (2, -1)).movedim(2, 0).contiguous()
    pieces = _pieces(levels.exp().clamp_max_(_LOUDEST), angles.sin(), basis)

    def overlapped(pieces: Tensor) -> Tensor:
        total = F.pad(torch.zeros_like(pieces[..., :hop]), (0, 0, 0, size // hop))
        for shift, part in enumerate(pieces.split(hop, 2)):
            total[:, shift : shift + frames] += part
        return total[:, size // 2 // hop :][:, : frames - 1]

    y = overlapped(pieces.masked_fill_(outside, 0)) / overlapped(basis[0].square() * ~outside)
    return y.masked_fill_(outside[:, 1:], 0).clamp_(-limit, limit).flatten(1)


def stream_inverse_stft_reference(x: Tensor, basis: Tensor, state: Tensor, slots: Tensor, hop: int) -> Tensor:
    frames, history, height = x.shape[1], state.shape[1], basis[0].square()
    levels, phases = slide(x, state, slots, None).unflatten(2, (2, -1)).movedim(2, 0).contiguous()
    magnitudes = levels.clamp_min(SILENT).neg_().exp_().add_(1 / _LOUDEST).reciprocal_()
    parts = _pieces(magnitudes, phases, basis).clamp_(-height, height).split(hop, 2)
    y = torch.stack([part[:, history - 1 - shift :][:, : frames + 1] for shift, part in enumerate(parts)]).sum(0)
    return (y / height.view(-1, hop).sum(0)).flatten(1)[:, hop // 2 : -hop // 2].contiguous()


def _pieces(magnitudes: Tensor, phases: Tensor, basis: Tensor) -> Tensor:
    """Each frame's samples, under the window."""
    magnitudes[..., 1:-1] *= 2  # these bins stand for their mirror images too
    return torch.cat((magnitudes * phases.cos(), magnitudes * phases.sin()), 2) @ (basis / basis.shape[1])


@jit()
def _piece(magnitude: tl.tensor, phase: tl.tensor, column: tl.tensor, band: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The inverse DFT of [frames, bins], windowed. `column` points to the basis' first row; `band` numbers the bins."""
    bins: tl.constexpr = SIZE // 2 + 1
    magnitude *= tl.where((band == 0) | (band == bins - 1), 1 / SIZE, 2 / SIZE)[None, :]
    real, imaginary = magnitude * sine(phase + 1.5707963267948966), magnitude * sine(phase)
    cosines = tl.load(column + band[:, None] * SIZE, band[:, None] < bins, 0.0)
    sines = tl.load(column + (band[:, None] + bins) * SIZE, band[:, None] < bins, 0.0)
    return tl.sum(real[:, :, None] * cosines[None, :, :] + imaginary[:, :, None] * sines[None, :, :], 1)


@tuned(BLOCK_HOPS=(64, 128), num_warps=(4, 8))
@jit(varying=["lengths_ptr", "frames"])
def _overlap_add(
    x_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    y_ptr: tl.tensor,
    frames: tl.tensor,
    limit: tl.tensor,
    loudest: tl.tensor,
    SIZE: tl.constexpr,
    HOP: tl.constexpr,
    BLOCK_HOPS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    """Gathers each hop of output from the frames that cover it, so that nothing is written twice."""
    bins: tl.constexpr = SIZE // 2 + 1
    row = tl.program_id(1).to(tl.int64)
    hop = tl.program_id(0) * BLOCK_HOPS + tl.arange(0, BLOCK_HOPS)[:, None]
    band = tl.arange(0, BLOCK_BINS)
    sample = tl.arange(0, HOP)[None, :]
    length = tl.minimum(tl.load(lengths_ptr + row), frames)

    y = tl.zeros((BLOCK_HOPS, HOP), tl.float32)
    envelope = tl.zeros((BLOCK_HOPS, HOP), tl.float32)
    for shift in range(SIZE // HOP):
        frame = hop + SIZE // 2 // HOP - shift
        covers = (frame >= 0) & (frame < length)
        present = covers & (band[None, :] < bins)
        at = x_ptr + (row * frames + frame) * 2 * bins + band[None, :]
        magnitude = tl.where(present, tl.minimum(tl.exp(tl.load(at, present, 0.0)), loudest), 0.0)
        column = basis_ptr + shift * HOP + sample
        y += _piece(magnitude, sine(tl.load(at + bins, present, 0.0)), column, band, SIZE)
        window = tl.load(column)
        envelope += tl.where(covers, window * window, 0.0)

    inside = hop < length - 1
    y = tl.where(inside, tl.minimum(tl.maximum(y / tl.where(inside, envelope, 1.0), -limit), limit), 0.0)
    tl.store(y_ptr + (row * (frames - 1) + hop) * HOP + sample, y, hop < frames - 1)


@tuned(BLOCK_HOPS=(64, 128), num_warps=(4, 8))
@jit(varying=WINDOW_VARIES)
def _overlap_add_stream(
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
    basis_ptr: tl.tensor,
    y_ptr: tl.tensor,
    silent: tl.tensor,
    loudest: tl.tensor,
    CHANNELS: tl.constexpr,
    HOP: tl.constexpr,
    BLOCK_HOPS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    """Overlap-add for a stream. Hop 0 starts with the last old frame. Half of it and of hop `steps` are output."""
    bins: tl.constexpr = CHANNELS // 2
    size: tl.constexpr = CHANNELS - 2
    row = tl.program_id(1).to(tl.int64)
    hop = tl.program_id(0) * BLOCK_HOPS + tl.arange(0, BLOCK_HOPS)[:, None]
    band = tl.arange(0, BLOCK_BINS)
    sample = tl.arange(0, HOP)[None, :]
    past, fresh = state_ptr + tl.load(slots_ptr + row) * slot_stride, x_ptr + row * steps * CHANNELS
    first, end = live_span(start_ptr, length_ptr, row, rate, lag + history, history + steps)

    y = tl.zeros((BLOCK_HOPS, HOP), tl.float32)
    envelope = tl.zeros((1, HOP), tl.float32)
    for shift in range(size // HOP):
        frame = hop + history - 1 - shift
        level = read_window(past, fresh, history, first, end, frame, band[None, :], CHANNELS)
        phase = read_window(past, fresh, history, first, end, frame, bins + band[None, :], CHANNELS)
        magnitude = 1 / (tl.exp(-tl.maximum(level, silent)) + 1 / loudest)
        column = basis_ptr + shift * HOP + sample
        window = tl.load(column)
        height = window * window
        y += tl.minimum(tl.maximum(_piece(magnitude, phase, column, band, size), -height), height)
        envelope += height

    at = hop * HOP + sample - HOP // 2
    tl.store(y_ptr + row * steps * HOP + at, y / envelope, (at >= 0) & (at < steps * HOP))
