"""A client's choice of voice. It is a name that the model has at hand, or audio in the request: never a path or URL."""

import re

from antiphon.audio.clips import decode_clip
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.events import Samples
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.tasks import BULK_THREADS, in_thread
from antiphon.server.transport.json_fields import JsonFields

# Stock clients send one of these unasked, and Pipecat will send no other. They all mean the server's default.
_NAMES = """alloy ash ballad beacon bossa cedar cinder coral delta echo fable gleam marin meridian nova onyx quartz
ripple sage shida shimmer stone tempo verse vesper willow"""
OPENAI_VOICES = frozenset(_NAMES.split())


def named_voice(model: ModelInfo, name: str | None) -> str | None:
    """The server's voice for a client's name, or None for its default."""
    for known in (name, name and name.removesuffix(".pt")):  # PersonaPlex's clients name its voices as files
        if known in model.voices:
            return known
    if name and (found := re.fullmatch(r"(.+)#[\w-]+", name)) and found[1] in model.voices and not model.clones:
        return name  # one of a voice's speakers
    if name in (None, "", "default") or name in OPENAI_VOICES:
        return None
    raise Unsupported(f"the voices of this server are {', '.join(model.voices) or 'only its default'}, not {name!r}")


def voice_field(model: ModelInfo, fields: JsonFields, name: str = "voice") -> str | None:
    """The voice that a field names, as a string or as an object with an `id`."""
    nested = isinstance(fields.values.get(name), dict)
    return named_voice(model, fields.object(name).text("id") if nested else fields.text(name))


async def inline_voice(model: ModelInfo, fields: JsonFields, name: str = "ref_audio") -> tuple[Samples, int] | None:
    """The recording that a field holds: an audio file, as a data URL or as bare base64."""
    if not fields.values.get(name):
        return None
    if not model.clones:
        raise Unsupported(f"{model.name} cannot clone a voice, so it takes no {fields.path(name)}")
    return await in_thread(BULK_THREADS, decode_clip, fields.file(name))
