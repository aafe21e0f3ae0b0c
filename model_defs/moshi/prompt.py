"""PersonaPlex's prompt, in which every token is forced: the voice, a gap, the persona, and a gap."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.base.prefill import EMBEDDING
from antiphon.model_defs.moshi.config import CODEBOOKS, CODES

FREE = -1  # a token that is sampled, or heard
PAD = 3
GAP_FRAMES = 6
SILENCE = (948, 243, 1178, 546, 1736, 1030, 1978, 2008)
SINE = (430, 1268, 381, 1611, 1095, 1495, 56, 472)  # 440 Hz, which stands for the user

_DELAYED = np.array([False] + 2 * ([False] + [True] * (CODEBOOKS - 1)))


@dataclass(frozen=True, eq=False)
class Voice:
    """A voice prompt: every frame's codes, or the first rows' embeddings and the codes that later rows need."""

    key: Hashable
    codes: NDArray[np.int64]  # [frames, CODEBOOKS]
    embeddings: NDArray[np.float32]  # [rows, width]


def prompt_rows(voice: Voice, persona: Sequence[int], text_start: int) -> NDArray[np.int64]:
    """The prompt's tokens, [frames + 1, STREAMS]. The last row has only the delayed codes of the last frame."""
    text = [PAD] * (len(voice.codes) + GAP_FRAMES) + [*persona] + [PAD] * GAP_FRAMES
    frames = np.array([(token, *SILENCE, *SINE) for token in text], np.int64)
    frames[: len(voice.codes), 1 : 1 + CODEBOOKS] = voice.codes
    rows = delayed(frames, text_start)
    rows[: len(voice.embeddings)] = EMBEDDING
    return rows


def bare_rows(text_start: int) -> NDArray[np.int64]:
    """The rows that Moshi starts from. It has no prompt: only the start tokens."""
    return delayed(np.zeros((1, len(_DELAYED)), np.int64), text_start)


def delayed(frames: NDArray[np.int64], text_start: int) -> NDArray[np.int64]:
    """Turns frames into rows, with each stream's delay. The start tokens take the place of frame 0, which is unseen."""
    start, free = np.array([[text_start] + [CODES] * 2 * CODEBOOKS]), np.full_like(frames[:1], FREE)
    return np.where(_DELAYED, np.concatenate([start, start, frames[1:]]), np.concatenate([start, frames[1:], free]))
