"""Voices cloned from recordings, each prepared once and shared by the sessions that use it."""

import threading
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from antiphon.model_defs.base.model import Clip, computing_on
from antiphon.model_defs.codecs.token2wav.codec import Timbre, Token2wav
from antiphon.model_defs.loading.checkpoint import Checkpoint, reading
from antiphon.model_defs.minicpm_o.ear import Ear
from antiphon.model_defs.networks import whisper

OWN_VOICE = "assets/HT_ref_audio.wav"
IDLE_VOICES = 4  # kept beyond those in use. Each holds hundreds of megabytes on the device


@dataclass(eq=False)
class Voice:
    digest: bytes
    embeddings: NDArray[np.float32]  # for the thinker's prompt
    timbre: Timbre | None = None  # until a session speaks with it


class Voices:
    def __init__(self, checkpoint: Checkpoint | None, ear: Ear, codec: Token2wav, device: torch.device) -> None:
        self._ear, self._codec, self._device = ear, codec, device
        self._known: WeakValueDictionary[bytes, Voice] = WeakValueDictionary()
        self._latest: deque[Voice] = deque(maxlen=IDLE_VOICES)
        self._preparing = threading.Lock()
        self._own_clip = _read(checkpoint) if checkpoint else _hum()

    @cached_property
    def own(self) -> Voice:
        return self.get(self._own_clip, aloud=True)

    def get(self, clip: Clip, aloud: bool) -> Voice:
        digest = clip.digest()
        voice = self._known.get(digest)
        if not voice or (aloud and not voice.timbre):  # a known voice never waits for the lock
            with self._preparing, computing_on(self._device):
                voice = self._known[digest] = self._known.get(digest) or Voice(digest, self._embed(clip))
                if aloud and not voice.timbre:
                    voice.timbre = self._codec.voice(clip.samples, clip.rate)
                if voice not in self._latest:
                    self._latest.append(voice)
        return voice

    def _embed(self, clip: Clip) -> NDArray[np.float32]:
        samples = clip.at(whisper.RATE)[: whisper.FRAMES * whisper.FRAME_SAMPLES]
        embeddings = self._ear.whole(torch.from_numpy(samples).to(self._device)).float()
        return np.zeros(embeddings.shape, np.float32) if embeddings.is_meta else embeddings.cpu().numpy()


def _read(checkpoint: Checkpoint) -> Clip:
    import soundfile

    with reading(path := checkpoint.file(OWN_VOICE)):
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return Clip(samples.mean(1), rate)


def _hum() -> Clip:
    """The voice of generated weights."""
    turns = np.arange(whisper.RATE)[:, None] * np.arange(1, 30) * 130 / whisper.RATE
    return Clip((0.1 * np.sin(2 * np.pi * turns) / np.arange(1, 30)).sum(1).astype(np.float32), whisper.RATE)
