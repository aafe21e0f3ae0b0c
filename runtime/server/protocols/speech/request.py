"""What the two speech routes share: a request's settings, and one response as encoded bytes."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

from antiphon.audio.encoders import RATE, Encoder, Format
from antiphon.model_defs.base.settings import Settings
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.events import Audio, Done, Reason, ResponseEnd
from antiphon.scheduler.session import Kind
from antiphon.server.engine.interface import ModelInfo, Refused
from antiphon.server.engine.remote_session import RemoteSession
from antiphon.server.errors import Unavailable
from antiphon.server.protocols.voices import voice_field
from antiphon.server.tasks import in_thread
from antiphon.server.transport.json_fields import NAME_CHARACTERS, JsonFields

CHUNK_BYTES = 2**15  # as a line of base64, it still fits what aiohttp will read

_FIELDS = ("voice", "speaker", "response_format", "sample_rate", "speed", "seed", "task_type", "extra_params")
_UNUSED = ("model", "language", "instructions", "max_new_tokens")  # stock clients send these unasked


@dataclass(frozen=True)
class SpeechRequest:
    """The audio format and the session settings that a client asked for."""

    format: Format
    rate: int
    speed: float
    settings: dict[str, Any]  # for `EngineClient.open`

    @classmethod
    def of(cls, model: ModelInfo, fields: JsonFields, default_format: Format, own_fields: Collection[str]) -> Self:
        """Reads a client's fields, and refuses unknown ones. `own_fields` are those that the route reads itself."""
        if not model.reads_aloud:
            raise Unsupported(f"{model.name} holds conversations, and does not read text aloud: use /v1/realtime")
        for name, value in fields.values.items():
            if value and name not in (*_FIELDS, *_UNUSED, *own_fields):
                raise Unsupported(f"{model.name} takes no {name[:NAME_CHARACTERS]} when it reads aloud")
        if (task := fields.text("task_type")) not in (None, "CustomVoice"):
            raise Unsupported(f"{model.name} has only named voices, so task_type must be CustomVoice, not {task!r}")
        format = Format(fields.choice("response_format", list(Format)) or default_format)
        if (rate := fields.number("sample_rate", least=1, whole=True) or RATE) not in format.rates:
            raise InvalidInput(f"sample_rate must be one of {sorted(format.rates)} for {format}, not {rate}")
        seed = fields.number("seed", least=-(2**63), most=2**63 - 1, whole=True)
        settings = {
            "read_aloud": True,
            "voice": voice_field(model, fields, "speaker" if fields.values.get("voice") is None else "voice"),
            "seed": seed and seed % 2**63,
        }
        extra = fields.object("extra_params")
        for name in extra.values:
            declared = None if name in Settings.declared() else model.settings.get(name)
            # A turn model's numbers are its thinker's, which does not run here.
            if not declared or declared.internal or declared.type not in (int, float) or model.kind is not Kind.SPEECH:
                raise Unsupported(f"{model.name} takes no {extra.path(name)} when it reads aloud")
            settings[name] = extra.number(name, least=declared.range.least, whole=declared.type is int)
        return cls(format, rate, fields.number("speed", least=0.25, most=4) or 1, settings)

    def encoder(self, whole: bool = False) -> Encoder:
        return Encoder(self.format, self.rate, self.speed, whole)


async def respond(session: RemoteSession, encoder: Encoder, send: Callable[[bytes], Awaitable[None]]) -> Reason | None:
    """Sends the session's next response as one container. None if the session has ended well, with no more.

    `send` gets each step's bytes, even if there are none.
    """

    async def encode(step: Callable[..., bytes], *arguments: object) -> None:
        data = step(*arguments) if encoder.is_cheap else await in_thread(None, step, *arguments)
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            await send(data[start : start + CHUNK_BYTES])

    async for event in session:
        match event:
            case Audio():
                await encode(encoder.push, event.samples, event.rate)
            case ResponseEnd():
                await encode(encoder.finish)
                return event.reason
            case Refused():
                raise event.error
            case Done() if event.reason not in (Reason.COMPLETE, Reason.CAPPED):
                raise event.error or Unavailable("the server is shutting down")
    return None
