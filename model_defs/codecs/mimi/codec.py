"""Mimi over a batch of slots, one frame at a time."""

import torch
from torch import Tensor

from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.codecs.mimi.config import CODEBOOKS, FRAME_SAMPLES, RATE, TINY, Config
from antiphon.model_defs.codecs.mimi.layouts import Layout, moshi_layout
from antiphon.model_defs.codecs.mimi.quantiser import UNUSED, Quantiser
from antiphon.model_defs.codecs.mimi.seanet import Downsampler, decoder_layers, downsampling, encoder_layers, upsampling
from antiphon.model_defs.codecs.mimi.transformer import Transformer
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.conv_stack import Stack

__all__ = ["CODEBOOKS", "FRAME_SAMPLES", "RATE", "Mimi"]

_CLIP_FRAMES = 16  # through the convolutions at once: a frame is 0.5 MB at their widest


class Mimi:
    """The streaming codec. Its decoder multiplies in `dtype`, and its encoder in float32, as 16 bits change codes.

    `hidden_keys` is how many of a full window's oldest keys go unseen: 0 for Moshi, and 1 for PersonaPlex.
    """

    def __init__(
        self,
        source: str,
        memory: Memory,
        *,
        hidden_keys: int = 0,
        dtype: torch.dtype = torch.float32,
        layout: Layout = moshi_layout,
    ) -> None:
        if source in GENERATED:
            loaders, config = None, TINY if source == "tiny" else Config()
        else:
            loaders = layout(Checkpoint(source))
            config = Config.of(source, loaders)
        weights = Weights(source, loaders, memory.device, Precision.FLOAT32)
        self.size = config.size
        self._device = memory.device
        self._encoder = Stack(encoder_layers(weights, config), memory)
        self._encoder_transformer = Transformer(
            weights / "encoder_transformer", config, memory, hidden_keys, torch.float32
        )
        self._downsample = Downsampler(downsampling(weights, config), memory)
        self._quantiser = Quantiser(weights, config)
        self._upsample = Stack([upsampling(weights, config)], memory)
        self._decoder_transformer = Transformer(weights / "decoder_transformer", config, memory, hidden_keys, dtype)
        self._decoder = Stack(decoder_layers(weights, config), memory, dtype)
        weights.finish(*UNUSED)

    def encode(self, slots: Tensor, samples: Tensor) -> Tensor:
        """Encodes each row's next frame, float32 [B, 1920], to int64 [B, 8]."""
        step = self._encoder_transformer.advance(slots)
        x = self._encoder_transformer(self._encoder(slots, samples[..., None]), step)
        return self._quantiser.encode(self._downsample(slots, x, step.starts == 0)[:, 0])

    def decode(self, slots: Tensor, codes: Tensor) -> Tensor:
        """Decodes each row's next codes, int64 [B, 8], to float32 [B, 1920]."""
        x = self._upsample(slots, self._quantiser.decode(codes)[:, None])
        x = self._decoder_transformer(x, self._decoder_transformer.advance(slots))
        return self._decoder(slots, x)[..., 0]

    def encode_clip(self, samples: Tensor) -> Tensor:
        """Encodes a whole clip, [N * 1920] on any device, to the [N, 8] of a fresh stream. Any thread may call it."""
        if not len(samples) or len(samples) % FRAME_SAMPLES:
            raise ValueError(
                f"a clip must be one or more frames of {FRAME_SAMPLES} samples, not {len(samples)} samples"
            )
        # Views of a lone row would get other strides than a stream's, and Triton would compile for those in mid-call.
        memory, slot = Memory(1, self._device), torch.zeros(1, dtype=torch.int64, device=self._device)
        encoder, downsample = Stack(self._encoder.layers, memory), Downsampler(self._downsample.conv, memory)
        with torch.cuda.device_of(slot):  # Triton launches on the thread's current card
            pieces = samples.to(self._device, torch.float32)[None, :, None].split(_CLIP_FRAMES * FRAME_SAMPLES, 1)
            x = self._encoder_transformer.whole(torch.cat([encoder(slot, piece) for piece in pieces], 1))
            return self._quantiser.encode(downsample(slot, x, slot == 0)[0])
