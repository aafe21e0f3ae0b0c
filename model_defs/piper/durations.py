"""VITS's stochastic duration predictor: noise, carried backwards through spline flows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.piper.layers import Conv, Norm

_BINS = 10
_BOUND = 5.0  # a spline is the identity outside this
_LEAST = 1e-3  # of a bin's width and height, and of a slope


class Durations:
    def __init__(self, width: int, weights: Weights) -> None:
        self._condition = _Net(weights, width, width, width)
        self._splines = [_Net(weights / "flows" / index, 1, width, 3 * _BINS - 1) for index in (7, 5, 3)]
        self._shift = weights.get("flows.0.m", 2, 1)[0]
        self._scale = weights.get("flows.0.minus_logs", 2, 1)[0].exp()
        self._width = width

    def __call__(self, text: Tensor, mask: Tensor, noise: Tensor, speaker_bias: Tensor | None) -> Tensor:
        """Predicts the log of each phoneme's frames, [B, N], from text [B, N, width] and noise [B, N, 2]."""
        condition = self._condition(text, mask, speaker_bias)
        moved, held = noise.unbind(2)
        for net in self._splines:
            knots = net(held[..., None], mask, condition)
            sizes, slopes = knots[..., : 2 * _BINS] * self._width**-0.5, knots[..., 2 * _BINS :]
            moved, held = held, _invert_spline(moved, sizes.unflatten(2, (2, _BINS)), slopes)
        return (held - self._shift) * self._scale


class _Net:
    """Depthwise convolutions of dilation 1, 3 and 9, between two projections."""

    def __init__(self, weights: Weights, inputs: int, width: int, outputs: int) -> None:
        self._pre, self._post = Conv(weights, "pre", width, inputs), Conv(weights, "proj", outputs, width)
        convs = weights / "convs"
        self._layers = []
        for index in range(3):
            taps, bias = convs.affine(f"convs_sep.{index}", width, 1, 3)
            norms = [Norm(convs / f"norms_{number}" / index, width) for number in (1, 2)]
            mix = Conv(convs, f"convs_1x1.{index}", width, width)
            self._layers.append((3**index, taps[:, 0].T.contiguous().unbind(), bias, norms, mix))

    def __call__(self, x: Tensor, mask: Tensor, condition: Tensor | None = None) -> Tensor:
        x = self._pre(x) if condition is None else self._pre(x) + condition
        for reach, (before, centre, after), bias, norms, mix in self._layers:
            x = x * mask
            y = torch.addcmul(bias, x, centre)
            y[:, reach:].addcmul_(x[:, :-reach], before)
            y[:, :-reach].addcmul_(x[:, reach:], after)
            x += F.gelu(norms[1](mix(F.gelu(norms[0](y)))))
        return self._post(x)


def _invert_spline(y: Tensor, sizes: Tensor, slopes: Tensor) -> Tensor:
    """Inverts a rational-quadratic spline (Durkan et al., 2019). `sizes` is [..., 2, bins]: widths, heights."""
    shares = sizes.softmax(-1) * (1 - _LEAST * _BINS) + _LEAST
    knots = F.pad(shares[..., :-1].cumsum(-1), (1, 0)) * 2 * _BOUND - _BOUND
    slopes = F.pad(F.softplus(slopes) + _LEAST, (1, 1), value=1.0)
    curve = torch.cat([F.pad(knots, (0, 1), value=_BOUND), slopes[..., None, :]], -2)  # x, y and slope at each knot
    inside = y.clamp(-_BOUND, _BOUND)
    first = (inside[..., None] >= knots[..., 1, 1:]).sum(-1)[..., None, None].expand(*y.shape, 3, 1)
    (x0, y0, d0), (x1, y1, d1) = (curve.gather(-1, at)[..., 0].unbind(-1) for at in (first, first + 1))
    height, rise = y1 - y0, inside - y0
    mean_slope = height / (x1 - x0)
    bend = rise * (d0 + d1 - 2 * mean_slope)
    a, b, c = height * (mean_slope - d0) + bend, height * d0 - bend, mean_slope * rise
    fraction = 2 * c / (b + (b * b + 4 * a * c).clamp_min(0).sqrt())
    return torch.where(y == inside, torch.lerp(x0, x1, fraction), y)
