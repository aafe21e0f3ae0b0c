"""The server's own errors, and how any error looks on the wire."""

from typing import Any, NamedTuple, TypeVar

from antiphon.scheduler import errors
from antiphon.scheduler.errors import AntiphonError

Error = TypeVar("Error", bound=BaseException)

MESSAGE_CHARACTERS = 600  # an error may quote a value, of any size


class Unavailable(AntiphonError):
    """The server is loading or shutting down."""


class Unauthorised(AntiphonError):
    """The API key is missing or wrong."""


class Forbidden(AntiphonError):
    """A page of another origin is calling."""


class NotFound(AntiphonError):
    """There is no such route, or no such call."""


class TooLarge(errors.InvalidInput):
    """A message is past a limit on its size."""


class TooFast(AntiphonError):
    """A socket is past its rate of messages."""


class Idle(AntiphonError):
    """A client has kept the server waiting too long."""


class ProtocolError(errors.InvalidInput):
    """An error for which a protocol defines its own code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Shape(NamedTuple):
    status: int
    code: str
    close: int = 1008  # a WebSocket's


_SHAPES: dict[type, _Shape] = {
    errors.InvalidInput: _Shape(400, "invalid_value"),
    errors.Unsupported: _Shape(400, "unsupported"),
    errors.Closed: _Shape(400, "session_closed"),
    errors.ContextFull: _Shape(400, "context_length_exceeded"),
    errors.QueueFull: _Shape(413, "queue_full"),
    errors.FellBehind: _Shape(408, "fell_behind"),
    errors.AtCapacity: _Shape(503, "resource_exhausted", 1013),
    Unavailable: _Shape(503, "unavailable", 1013),
    Unauthorised: _Shape(401, "invalid_api_key"),
    Forbidden: _Shape(403, "forbidden_origin"),
    NotFound: _Shape(404, "not_found"),
    TooLarge: _Shape(413, "too_large", 1009),
    TooFast: _Shape(429, "rate_limit_exceeded"),
    Idle: _Shape(408, "session_expired"),
    AntiphonError: _Shape(500, "server_error", 1011),
}


def shape_of(error: AntiphonError) -> _Shape:
    return next(_SHAPES[kind] for kind in type(error).__mro__ if kind in _SHAPES)


def code_of(error: AntiphonError) -> str:
    return error.code if isinstance(error, ProtocolError) else shape_of(error).code


def message_of(error: AntiphonError) -> str:
    message = str(error)[: MESSAGE_CHARACTERS + 1].encode(errors="replace").decode()
    return message if len(message) <= MESSAGE_CHARACTERS else message[:MESSAGE_CHARACTERS] + "..."


def forget_frames(error: Error) -> Error:
    """Cuts a handled error off from its frames. If one of them holds it, only the cycle collector would free them."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def openai_error(error: AntiphonError) -> dict[str, Any]:
    kind = "invalid_request_error" if shape_of(error).status < 500 else "server_error"
    return {"message": message_of(error), "type": kind, "param": None, "code": code_of(error)}
