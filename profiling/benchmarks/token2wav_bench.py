"""Token2wav against stepaudio2, on random weights: one second of speech for each stream, with the caches full."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.devices import choose_precision
from antiphon.engine.runner import Runner, cuda_capture
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.codecs.token2wav.codec import Timbre, Vocoder
from antiphon.model_defs.codecs.token2wav.config import (
    CODES,
    FRAMES_PER_CODE,
    LOOKAHEAD_CODES,
    MELS,
    SPEAKER_WIDTH,
    FlowConfig,
)
from antiphon.model_defs.codecs.token2wav.flow import CHUNK_CODES, Flow
from antiphon.profiling.costs.counting import Counts, count
from antiphon.profiling.peers.token2wav_peer import Peer, build_flow, build_hift, flow_yaml, randomise
from antiphon.profiling.tables import Row
from antiphon.scheduler.limits import Limits

_CODES = np.random.default_rng(0).integers(0, CODES, CHUNK_CODES + LOOKAHEAD_CODES)
_FILLING_CHUNKS = 2  # after these, both sides' caches are full
_STREAMS_TIMED = 3  # a smaller batch is run again until there are this many, and its best time counts


class _Side(NamedTuple):
    width: int  # the most streams in one wave
    wave: Callable[[int], object]  # returns once that many streams' audio is on the host
    eager: Callable[[int], object]  # the same, outside any graph

    def sizes(self, batch: int) -> list[int]:
        return [min(self.width, batch - start) for start in range(0, batch, self.width)]

    def counts(self, batch: int) -> Counts:
        """Counts operators and syncs. That is slow, so one wave of each size stands for the others."""
        sizes = self.sizes(batch)
        each = {size: count(partial(self.eager, size)) for size in set(sizes)}
        return Counts(*map(sum, zip(*(each[size] for size in sizes), strict=True)))


def run(
    device: torch.device, batches: Sequence[int] = (1, 8, 64), *, required: bool = True, weights: str = "random"
) -> list[Row]:
    """One row per batch. Above 1, `ratio` means that ours is faster. Unless `required`, the peer may be missing."""
    cuda = device.type == "cuda"
    with torch.inference_mode(), torch.random.fork_rng([device] if cuda else []):
        torch.manual_seed(0)
        with torch.cuda.device(device) if cuda else nullcontext():
            ours, config, voice = _ours(device, weights, max(batches))
            try:
                peer = _peer(device, config, voice)
            except ImportError:
                if required:
                    raise
                peer = None
            return [_row(batch, ours, peer) for batch in batches]


def _row(batch: int, ours: _Side, peer: _Side | None) -> Row:
    sides = [ours, peer] if peer else [ours]
    counts = [side.counts(batch) for side in sides]
    for size in set(ours.sizes(batch)) - {1}:
        ours.wave(size)  # captures its graphs
    rounds = [_seconds(sides, batch) for _ in range(-(-_STREAMS_TIMED // batch))]
    ms = [1000 * min(times) for times in zip(*rounds, strict=True)]
    width = min(batch, ours.width)
    return {
        "batch": batch,
        "how": f"waves of {width}, which take turns in as many slots; the peer, one stream in turns",
        "ours_ms": ms[0],
        "peer_ms": ms[1] if peer else None,
        "ratio": ms[1] / ms[0] if peer else None,
        "ours_operators": counts[0].operators,
        "peer_operators": counts[1].operators if peer else None,
        "ours_syncs": counts[0].syncs,
        "peer_syncs": counts[1].syncs if peer else None,
    }


def _seconds(sides: list[_Side], batch: int) -> list[float]:
    """Times the sides. They alternate, wave by wave, so that a busy spell slows them alike."""
    totals = [0.0] * len(sides)
    for streams in sides[0].sizes(batch):
        for index, side in enumerate(sides):
            started = time.perf_counter()
            for size in side.sizes(streams):
                side.wave(size)
            totals[index] += time.perf_counter() - started
    return totals


def _ours(device: torch.device, weights: str, most: int) -> tuple[_Side, FlowConfig, tuple[Tensor, ...]]:
    """Our codec as the engine runs it: at the device's default precision, through the runner, in graphs on a GPU."""
    setup = Setup(weights, choose_precision(None, device), Limits(), Memory(1, device))
    width = min(most, setup.heavy_batch)
    setup = replace(setup, memory=Memory(width, device))
    flow, vocoder = Flow(weights, setup), Vocoder(weights, setup)
    length = flow.config.prompt_codes
    voice = torch.randint(CODES, (length,)), torch.randn(SPEAKER_WIDTH), torch.randn(length * FRAMES_PER_CODE, MELS)
    on_device = tuple(part.to(device) for part in voice)
    Timbre(flow.prime(*on_device), flow.caches).forward(torch.arange(1, width + 1, device=device))

    def wave(runner: Runner, size: int) -> list[Any]:
        slots = list(range(1, size + 1))
        mels = list(runner.launch(flow, slots, [(_CODES, len(_CODES), False)] * size)())[:size]
        return list(runner.launch(vocoder, slots, [(mel, frames, False, False) for mel, frames in mels])())

    graphs = Runner(device, cuda_capture() if device.type == "cuda" else None)
    for size in [*[width] * _FILLING_CHUNKS, 1]:
        wave(graphs, size)
    return _Side(width, partial(wave, graphs), partial(wave, Runner(device, None))), flow.config, on_device


def _peer(device: torch.device, config: FlowConfig, voice: tuple[Tensor, ...]) -> _Side:
    flow = build_flow(flow_yaml(config), config.steps)
    randomise(flow)
    peer = Peer(flow.to(device), build_hift(config.width).to(device), device, config.steps)
    peer.start(*voice)

    def wave(_: int) -> object:
        return peer.stream(_CODES.tolist(), final=False)

    for _ in range(_FILLING_CHUNKS):
        wave(1)
    return _Side(1, wave, wave)
