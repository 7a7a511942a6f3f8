"""The one box decode, and box geometry. Corners are x1, y1, x2, y2.

A box is a tuple of four arrays, not an axis of length 4, which XLA's CPU code cannot vectorise.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, ScalarLike

from yolojax.ops.spec import DecodeSpec

# A box e³⁰ anchors wide covers any image, and the product of two such sides still fits float32.
MAX_LOG_SIZE = 30.0


class Corners(NamedTuple):
    x1: Array
    y1: Array
    x2: Array
    y2: Array

    @classmethod
    def of(cls, boxes: Float[Array, "*n 4"]) -> "Corners":
        return cls(*jnp.unstack(boxes, axis=-1))

    def stacked(self) -> Float[Array, "*n 4"]:
        return jnp.stack(self, axis=-1)


class Offsets(NamedTuple):
    """A box as the Yolo operator leaves it: x and y after their sigmoid, w and h as logits."""

    x: Array
    y: Array
    w: Array
    h: Array


class Cell(NamedTuple):
    anchor: Array
    row: Array
    column: Array


class Frame(NamedTuple):
    """The network input's size, and the size that the image has inside it, in network pixels."""

    network_width: ScalarLike
    network_height: ScalarLike
    width: ScalarLike
    height: ScalarLike

    @classmethod
    def of(cls, img_info: Float[Array, "4"], resize: str) -> "Frame":
        network_height, network_width, height, width = img_info
        if resize == "stretch":
            return cls(network_width, network_height, network_width, network_height)
        zoom = jnp.minimum(network_width / width, network_height / height)
        return cls(network_width, network_height, width * zoom, height * zoom)


def decode(
    offsets: Offsets, cell: Cell, grid: tuple[int, int], frame: Frame, spec: DecodeSpec, head: int
) -> Corners:
    """Unclipped corners, as fractions of the image."""
    scale = spec.scale_of(head)

    def side(axis: int, place: Array, network: ScalarLike, inside: ScalarLike) -> tuple[Array, Array]:
        offset, log_size = offsets[axis], offsets[axis + 2]
        if scale != 1:
            offset = offset * scale - (scale - 1) / 2
        centre = ((offset + place.astype(jnp.float32)) / grid[1 - axis] - 0.5) * (network / inside) + 0.5
        anchor = jnp.array([pair[axis] for pair in spec.anchors[head]], jnp.float32)[cell.anchor]
        half = jnp.exp(jnp.minimum(log_size, MAX_LOG_SIZE)) * anchor / inside / 2
        return centre - half, centre + half

    x1, x2 = side(0, cell.column, frame.network_width, frame.width)
    y1, y2 = side(1, cell.row, frame.network_height, frame.height)
    return Corners(x1, y1, x2, y2)


def to_pixels(box: Corners, img_info: Float[Array, "4"]) -> Corners:
    """Fractions to image pixels, clipped as the device clips: each corner on its own side only."""
    height, width = img_info[2], img_info[3]
    return Corners(
        jnp.maximum(box.x1 * width, 0),
        jnp.maximum(box.y1 * height, 0),
        jnp.minimum(box.x2 * width, width - 1),
        jnp.minimum(box.y2 * height, height - 1),
    )


def area(box: Corners) -> Float[Array, "..."]:
    return (box.x2 - box.x1) * (box.y2 - box.y1)


def intersection(a: Corners, b: Corners) -> Float[Array, "..."]:
    width = jnp.minimum(a.x2, b.x2) - jnp.maximum(a.x1, b.x1)
    height = jnp.minimum(a.y2, b.y2) - jnp.maximum(a.y1, b.y1)
    return jnp.maximum(width, 0) * jnp.maximum(height, 0)


def iou(a: Corners, b: Corners) -> Float[Array, "..."]:
    shared = intersection(a, b)
    return shared / jnp.maximum(area(a) + area(b) - shared, 1e-12)


def overlaps(a: Corners, b: Corners, threshold: ScalarLike) -> Bool[Array, "..."]:
    """Whether two boxes' IoU is above `threshold`."""
    # The device compares without dividing, so two empty boxes never overlap.
    return intersection(a, b) > (area(a) + area(b)) * (threshold / (1 + threshold))
