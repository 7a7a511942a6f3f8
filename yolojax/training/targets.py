"""Which anchors of which cells answer for each labelled box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from yolojax.ops import DecodeSpec
from yolojax.ops.boxes import Cell

# An anchor takes a box whose width and height are both within this factor of its own.
MAX_MISFIT = 4.0


class Targets(NamedTuple):
    """For each box and each of one head's anchors: its cell, and whether it is to predict the box there."""

    cell: Cell
    assigned: Bool[Array, "m b"]


def misfit(sizes: Float[ArrayLike, "m 2"], anchors: Float[ArrayLike, "b 2"]) -> Any:
    """(M, B): the largest factor by which a side of each box differs from each anchor's. NumPy's or JAX's."""
    ratios = sizes[:, None] / anchors[None]  # type: ignore[index]
    return ratios.clip(1 / ratios).max(axis=-1)


def assign(
    boxes: Float[Array, "m 4"],
    valid: Bool[Array, " m"],
    grids: Sequence[tuple[int, int]],
    size: tuple[int, int],
    spec: DecodeSpec,
) -> list[Targets]:
    """One image's targets for each head. The decode cannot leave a cell, so a box goes to its centre's."""
    sizes, centres = boxes[:, 2:] - boxes[:, :2], (boxes[:, :2] + boxes[:, 2:]) / 2
    misfits = [misfit(sizes, jnp.array(anchors, jnp.float32)) for anchors in spec.anchors]
    # However odd its shape, a box gets the anchor that fits it best.
    allowed = jnp.maximum(jnp.concatenate(misfits, axis=1).min(axis=1, keepdims=True), MAX_MISFIT)

    def of_head(grid: tuple[int, int], misfit: Float[Array, "m b"]) -> Targets:
        row, column = (
            jnp.clip(jnp.floor(centres[:, 1 - axis] * (grid[axis] / size[axis])), 0, grid[axis] - 1).astype(
                jnp.int32
            )
            for axis in range(2)
        )
        box, anchor = jnp.indices(misfit.shape, jnp.int32)
        cell = Cell(anchor, row[box], column[box])
        wanted = valid[:, None] & (misfit <= allowed)

        # Of the boxes that want one anchor of one cell, the best fit gets it, and of equals the first.
        shape = (misfit.shape[1], *grid)
        best = jnp.full(shape, jnp.inf, jnp.float32).at[cell].min(jnp.where(wanted, misfit, jnp.inf))
        wanted &= misfit == best[cell]
        first = jnp.full(shape, len(boxes), jnp.int32).at[cell].min(jnp.where(wanted, box, len(boxes)))
        return Targets(cell, box == first[cell])

    return [of_head(grid, each) for grid, each in zip(grids, misfits, strict=True)]
