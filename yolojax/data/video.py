"""Reading and writing video files, a frame at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import UInt8

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})
_USUAL_RATE = 25.0


class Video:
    """Iterating gives its frames as upright RGB."""

    def __init__(self, path: Path) -> None:
        # An absolute path is never taken for an address or a pipeline.
        self._capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
        if not self._capture.grab():
            raise ValueError(f"{path}: not a video that can be read.")
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_RATE
        self.length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # as its header claims

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "_height _width 3"]]:
        is_read, frame = self._capture.retrieve()
        while is_read:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            is_read, frame = self._capture.read()
        self._capture.release()


@contextlib.contextmanager
def video_writer(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that appends an RGB frame to an MP4 file."""
    writer = cv2.VideoWriter()

    def append(frame: np.ndarray) -> None:
        size, codec = frame.shape[1::-1], cv2.VideoWriter.fourcc(*"mp4v")
        if not (writer.isOpened() or writer.open(str(path.resolve()), cv2.CAP_FFMPEG, codec, rate, size)):
            raise OSError(f"{path} cannot be written.")
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    try:
        yield append
    finally:
        writer.release()
