"""Reading label files, within limits that no real dataset comes near."""

import math
from pathlib import Path

MAX_CLASSES = 100_000
MAX_COORDINATE = 10_000_000
MAX_MEGABYTES = 16  # one image's labels
MAX_LIST_MEGABYTES = 4096  # a file that covers a whole split


def check_size(path: Path, megabytes: int) -> None:
    size = path.stat().st_size
    if size > megabytes * 2**20:
        raise ValueError(f"{path} has {size:,} bytes, over the limit of {megabytes} MiB for such a file.")


def read_text(path: Path, megabytes: int = MAX_MEGABYTES) -> str:
    check_size(path, megabytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_list(path: Path) -> list[str]:
    """The lines of a file that are not blank, each once."""
    lines = (line.strip() for line in read_text(path, MAX_LIST_MEGABYTES).split("\n"))
    return list(dict.fromkeys(filter(None, lines)))


def class_name(text: str) -> str:
    """A name with plain single spaces, so that ones that look the same match."""
    return " ".join(text.split())


def coordinate(value: object, what: str) -> float:
    """A number of pixels, from JSON or XML."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{what} must be a number, not {value!r:.40}")
    if abs(number) > MAX_COORDINATE:
        raise ValueError(f"{what} is {number}, beyond the limit of {MAX_COORDINATE:,} pixels")
    return number
