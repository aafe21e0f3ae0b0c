"""Turns a caller's picture into the pixels that a model takes. Pillow is imported only when one needs it."""

from __future__ import annotations

from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.inputs import MOST_PICTURE_ASPECT, PictureFormat

if TYPE_CHECKING:
    from PIL import Image

MOST_PIXELS = 50_000_000  # a phone camera's 48 million fit
MOST_BYTES = 32 * 2**20

PictureData = NDArray[Any] | bytes | bytearray | memoryview


def require_sight(model: str, wanted: PictureFormat | None) -> PictureFormat:
    """The model's picture format, or an error that names the model."""
    if not wanted:
        raise Unsupported(f"{model} takes no pictures or camera frames: it has no vision, or was loaded without it")
    return wanted


def read_picture(data: PictureData, wanted: PictureFormat) -> NDArray[np.uint8]:
    """Resizes a uint8 [height, width, 3] array, or the bytes of a JPEG or PNG file. Returns a new array."""
    if isinstance(data, np.ndarray):
        _check_array(data)
        if wanted.size(*(size := (data.shape[1], data.shape[0]))) == size:
            return np.array(data, order="C")
    from PIL import Image

    image = Image.fromarray(data) if isinstance(data, np.ndarray) else _decode(data)
    return np.array(image.resize(wanted.size(*image.size), Image.Resampling.BICUBIC))


def _check_array(pixels: NDArray[Any]) -> None:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise InvalidInput(f"a picture must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
    _check_size(pixels.shape[1], pixels.shape[0])


def _decode(data: object) -> Image.Image:
    from PIL import JpegImagePlugin, PngImagePlugin

    # Opened by class, because `Image.open` would apply Pillow's own limit on size, which only warns.
    readers = {b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile, b"\x89PNG": PngImagePlugin.PngImageFile}
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInput(f"a picture must be a numpy array, or JPEG or PNG bytes, not {type(data).__name__}")
    if memoryview(data).nbytes > MOST_BYTES:
        raise InvalidInput(f"the picture has more than {MOST_BYTES:,} bytes")
    data = bytes(data)
    if not (reader := next((reader for magic, reader in readers.items() if data.startswith(magic)), None)):
        raise InvalidInput("the picture is neither a JPEG nor a PNG")
    try:
        image = reader(BytesIO(data))
        _check_size(*image.size)
        return _as_seen(image)
    except InvalidInput:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds
        raise InvalidInput(f"the picture is damaged ({error})") from error


def _as_seen(image: Image.Image) -> Image.Image:
    """The picture in RGB as a viewer shows it: turned as its EXIF tag says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MOST_PIXELS:
        raise InvalidInput(f"the picture is {width} by {height}, and must have from 1 to {MOST_PIXELS:,} pixels")
    if max(width, height) > MOST_PICTURE_ASPECT * min(width, height):
        raise InvalidInput(
            f"the picture is {width} by {height}, and one side may be at most {MOST_PICTURE_ASPECT} times the other"
        )
