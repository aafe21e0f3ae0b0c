"""What half precision costs the codecs whose trained weights are public and small: Mimi's and Piper's.

Each decodes the same input with float32 products and with float16 ones. On a card those are the real kernels. On a CPU
they are the torch references, which round each operand and keep the sums in float32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from antiphon.engine.runner import Runner, uncaptured
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Clip, Precision, Setup, computing_on
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, RATE
from antiphon.model_defs.mimi.model import Loopback
from antiphon.model_defs.piper.model import Piper
from antiphon.model_defs.piper.phonemes import phoneme_ids
from antiphon.scheduler.events import Samples
from antiphon.scheduler.limits import Limits

SENTENCE = "The tide had turned by noon, and the small boats swung slowly round to face the open sea."

_SLOT = 1


def codec_decibels(
    device: torch.device | str = "cpu", speech: Clip | None = None, weights: str | None = None
) -> dict[str, float]:
    """Each codec's float32 audio over its difference from float16 audio, in dB by name, on the default weights.

    Piper speaks `SENTENCE`. Mimi hears `speech`, or else what Piper has spoken.
    """

    def both(decode: Callable[[Setup], Clip]) -> list[Clip]:
        memories = {each: Memory(1, torch.device(device)) for each in (Precision.FLOAT32, Precision.BFLOAT16)}
        return [decode(Setup(weights, each, Limits(sessions=1), memory)) for each, memory in memories.items()]

    with computing_on(torch.device(device)):
        spoken = both(_spoken)
        pairs = {"mimi": both(lambda setup: _looped(setup, speech or spoken[0])), "piper": spoken}
    return {name: decibels(exact.samples, rounded.samples) for name, (exact, rounded) in pairs.items()}


def decibels(exact: Samples, rounded: Samples) -> float:
    """The ratio of a signal to its error. Infinite where there is none."""
    with np.errstate(divide="ignore"):
        return float(20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(exact - rounded)))


def _spoken(setup: Setup) -> Clip:
    voice = Piper(setup).voices.get(None)
    ids, vocoder = next(phoneme_ids(voice.config, SENTENCE)), voice.vocoder
    prior, lengths = _call(setup, voice.text, np.array(ids), len(ids), 0)
    frames = int(lengths.sum())
    latents = _call(setup, voice.flow, prior.repeat(lengths, 0), frames, 0, 0)
    flushed = np.pad(latents, ((0, -(-vocoder.lag_samples // vocoder.hop_samples)), (0, 0)))
    samples = _call(setup, vocoder, flushed, 0, frames)[vocoder.lag_samples :]
    return Clip(samples[: frames * vocoder.hop_samples], voice.rate)


def _looped(setup: Setup, speech: Clip) -> Clip:
    tick, samples = Loopback(setup).tick, speech.at(RATE)
    frames = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    return Clip(np.concatenate([_call(setup, tick, frame) for frame in frames]), RATE)


def _call(setup: Setup, stage: Stage, *inputs: object) -> Any:
    runner = Runner(setup.device, uncaptured if setup.device.type == "cuda" else None)
    return next(iter(runner.launch(stage, [_SLOT], [inputs])()))
