"""Text to phoneme ids, through espeak-ng."""

import threading
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import Any

from antiphon.model_defs.piper.config import VoiceConfig

MOST_PHONEMES = 400  # in one utterance: attention is quadratic, and a phrase of digits can be very long to say
_ESPEAK = threading.Lock()  # it keeps its state in globals


def phoneme_ids(c: VoiceConfig, text: str) -> Iterator[list[int]]:
    """Yields the phoneme ids of each sentence of `text` that has a sound."""
    if c.phoneme_ids is None:
        data = text.encode()
        yield from (list(data[start : start + MOST_PHONEMES]) for start in range(0, len(data), MOST_PHONEMES))
        return
    ids = c.phoneme_ids
    for sentence in _espeak(c.language, text) if c.language else [list(unicodedata.normalize("NFD", text))]:
        known = [phoneme for phoneme in sentence if phoneme in ids]
        while any(phoneme.isalpha() for phoneme in known):
            cut = len(known)
            if cut > MOST_PHONEMES:
                cut = max((i for i in range(1, MOST_PHONEMES) if known[i] == " "), default=MOST_PHONEMES)
            yield [*(id_ for phoneme in ("^", *known[:cut]) for id_ in ids[phoneme] + ids["_"]), *ids["$"]]
            del known[:cut]


def _espeak(language: str, text: str) -> list[list[str]]:
    with _ESPEAK:
        # If other code in the process starts espeak again, its table of phonemes points into freed memory until the
        # language changes.
        _phonemizer().phonemize("en" if language == "eo" else "eo", "")
        sentences: list[list[str]] = _phonemizer().phonemize(language, text)
    return sentences


@cache
def _phonemizer() -> Any:
    from piper.phonemize_espeak import EspeakPhonemizer

    return EspeakPhonemizer()
