import io
import struct
import zlib

import numpy as np
import pytest
from harness import load, picture
from PIL import Image

import antiphon
from antiphon.pictures import MOST_BYTES, read_picture
from antiphon.scheduler.inputs import PictureFormat

FORMAT = PictureFormat(448, 14)
RAMP = np.broadcast_to(np.arange(200, dtype=np.uint8)[None, :, None], (100, 200, 3))


def saved(image, kind, **how):
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def turned_by_its_tag():
    (tags := Image.Exif())[0x0112] = 6
    return saved(Image.fromarray(np.rot90(RAMP)), "JPEG", exif=tags)


def png_that_claims(width, height):
    data = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    "data",
    [
        *(saved(Image.fromarray(RAMP).convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA")),
        *(saved(Image.fromarray(RAMP).convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
        saved(Image.fromarray(RAMP).quantize(), "PNG"),
        saved(Image.fromarray(RAMP[..., 0].astype(np.uint16) * 257), "PNG"),
        memoryview(saved(Image.fromarray(RAMP), "JPEG", progressive=True)),
        turned_by_its_tag(),
        RAMP[:, :, ::-1],
    ],
    ids=lambda _: "",
)
def test_a_picture_as_people_save_it_gives_the_same_pixels(data):
    np.testing.assert_allclose(read_picture(data, FORMAT).astype(int), read_picture(RAMP, FORMAT), rtol=0, atol=3)


def test_what_is_transparent_is_white():
    assert (read_picture(saved(Image.new("RGBA", (9, 9)), "PNG"), FORMAT) == 255).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(Image.fromarray(picture()), "JPEG")[:900], "damaged"),
        (saved(Image.fromarray(picture()), "PNG")[:900], "damaged"),
        (b"\x89PNG", "damaged"),
        (saved(Image.fromarray(picture()), "GIF"), "neither a JPEG nor a PNG"),
        (b"", "neither"),
        (png_that_claims(60_000, 60_000), "60000 by 60000"),
        (bytes(MOST_BYTES + 1), "more than"),
        (picture(90, 10), "at most 8 times"),
        (picture(0, 10), "from 1 to"),
        (picture().astype(np.float32), "uint8"),
        (picture().transpose(2, 0, 1), r"\[3, 48, 64\]"),
        ("cat.jpg", "not str"),
    ],
    ids=lambda _: "",
)
def test_a_bad_picture_is_refused_with_its_cause(data, cause):
    with pytest.raises(antiphon.InvalidInput, match=cause):
        read_picture(data, FORMAT)


@pytest.mark.parametrize("model", ["cascade", "piper", "mimi"])
def test_a_model_that_cannot_see_refuses_by_name(model):
    with load(model) as runtime, runtime.open() as session, pytest.raises(antiphon.Unsupported, match=model):
        session.show(picture())


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"sight": True}, antiphon.Unsupported, "its options are vision"),
        ({"vision": "no"}, antiphon.InvalidInput, "True or False"),
        (["vision"], antiphon.InvalidInput, "mapping"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, error, cause):
    with pytest.raises(error, match=cause):
        load("minicpm-o", options=options)
