"""What a server can tell a model, in order with the caller's input. `Model.notes` lists those that it takes."""

from dataclasses import dataclass

from antiphon.scheduler.inputs import Note


@dataclass(frozen=True)
class TurnDetection:
    """How a live session finds the caller's turns. It reports each `SpeechBoundary`, and `Heard` after each stop."""

    on: bool = True
    threshold: float = 0.5
    silence_seconds: float = 0.7
    respond: bool = True
    interrupt: bool = True


@dataclass(frozen=True)
class Watch(Note):
    """How a model that takes its own turns is to watch for the caller's speech from now on, and report it."""

    detection: TurnDetection


@dataclass(frozen=True)
class EndSpeech(Note):
    """The caller has stopped speaking. What was said is transcribed, or forgotten, and not yet answered."""

    keep: bool = True


@dataclass(frozen=True)
class Listen(Note):
    """The model only listens while it hears the next `seconds` of audio."""

    seconds: float


@dataclass(frozen=True)
class _Words(Note):
    text: str

    def __len__(self) -> int:
        return 1 + len(self.text)


class Said(_Words):
    """An earlier reply, for the history."""


class Aside(_Words):
    """This request is answered by reading the text aloud, outside the conversation."""
