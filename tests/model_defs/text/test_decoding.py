import io
import os
import random

import pytest

from antiphon.model_defs.text.decoding import read_text
from antiphon.scheduler.errors import InvalidInput

WESTERN = "“Café” costs €4 — naïve, olé"
WORLD = "Hi, café 你好 🎉\r\nend"
RUSSIAN = "Привет, как дела? Сегодня хорошая погода."
CHINESE = "你好。今天天气很好。我们去公园散步吧。"


class Drip(io.BytesIO):
    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read1(self, _):
        return super().read1(self.size)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 1000])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("text", [WORLD, WESTERN, "a", ""])
def test_utf8_is_read_however_the_bytes_are_cut(text, mark, size):
    assert "".join(read_text(Drip((mark + text).encode(), size))) == text


@pytest.mark.parametrize(
    ("text", "data"),
    [
        *[(WORLD, ("\ufeff" + WORLD).encode(f"utf-{name}")) for name in ("16-le", "16-be", "32-le", "32-be")],
        *[(text, text.encode(name)) for text in (WORLD, WESTERN) for name in ("utf-16-le", "utf-16-be")],
        *[(text, text.encode("cp1252")) for text in (WESTERN, "naïve", "ï", "“Hi”", "That costs £5.", "Größe")],
        *[(RUSSIAN, RUSSIAN.encode(name)) for name in ("cp1251", "koi8-r")],
        ("é, é", "é, ".encode() + "é".encode("cp1252")),
        (CHINESE, CHINESE.encode("gbk")),
        ("a " * 50_000 + "café", b"a " * 50_000 + b"caf\xe9"),
        ("\x1b[1mbold\x1b[0m\x1a", b"\x1b[1mbold\x1b[0m\x1a"),
        ("just one stray\0 byte", b"just one stray\0 byte"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_other_encodings_are_read(text, data):
    assert "".join(read_text(io.BytesIO(data))) == text


def test_text_that_stops_fitting_its_encoding_is_refused():
    with pytest.raises(InvalidInput, match="one encoding"):
        list(read_text(io.BytesIO(WORLD.encode("utf-16") + b"x")))


@pytest.mark.parametrize("buffering", [0, -1])
def test_text_comes_while_the_pipe_is_still_open(buffering):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # so that a reader that waits for more fails instead of hanging
    with open(reading, "rb", buffering) as stream, open(writing, "wb", 0) as source:
        pieces = read_text(stream)
        for word in ("Hi", " there"):
            source.write(word.encode())
            assert next(pieces) == word


@pytest.mark.parametrize(
    "data",
    [
        b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0",
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10",
        b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n1 0 obj",
        bytes(100),
        random.Random(0).randbytes(1000).replace(b"\0", b""),
    ],
    ids=["wav", "png", "pdf", "zeros", "noise"],
)
def test_binary_input_is_refused_before_any_text(data):
    with pytest.raises(InvalidInput, match="not text"):
        next(read_text(io.BytesIO(data)))
