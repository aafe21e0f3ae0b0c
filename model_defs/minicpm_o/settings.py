"""What a caller can choose: for a session, and when the model is loaded."""

from typing import Annotated

from antiphon.model_defs.base.model import Clip
from antiphon.model_defs.base.settings import (
    INTERNAL,
    AgeSeconds,
    Options,
    Range,
    RepetitionPenalty,
    Settings,
    Temperature,
    TopK,
    TopP,
)
from antiphon.model_defs.minicpm_o.vision import UNIT_PICTURES


class MiniCpmOptions(Options):
    vision: bool = True  # whether to load the vision encoder


class MiniCpmSettings(Settings):
    text: str | None = None
    audio: bool = True
    instructions: str = ""  # blank means the prompt that it was trained with
    voice: Clip | None = None
    listen_first: Annotated[int, Range(0, 3600)] = 0  # seconds
    barge_in: bool = True  # live: the caller's speech stops an answer
    silence_gate: bool = True  # no turn opens unless speech, text or a picture awaits an answer
    pictures_per_second: Annotated[float, Range(0, UNIT_PICTURES)] = 0.0  # that `max_seconds` reserves room for
    temperature: Temperature = 0.7
    top_k: TopK = 20
    top_p: TopP = 0.8
    repetition_penalty: RepetitionPenalty = 1.05
    length_penalty: Annotated[float, Range(0.1, 5)] = 1.0  # above 1, turns are longer
    report_listening: Annotated[bool, INTERNAL] = False  # it sends `Listened` events
    age_seconds: AgeSeconds = 0.0
