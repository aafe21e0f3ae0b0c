"""Finds voices by name, and loads each once."""

import logging
import re
import threading
from pathlib import Path

from antiphon.model_defs.base.model import Precision, Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.piper.config import TINY, VoiceConfig, read_voice
from antiphon.model_defs.piper.phonemes import phoneme_ids
from antiphon.model_defs.piper.voice import Voice
from antiphon.scheduler.errors import Unsupported, WeightsError

HUB_VOICES = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(\w+)")  # locale (language), speaker, quality
_MOST_NAMED = 20  # speakers, in an error

log = logging.getLogger("antiphon")


class Catalog:
    """The voices in `source`: a hub repository like Piper's, a folder, one .onnx file, or generated weights."""

    def __init__(self, source: str, setup: Setup) -> None:
        self._source, self._setup = source, setup
        self._loaded: dict[str, Voice] = {}
        self._loading = threading.Lock()
        self._files: dict[str, Path] | None = None
        self._default = DEFAULT_VOICE
        path = Path(source)
        if source not in GENERATED and (path.exists() or path.suffix == ".onnx"):
            files = [path] if path.is_file() else sorted(path.rglob("*.onnx"))
            self._files = {file.stem: file for file in files if Path(f"{file}.json").is_file()}
            if not self._files:
                raise WeightsError(f"there is no Piper voice (a .onnx file with its .onnx.json) at {source}")
            self._default = DEFAULT_VOICE if DEFAULT_VOICE in self._files else next(iter(self._files))

    @property
    def stages(self) -> list[Stage]:
        return [stage for voice in list(self._loaded.values()) for stage in (voice.text, voice.flow, voice.vocoder)]

    @property
    def names(self) -> list[str]:
        """The voices at hand, and then each speaker of those that are loaded and have several."""
        names = list(self._files or self._loaded)
        for name, voice in list(self._loaded.items()):
            if voice.config.speakers > 1:
                names += [f"{name}#{speaker}" for speaker in voice.config.speaker_ids or range(voice.config.speakers)]
        return names

    def get(self, name: str | None) -> Voice:
        """The voice called `name`, or `name#speaker`. With no name before the `#`, a speaker of the default voice."""
        name = self._default if name is None else name
        if "#" not in name or name in (self._files or ()):
            return self._network(name)
        name, _, speaker = name.rpartition("#")
        name = name or self._default
        voice = self._network(name)
        return voice.of_speaker(_speaker_id(voice.config, name, speaker))

    def _network(self, name: str) -> Voice:
        if name not in self._loaded:
            with self._loading:
                if name not in self._loaded:
                    self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> Voice:
        """Loads a voice. It is only ever a name, which cannot lead to a file outside the source."""
        if self._files is not None and name not in self._files:
            raise Unsupported(f"there is no voice {name!r} in {self._source}, which has: {', '.join(self._files)}")
        if self._files is None and not _NAME.fullmatch(name):
            raise Unsupported(f"there is no voice {name!r}: names are like {DEFAULT_VOICE}, and files go in weights")
        log.info("loading the voice (%s)", name)
        if self._source in GENERATED:
            config, loaders = TINY if self._source == "tiny" else VoiceConfig(longest_phoneme_frames=16), None
        else:
            config, loaders = read_voice(self._file(name, ""), self._file(name, ".json"))
            with reading(f"the phonemes of {name}"):
                list(phoneme_ids(config, "a"))  # a language that espeak lacks fails here, and not in a call
        return Voice(config, Weights(name, loaders, self._setup.device, Precision.FLOAT32), self._setup)

    def _file(self, name: str, suffix: str) -> Path:
        if self._files is not None:
            return self._files[name].with_name(self._files[name].name + suffix)
        return Checkpoint(self._source).file(hub_path(name) + suffix)


def _speaker_id(c: VoiceConfig, voice: str, speaker: str) -> int:
    """Looks a speaker up by name, and only then by number, as some voices have numbers for names."""
    known = {str(number): number for number in range(c.speakers)} | c.speaker_ids
    if speaker in known:
        return known[speaker]
    names = ", ".join(list(c.speaker_ids)[:_MOST_NAMED]) + (", ..." if len(c.speaker_ids) > _MOST_NAMED else "")
    choices = f"0 to {c.speakers - 1}" + (f", or by name {names}" if names else "")
    has = f"its speakers are {choices}" if c.speakers > 1 else "it has only one"
    raise Unsupported(f"the voice {voice} has no speaker {speaker!r}: {has}")


def hub_path(name: str) -> str:
    return _NAME.sub(r"\2/\1/\3/\4/\g<0>.onnx", name)
