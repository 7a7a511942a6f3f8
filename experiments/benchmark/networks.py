"""The rows that run Yolo-Fastest: the network, `detect`, a training step, and the commands."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np
import onnxruntime
import optax
from flax import nnx

import yolojax as yj
from experiments.benchmark import inputs, peers
from experiments.benchmark.timing import Row
from experiments.common import COCO128, WEIGHTS, yolo_fastest


def _onnx_runtime(detector: yj.Detector, batch: int) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Our own export, which is as lean as a hand-written graph. It gives (N, H, W, B, 5+K) views."""
    with tempfile.TemporaryDirectory() as folder:
        yj.export(detector, Path(folder, "bundle"), soc="Ascend310B1", batch=batch)
        session = onnxruntime.InferenceSession(
            Path(folder, "bundle", "portable.onnx"), providers=onnxruntime.get_available_providers()[-1:]
        )
    return lambda blob: [_as_logits(head) for head in session.run(None, {"images": blob})]


def _as_logits(head: np.ndarray) -> np.ndarray:
    return head.reshape(len(head), 3, -1, *head.shape[2:]).transpose(0, 3, 4, 1, 2)


def _assert_same_logits(ours: Any, theirs: Any) -> None:
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-3)


def _whole_pixel_letterbox(image: np.ndarray) -> np.ndarray:
    height, width = (round(side * 320 / max(image.shape)) for side in image.shape[:2])
    top, left = (320 - height) // 2, (320 - width) // 2
    borders = top, 320 - height - top, left, 320 - width - left
    return cv2.copyMakeBorder(
        cv2.resize(image, (width, height)), *borders, cv2.BORDER_CONSTANT, value=(128,) * 3
    )


def _assert_alike(found: yj.Detections, theirs: list[np.ndarray]) -> None:
    """The usual resize gives other pixels, so the boxes can only be about as many."""
    np.testing.assert_allclose(sum(map(len, theirs)), found.count.sum(), rtol=0.15, atol=1)


def detect_rows() -> Iterator[Row]:
    detector = yolo_fastest()
    one_image = _onnx_runtime(detector, 1)
    for batch in (8, 1):
        yield from _detect_rows(
            detector,
            batch,
            {
                "ONNX Runtime": _onnx_runtime(detector, batch),
                "ONNX Runtime, image by image": lambda blob: [
                    np.concatenate(parts)
                    for parts in zip(*(one_image(each[None]) for each in blob), strict=True)
                ],
            },
        )


def _detect_rows(detector: yj.Detector, batch: int, networks: dict[str, Callable]) -> Iterator[Row]:
    (pixels, img_info), images = inputs.letterboxed(batch), inputs.photographs()[:batch]
    features = detector.features(pixels)
    blob = np.ascontiguousarray(np.asarray(features).transpose(0, 3, 1, 2))
    alone = {name: lambda run=run: run(blob) for name, run in networks.items()}
    yield Row(
        f"the network alone × {batch}, in `jit`",
        jax.jit(lambda x: detector(x)),
        (features,),
        alone,
        _assert_same_logits,
    )

    decoder = peers.Decoder(inputs.real(batch, 0.25).logits, detector.spec)

    def whole(run: Callable) -> list[np.ndarray]:
        blob = cv2.dnn.blobFromImages([_whole_pixel_letterbox(image) for image in images], 1 / 255)
        return decoder.filter_first(run(blob), img_info)

    others = {name: lambda run=run: whole(run) for name, run in networks.items()}
    yield Row(
        f"`detector.detect` × {batch}",
        detector.detect,
        (images,),
        others,
        _assert_alike,
        1 if batch == 8 else None,
        traceable=False,
    )


def training_rows() -> Iterator[Row]:
    """Both sides take the logits' mean square as their loss, so that the first step's can be compared."""
    detector, (pixels, _) = yolo_fastest(), inputs.letterboxed(8)
    detector.train()
    features, optimiser = detector.features(pixels), optax.adamw(1e-5)
    graph, params, rest = nnx.split(detector, nnx.Param, ...)

    def loss(params: Any, rest: Any, features: jax.Array) -> Any:
        model = nnx.merge(graph, params, rest, copy=True)
        return sum((head**2).mean() for head in model(features)), nnx.split(model, nnx.Param, ...)[2]

    def step(params: Any, rest: Any, moments: Any, features: jax.Array) -> Any:
        (value, rest), gradients = jax.value_and_grad(loss, has_aux=True)(params, rest, features)
        updates, moments = optimiser.update(gradients, moments, params)
        return value, optax.apply_updates(params, updates), rest, moments

    def check(ours: Any, theirs: float) -> None:
        np.testing.assert_allclose(ours[0], theirs, rtol=1e-3)

    others = {"PyTorch": _torch_step(np.array(features))} if peers.HAS_TORCH else {}
    args = jax.device_put((params, rest, optimiser.init(params), features))
    # As `yolojax train` compiles it.
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else {}
    yield Row("a training step × 8", jax.jit(step, compiler_options=options), args, others, check, 1)


def _torch_step(features: np.ndarray) -> Callable[[], float]:
    import torch

    from experiments.benchmark.torch_peer import Darknet

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model, x = Darknet().to(device), torch.from_numpy(features).permute(0, 3, 1, 2).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> float:
        optimiser.zero_grad()
        loss = sum(head.square().mean() for head in model(x))
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def command_rows() -> Iterator[Row]:
    """From start to exit. The first call fills an empty compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        image = yj.load_dataset(COCO128).records[0].path

        def run(*args: Any) -> None:
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache"))}
            command = [sys.executable, "-m", "yolojax", *map(str, args)]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

        for name, args in {
            "`yolojax detect`, one image": ("detect", WEIGHTS, image),
            "`yolojax eval`, 128 images": ("eval", WEIGHTS, COCO128),
        }.items():
            yield Row(name, run, args, traceable=False)
