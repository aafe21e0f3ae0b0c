"""Turns the bytes of a file or a pipe into text, as they arrive."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

from antiphon.scheduler.errors import InvalidInput

_READ_BYTES = 1 << 16
# Given more candidates than these, chardet takes short Western text for Baltic or Japanese.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "koi8-r", "gb18030")


def read_text(stream: BinaryIO) -> Iterator[str]:
    """Yields text as soon as its bytes have come. From the first read that is not UTF-8, chardet names the encoding."""
    read = getattr(stream, "read1", stream.read)  # an unbuffered stream has no read1, and its read does not wait
    chunks, utf8 = iter(lambda: read(_READ_BYTES), b""), codecs.getincrementaldecoder("utf-8")()
    with suppress(UnicodeDecodeError):
        while b"\0" not in (chunk := next(chunks, b"")):  # UTF-16's zeros would pass for UTF-8
            yield from filter(None, [utf8.decode(chunk, final=not chunk).removeprefix("\ufeff")])
            if not chunk:
                return
    import chardet

    head = utf8.getstate()[0] + chunk
    if not (encoding := chardet.detect(head, prefer_superset=True, include_encodings=_ENCODINGS)["encoding"]):
        raise InvalidInput("the input is binary data, not text")
    try:
        yield from codecs.iterdecode(chain([head], chunks), encoding)
    except UnicodeError as error:
        raise InvalidInput(f"the input is not text in one encoding ({error}): save it as UTF-8") from error
