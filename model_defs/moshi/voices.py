"""PersonaPlex's voices: packaged ones, saved ones, and recordings. Archives are read in memory, and never unpacked."""

import hashlib
import os
import re
import tarfile
import threading
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from numpy.typing import NDArray

from antiphon.model_defs.base.model import Clip, computing_on
from antiphon.model_defs.codecs.mimi.codec import FRAME_SAMPLES, RATE, Mimi
from antiphon.model_defs.loading.checkpoint import Checkpoint, reading
from antiphon.model_defs.loading.weights import state_dict_loaders
from antiphon.model_defs.moshi.config import CODEBOOKS, CODES, STREAMS
from antiphon.model_defs.moshi.prompt import Voice
from antiphon.scheduler.errors import InvalidInput, Unsupported, WeightsError
from antiphon.scheduler.events import Samples

DEFAULT_VOICE = "NATF2"
ARCHIVE = "voices.tgz"
LOUDNESS = -24.0  # LUFS
MOST_BYTES = 64 * 2**20  # of a saved voice: more than a whole window's embeddings take
KEPT_RECORDINGS = 64

_NAME = re.compile(r"[\w-]+")
_RING = 4  # rows in a saved voice's cache
_GENERATED_FRAMES = 12


class Voices:
    def __init__(self, checkpoint: Checkpoint | None, mimi: Mimi, width: int, device: torch.device) -> None:
        self._mimi, self._width, self._device = mimi, width, device
        self._packaged = self._unpack(checkpoint.file(ARCHIVE)) if checkpoint else None
        self._recordings: dict[bytes, Voice] = {}  # least recently used first
        self._lock = threading.Lock()

    @property
    def packaged(self) -> list[str]:
        return sorted(self._packaged or [DEFAULT_VOICE])

    def names(self, voice: str) -> bool:
        """Whether this is a voice for the model itself to load. A bare word is a name, unless only a file has it."""
        if voice.endswith(".pt") or voice in (self._packaged or ()):
            return True
        return bool(_NAME.fullmatch(voice)) and not os.path.exists(voice)

    def get(self, voice: str | Clip | None) -> Voice:
        if isinstance(voice, Clip):
            return self._recorded(voice)
        name = voice or DEFAULT_VOICE
        if name.endswith(".pt"):
            return self._from_file(Path(name).expanduser())
        if self._packaged is None:
            codes = np.random.default_rng(zlib.crc32(name.encode())).integers(0, CODES, (_GENERATED_FRAMES, CODEBOOKS))
            return self._of_codes(name, codes)
        if name not in self._packaged:
            known = ", ".join(sorted(self._packaged))
            raise Unsupported(f"there is no voice or file {name!r}: the checkpoint's voices are {known}")
        return self._packaged[name]

    def _unpack(self, archive: Path) -> dict[str, Voice]:
        voices = {}
        with reading(archive), tarfile.open(archive) as members:
            for member in members:
                name = PurePosixPath(member.name)
                if name.suffix == ".pt" and _NAME.fullmatch(name.stem) and member.isfile():
                    file = members.extractfile(member)
                    assert file
                    voices[name.stem] = self._saved(Path(f"{archive}:{name.name}"), file.read(MOST_BYTES + 1))
        return voices

    def _from_file(self, path: Path) -> Voice:
        try:
            with open(path, "rb") as file:
                return self._saved(path, file.read(MOST_BYTES + 1))
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
        except WeightsError as error:
            raise InvalidInput(str(error)) from error

    def _saved(self, path: Path, data: bytes) -> Voice:
        """Reads a saved voice: the inputs of every row but its last, and a ring of tokens that holds its last rows."""
        if len(data) > MOST_BYTES:
            raise WeightsError(f"{path} is over {MOST_BYTES >> 20} MiB, which no voice is")
        saved = state_dict_loaders(path, data)
        with reading(path):
            embeddings, ring = saved["embeddings"]().float().flatten(1).numpy(), saved["cache"]().long().numpy()
            if embeddings.shape[1] != self._width or ring.size != STREAMS * _RING or not len(embeddings):
                raise ValueError(f"it needs embeddings {self._width} wide and a cache of {STREAMS} by {_RING}")
            rows, agent = len(embeddings), ring.reshape(STREAMS, _RING)[1 : 1 + CODEBOOKS]
            codes = np.zeros((rows + 1, CODEBOOKS), np.int64)
            codes[-1, 0], codes[-2, 1:] = agent[0, rows % _RING], agent[1:, rows % _RING]
            codes[-1, 1:] = agent[1:, (rows + 1) % _RING]
            if not (np.isfinite(embeddings).all() and codes.min() >= 0 and codes.max() <= CODES):
                raise ValueError("it holds a value that is not finite, or a code that is out of range")
        return Voice(hashlib.sha256(data).digest(), codes, embeddings)

    def _recorded(self, clip: Clip) -> Voice:
        digest = clip.digest()
        with self._lock:
            voice = self._recordings.pop(digest, None)
        if not voice:
            samples = _levelled(clip.at(RATE))
            padded = torch.from_numpy(np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)))
            with computing_on(self._device):
                voice = self._of_codes(digest, self._mimi.encode_clip(padded.to(self._device)).cpu().numpy())
        with self._lock:
            self._recordings[digest] = voice
            if len(self._recordings) > KEPT_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        return voice

    def _of_codes(self, key: str | bytes, codes: NDArray[np.int64]) -> Voice:
        return Voice(key, codes, np.zeros((0, self._width), np.float32))


def _levelled(samples: Samples) -> Samples:
    import pyloudnorm

    loudness = pyloudnorm.Meter(RATE).integrated_loudness(samples.astype(np.float64))
    if not np.isfinite(loudness):
        raise InvalidInput("the voice is too quiet to measure: it is below -70 LUFS")
    return np.asarray(samples * 10 ** ((LOUDNESS - loudness) / 20), np.float32)
