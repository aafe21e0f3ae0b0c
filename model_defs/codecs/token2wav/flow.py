"""Speech codes to mel, a chunk at a time, in the voice with which the caches were primed."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels import normal
from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.sampler import stream_keys
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.codecs.token2wav.caches import Caches, Progress
from antiphon.model_defs.codecs.token2wav.config import (
    FRAMES_PER_CODE,
    LOOKAHEAD_CODES,
    MELS,
    SILENCE,
    SPEAKER_WIDTH,
    TINY,
    FlowConfig,
    read_config,
)
from antiphon.model_defs.codecs.token2wav.dit import Dit
from antiphon.model_defs.codecs.token2wav.encoder import Encoder
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint
from antiphon.model_defs.loading.weights import Weights, state_dict_loaders

CHUNK_CODES = 25
# A last chunk decodes its lookahead too, so it may be longer. A shape of its own spares the others that padding.
WIDTHS = (CHUNK_CODES, CHUNK_CODES + LOOKAHEAD_CODES - 1)
PRIMING_KEY = 0x5EED


class Flow(Stage):
    """The flow's stage: (codes [width + lookahead], how many are known, final) to (mel, how many frames are real).

    Unless the chunk is final, its last known codes are only looked at, and must be sent again.
    """

    name = "token2wav.flow"
    graphed = True

    def __init__(self, source: str, setup: Setup) -> None:
        if source in GENERATED:
            c, loaders = TINY if source == "tiny" else FlowConfig(), None
        else:
            checkpoint = Checkpoint(source)
            c = read_config(checkpoint.file("assets/token2wav/flow.yaml"))
            path = checkpoint.file("assets/token2wav/flow.pt")
            source, loaders = str(path), state_dict_loaders(path)
        weights = Weights(source, loaders, setup.device, Precision.FLOAT32)
        self._speaker = weights.affine("spk_embed_affine_layer", MELS, SPEAKER_WIDTH)
        self._encoder = Encoder(c, weights, setup.precision.codec_dtype)
        self._dit = Dit(c, weights / "decoder.estimator", setup.precision.codec_dtype)
        weights.finish()

        self.config = c
        self.max_batch = setup.heavy_batch
        self._memory = setup.memory
        self._precision = setup.precision
        self.caches = Caches.allocate(c, partial(setup.memory.slot_state, fill=None), setup.precision)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(width + LOOKAHEAD_CODES, np.int64), width, True) for width in WIDTHS]

    def forward(self, slots: Tensor, codes: Tensor, known: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        counts = (known - LOOKAHEAD_CODES * ~final).clamp_min(1) * FRAMES_PER_CODE
        keys = stream_keys(self._memory, slots, self.name)
        return self._advance(self.caches, slots, keys, codes, known, counts, None), counts

    def prime(self, codes: Tensor, speaker: Tensor, mel: Tensor) -> Caches:
        """One slot's caches after a voice: codes [N], its embedding, and mel [2N, MELS]. Touches no session's state."""
        if not WIDTHS[-1] <= len(codes) <= self.config.prompt_codes:
            raise ValueError(f"a voice has {WIDTHS[-1]} to {self.config.prompt_codes} codes, not {len(codes)}")

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return self._memory.zeros(1, *shape, dtype=dtype)

        caches = Caches.allocate(self.config, zeros, self._precision)
        caches.prompt_frames.fill_(len(mel))
        caches.speaker.copy_(F.linear(F.normalize(speaker[None]), *self._speaker))
        codes = F.pad(codes, (0, LOOKAHEAD_CODES), value=SILENCE)
        slots, keys, known = (codes.new_full((1,), value) for value in (0, PRIMING_KEY, len(codes)))
        self._advance(caches, slots, keys, codes[None], known, caches.prompt_frames, mel[None])
        return caches

    def _advance(
        self,
        caches: Caches,
        slots: Tensor,
        keys: Tensor,
        codes: Tensor,
        known: Tensor,
        counts: Tensor,
        mel: Tensor | None,
    ) -> Tensor:
        at = Progress(slots, caches.frames[slots], caches.prompt_frames[slots], counts)
        caches.frames[slots] = at.before + counts
        rough = self._encoder(codes, known, caches, at)
        speaker = caches.speaker[slots][:, None].expand_as(rough)
        condition = torch.cat((rough, speaker, torch.zeros_like(rough) if mel is None else mel.to(rough.dtype)), 2)
        return self._dit(chunk_noise(keys, at.before, rough.shape[1]), condition, caches, at)


def chunk_noise(keys: Tensor, before: Tensor, frames: int) -> Tensor:
    """A chunk's noise, [B, frames, MELS]. The counter is its place in its utterance, so utterances are independent."""
    return normal(keys, before, torch.arange(frames * MELS, device=keys.device)).view(-1, frames, MELS)
