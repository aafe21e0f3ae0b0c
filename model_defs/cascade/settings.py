"""What a caller can choose: for a session, and when the model is loaded."""

from typing import Annotated

from antiphon.model_defs.base.notes import TurnDetection
from antiphon.model_defs.base.settings import (
    INTERNAL,
    Json,
    Options,
    Range,
    RepetitionPenalty,
    Settings,
    Speed,
    Temperature,
    TopK,
    TopP,
)

INSTRUCTIONS = "You are a friendly voice assistant. Reply to the user with one short sentence of at most fifteen words."


class CascadeOptions(Options):
    """These are for a thinker that is a chat server."""

    thinker_model: str | None = None
    thinker_key: str | None = None  # by default $ANTIPHON_THINKER_KEY
    thinker_timeout: Annotated[float, Range(0, 3600, above=True)] = 15.0  # seconds, for each piece of a reply
    thinker_extra: Json | None = None  # fields for each request. A null removes one of ours


class CascadeSettings(Settings):
    text: str | None = None
    audio: bool = True
    instructions: str = INSTRUCTIONS
    tools: Json | None = None
    tool_choice: Json | None = None  # auto, none, required, or {"name": a tool's}
    language: str = "en"  # of the caller, or auto
    voice: str | None = None
    voices: Json | None = None  # a list of names, for when the caller does not speak the language of `voice`
    speed: Speed = 1.0
    temperature: Temperature = 0.2
    top_k: TopK = 50
    top_p: TopP = 0.9
    repetition_penalty: RepetitionPenalty = 1.0
    reply_tokens: Annotated[int | None, Range(1, 10**6), INTERNAL] = None  # a cap below the runtime's
    read_aloud: Annotated[bool, INTERNAL] = False  # the session is a speech model's, in this model's voice
    detection: Annotated[TurnDetection | None, INTERNAL] = None
