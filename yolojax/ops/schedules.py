"""The loops that selection is written in, in the form that each kind of processor wants.

`Serial` runs as many trips as there are live items, so work follows the real count. `Parallel`
covers each buffer's whole capacity at once, since on an accelerator a trip costs a kernel launch.
Both give the same results. Buffers are pytrees of arrays with a leading item axis.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, ScalarLike

from yolojax.ops.platforms import as_one_kernel

Tree = TypeVar("Tree")
Count = Int32[Array, ""]

_BLOCK = 32  # flags that one vector instruction can find empty


def take(buffers: Tree, index: ScalarLike) -> Tree:
    return jax.tree.map(
        lambda array: lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False),
        buffers,
    )


def put(buffers: Tree, index: ScalarLike, item: Tree) -> Tree:
    return jax.tree.map(
        lambda array, value: lax.dynamic_update_index_in_dim(
            array, value, index, 0, allow_negative_indices=False
        ),
        buffers,
        item,
    )


def loop(start: ScalarLike, stop: ScalarLike, step: Callable[[Array, Tree], Tree], state: Tree) -> Tree:
    """`lax.fori_loop` with an int32 index, whether or not 64-bit types are on."""
    bounded = (jnp.asarray(start, jnp.int32), state)
    return lax.while_loop(lambda at: at[0] < stop, lambda at: (at[0] + 1, step(*at)), bounded)[1]


def _indices(size: int) -> Int32[Array, " size"]:
    return jnp.arange(size, dtype=jnp.int32)


def _zeros(shapes: Any, *leading: int) -> Any:
    return jax.tree.map(lambda like: jnp.zeros((*leading, *like.shape), like.dtype), shapes)


def _capacity(buffers: Any) -> int:
    return len(jax.tree.leaves(buffers)[0])


class Serial:
    """For a CPU."""

    @staticmethod
    def lanes(capacity: int) -> int:
        """How many boxes NMS compares at once."""
        return 16

    @staticmethod
    def images(function: Callable, count: int, scratch: Any, blank: Tree) -> Tree:
        """Stacks the first results of `function(image, scratch)`. Its second is the scratch, to reuse.

        `scratch` and `blank` give the shapes of the scratch and of one result.
        """

        def step(image: Array, state: Any) -> Any:
            result, scratch = function(image, state[1])
            return put(state[0], image, result), scratch

        def run() -> Tree:
            return loop(0, count, step, (_zeros(blank, count), _zeros(scratch)))[0]

        return as_one_kernel(run)

    @staticmethod
    def fill(buffers: Tree, start: ScalarLike, stop: ScalarLike, item: Callable[[Array], Tree]) -> Tree:
        """Sets `buffers[i] = item(i)` from `start` to `stop`."""
        return loop(start, stop, lambda i, buffers: put(buffers, i, item(i)), buffers)

    @staticmethod
    def any(holds: Callable[[Array], Array], count: Count, capacity: int) -> Bool[Array, "..."]:
        """Elementwise, whether `holds(i)` for some `i` below `count`."""
        never = jnp.zeros(jax.eval_shape(holds, count).shape, bool)
        return loop(0, count, lambda i, found: found | holds(i), never)

    @staticmethod
    def where(mask: Bool[Array, " n"], limit: int) -> tuple[Int32[Array, " limit"], Count]:
        """The first `limit` indices at which `mask` is set, and how many there are in all."""

        def step(i: Array, state: Any) -> Any:
            found, count = state
            # Writing always, and advancing only on a hit, needs no branch. The spare slot takes the rest.
            return put(found, count, i), count + take(mask, i).astype(jnp.int32)

        def scan_block(block: Array, state: Any) -> Any:
            start = block * _BLOCK
            # A slice that would pass the end starts earlier, which can only cost a needless scan.
            is_hit = lax.dynamic_slice_in_dim(
                mask, start, min(_BLOCK, len(mask)), allow_negative_indices=False
            ).any()
            return loop(start, jnp.where(is_hit, jnp.minimum(start + _BLOCK, len(mask)), 0), step, state)

        blocks = -(-len(mask) // _BLOCK)
        found, count = loop(0, blocks, scan_block, (jnp.zeros(limit + 1, jnp.int32), jnp.int32(0)))
        return found[:limit], count

    @staticmethod
    def best(
        score: Callable[[Array], Array],
        count: Count,
        capacity: int,
        floor: ScalarLike,
        order: Int32[Array, " slots"],
    ) -> tuple[Int32[Array, " slots"], Count]:
        """Fills `order` with indices by falling score, ties in order, and counts the scores above `floor`.

        Its last slot is spare.
        """

        def insert(i: Array, state: Any) -> Any:
            order, total = state
            mine = score(i)

            def is_below_mine(at: Any) -> Array:
                order, slot = at
                return (slot > 0) & (score(take(order, slot - 1)) < mine)

            def move_down(at: Any) -> Any:
                order, slot = at
                return put(order, slot, take(order, slot - 1)), slot - 1

            order, slot = lax.while_loop(
                is_below_mine, move_down, (order, jnp.minimum(total, len(order) - 1))
            )
            return put(order, slot, i), total + 1

        def next_above_floor(start: Array) -> Array:
            return lax.while_loop(lambda i: (i < count) & ~(score(i) > floor), lambda i: i + 1, start)

        start = next_above_floor(jnp.int32(0)), (order, jnp.int32(0))
        return lax.while_loop(
            lambda at: at[0] < count, lambda at: (next_above_floor(at[0] + 1), insert(*at)), start
        )[1]

    @staticmethod
    def join(
        group: Callable, live: Bool[Array, " groups"], limit: int, scratch: Any
    ) -> tuple[Any, Count, Bool[Array, ""]]:
        """Joins `items[:count]` of each live `(items, _), count, flag = group(g, scratch)`, up to `limit`.

        `scratch` gives the shapes of that first pair, which each group reuses. The result is each item's
        group and value, their number (above `limit` if some were cut), and whether any flag was set.
        """
        groups, group_count = Serial.where(live, len(live))

        def step(state: Any) -> Any:
            g, joined, total, flagged, scratch = state
            mine = take(groups, g)
            scratch, count, flag = group(mine, scratch)
            stop = jnp.minimum(total + count, limit)
            joined = Serial.fill(joined, total, stop, lambda i: (mine, take(scratch[0], i - total)))
            return g + 1, joined, total + count, flagged | flag, scratch

        empty = (jnp.zeros(limit, jnp.int32), jnp.zeros(limit, jnp.int32))
        start = (jnp.int32(0), empty, jnp.int32(0), jnp.bool(False), _zeros(scratch))
        return lax.while_loop(lambda at: (at[0] < group_count) & (at[2] <= limit), step, start)[1:4]


class Parallel:
    """For an accelerator. Each method does what `Serial`'s does."""

    @staticmethod
    def lanes(capacity: int) -> int:
        return capacity

    @staticmethod
    def images(function: Callable, count: int, scratch: Any, blank: Tree) -> Tree:
        return jax.vmap(lambda image: function(image, _zeros(scratch))[0])(_indices(count))

    @staticmethod
    def fill(buffers: Tree, start: ScalarLike, stop: ScalarLike, item: Callable[[Array], Tree]) -> Tree:
        def choose(i: Array, old: Tree) -> Tree:
            return jax.tree.map(lambda new, old: jnp.where((start <= i) & (i < stop), new, old), item(i), old)

        return jax.vmap(choose)(_indices(_capacity(buffers)), buffers)

    @staticmethod
    def any(holds: Callable[[Array], Array], count: Count, capacity: int) -> Bool[Array, "..."]:
        return jax.vmap(lambda i: holds(i) & (i < count))(_indices(capacity)).any(axis=0)

    @staticmethod
    def where(mask: Bool[Array, " n"], limit: int) -> tuple[Int32[Array, " limit"], Count]:
        totals = jnp.cumsum(mask, dtype=jnp.int32)
        return _first_above(totals, limit), totals[-1]

    @staticmethod
    def best(
        score: Callable[[Array], Array],
        count: Count,
        capacity: int,
        floor: ScalarLike,
        order: Int32[Array, " slots"],
    ) -> tuple[Int32[Array, " slots"], Count]:
        scores: Float32[Array, " capacity"] = jax.vmap(score)(_indices(capacity))
        passes = (scores > floor) & (_indices(capacity) < count)
        _, best = lax.top_k(jnp.where(passes, scores, -jnp.inf), len(order) - 1)
        return jnp.pad(best, (0, 1)), passes.sum(dtype=jnp.int32)

    @staticmethod
    def join(
        group: Callable, live: Bool[Array, " groups"], limit: int, scratch: Any
    ) -> tuple[Any, Count, Bool[Array, ""]]:
        (items, _), counts, flags = jax.vmap(group, (0, None))(_indices(len(live)), _zeros(scratch))
        totals = jnp.cumsum(counts, dtype=jnp.int32)
        groups = _first_above(totals, limit)
        return (groups, items[groups, _indices(limit) - (totals - counts)[groups]]), totals[-1], flags.any()


def _first_above(totals: Int32[Array, " n"], limit: int) -> Int32[Array, " limit"]:
    """For each number below `limit`, where the running `totals` first pass it."""
    return jnp.searchsorted(totals, _indices(limit), side="right", method="scan_unrolled").astype(jnp.int32)


Schedule = type[Serial] | type[Parallel]
