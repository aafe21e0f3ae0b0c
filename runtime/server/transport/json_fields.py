"""A client's JSON: parsed within limits, and read by field, with errors that name the field."""

import asyncio
import json
import math
import re
from collections.abc import Collection
from typing import Any, TypeVar

import pybase64
from starlette.requests import Request

from antiphon.api.checks import check_number, check_text
from antiphon.scheduler.errors import InvalidInput
from antiphon.server.config import ServerLimits
from antiphon.server.errors import Idle, TooLarge

T = TypeVar("T")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_NOUNS = {dict: "an object", list: "a list", bool: "true or false", str: "a string"}


class JsonFields:
    """A JSON object from a client. A field that is absent or null reads as None, or as empty."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self.values, self._path = values, path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def path(self, name: str) -> str:
        return self._path + name

    def text(self, name: str, most: float = math.inf) -> str | None:
        if (value := self._typed(name, str)) is not None:
            check_text(self.path(name), value, most)
        return value

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        if (value := self.text(name)) is not None and value not in choices:
            raise InvalidInput(f"{self.path(name)} must be one of {', '.join(choices)}, not {value!r}")
        return value

    def number(self, name: str, *, least: float = 0, most: float = 2**53, whole: bool = False) -> Any:
        value = self.values.get(name)
        return None if value is None else check_number(self.path(name), value, least=least, most=most, whole=whole)

    def flag(self, name: str) -> bool | None:
        return self._typed(name, bool)

    def binary(self, name: str) -> bytes | None:
        return None if (value := self._typed(name, str)) is None else from_base64(self.path(name), value)

    def object(self, name: str) -> "JsonFields":
        return JsonFields(self._typed(name, dict) or {}, f"{self.path(name)}.")

    def items(self, name: str) -> list[Any]:
        return self._typed(name, list) or []

    def listed(self, name: str) -> "JsonFields":
        """A list's entries as fields, named like `name[0]`."""
        return JsonFields({f"{name}[{index}]": value for index, value in enumerate(self.items(name))}, self._path)

    def objects(self, name: str) -> list["JsonFields"]:
        listed = self.listed(name)
        return [listed.object(place) for place in listed.values]

    def required(self, name: str, value: T | None) -> T:
        if value is None:
            raise InvalidInput(f"{self.path(name)} is required")
        return value

    def _typed(self, name: str, kind: type[T]) -> T | None:
        value = self.values.get(name)
        if value is not None and not isinstance(value, kind):
            raise InvalidInput(f"{self.path(name)} must be {_NOUNS[kind]}, not {_NOUNS.get(type(value), 'a number')}")
        return value


def from_base64(name: str, text: str) -> bytes:
    try:
        return pybase64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)  # tools wrap their lines
    except ValueError:
        raise InvalidInput(f"{name} is not base64") from None


def inline_file(name: str, text: str) -> bytes:
    """The bytes of a file that a client sent as a data URL, or as bare base64."""
    header = _DATA_URL.match(text)
    try:
        return from_base64(name, text[header.end() :] if header else text)
    except InvalidInput:
        raise InvalidInput(f"{name} must be a base64 data URL: no path or other URL is read") from None


def check_size(size: int, limits: ServerLimits) -> None:
    if size > limits.message_bytes:
        raise TooLarge(f"a message may have at most {limits.message_bytes:,} bytes (limit: message_bytes)")


def parse(data: str | bytes, limits: ServerLimits) -> JsonFields:
    too_deep = TooLarge(f"the JSON is nested more than {limits.nesting} deep (limit: nesting)")
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        brackets = text.count("{") + text.count("[")
        most = limits.message_values
        if len(text) > most and brackets + text.count(",") > most:  # so many objects would stall every other socket
            raise TooLarge(f"the JSON has more than {most:,} values (limit: message_values)")
        value = _decode(text)
    except TooLarge:
        raise
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidInput(f"the message is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidInput("the message must be a JSON object")
    if brackets > limits.nesting and _deeper_than(value, limits.nesting):
        raise too_deep
    return JsonFields(value)


async def read_json(request: Request) -> JsonFields:
    limits: ServerLimits = request.app.state.worker.config.limits
    length = request.headers.get("content-length", "")
    check_size(int(length) if length.isdecimal() else 0, limits)
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), limits.opening_seconds):
            body += chunk
            check_size(len(body), limits)
    except TimeoutError:
        raise Idle(f"the request's body stalled for {limits.opening_seconds:g} s (limit: opening_seconds)") from None
    return parse(bytes(body), limits)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def _deeper_than(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))  # type: ignore[attr-defined]
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
