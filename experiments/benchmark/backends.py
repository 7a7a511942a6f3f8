"""The rows of the compiled kernels, which have no goal to meet."""

import functools
from collections.abc import Iterator

import jax

import yolojax as yj
from experiments.benchmark import inputs
from experiments.benchmark.pixelwise import aipp_row
from experiments.benchmark.postprocessing import postprocess_row
from experiments.benchmark.timing import Row
from yolojax import native


def backend_rows() -> Iterator[Row]:
    backend = "cuda" if jax.default_backend() == "gpu" else "host"
    native.build(backend)
    for threshold in (0.25, 0.005):
        run = functools.partial(yj.postprocess, backend=backend)
        yield postprocess_row(
            f"real heads × 32, at {threshold}, on `{backend}`", inputs.real(32, threshold), None, run
        )
    yield aipp_row(f"608² × 8, on `{backend}`", 8, 608, 608, None, backend=backend)
