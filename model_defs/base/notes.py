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
    semantic: bool = True  # the pause is shorter after a finished question, and longer in mid-sentence


EAGERNESS = {"low": 1.5, "auto": 0.7, "medium": 0.7, "high": 0.4}  # OpenAI's names for values of `silence_seconds`


@dataclass(frozen=True)
class Watch(Note):
    """How a model that takes its own turns is to watch for the caller's speech from now on, and report it."""

    detection: TurnDetection


@dataclass(frozen=True)
class Expect(Note):
    """The language that a session which only transcribes will hear from now on."""

    language: str


@dataclass(frozen=True)
class EndSpeech(Note):
    """The caller has stopped speaking. What was said is transcribed, or forgotten, and not yet answered."""

    keep: bool = True


@dataclass(frozen=True)
class Listen(Note):
    """The model only listens while it hears the next `seconds` of audio."""

    seconds: float


@dataclass(frozen=True)
class AddItem(Note):
    """An item for the conversation's history. `after` is another's key, or "" for the start; None is the end."""

    key: str
    role: str  # system, user, assistant, call (of a tool) or tool (its result)
    text: str  # for a call, its arguments
    after: str | None = None
    call_id: str = ""
    name: str = ""  # of the tool that is called

    def __len__(self) -> int:
        return 1 + len(self.text) + len(self.name)


@dataclass(frozen=True)
class DeleteItem(Note):
    key: str


def heard_key(number: int) -> str:
    """The key of the item for a session's `number`th `Heard`, from 0."""
    return f"heard {number}"


def reply_key(number: int) -> str:
    """The key of the item for the text of a session's `number`th response, from 0."""
    return f"reply {number}"


def call_key(call_id: str) -> str:
    return f"call {call_id}"


def result_key(call_id: str) -> str:
    return f"result {call_id}"


@dataclass(frozen=True)
class Aside(Note):
    """This request's response is outside the conversation. It answers `items`, or else the conversation so far."""

    items: tuple[AddItem, ...] | None = None
    verbatim: bool = False  # it reads their text aloud, and writes nothing

    def __len__(self) -> int:
        return 1 + sum(map(len, self.items or ()))
