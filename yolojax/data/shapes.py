"""A generated dataset of coloured shapes, for trying everything out with no download."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import yaml
from jaxtyping import Float, UInt8
from PIL import Image

from yolojax.data.resizing import height_and_width

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
# Each outline fills the square from -0.5 to 0.5, so that square is its box.
_OUTLINES = {
    "circle": np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2,
    "square": np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]),
    "triangle": np.array([(0.0, -0.5), (0.5, 0.5), (-0.5, 0.5)]),
}
_MIN_SIDE = 32
_FRACTION_BITS = 4  # OpenCV draws between pixels when it is given fixed-point corners


def write_shapes(
    folder: str | os.PathLike[str],
    *,
    train: int = 512,
    val: int = 64,
    size: int | Sequence[int] = 128,
    seed: int = 0,
) -> Path:
    """Write `train` and `val` images with YOLO text labels, and return the path of their `data.yaml`.

    Each image is as high or as wide as `size`, and up to 30% shorter the other way.
    """
    folder, size = Path(folder), height_and_width(size)
    if min(size) < _MIN_SIDE:
        raise ValueError(f"size must be at least {_MIN_SIDE} for the shapes to be told apart, not {size}.")
    splits = {"train": train, "val": val}
    for (split, count), rng in zip(splits.items(), np.random.default_rng(seed).spawn(2), strict=True):
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = _background(size, rng)
            rows = _draw_shapes(image, rng)
            Image.fromarray(image).save(images / f"{index:05}.jpg", quality=95)
            (labels / f"{index:05}.txt").write_text("".join(rows), encoding="utf-8")
    description = {split: f"images/{split}" for split in splits} | {"names": list(_OUTLINES)}
    path = folder / "data.yaml"
    path.write_text(yaml.safe_dump(description, sort_keys=False), encoding="utf-8")
    return path


def _background(size: tuple[int, int], rng: np.random.Generator) -> UInt8[np.ndarray, "height width 3"]:
    """Dark blotches with a fine grain."""
    height, width = (np.array(size) * rng.permutation([1, rng.uniform(0.7, 0.95)])).astype(int).tolist()
    blotches = rng.uniform(30, 80, 3) + rng.uniform(-20, 20, (5, 5, 3))
    smooth = cv2.resize(blotches, (width, height), interpolation=cv2.INTER_CUBIC)
    return (smooth + rng.normal(0, 4, (height, width, 1))).clip(0, 255).astype(np.uint8)


def _draw_shapes(image: UInt8[np.ndarray, "height width 3"], rng: np.random.Generator) -> list[str]:
    """Draw one to four bright shapes that do not touch, and return their label rows."""
    extent = np.array(image.shape[1::-1])
    wanted = rng.integers(1, 5)
    drawn: list[tuple[Float[np.ndarray, "2"], float]] = []
    rows = []
    for _ in range(50):  # a crowded image may have no room for the last shape
        side = extent.min() * rng.uniform(0.2, 0.45)
        centre = rng.uniform(side / 2, extent - side / 2)
        if any(np.abs(centre - other).max() < (side + other_side) / 2 + 2 for other, other_side in drawn):
            continue
        label = rng.integers(len(_OUTLINES))
        # OpenCV counts from the centre of pixel 0, and paints the pixels that the outline runs through.
        outline = centre - 0.5 + list(_OUTLINES.values())[label] * (side - 1)
        corners = np.rint(outline * 2**_FRACTION_BITS).astype(np.int32)
        colour = rng.permutation([rng.uniform(200, 255), *rng.uniform(40, 255, 2)]).tolist()
        cv2.fillConvexPoly(image, corners, colour, cv2.LINE_AA, _FRACTION_BITS)
        drawn.append((centre, side))
        rows.append("{} {:.5f} {:.5f} {:.5f} {:.5f}\n".format(label, *centre / extent, *side / extent))
        if len(drawn) == wanted:
            break
    return rows
