"""A checkpoint's voices. Each is the context that an utterance starts from: some rows, and a short text."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from antiphon.model_defs.base.prefill import EMBEDDING
from antiphon.model_defs.loading.checkpoint import read_json, reading
from antiphon.model_defs.loading.weights import load_tensors, safetensors_loaders
from antiphon.scheduler.errors import Unsupported, WeightsError

CONTEXT_TEXT = "[EN]"
_GENERATED_ROWS = 20
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}(-[A-Za-z]{2,4})?")


@dataclass(frozen=True, eq=False)
class Voice:
    name: str
    tokens: NDArray[np.int64]  # [N, 1]
    rows: NDArray[np.float32]  # for each EMBEDDING


class Voices:
    """The checkpoint's voices, by name. `task` is the rows that come before every voice: one, or none."""

    def __init__(self, folder: Path | None, tokenizer: Tokenizer, task: NDArray[np.float32]) -> None:
        self._tokenizer, self._task = tokenizer, task
        self._known: dict[str, Voice] | None = None
        self._loose_rows: dict[str, Tensor] = {}  # of the .pt voices, which take any language's tag
        self._default = "default"
        if folder:
            self._known = self._registered(folder) if (folder / "contexts.json").is_file() else self._loose(folder)
            if not self._known:
                raise WeightsError(f"{folder} holds no voice: neither a .pt file nor contexts.json")
            self._default = next(name for name in (self._default, "eng", *self._known) if name in self._known)

    @property
    def names(self) -> list[str]:
        return list(self._known or [self._default])

    def get(self, name: str | None) -> Voice:
        name = self._default if name is None else name
        if self._known is None:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            return self._voice(name, torch.randn(_GENERATED_ROWS, self._task.shape[1], generator=generator))
        speaker, _, language = name.rpartition(":")
        if speaker in self._loose_rows and _LANGUAGE.fullmatch(language):
            return self._voice(name, self._loose_rows[speaker], f"[{language.upper()}]")
        if name not in self._known:
            raise Unsupported(f"there is no voice {name!r}: the checkpoint's voices are {', '.join(self._known)}")
        return self._known[name]

    def _loose(self, folder: Path) -> dict[str, Voice]:
        voices = {}
        for path in sorted(folder.glob("[!.]*.pt")):
            with reading(path):
                saved = load_tensors(path)
                self._loose_rows[path.stem] = rows = saved["speaker_encoding"] if isinstance(saved, dict) else saved
                voices[path.stem] = self._voice(path.stem, rows)
        return voices

    def _registered(self, folder: Path) -> dict[str, Voice]:
        """The voices that contexts.json lists. Each is `name` in its first language, and `name:language` in each."""
        registry, voices = read_json(folder / "contexts.json"), dict[str, Voice]()
        tensors = safetensors_loaders(folder / "contexts.safetensors")
        with reading(folder / "contexts.json"):
            for speaker, languages in registry["voice_contexts"].items():
                for language, key in languages.items():
                    context, name = registry["contexts"][key], f"{speaker}:{language}"
                    voice = self._voice(name, tensors[context["tensor_key"]](), context["context_text"], marked=False)
                    voices |= {speaker: voices.get(speaker, voice), name: voice}
            self._default = registry["default_speaker_id"]
        return voices

    def _voice(self, name: str, rows: Tensor, text: str | None = None, marked: bool = True) -> Voice:
        if rows.shape[1:] != self._task.shape[1:] or not rows.isfinite().all():
            raise WeightsError(f"the voice {name} must be finite rows of {self._task.shape[1]}, not {list(rows.shape)}")
        # Each layout is tokenised as its own server does: only NVIDIA's lets the tokenizer add its marks.
        tokens = self._tokenizer.encode(text or CONTEXT_TEXT, add_special_tokens=marked).ids
        tokens = [EMBEDDING] * (len(self._task) + len(rows)) + tokens
        return Voice(name, np.array(tokens)[:, None], np.concatenate([self._task, rows.detach().float().numpy()]))
