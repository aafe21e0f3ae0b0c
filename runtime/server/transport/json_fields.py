"""A client's JSON: parsed within limits, and read by field, with errors that name the field."""

import json
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import pybase64

from antiphon.api.checks import check_number, check_text
from antiphon.scheduler.errors import InvalidInput
from antiphon.server.config import ServerLimits
from antiphon.server.errors import TooLarge
from antiphon.server.tasks import in_thread

T = TypeVar("T")

NAME_CHARACTERS = 256  # of a string, and
LIST_ENTRIES = 256  # of a list, unless its reader allows more
QUICK_BYTES = 2**17  # a larger message is parsed on a thread

as_json = msgspec.json.Encoder().encode  # bytes become base64

_decode = msgspec.json.Decoder().decode
_parser = ThreadPoolExecutor(1, "antiphon-json")  # one, so that large messages take turns with the event loop
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_NOUNS = {dict: "an object", list: "a list", bool: "true or false", str: "a string"}


class JsonFields:
    """A JSON object from a client. A field that is absent or null reads as None, or as empty. Each has a limit."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self.values, self._path = values, path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def path(self, name: str) -> str:
        return self._path + name

    def text(self, name: str, most: float = NAME_CHARACTERS) -> str | None:
        if (value := self._typed(name, str)) is not None:
            check_text(self.path(name), value, most)
        return value

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        if (value := self.text(name)) is not None and value not in choices:
            raise InvalidInput(f"{self.path(name)} must be one of {', '.join(choices)}, not {value!r}")
        return value

    def number(self, name: str, *, least: float = 0, most: float = 2**53, whole: bool = False) -> Any:
        value = self.values.get(name)
        if isinstance(value, dict | list | str):  # which an error must not spell out
            raise InvalidInput(f"{self.path(name)} must be a number, not {_NOUNS[type(value)]}")
        return None if value is None else check_number(self.path(name), value, least=least, most=most, whole=whole)

    def flag(self, name: str) -> bool | None:
        return self._typed(name, bool)

    def binary(self, name: str) -> bytes | None:
        return None if (value := self._typed(name, str)) is None else from_base64(self.path(name), value)

    def file(self, name: str) -> bytes | None:
        """A file that a client sent as a data URL, or as bare base64."""
        if not (text := self._typed(name, str)):
            return None
        header = _DATA_URL.match(text)
        try:
            return from_base64(name, text[header.end() :] if header else text)
        except InvalidInput:
            raise InvalidInput(f"{self.path(name)} must be a base64 data URL: no path or other URL is read") from None

    def value(self, name: str, most: int) -> Any:
        """A value of any kind, with at most this many bytes as JSON."""
        if (size := len(as_json(value := self.values.get(name)))) > most:
            raise InvalidInput(f"{self.path(name)} has {size:,} bytes as JSON, and may have at most {most:,}")
        return value

    def object(self, name: str) -> "JsonFields":
        return JsonFields(self._typed(name, dict) or {}, f"{self.path(name)}.")

    def items(self, name: str) -> list[Any]:
        if len(entries := self._typed(name, list) or []) > LIST_ENTRIES:
            raise InvalidInput(f"{self.path(name)} may hold at most {LIST_ENTRIES} items, not {len(entries):,}")
        return entries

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


def check_size(size: int, limits: ServerLimits) -> None:
    if size > limits.message_bytes:
        raise TooLarge(f"a message may have at most {limits.message_bytes:,} bytes (limit: message_bytes)")


def parse(data: str | bytes | bytearray, limits: ServerLimits) -> JsonFields:
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        most = limits.message_values
        if len(text) > most and sum(map(text.count, "{[,")) > most:  # so many objects would stall every other socket
            raise TooLarge(f"the JSON has more than {most:,} values (limit: message_values)")
        value = _decode(text)
    except TooLarge:
        raise
    except RecursionError:
        raise _too_deep(limits) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidInput(f"the message is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidInput("the message must be a JSON object")
    if _deeper_than(value, limits.nesting):
        raise _too_deep(limits)
    return JsonFields(value)


async def parse_large(data: str | bytes | bytearray, limits: ServerLimits) -> JsonFields:
    return await in_thread(_parser, parse, data, limits)


def _too_deep(limits: ServerLimits) -> TooLarge:
    return TooLarge(f"the JSON is nested more than {limits.nesting} deep (limit: nesting)")


def _deeper_than(value: dict[str, Any], depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(depth):
        level = [
            item
            for outer in level
            for item in (outer.values() if type(outer) is dict else outer)
            if type(item) in (dict, list)
        ]
        if not level:
            return False
    return True
