"""Reading image files as a viewer shows them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 150_000_000
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
)
# Pillow knows more formats, and hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


class UnreadableImageError(ValueError):
    """An image file is missing, empty, damaged or too large. The message names it."""


def read_image(path: str | os.PathLike[str]) -> UInt8[np.ndarray, "height width 3"]:
    """The file's pixels as RGB, turned upright, with anything transparent laid over white."""
    with _opened(Path(path)) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(_as_rgb(image))


def read_image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """The height and width that `read_image` would give, from the file's header alone."""
    with _opened(Path(path)) as image:
        # PNG's own `getexif` decodes the pixels, and a TIFF's size is upright already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _QUARTER_TURNS and image.format != "TIFF":
            return image.width, image.height
        return image.height, image.width


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files in and below a folder, sorted. Hidden ones, like macOS's `._a.jpg`, are skipped."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        if here.is_symlink() and here.resolve() in map(Path.resolve, here.parents):
            folders.clear()  # a link to a folder above it would be followed for ever
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [here / name for name in sorted(files) if not name.startswith(".")]
    return [path for path in found if path.suffix.lower() in IMAGE_SUFFIXES]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image, and turn whatever goes wrong while it is open into one error that names it."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # Pillow's decoders report damage with many kinds of exception
        raise UnreadableImageError(f"{path}: {_cause(path, error)}.") from error


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"the image claims more than the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return f"not an image ({', '.join(_FORMATS)})" if path.stat().st_size else "the file is empty"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the image is damaged or cut short ({error})"


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's conversion cuts these off at 255; a viewer scales them.
        white = 1 if image.mode == "F" else 65535
        grey = np.nan_to_num(np.asarray(image, np.float32)).clip(0, white) * (255 / white)
        image = Image.fromarray(np.rint(grey).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
