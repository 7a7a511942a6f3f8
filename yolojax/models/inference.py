"""Runs a detector on a list of images: letterbox on the host, then one compiled program."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yolojax.data import letterbox
from yolojax.ops import DecodeSpec, Detections
from yolojax.ops.platforms import network_options

# The most that an accelerator takes in one call, in powers of two, so that few sizes are compiled.
_IMAGES_A_CALL = 32
_MAX_WORKERS = 16

Pipeline = Callable[[Any, jax.Array, jax.Array, DecodeSpec], Detections]


@functools.cache
def deployed(backend: str) -> Pipeline:
    def run(detector: Any, pixels: jax.Array, img_info: jax.Array, spec: DecodeSpec) -> Detections:
        return detector.postprocess(
            detector.logits(detector.features(pixels, backend)), img_info, spec, backend
        )

    return run


def detect_images(
    detector: Any,
    images: Any,
    spec: Any,
    pipeline: Pipeline,
    fit: Callable = letterbox,
    device: Any = None,
) -> Detections:
    """`pipeline` on each of `images`, after `fit` has brought it to the network's size.

    It runs on `device`, or else on all of this process's.
    """
    if not isinstance(spec, DecodeSpec):
        raise ValueError(
            f"spec is {spec!r}, but must be a DecodeSpec, such as detector.spec.at_threshold(0.5)."
        )
    if getattr(images, "ndim", 4) != 4:
        raise ValueError(f"images has shape {images.shape}, but must be a list of images: pass [image].")
    images, size = [np.asarray(image) for image in images], detector.size
    if not images:
        nothing = detect_images(detector, [np.zeros((*size, 3), np.uint8)], spec, pipeline, fit, device)
        return Detections(*(array[:0] for array in nothing))

    devices = (device,) if device else tuple(jax.local_devices()[: len(images)])
    is_cpu = devices[0].platform == "cpu"
    each = 1 if is_cpu else min(_IMAGES_A_CALL, 1 << (-(-len(images) // len(devices)) - 1).bit_length())
    chunk = each * len(devices)
    arrays, structure = jax.tree.flatten((detector, spec))
    run, place = _program(structure, pipeline, devices)
    with jax.set_mesh(None):  # the caller's mesh is for its own batches
        arrays = place(arrays)

    def start(first: int) -> Detections:
        fitted = [fit(image, size, spec.resize) for image in images[first : first + chunk]]
        fitted += fitted[-1:] * (chunk - len(fitted))
        with jax.set_mesh(None), jax.default_device(device):
            return run(arrays, *(np.stack(part) for part in zip(*fitted, strict=True)))

    # The first call compiles, once. After it, whole images side by side keep a CPU's cores busier
    # than one image's small layers can.
    results, others = [start(0)], range(chunk, len(images), chunk)
    results += (
        _workers().map(lambda first: jax.device_get(start(first)), others) if is_cpu else map(start, others)
    )
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(images)], *results)


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1))


@functools.lru_cache(maxsize=32)
def _program(structure: Any, pipeline: Pipeline, devices: tuple) -> tuple[Callable, Callable]:
    """The compiled function, and one that puts the detector's arrays where it needs them."""

    def run(arrays: list, pixels: jax.Array, img_info: jax.Array) -> Detections:
        detector, spec = jax.tree.unflatten(structure, arrays)
        detector.eval()  # a copy: the caller's keeps its mode
        return pipeline(detector, pixels, img_info, spec)

    if jax.local_devices() == [devices[0]]:
        return jax.jit(run, compiler_options=network_options()), lambda arrays: arrays
    mesh, whole, batch = Mesh(np.array(devices), "batch"), PartitionSpec(), PartitionSpec("batch")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=(whole, batch, batch), out_specs=batch, check_vma=False)
    return jax.jit(sharded, compiler_options=network_options()), lambda arrays: jax.device_put(
        arrays, NamedSharding(mesh, whole)
    )
