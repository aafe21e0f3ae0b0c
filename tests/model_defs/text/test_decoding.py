import io
import os
import random

import pytest

from antiphon.model_defs.text.decoding import read_text
from antiphon.scheduler.errors import InvalidInput

WESTERN = "“Café” costs €4 — naïve, olé"
WORLD = "Hi, café 你好 🎉\r\nend"


class Drip(io.BytesIO):
    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read1(self, _):
        return super().read1(self.size)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 1000])
@pytest.mark.parametrize(
    ("text", "data"),
    [
        *[(WORLD, ("\ufeff" + WORLD).encode(f"utf-{name}")) for name in ("8", "16-le", "16-be", "32-le", "32-be")],
        *[(text, text.encode(name)) for text in (WORLD, WESTERN) for name in ("utf-8", "utf-16-le", "utf-16-be")],
        (WESTERN, WESTERN.encode("cp1252")),
        ("é, é", "é, ".encode() + "é".encode("cp1252")),
        ("\x1b[1mbold\x1b[0m\x1a", b"\x1b[1mbold\x1b[0m\x1a"),
        ("ï", b"\xef"),
        ("just one stray\0 byte", b"just one stray\0 byte"),
        *[(text, text.encode("cp1252")) for text in ("déjà vu", "à é è", "—————")],
        ("a", b"a"),
        ("", b""),
    ],
)
def test_encodings_are_read_however_the_bytes_are_cut(text, data, size):
    assert "".join(read_text(Drip(data, size))) == text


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
        b"%PDF-1.7\n1 0 obj",
        bytes(100),
        random.Random(0).randbytes(1000).replace(b"\0", b""),
    ],
    ids=["wav", "png", "pdf", "zeros", "noise"],
)
def test_binary_input_is_refused_before_any_text(data):
    with pytest.raises(InvalidInput, match="not text"):
        next(read_text(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет, как дела?", "cp1251"), ("Привет", "koi8-r"), ("今天天气很好。", "gbk")]
)
def test_another_code_page_is_refused_and_not_read_as_western(text, encoding):
    with pytest.raises(InvalidInput, match="save it as UTF-8"):
        next(read_text(io.BytesIO(text.encode(encoding))))
