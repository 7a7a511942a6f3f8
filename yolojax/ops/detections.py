"""`Detections`: the one result type."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool


class Detections(NamedTuple):
    """Boxes in image pixels, with any leading batch axes. Slots from `count` on hold zeros.

    Attributes:
        boxes: (..., M, 4) float32, as x1, y1, x2, y2.
        scores: (..., M) float32.
        labels: (..., M) int32.
        count: (...) int32.
        overflow: (...) bool, whether one of the three caps dropped something.
    """

    boxes: Array
    scores: Array
    labels: Array
    count: Array  # type: ignore[assignment]  # shadows tuple.count
    overflow: Array

    @property
    def valid(self) -> Bool[Array, "*n m"]:
        """Which slots hold a box."""
        return slots_below(self.count, jnp.shape(self.scores)[-1])


def slots_below(count: ArrayLike, size: int) -> Bool[Array, "*n m"]:
    count = jnp.asarray(count)
    return jnp.arange(size, dtype=jnp.int32).reshape((1,) * count.ndim + (size,)) < count[..., None]
