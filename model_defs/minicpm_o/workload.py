"""A typical call: every question gets an answer of 4 to 12 s, at four words a second."""

import random
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.kernels.duplex_policy import Cue
from antiphon.model_defs.base.workload import Script, ScriptedTokens, StageRate, Workload
from antiphon.model_defs.codecs.token2wav.codec import Token2wav
from antiphon.model_defs.codecs.token2wav.config import FRAMES_PER_CODE, LOOKAHEAD_CODES, MELS
from antiphon.model_defs.codecs.token2wav.excitation import FRAME_SAMPLES
from antiphon.model_defs.codecs.token2wav.hift import OVERLAP_FRAMES
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.minicpm_o.config import SPOKEN_UNIT_TOKENS
from antiphon.model_defs.minicpm_o.context import LEAST_WINDOW, LONGEST_UNIT
from antiphon.model_defs.minicpm_o.ear import Ear
from antiphon.model_defs.minicpm_o.talker import UNIT_CODES, Talker
from antiphon.model_defs.minicpm_o.thinker import Thinker
from antiphon.model_defs.minicpm_o.vision import Vision

ANSWER_UNITS = 4, 12
PROMPT_TOKENS = 512  # room for the instructions, the voice and the questions


def workload(
    vad: VoiceActivity, ear: Ear, vision: Vision | None, thinker: Thinker, talker: Talker, codec: Token2wav
) -> Workload:
    c, word = thinker.vocabulary.controls, thinker.vocabulary.tokenizer.token_to_id("a")
    dice, units_left, thoughts, codes = random.Random(0), Counter[int](), ScriptedTokens(), ScriptedTokens()

    def think(slot: int, head: object, kept: int, cues: int, settings: object) -> tuple[int, bool]:
        if cues & Cue.TEXT:
            units_left[slot] = dice.randint(*ANSWER_UNITS)
        elif not units_left[slot]:
            return thoughts.begin(slot, [c.listen])
        units_left[slot] -= 1
        last = word if units_left[slot] else c.turn_eos
        return thoughts.begin(slot, [c.speak, *[word] * (SPOKEN_UNIT_TOKENS - 3), last, c.chunk_eos])

    scripts: dict[Any, Script] = {
        thinker: think,
        thinker.step: thoughts.step,
        talker: lambda slot, *_: codes.begin(slot, [0] * UNIT_CODES + [talker.eos]),
        talker.step: codes.step,
        codec.flow: _flow,
        codec.vocoder: _vocoder,
    }
    rates = {ear: 1, thinker: 1, thinker.step: SPOKEN_UNIT_TOKENS - 1, talker: 1, talker.step: UNIT_CODES}
    rates |= {codec.flow: 1, codec.vocoder: 1}
    full_seconds = (thinker.context_tokens - PROMPT_TOKENS - LEAST_WINDOW) // LONGEST_UNIT
    always = {vad: StageRate(vad.live_calls_per_second)} | {stage: StageRate(rate) for stage, rate in rates.items()}
    return Workload(always, scripts, full_seconds, (vision, thinker.look) if vision and thinker.look else ())


def _flow(slot: int, codes: NDArray[np.int64], known: int, final: bool) -> tuple[NDArray[np.float32], int]:
    mel = np.zeros(((len(codes) - LOOKAHEAD_CODES) * FRAMES_PER_CODE, MELS), np.float32)
    return mel, (known if final else known - LOOKAHEAD_CODES) * FRAMES_PER_CODE


def _vocoder(slot: int, mel: object, frames: int, first: bool, final: bool) -> tuple[NDArray[np.float32], int]:
    """Scripts the vocoder. An utterance's first chunk holds back the overlap, and its last gives it up."""
    count = (frames + (OVERLAP_FRAMES if final else 0) - (OVERLAP_FRAMES if first else 0)) * FRAME_SAMPLES
    return np.zeros(count, np.float32), count
