"""What a voice's recording is turned into before any network sees it. All of it runs on the CPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.codecs.token2wav.config import MELS
from antiphon.model_defs.codecs.token2wav.excitation import FRAME_SAMPLES, RATE
from antiphon.model_defs.networks.whisper import mel_filters

_ZERO_CROSSINGS = 6
_CUTOFF = 0.99  # of the lower Nyquist frequency
_BLOCK_SAMPLES = 1 << 14


def resample(samples: Tensor, rate: int, target: int) -> Tensor:
    """Resamples by a short Hann-windowed sinc. A sharper filter would change the top mel bins, and so some codes."""
    if rate == target:
        return samples
    crossings_per_sample = _CUTOFF * min(1, target / rate)
    reach = math.ceil(_ZERO_CROSSINGS / crossings_per_sample)
    windows = F.pad(samples, (reach, reach)).unfold(0, 2 * reach + 1, 1)
    step = math.gcd(rate, target)  # output samples fall on multiples of step / target between two inputs
    offsets = torch.arange(-reach, reach + 1) - torch.arange(0, target, step, dtype=torch.float64)[:, None] / target
    crossings = (offsets * crossings_per_sample).clamp(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    taper = (crossings * math.pi / 2 / _ZERO_CROSSINGS).cos().square()
    filters = (crossings.sinc() * taper * crossings_per_sample).float()
    blocks = torch.arange(0, len(samples) * target, rate).split(_BLOCK_SAMPLES)
    return torch.cat([(windows[times // target] * filters[times % target // step]).sum(1) for times in blocks])


def kaldi_fbank(samples: Tensor) -> Tensor:
    """16 kHz samples to [frames, 80] log energies, by Kaldi's defaults without dither: 25 ms frames every 10 ms."""
    frames = samples.unfold(0, 400, 160)
    frames = frames - frames.mean(1, keepdim=True)
    frames = frames - 0.97 * torch.cat((frames[:, :1], frames[:, :-1]), 1)
    power = torch.fft.rfft(frames * torch.hann_window(400, periodic=False) ** 0.85, 512).abs().square()

    low, high = (1127 * math.log1p(hertz / 700) for hertz in (20, 8000))
    corners = low + torch.arange(MELS + 2) * ((high - low) / (MELS + 1))  # of triangles on the mel scale
    above = 1127 * (1 + torch.linspace(0, 8000, 257)[:, None] / 700).log() - corners
    widths = corners.diff()
    energies: Tensor = power @ torch.minimum(above[:, :-2] / widths[:-1], -above[:, 2:] / widths[1:]).clamp_min(0)
    return energies.clamp_min(torch.finfo(torch.float32).eps).log()


def prompt_mel(samples: Tensor) -> Tensor:
    """24 kHz samples to the [frames, 80] log magnitudes that the flow predicts and the vocoder reads."""
    size = 4 * FRAME_SAMPLES
    margin = (size - FRAME_SAMPLES) // 2
    frames = F.pad(samples[None], (margin, margin), "reflect")[0].unfold(0, size, FRAME_SAMPLES)
    power = torch.view_as_real(torch.fft.rfft(frames * torch.hann_window(size))).square().sum(2)
    return F.linear((power + 1e-9).sqrt(), mel_filters(MELS, size, RATE, 8000)).clamp_min(1e-5).log()
