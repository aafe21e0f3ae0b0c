"""HiFT's source: the pitch of each mel frame, then its harmonics and noise as one signal."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.codecs.token2wav.config import MELS
from antiphon.model_defs.loading.weights import Weights

RATE = 24_000
FRAME_SAMPLES = 480

_LAYERS = 5
_HARMONICS = 9
_AMPLITUDE = 0.1
_VOICED_HERTZ = 10
_VOICED_NOISE = 0.003
_UNVOICED_NOISE = _AMPLITUDE / 3


class Excitation:
    """Makes the vocoder's source signal. Pitch and phase are float64: at 10,000 radians, float32 rounds by 0.001."""

    def __init__(self, weights: Weights, width: int) -> None:
        self._layers = []
        for index in range(_LAYERS):
            name = f"f0_predictor.condnet.{2 * index}"
            weight = weights.normed(name, width, width if index else MELS, 3)
            self._layers.append((weight.flatten(1).double(), weights.get(f"{name}.bias", width).double()))
        self._head = [part.double() for part in weights.affine("f0_predictor.classifier", 1, width)]
        mix, self._bias = weights.affine("m_source.l_linear", 1, _HARMONICS)
        self._mix = mix[0] * _AMPLITUDE
        self._noise_gain = mix.norm()  # a mix of one normal noise per harmonic is a single normal noise
        self._multiples = torch.arange(1, _HARMONICS + 1, dtype=torch.float64, device=weights.device) / RATE
        from_centre = torch.arange(FRAME_SAMPLES, device=weights.device) - (FRAME_SAMPLES - 1) / 2
        self._from_centre = from_centre.view(2, -1, 1)

    def __call__(self, mel: Tensor, frames: Tensor, noise: Tensor) -> Tensor:
        """Makes the source, [B, T * 480], from mel [B, T, 80] with `frames` valid, and as much normal noise."""
        hertz = self._pitch(mel, frames)
        turns = hertz * self._multiples % 1  # per sample, [B, T, harmonics]
        centres = (turns.cumsum(1) * FRAME_SAMPLES % 1 * math.tau).float()
        # The phase runs straight from one frame's centre to the next, and rests before the first and after the last.
        slopes = F.pad((turns[:, 1:] * math.tau).float(), (0, 0, 1, 1))
        halves = torch.stack((slopes[:, :-1], slopes[:, 1:]), 2)
        phases = torch.addcmul(centres[:, :, None, None], halves[:, :, :, None], self._from_centre)
        tones = (phases.sin_() @ self._mix).flatten(2)
        noise = noise.view_as(tones) * self._noise_gain
        mixed = torch.where(hertz > _VOICED_HERTZ, tones + noise * _VOICED_NOISE, noise * _UNVOICED_NOISE)
        return (mixed + self._bias).tanh_().flatten(1)

    def _pitch(self, mel: Tensor, frames: Tensor) -> Tensor:
        """Predicts each frame's pitch, [B, T, 1] in hertz, and 0 past each row's end."""
        outside = (torch.arange(mel.shape[1], device=mel.device) >= frames[:, None])[..., None]
        x = mel.double()
        for layer in self._layers:
            x = F.elu(F.linear(F.pad(x.masked_fill(outside, 0), (0, 0, 1, 1)).unfold(1, 3, 1).flatten(2), *layer))
        return F.linear(x, *self._head).abs_().masked_fill_(outside, 0)
