"""A vocoder's last step: from predicted log magnitudes and phases to samples, by a short inverse STFT."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._sine import sine
from ._triton import cdiv, jit, next_power_of_2, tl, use_triton

_LOUDEST = 100.0  # magnitude
_BLOCK_HOPS = 64


def fourier_basis(size: int) -> Tensor:
    """[size + 2, size]: the real then the imaginary parts of a DFT under a Hann window. Row 0 is the window itself."""
    spectra = torch.fft.rfft(torch.hann_window(size, dtype=torch.float64).diag(), dim=0)
    return torch.cat((spectra.real, spectra.imag)).float().contiguous()


def inverse_stft(x: Tensor, basis: Tensor, lengths: Tensor, hop: int, limit: float) -> Tensor:
    """float32 [B, T, size + 2] to [B, (T - 1) * hop]. Row b has `lengths[b]` centred frames, and zeros after them.

    With x = (a, b), the magnitudes are min(exp(a), 100) and the phases are sin(b). Samples are clamped to `limit`.
    """
    size = basis.shape[1]
    if x.shape[2] != size + 2 or size % (2 * hop) or hop != next_power_of_2(hop):
        raise ValueError(f"frames must hold {size + 2} values, and the hop be a power of 2 that divides {size // 2}")
    if not use_triton(x):
        return inverse_stft_reference(x, basis, lengths, hop, limit)
    rows, frames, _ = x.shape
    y = x.new_empty((rows, (frames - 1) * hop))
    _overlap_add[(cdiv(frames - 1, _BLOCK_HOPS), rows)](
        x.contiguous(),
        basis.contiguous(),
        lengths.contiguous(),
        y,
        frames,
        float(limit),
        _LOUDEST,
        SIZE=size,
        HOP=hop,
        BLOCK_HOPS=_BLOCK_HOPS,
        BLOCK_BINS=next_power_of_2(size // 2 + 1),
    )
    return y


def inverse_stft_reference(x: Tensor, basis: Tensor, lengths: Tensor, hop: int, limit: float) -> Tensor:
    frames, size = x.shape[1], basis.shape[1]
    outside = (torch.arange(frames, device=x.device) >= lengths[:, None])[..., None]
    levels, angles = x.unflatten(2, (2, -1)).movedim(2, 0).contiguous()
    magnitudes, phases = levels.exp().clamp_max_(_LOUDEST), angles.sin()
    magnitudes[..., 1:-1] *= 2  # these bins stand for their mirror images too
    pieces = torch.cat((magnitudes * phases.cos(), magnitudes * phases.sin()), 2) @ (basis / size)

    def overlapped(pieces: Tensor) -> Tensor:
        total = F.pad(torch.zeros_like(pieces[..., :hop]), (0, 0, 0, size // hop))
        for shift, part in enumerate(pieces.split(hop, 2)):
            total[:, shift : shift + frames] += part
        return total[:, size // 2 // hop :][:, : frames - 1]

    y = overlapped(pieces.masked_fill_(outside, 0)) / overlapped(basis[0].square() * ~outside)
    return y.masked_fill_(outside[:, 1:], 0).clamp_(-limit, limit).flatten(1)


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
    """Each hop of output gathers from the frames that cover it, so nothing is written twice."""
    bins: tl.constexpr = SIZE // 2 + 1
    row = tl.program_id(1).to(tl.int64)
    hop = tl.program_id(0) * BLOCK_HOPS + tl.arange(0, BLOCK_HOPS)[:, None]
    band = tl.arange(0, BLOCK_BINS)
    sample = tl.arange(0, HOP)[None, :]
    length = tl.minimum(tl.load(lengths_ptr + row), frames)
    share = tl.where((band == 0) | (band == bins - 1), 1 / SIZE, 2 / SIZE)[None, :]

    y = tl.zeros((BLOCK_HOPS, HOP), tl.float32)
    envelope = tl.zeros((BLOCK_HOPS, HOP), tl.float32)
    for shift in range(SIZE // HOP):
        frame = hop + SIZE // 2 // HOP - shift
        covers = (frame >= 0) & (frame < length)
        present = covers & (band[None, :] < bins)
        at = x_ptr + (row * frames + frame) * 2 * bins + band[None, :]
        magnitude = tl.where(present, tl.minimum(tl.exp(tl.load(at, present, 0.0)), loudest) * share, 0.0)
        phase = sine(tl.load(at + bins, present, 0.0))
        real, imaginary = magnitude * sine(phase + 1.5707963267948966), magnitude * sine(phase)

        column = basis_ptr + shift * HOP + sample
        cosines = tl.load(column + band[:, None] * SIZE, band[:, None] < bins, 0.0)
        sines = tl.load(column + (band[:, None] + bins) * SIZE, band[:, None] < bins, 0.0)
        y += tl.sum(real[:, :, None] * cosines[None, :, :] + imaginary[:, :, None] * sines[None, :, :], 1)
        window = tl.load(column)
        envelope += tl.where(covers, window * window, 0.0)

    inside = hop < length - 1
    y = tl.where(inside, tl.minimum(tl.maximum(y / tl.where(inside, envelope, 1.0), -limit), limit), 0.0)
    tl.store(y_ptr + (row * (frames - 1) + hop) * HOP + sample, y, hop < frames - 1)
