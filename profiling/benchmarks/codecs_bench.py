"""The codec decoders of EasyMagpie and VoiceChat against NVIDIA's, at full size on random weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from antiphon.engine.devices import choose_precision
from antiphon.engine.runner import cuda_capture
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.easymagpie import codec as magpie
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat import codec as voicechat
from antiphon.profiling.benchmarks.timing import Side, side_by_side
from antiphon.profiling.peers import codecs_peer
from antiphon.profiling.tables import Row
from antiphon.scheduler.limits import Limits

_STREAMS = (1, 8)
_MAGPIE_FRAMES = 8
_WARM_CHUNKS = 2
_TIMED_CHUNKS = 9


class _Magpie:
    name, frames = "easymagpie", _MAGPIE_FRAMES

    def __init__(self, weights: str, memory: Memory) -> None:
        self._c = magpie.TINY_CODEC if weights == "tiny" else magpie.CodecConfig()
        self.codebooks, self.codes = self._c.num_codebooks, 1024
        setup = Setup(weights, choose_precision(None, memory.device), Limits(sessions=memory.sessions), memory)
        self._codec = magpie.Codec(weights, setup, self.codebooks, self.codes)

    def ours(self, slots: Tensor, codes: Tensor) -> Tensor:
        return self._codec.forward(slots, codes, slots == 0)

    def peer(self, device: torch.device) -> Callable[[], codecs_peer.Decoder]:
        """NVIDIA's decoder, with its weight norm folded in, as it is served."""
        decoder = codecs_peer.build_magpie(self._c)
        codecs_peer.fold_weight_norm(decoder)
        return partial(codecs_peer.magpie_decoder, self._c, decoder.to(device))


class _VoiceChat:
    name, frames = "voicechat", 1

    def __init__(self, weights: str, memory: Memory) -> None:
        self._c = voicechat.TINY_CODEC if weights == "tiny" else voicechat.RELEASED_CODEC
        self.codebooks, self.codes = self._c.codebooks, self._c.codebook_size
        precision = choose_precision(None, memory.device)
        self._codec = voicechat.Codec(self._c, Weights(weights, None, memory.device, precision), memory)

    def ours(self, slots: Tensor, codes: Tensor) -> Tensor:
        return self._codec(slots, codes[:, 0])

    def peer(self, device: torch.device) -> Callable[[], codecs_peer.Decoder]:
        return partial(codecs_peer.voicechat_decoder, codecs_peer.build_voicechat(self._c).to(device))


def run(
    device: torch.device, streams: Sequence[int] = _STREAMS, *, required: bool = True, weights: str = "random"
) -> list[Row]:
    """One row per codec and batch. Above 1, `ratio` means ours is faster. Unless `required`, peers may be missing."""
    rows: list[Row] = []
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.no_grad(), torch.random.fork_rng([]), on_device:
        for build in (_Magpie, _VoiceChat):
            codec = build(weights, Memory(max(streams), device))
            try:
                new_peer = codec.peer(device)
            except ImportError:
                if required:
                    raise
                new_peer = None
            rows += [_row(codec, new_peer() if new_peer else None, device, count) for count in streams]
    return rows


def _row(codec: _Magpie | _VoiceChat, peer: codecs_peer.Decoder | None, device: torch.device, streams: int) -> Row:
    slots = torch.arange(1, streams + 1, device=device)
    codes = torch.randint(codec.codes, (streams, codec.frames, codec.codebooks)).to(device)

    def ours() -> Tensor:
        with torch.inference_mode():
            return codec.ours(slots, codes)

    sides: list[Side] = [cuda_capture()(ours) if slots.is_cuda else ours]
    if peer is not None:
        sides.append(torch.inference_mode()(partial(peer, codes)))
    figures = side_by_side(sides, _WARM_CHUNKS, _TIMED_CHUNKS)
    return {"codec": codec.name, "streams": streams, "frames": codec.frames} | figures
