"""Client secrets: short-lived keys that a page may hold. Each is signed, so no process has to remember it."""

import hmac
import time
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

import msgspec

from antiphon.scheduler.errors import InvalidInput
from antiphon.server.errors import Unauthorised

PREFIX = "ek_"
MOST_CHARACTERS = 7000  # it travels in a header, and proxies take lines of 8 KiB


def mint(signing_key: bytes, session: dict[str, Any], expires_at: int) -> str:
    """A secret that carries the settings of the calls that it opens."""
    content = _as_text(zlib.compress(msgspec.json.encode([expires_at, session])))
    if len(secret := f"{PREFIX}{content}.{_signature(signing_key, content)}") > MOST_CHARACTERS:
        raise InvalidInput(
            f"the session makes a secret of {len(secret):,} characters, and the limit is {MOST_CHARACTERS:,}: "
            "send its instructions or tools with the call, or in a session.update"
        )
    return secret


def session_of(signing_key: bytes, secret: str) -> dict[str, Any] | None:
    """The settings in one of this server's secrets, or None for any other string. Raises if it has expired."""
    content, _, signature = secret.removeprefix(PREFIX).partition(".")
    if not (
        secret.startswith(PREFIX)
        and secret.isascii()
        and hmac.compare_digest(signature, _signature(signing_key, content))
    ):
        return None
    expires_at, session = msgspec.json.decode(zlib.decompress(urlsafe_b64decode(f"{content}==")))
    if time.time() >= expires_at:
        raise Unauthorised("the client secret has expired")
    return dict(session)


def _signature(signing_key: bytes, content: str) -> str:
    return _as_text(hmac.digest(signing_key, content.encode(), "sha256"))


def _as_text(data: bytes) -> str:
    """Base64 that is valid in a URL and as a WebSocket's subprotocol."""
    return urlsafe_b64encode(data).decode().rstrip("=")
