"""The snake activation, x + gain * sin(frequency * x) ** 2. A half snake leaves the later channels to leaky ReLU."""

import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.support.sine import folded_sine
from antiphon.kernels.support.triton_api import jit, tl


def half_snake_(x: Tensor, snake: Tensor) -> Tensor:
    """Applies the half snake in place. `snake` is from `pack_snake`."""
    waving, leaking = x[..., : snake.shape[1]], x[..., snake.shape[1] :]
    waving.addcmul_((waving * snake[0]).sin_().square_(), snake[1])
    F.leaky_relu_(leaking, 0.01)
    return x


@jit()
def snaked(x: tl.tensor, snake_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Applies the snake to float32. Channels from `CHANNELS` on pass unchanged."""
    frequency = tl.load(snake_ptr + channel, channel < CHANNELS, 0.0)
    gain = tl.load(snake_ptr + CHANNELS + channel, channel < CHANNELS, 0.0)
    wave, _turns = folded_sine(x * frequency)
    return x + wave * wave * gain


@jit()
def half_snaked(x: tl.tensor, snake_ptr: tl.tensor, channel: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.where((channel >= HALF) & (x < 0), x * 0.01, snaked(x, snake_ptr, channel, HALF))
