"""Runs a detector on a list of images: letterbox on the host, then one compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yolojax.data import letterbox
from yolojax.ops import DecodeSpec, Detections

# How many images a device takes in one call. Any number of images then needs few compilations.
_IMAGES_A_CALL = {"cpu": 1}
_IMAGES_A_CALL_ELSEWHERE = 32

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
    spec: DecodeSpec,
    pipeline: Pipeline,
    fit: Callable = letterbox,
) -> Detections:
    """`pipeline` on each of `images`, after `fit` has brought it to the network's size."""
    if getattr(images, "ndim", 4) != 4:
        raise ValueError(f"images has shape {images.shape}, but must be a list of images: pass [image].")
    images, size = [np.asarray(image) for image in images], detector.size
    if not images:
        nothing = detect_images(detector, [np.zeros((*size, 3), np.uint8)], spec, pipeline, fit)
        return Detections(*(array[:0] for array in nothing))

    devices = tuple(jax.local_devices()[: len(images)])
    most = _IMAGES_A_CALL.get(devices[0].platform, _IMAGES_A_CALL_ELSEWHERE)
    each = min(most, 1 << (-(-len(images) // len(devices)) - 1).bit_length())
    arrays, structure = jax.tree.flatten((detector, spec))
    run, place = _program(structure, pipeline, devices)
    arrays = place(arrays)

    # Calls return at once, so the next images are letterboxed while the last are in the network.
    results = []
    for start in range(0, len(images), chunk := each * len(devices)):
        fitted = [fit(image, size, spec.resize) for image in images[start : start + chunk]]
        fitted += fitted[-1:] * (chunk - len(fitted))
        results.append(run(arrays, *(np.stack(part) for part in zip(*fitted, strict=True))))
    return Detections(*(np.concatenate(parts)[: len(images)] for parts in zip(*results, strict=True)))


@functools.lru_cache(maxsize=32)
def _program(structure: Any, pipeline: Pipeline, devices: tuple) -> tuple[Callable, Callable]:
    """The compiled function, and one that puts the detector's arrays where it needs them."""

    def run(arrays: list, pixels: jax.Array, img_info: jax.Array) -> Detections:
        detector, spec = jax.tree.unflatten(structure, arrays)
        detector.eval()  # a copy: the caller's keeps its mode
        return pipeline(detector, pixels, img_info, spec)

    if jax.local_device_count() == 1:
        return jax.jit(run), lambda arrays: arrays
    mesh, whole, batch = Mesh(np.array(devices), "batch"), PartitionSpec(), PartitionSpec("batch")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=(whole, batch, batch), out_specs=batch, check_vma=False)
    return jax.jit(sharded), lambda arrays: jax.device_put(arrays, NamedSharding(mesh, whole))
