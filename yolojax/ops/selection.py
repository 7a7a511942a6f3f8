"""The one select-and-suppress engine: filter by objectness, decode the survivors, run exact greedy NMS."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from yolojax.ops.boxes import Corners, Frame, decode, overlaps, to_pixels
from yolojax.ops.detections import Detections
from yolojax.ops.heads import Head, cell_at, run_at
from yolojax.ops.schedules import Count, Schedule, loop, put, take
from yolojax.ops.spec import DecodeSpec


class Selection(NamedTuple):
    found: Detections
    # Where each box came from, in scan order over all heads.
    cells: Array


class Candidates(NamedTuple):
    """The cells that passed the objectness threshold. A group is a set of boxes that compete in NMS."""

    corners: Float32[Array, "c 4"]
    scores: Float32[Array, "c groups"]
    # For agnostic NMS: the best class, or -1 where its score is too low.
    label: Int32[Array, " c"]


def select(
    heads: Sequence[Head], img_info: Float32[Array, "n 4"], spec: DecodeSpec, schedule: Schedule
) -> Selection:
    """The boxes of a batch. `spec` has thresholds for each image."""
    passes = jnp.concatenate([head.passes(spec.obj_threshold) for head in heads], axis=1)
    capacity = min(spec.max_candidates or passes.shape[1], passes.shape[1])
    groups = spec.classes if spec.nms == "per_class" else 1
    slots = spec.post_nms_topn

    def one_image(image: Array, scratch: Candidates) -> tuple[Selection, Candidates]:
        rules, info = take((spec, img_info), image)
        cells, passed = schedule.where(take(passes, image), capacity)
        candidates, count = _read(heads, image, cells, passed, info, rules, scratch, schedule)
        (group, kept), total, crowded = _suppress(candidates, count, rules, schedule)

        def result(slot: Array) -> Any:
            mine, candidate = take((group, kept), slot)
            box = to_pixels(Corners(*take(candidates.corners, candidate)), info)
            label = mine if spec.nms == "per_class" else take(candidates.label, candidate)
            score = run_at(candidates.scores, (candidate, mine), 1)[0]
            return box.stacked(), score, label, take(cells, candidate)

        count = jnp.minimum(total, slots)
        boxes, scores, labels, sources = schedule.fill(_blank_slots(slots), 0, count, result)
        overflow = (passed > capacity) | crowded | (total > slots)
        return Selection(Detections(boxes, scores, labels, count, overflow), sources), candidates

    like: Any = jax.ShapeDtypeStruct
    scratch = Candidates(
        like((capacity, 4), jnp.float32), like((capacity, groups), jnp.float32), like((capacity,), jnp.int32)
    )
    *blank, sources = _blank_slots(slots)
    nothing = Selection(Detections(*blank, jnp.int32(0), jnp.bool(False)), sources)  # type: ignore[call-arg]
    if not len(img_info):
        return jax.tree.map(lambda array: array[None][:0], nothing)
    return schedule.images(one_image, len(img_info), scratch, nothing)


def _blank_slots(slots: int) -> tuple[Array, ...]:
    integers = jnp.zeros(slots, jnp.int32)
    return jnp.zeros((slots, 4), jnp.float32), jnp.zeros(slots, jnp.float32), integers, integers


def _read(
    heads: Sequence[Head],
    image: Array,
    cells: Int32[Array, " c"],
    passed: Count,
    img_info: Float32[Array, "4"],
    spec: DecodeSpec,
    candidates: Candidates,
    schedule: Schedule,
) -> tuple[Candidates, Count]:
    """Decodes and scores the first `passed` of `cells`, and touches no other."""
    frame = Frame.of(img_info, spec.resize)
    count = jnp.minimum(passed, len(cells))

    def candidate(number: int, first_cell: int, slot: Array) -> Candidates:
        head = heads[number]
        cell = cell_at(take(cells, slot) - first_cell, head.grid)
        fields = head.read((image,), cell)
        corners = decode(fields.offsets, cell, head.grid, frame, spec, number).stacked()
        # A box with a NaN in it is no box: a NaN score passes no threshold.
        objectness = jnp.where(jnp.isnan(corners).any(), jnp.nan, fields.objectness)
        if spec.nms == "per_class":
            return Candidates(corners, objectness * fields.classes, jnp.int32(0))
        label = lax.argmax(fields.class_logits, 0, jnp.int32)
        is_confident = objectness * take(fields.classes, label) > spec.score_threshold
        return Candidates(corners, objectness[None], jnp.where(is_confident, label, -1))

    start, first_cell = jnp.int32(0), 0
    is_live = jnp.arange(len(cells), dtype=jnp.int32) < count
    for number, head in enumerate(heads):
        stop = jnp.sum(is_live & (cells < first_cell + head.cells), dtype=jnp.int32)
        candidates = schedule.fill(candidates, start, stop, functools.partial(candidate, number, first_cell))
        start, first_cell = stop, first_cell + head.cells
    return candidates, count


def _suppress(
    candidates: Candidates, count: Count, spec: DecodeSpec, schedule: Schedule
) -> tuple[Any, Count, Bool[Array, ""]]:
    """NMS in each group, joined in order. The flag says that `pre_nms_topn` cut some group."""
    capacity = len(candidates.scores)
    limit = min(spec.pre_nms_topn, capacity)
    floor = spec.score_threshold if spec.nms == "per_class" else -jnp.inf

    lanes = schedule.lanes(limit)

    def one_group(group: Array, scratch: Any) -> Any:
        def score(candidate: Array) -> Array:
            return run_at(candidates.scores, (candidate, group), 1)[0]

        order, total = schedule.best(score, count, capacity, floor, scratch[0])
        *scratch, kept = _greedy_nms(candidates, order, jnp.minimum(total, limit), scratch[1], spec, schedule)
        return tuple(scratch), kept, total > limit

    live = schedule.any(lambda candidate: take(candidates.scores, candidate) > floor, count, capacity)
    order = jax.ShapeDtypeStruct((limit + 1,), jnp.int32)
    survivors = jax.ShapeDtypeStruct((4, -(-limit // lanes) * lanes), jnp.float32)
    return schedule.join(one_group, live, spec.post_nms_topn, (order, survivors))


def _greedy_nms(
    candidates: Candidates,
    order: Int32[Array, " slots"],
    count: Count,
    survivors: Float32[Array, "4 m"],
    spec: DecodeSpec,
    schedule: Schedule,
) -> tuple[Int32[Array, " slots"], Float32[Array, "4 m"], Count]:
    """Moves those of `order[:count]` that no earlier survivor overlaps to its front, and counts them.

    `survivors` is scratch space for their corners.
    """
    lanes = schedule.lanes(survivors.shape[1])

    def visit(rank: Array, state: Any) -> Any:
        order, survivors, kept_count, survivor_count = state
        candidate = take(order, rank)
        box = take(candidates.corners, candidate)

        def block_overlaps(block: Array) -> Array:
            others = lax.dynamic_slice_in_dim(
                survivors, block * lanes, lanes, 1, allow_negative_indices=False
            )
            is_in_use = jnp.arange(lanes, dtype=jnp.int32) < survivor_count - block * lanes
            return is_in_use & overlaps(Corners(*others), Corners(*box), spec.iou_threshold)

        blocks_in_use = lax.div(survivor_count + (lanes - 1), jnp.int32(lanes))
        survives = ~schedule.any(block_overlaps, blocks_in_use, survivors.shape[1] // lanes).any()
        is_kept = survives & (take(candidates.label, candidate) >= 0)
        # Reading `survives` orders this write after the reads above, so that XLA does it in place.
        box = jnp.where(survives, box, 0)
        return (
            put(order, kept_count, candidate),
            lax.dynamic_update_index_in_dim(survivors, box, survivor_count, 1, allow_negative_indices=False),
            kept_count + is_kept.astype(jnp.int32),
            survivor_count + survives.astype(jnp.int32),
        )

    return loop(0, count, visit, (order, survivors, jnp.int32(0), jnp.int32(0)))[:3]
