"""Mimi against the moshi package's, at full size on random weights: one frame encoded and decoded for each stream."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from antiphon.engine.devices import choose_precision
from antiphon.engine.runner import cuda_capture
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, Mimi
from antiphon.model_defs.codecs.mimi.config import TINY, Config
from antiphon.profiling.benchmarks.timing import Side, side_by_side
from antiphon.profiling.peers.moshi_peer import build_mimi, randomise_mimi
from antiphon.profiling.tables import Row

_CASES = ((1, 1), (8, 8), (32, 32), (8, 32))  # live streams, and slots
_WARM_FRAMES = 3  # on CUDA, the peer captures its graphs in these
_TIMED_FRAMES = 9


def run(
    device: torch.device, cases: Sequence[tuple[int, int]] = _CASES, *, required: bool = True, weights: str = "random"
) -> list[Row]:
    """One row per case. Above 1, `ratio` means that ours is faster. Unless `required`, the peer may be missing."""
    cuda, config = device.type == "cuda", TINY if weights == "tiny" else Config()
    with torch.no_grad(), torch.random.fork_rng([]), torch.cuda.device(device) if cuda else nullcontext():
        try:
            peer = build_mimi(config)
        except ImportError:
            if required:
                raise
            peer = None
        else:
            randomise_mimi(peer)
            peer.to(device)
        memory = Memory(max(slots for _, slots in cases), device)
        mimi = Mimi(weights, memory, dtype=choose_precision(None, device).codec_dtype)
        fill_windows(memory, config.window)
        return [_row(mimi, peer, device, live, slots) for live, slots in cases]


def fill_windows(memory: Memory, window: int) -> None:
    """Fills the attention windows, as after 10 s of a call. The peer reads its whole window from the first frame on."""
    for state in memory.states:
        if state.values.is_floating_point():
            state.values.normal_(std=0.1)
        else:
            state.values[1:] = window


def _row(mimi: Mimi, peer: Any, device: torch.device, live: int, slots: int) -> Row:
    samples = torch.randn(slots, FRAME_SAMPLES).to(device) * 0.1
    rows = torch.arange(live, device=device) * (slots // live)
    with ExitStack() as stack:
        sides = [_ours(mimi, samples[rows], rows + 1)]
        if peer is not None:
            sides.append(stack.enter_context(_theirs(peer, samples, rows)))
        return {"live": live, "slots": slots} | side_by_side(sides, _WARM_FRAMES, _TIMED_FRAMES)


def _ours(mimi: Mimi, samples: Tensor, slots: Tensor) -> Side:
    def frame() -> Tensor:
        with torch.inference_mode():
            return mimi.decode(slots, mimi.encode(slots, samples))

    return cuda_capture()(frame) if slots.is_cuda else frame


@contextmanager
def _theirs(peer: Any, samples: Tensor, rows: Tensor) -> Iterator[Side]:
    """The peer's step. It runs every slot, and its mask keeps the state of the idle ones."""
    with peer.streaming(len(samples)):
        peer.set_exec_mask(torch.zeros(len(samples), dtype=torch.bool, device=rows.device).index_fill_(0, rows, True))
        yield lambda: peer.decode(peer.encode(samples[:, None]))[rows]
