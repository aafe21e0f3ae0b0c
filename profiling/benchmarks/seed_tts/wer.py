"""Word error rate as seed-tts-eval scores it, and the recogniser that supplies the words."""

import string
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from antiphon.audio.files import read_audio
from antiphon.model_defs.loading.checkpoint import Checkpoint, reading
from antiphon.scheduler.errors import Unsupported

RECOGNISERS = {"cpu": "openai/whisper-base", "cuda": "openai/whisper-large-v3"}

_RATE = 16_000
_WINDOW_SAMPLES = 30 * _RATE
_SIMPLIFIED = "以下是普通话的句子。"  # Whisper goes on in the script of its prompt, and the targets are simplified


def error_rate(truth: str, heard: str, language: str) -> float:
    """Edits per word of `truth`, or per character in Chinese. Numbers are not spelled out."""
    wanted, given = _units(truth, language), _units(heard, language)
    costs = list(range(len(given) + 1))
    for row, one in enumerate(wanted, 1):
        above, costs = costs, [row]
        for column, other in enumerate(given):
            costs.append(min(above[column] + (one != other), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1] / max(len(wanted), 1)


def _units(text: str, language: str) -> list[str]:
    text = "".join(character for character in text if character == "'" or not _is_punctuation(character))
    return list("".join(text.split())) if language == "zh" else text.lower().split()


def _is_punctuation(character: str) -> bool:
    """Whether a character is punctuation. ASCII's includes symbols such as $ and +, and so do its full-width forms."""
    return unicodedata.category(character)[0] == "P" or unicodedata.normalize("NFKC", character) in string.punctuation


class Recogniser:
    """A Whisper through transformers, so that none of our model code judges our own output."""

    def __init__(self, source: str, language: str, device: torch.device) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        if (kind := Checkpoint(source).json("config.json").get("model_type")) != "whisper":
            raise Unsupported(f"the recogniser must be a whisper model, and {source} is {kind}")
        with reading(source):
            self._processor = transformers.WhisperProcessor.from_pretrained(source)
            model = transformers.WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
        self._model, self._device = model.to(device), device
        self._options: dict[str, Any] = {}
        if getattr(model.generation_config, "is_multilingual", False):
            self._options = {"language": language, "task": "transcribe"}
        elif language != "en":
            raise Unsupported(f"the recogniser {source} knows only English")
        if language == "zh":
            self._options["prompt_ids"] = self._processor.get_prompt_ids(_SIMPLIFIED, return_tensors="pt").to(device)

    def __call__(self, path: Path) -> str:
        import soxr

        blocks, rates = zip(*read_audio(path), strict=True)
        samples = soxr.resample(np.concatenate(blocks), rates[0], _RATE)
        long = len(samples) > _WINDOW_SAMPLES  # an answer that rambles is scored whole
        inputs = self._processor(
            samples,
            sampling_rate=_RATE,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if long else "max_length",
        )
        tokens = self._model.generate(**inputs.to(self._device), return_timestamps=long, **self._options)
        return str(self._processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()
