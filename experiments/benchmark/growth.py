"""How time and memory grow with ten times the input."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import yolojax as yj
from experiments.benchmark import inputs
from experiments.benchmark.timing import Row, duration, spread, timed
from experiments.common import yolo_fastest

HEADINGS = ("Work", "Input grows", "From", "To", "Time grows (range)", "Memory grows")
ROUNDS = 15
# Read before each call, so that the smaller input does not wait in the processor's cache.
_EVICTED_BYTES = 1 << 28


def growth_table() -> Iterator[list[str]]:
    def postprocess(heads: inputs.Heads) -> Row:
        return Row("", yj.postprocess, (*jax.device_put(heads[:2]), heads.spec))

    def generated(batch: int, side: int) -> Row:
        return postprocess(inputs.generated(batch, side, 80, "usual"))

    def aipp(batch: int) -> Row:
        return Row("", yj.aipp, (jax.device_put(inputs.letterboxed(batch)[0]), yj.AippConfig.rgb(320)))

    def yolo(batch: int) -> Row:
        return Row("", yj.yolo, (jax.random.normal(jax.random.key(0), (batch, 255, 13, 13)),))

    def detect(batch: int) -> Row:
        return Row("", yolo_fastest().detect, (inputs.photographs()[:batch],), traceable=False)

    for name, make, sizes, factor in (
        ("`postprocess`, real heads", lambda batch: postprocess(inputs.real(batch, 0.005)), (12, 120), 10),
        ("`postprocess`, 608²", functools.partial(generated, side=608), (8, 80), 10),
        ("`postprocess` × 8, by cells", functools.partial(generated, 8), (416, 1312), (1312 / 416) ** 2),
        ("`aipp`, 320²", aipp, (4, 40), 10),
        ("`yolo`, 13² cells", yolo, (12, 120), 10),
        ("`detector.detect`", detect, (8, 80), 10),
    ):
        yield [name, f"{factor:.1f}×", *_compare(*map(make, sizes))]


def _compare(small: Row, large: Row) -> list[str]:
    ballast = np.ones(_EVICTED_BYTES // 8)

    def from_memory(row: Row) -> float:
        ballast.sum()
        return timed(row.run)[0]

    rounds = np.array([[from_memory(small), from_memory(large)] for _ in range(1 + ROUNDS)])[1:]
    memory = f"{large.memory() / small.memory():.1f}×" if small.traceable else ""
    return [*map(duration, rounds.T), spread(rounds[:, 1] / rounds[:, 0]), memory]
