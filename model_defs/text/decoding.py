"""Reads text from a file or pipe as it arrives, in the encodings that editors and shells write.

chardet and charset-normalizer cannot do this job: on a few words of Windows-1252 they guess Baltic or Cyrillic.
"""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from antiphon.scheduler.errors import InvalidInput

_READ_BYTES = 1 << 16
_BOMS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A byte that is not UTF-8 decodes to the surrogate U+DC00 + byte.
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
_OTHER_CODE_PAGE = re.compile("[\udca1-\udcff]{5}")  # Western words have no such run; Russian and Chinese ones do
# Text may hold a stray control character, or the escapes of terminal colours; random bytes are 12% of these.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_STRAY_CHARS = 4
_STRAY_SHARE = 0.03


def read_text(stream: BinaryIO) -> Iterator[str]:
    """Yields the text of `stream` in pieces, each as soon as its bytes have come."""
    strays = total = 0
    for text in _decode(stream):
        strays += len(_NOT_TEXT.findall(text))
        total += len(text)
        if strays > _STRAY_CHARS + _STRAY_SHARE * total:
            raise InvalidInput("the input is binary data, not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
        if text:
            yield text


def _decode(stream: BinaryIO) -> Iterator[str]:
    read = getattr(stream, "read1", stream.read)  # an unbuffered stream has no read1, and its read does not wait
    chunks = iter(lambda: read(_READ_BYTES), b"")
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= 4 or re.match(rb"[\t\n\r -~]{2}", head):
            break
    if head.startswith(b"%PDF-"):
        raise InvalidInput("the input is a PDF, not text: extract its text first")
    encoding = _encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else "replace")
    for chunk in chain([head.removeprefix(codecs.BOM_UTF8)], chunks):
        if _OTHER_CODE_PAGE.search(text := decoder.decode(chunk)):
            raise InvalidInput("the input is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: save it as UTF-8")
        yield text.translate(_WINDOWS_1252)
    yield decoder.decode(b"", final=True).translate(_WINDOWS_1252)


def _encoding(head: bytes) -> str:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    # In UTF-16, spaces and Latin letters have a zero high byte.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
