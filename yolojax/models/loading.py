"""Getting a detector: built by name, or loaded from any kind of file."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from yolojax.data.resizing import height_and_width
from yolojax.models import darknet
from yolojax.models.backbones import BUILT_IN
from yolojax.models.detector import Detector
from yolojax.models.saving import load_saved
from yolojax.ops import AippConfig, DecodeSpec, checks

STRIDE = 32


def build(
    name: str, classes: int | Sequence[str] = 80, size: int | Sequence[int] | None = None, *, seed: int = 0
) -> Detector:
    """An untrained built-in detector, in training mode.

    Args:
        name: "small", "yolov3-tiny" or "yolov3".
        classes: their names, or their number.
        size: the network's input, in multiples of 32. The anchors scale with it.
    """
    checks.one_of("name", name, BUILT_IN)
    network, rngs = BUILT_IN[name], nnx.Rngs(seed)
    size = checked_size(network.size if size is None else size)
    names = None if isinstance(classes, int) else classes
    anchors = np.array(network.anchors) * max(size) / network.size
    spec = DecodeSpec(anchors, classes if isinstance(classes, int) else len(classes))
    return Detector(network(rngs=rngs), spec, AippConfig.rgb(size), names, rngs=rngs)


def checked_size(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = height_and_width(size)
    if height % STRIDE or width % STRIDE:
        raise ValueError(f"size is {height}×{width}, but both sides must be multiples of {STRIDE}.")
    return height, width


def load(path: str | os.PathLike[str], *, backbone: nnx.Module | None = None, seed: int = 0) -> Detector:
    """A detector in inference mode.

    Args:
        path: a saved folder, or Darknet .weights with the .cfg beside them. A .cfg alone or a built-in
            name gives an untrained detector, drawn from `seed`.
        backbone: a fresh instance of your own backbone, if the saved model has one.
    """
    path = Path(path)
    if path.is_dir():
        detector = load_saved(path, backbone)
    elif str(path) in BUILT_IN:
        detector = build(str(path), seed=seed)
    elif not path.exists():
        cause = f"No such model (those built in are {', '.join(BUILT_IN)})"
        raise FileNotFoundError(errno.ENOENT, cause, str(path))
    elif path.suffix.lower() == ".weights":
        detector = darknet.from_weights(path)
    elif path.suffix.lower() == ".cfg":
        detector = darknet.from_cfg(path, nnx.Rngs(seed))
    else:
        raise ValueError(f"{path} is no model: give a saved model's folder, or Darknet .weights or .cfg.")
    detector.eval()
    return detector


def is_untrained(path: str | os.PathLike[str]) -> bool:
    """Whether `load` draws this model's heads at random."""
    return not Path(path).is_dir() and Path(path).suffix.lower() != ".weights"


def load_for_training(
    path: str | os.PathLike[str], names: Sequence[str], size: tuple[int, int] | None, seed: int
) -> Detector:
    """As `load`, but a built-in model is made for `names`, and `size` replaces the model's own.

    A trained model keeps its anchors, which are in pixels.
    """
    if str(path) in BUILT_IN and not Path(path).is_dir():
        return build(str(path), names, size, seed=seed)
    detector = load(path, seed=seed)
    if size is not None and size != detector.size:
        height, width = checked_size(size)
        detector.aipp = detector.aipp.replace(
            src_image_size_h=height, src_image_size_w=width, crop=False, padding=False
        )
    return detector
