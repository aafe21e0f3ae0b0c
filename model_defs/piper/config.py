"""The sizes of a voice, and how to read them and its tensors from Piper's ONNX export."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from antiphon.model_defs.loading.checkpoint import read_json, reading
from antiphon.model_defs.loading.onnx_file import read_onnx
from antiphon.model_defs.loading.weights import Loaders
from antiphon.scheduler.errors import Unsupported, WeightsError


@dataclass(frozen=True)
class VoiceConfig:
    """The sizes of a voice. The defaults are those of the medium voices."""

    symbols: int = 256
    width: int = 192
    mlp_width: int = 768
    head_dim: int = 96
    layers: int = 6
    flow_layers: int = 4
    vocoder_width: int = 256
    upsamples: tuple[tuple[int, int], ...] = ((16, 8), (16, 8), (8, 4))  # size, stride
    branches: tuple[tuple[int, tuple[int, ...]], ...] = ((3, (1, 2)), (5, (2, 6)), (7, (3, 12)))  # size, dilations
    paired: bool = False  # each dilated convolution is followed by a plain one, as in the high voices
    rate: int = 22_050
    noise: float = 0.667
    duration_noise: float = 0.8
    length_scale: float = 1.0
    longest_phoneme_frames: int = 200  # the cap on generation: 2.3 s
    language: str | None = None  # espeak's name; None reads characters as phonemes
    phoneme_ids: dict[str, list[int]] | None = None  # None reads bytes as ids
    speakers: int = 1
    speaker_width: int = 512  # of a speaker's embedding, where there are several
    speaker_ids: dict[str, int] = field(default_factory=dict)  # by name
    default_speaker: int = 0


TINY = replace(
    VoiceConfig(width=16, mlp_width=32, head_dim=8, layers=1, flow_layers=1, vocoder_width=16),
    branches=((3, (1, 2)), (5, (2,))),
    longest_phoneme_frames=2,
)


def read_voice(path: Path, settings_path: Path) -> tuple[VoiceConfig, Loaders]:
    """Reads a voice's sizes and tensors. The graph is read as data and never run."""
    settings = read_json(settings_path)
    if (kind := settings.get("phoneme_type", "espeak")) not in ("espeak", "text"):
        raise Unsupported(f"{path.name} has phoneme_type {kind!r}; only espeak and text are supported")
    nodes, stored = read_onnx(path)
    with reading(path):
        arrays, steps = dict(stored), {}
        for node in nodes:  # the export folds some tensors and loses their names, but its nodes keep theirs
            name = ".".join(node.name.split("/")[1:-1])
            role = {"Conv": "weight", "ConvTranspose": "weight", "Gather": "weight", "Exp": "minus_logs"}.get(
                node.op_type
            )
            if role and (tensor := next((given for given in node.input if given in stored), None)):
                arrays.pop(tensor, None)
                arrays[f"{name}.{role}"] = stored[tensor]
                steps[name] = max((a.ints[0] for a in node.attribute if a.name in ("strides", "dilations")), default=1)
        config = _config({name: array.shape for name, array in arrays.items()}, steps, settings)
        if (stated := max(1, settings.get("num_speakers", 1))) != config.speakers:
            raise WeightsError(f"{settings_path.name} gives {stated} speakers, but {path.name} has {config.speakers}")
        for speaker in (config.default_speaker, *config.speaker_ids.values()):
            if not isinstance(speaker, int) or not 0 <= speaker < config.speakers:
                raise WeightsError(f"{settings_path.name} names speaker {speaker!r}, which {path.name} lacks")
    return config, {name: partial(torch.tensor, array) for name, array in arrays.items()}


def _config(shapes: dict[str, tuple[int, ...]], steps: dict[str, int], settings: dict[str, Any]) -> VoiceConfig:
    def series(pattern: str) -> list[str]:
        return list(takewhile(steps.__contains__, map(pattern.format, count())))

    def size(name: str) -> int:
        return shapes[f"{name}.weight"][2]

    paired = "dec.resblocks.0.convs1.0" in steps
    convs = "convs1" if paired else "convs"
    ups = series("dec.ups.{}")
    blocks = series(f"dec.resblocks.{{}}.{convs}.0")
    branches = [series(re.sub(r"0$", "{}", first)) for first in blocks[: len(blocks) // len(ups)]]
    inference = settings.get("inference", {})
    speakers, speaker_width = shapes.get("emb_g.weight", (1, 0))
    return VoiceConfig(
        symbols=shapes["enc_p.emb.weight"][0],
        width=shapes["enc_p.emb.weight"][1],
        mlp_width=shapes["enc_p.encoder.ffn_layers.0.conv_1.weight"][0],
        head_dim=shapes["enc_p.encoder.attn_layers.0.emb_rel_k"][2],
        layers=len(series("enc_p.encoder.ffn_layers.{}.conv_1")),
        flow_layers=len(series("flow.flows.0.enc.in_layers.{}")),
        vocoder_width=shapes["dec.conv_pre.weight"][0],
        upsamples=tuple((size(name), steps[name]) for name in ups),
        branches=tuple((size(names[0]), tuple(steps[name] for name in names)) for names in branches),
        paired=paired,
        rate=settings["audio"]["sample_rate"],
        noise=inference.get("noise_scale", VoiceConfig.noise),
        duration_noise=inference.get("noise_w", VoiceConfig.duration_noise),
        length_scale=inference.get("length_scale", VoiceConfig.length_scale),
        language=None if settings.get("phoneme_type") == "text" else settings["espeak"]["voice"],
        phoneme_ids=settings["phoneme_id_map"],
        speakers=speakers,
        speaker_width=speaker_width,
        speaker_ids=dict(settings.get("speaker_id_map") or {}) if speakers > 1 else {},
        default_speaker=(settings.get("default_speaker_id") or 0) if speakers > 1 else 0,
    )
