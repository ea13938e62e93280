"""Reads images from an IDX file, such as MNIST's, or from a folder, as squares of one size."""

import io
import math
import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from xopen import xopen

from megatrain.data.folders import without_held_out
from megatrain.data.listing import visible_files
from megatrain.errors import InputError

_IDX_IMAGES = b"\0\0\x08\x03"  # unsigned bytes, in three dimensions
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"}
_SUFFIXES |= {".jfif", ".avif", ".heic"}  # HEIC is refused by name, and not passed over
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"]  # and so none that runs another program


def read_images(name: str, size: int) -> np.ndarray:
    """Return uint8 pixels (images, channels, size, size). There are three channels if any image has colour."""
    path = Path(name).expanduser()
    try:
        files = without_held_out(visible_files(path), path) if path.is_dir() else [path]
        pictures = [file for file in files if file.suffix.lower() in _SUFFIXES]
        stacks = [] if pictures else list(filter(_is_idx, files))
        images = [_read_picture(file, size) for file in pictures]
        images += [_fitted(Image.fromarray(each), size) for file in stacks for each in read_idx(file)]
    except OSError as error:
        raise InputError(f"{error.filename or name}: {error.strerror or error}; check --data-path") from None
    if not images:
        raise InputError(f"{name} holds no images; give an IDX file of images, or a folder of those or of pictures")
    pixels = np.stack(images).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(pixels[:, :1] if (pixels == pixels[:, :1]).all() else pixels)


def read_idx(path: Path) -> np.ndarray:
    """Return the array of unsigned bytes in an IDX file, which may be compressed."""
    content = path.read_bytes()
    try:
        content = _decompress(content)
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"{path} is cut or damaged ({error}); fetch it again") from None
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape) or not all(shape):
        raise InputError(
            f"{path} announces {' x '.join(map(str, shape))} bytes and holds {len(values):,}; fetch it again"
        )
    return values.reshape(shape)


def _is_idx(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2**16)
    try:
        return _decompress(start, len(_IDX_IMAGES)) == _IDX_IMAGES
    except Exception:  # each decompressor has errors of its own
        return False


def _decompress(content: bytes, count: int = -1) -> bytes:
    """Decompress by the content and not the name, since a browser may unpack a download and leave it named `.gz`."""
    with xopen(io.BytesIO(content), "rb", threads=0) as file:
        return file.read(count)


def _read_picture(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            return _fitted(ImageOps.exif_transpose(opened), size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is no readable image ({error}); mend or remove it") from None


def _fitted(image: Image.Image, size: int) -> np.ndarray:
    """Return the image's resized centre crop, in RGB. Transparent pixels become white."""
    if image.mode.startswith("I"):  # of 16 bits, which converting would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))
