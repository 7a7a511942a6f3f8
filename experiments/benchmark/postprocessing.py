"""The rows of the operators that select boxes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import yolojax as yj
from experiments.benchmark import inputs, peers
from experiments.benchmark.timing import Row


def postprocess_row(name: str, heads: inputs.Heads, goal: float | None = 2, run: Any = yj.postprocess) -> Row:
    is_half = heads.logits[0].dtype == np.float16  # we round as the chip does, and the peers do not
    check = functools.partial(peers.assert_same_boxes, **({"scores": 2e-3} if is_half else {}))
    args = *jax.device_put(heads[:2]), heads.spec
    return Row(f"`postprocess`, {name}", run, args, peers.postprocess_peers(*heads), check, goal)


def postprocess_rows() -> Iterator[Row]:
    for batch, threshold in (32, 0.25), (32, 0.005), (1, 0.25), (1, 0.005), (8, 0.25), (128, 0.25):
        yield postprocess_row(
            f"real heads × {batch}, at {threshold}", inputs.real(batch, threshold), 2 if batch > 1 else 1
        )
    heads = inputs.real(32, 0.25)
    yield postprocess_row(
        "real heads × 32, in `jit`", heads, run=jax.jit(lambda *args: yj.postprocess(*args))
    )
    yield postprocess_row(
        "real heads × 32, in `vmap`", heads, run=jax.jit(jax.vmap(yj.postprocess, (0, 0, None)))
    )
    gradient = jax.jit(jax.grad(lambda *args: yj.postprocess(*args).boxes.sum()))
    yield Row("`postprocess`, real heads × 32, in `grad`", gradient, (*jax.device_put(heads[:2]), heads.spec))


def sweep_rows() -> Iterator[Row]:
    for batch, side, classes, crowd in (
        *((8, 608, 80, crowd) for crowd in inputs.CROWDS),
        *((8, 608, 1, "usual"), (8, 608, 1, "crowded"), (8, 320, 1024, "usual")),
        *((8, 320, 80, "usual"), (8, 1280, 80, "usual"), (64, 608, 80, "usual")),
    ):
        yield postprocess_row(
            f"{side}² × {batch}, {classes} classes, {crowd}", inputs.generated(batch, side, classes, crowd)
        )
    yield postprocess_row("608² × 8, 80 classes, float16", inputs.generated(8, 608, 80, "usual", np.float16))


def detection_output_rows() -> Iterator[Row]:
    """From `yolo`'s planes, while the peers start from logits. `postprocess` has the goal for both."""
    for batch in (1, 8):
        logits, img_info, spec = inputs.real(batch, 0.25)
        raw = [head.reshape(*head.shape[:3], -1).transpose(0, 3, 1, 2) for head in logits]
        planes = [yj.yolo(head, channel_order="anchor_major") for head in raw]
        settings = {"biases": spec.anchors, "grids": [head.shape[1:3] for head in logits]}
        settings |= {"obj_threshold": 0.25, "score_threshold": 0.25}

        def check(ours: Any, theirs: Any) -> None:
            peers.assert_same_boxes(yj.unpack_boxes(*ours), theirs)

        yield Row(
            f"`yolo_v3_detection_output`, real heads × {batch}",
            functools.partial(yj.yolo_v3_detection_output, **settings),
            (planes, jax.device_put(img_info)),
            peers.postprocess_peers(logits, img_info, spec),
            check,
        )


def _int8(name: str, heads: inputs.Heads, in_transformations: bool = False) -> Iterator[Row]:
    (logits, img_info, spec), scale, zero_point = heads, float(np.float32(0.07)), 20
    codes = [np.clip(np.rint(head / scale + zero_point), -128, 127).astype(np.int8) for head in logits]
    decoder, args = peers.Decoder(codes, spec), jax.device_put((codes, img_info))

    def dequantise(values: Any) -> Any:
        return (values - zero_point) * scale

    def ours(codes: Any, img_info: Any, scale: Any = scale) -> yj.Detections:
        return yj.dequantize_generate_box(codes, img_info, spec, scales=scale, zero_points=zero_point)

    def everything() -> list:
        return decoder.decode_everything([dequantise(head.astype(np.float32)) for head in codes], img_info)

    floor = int(np.floor(decoder.floor / scale + zero_point))
    filtering = peers.postprocess_peers(codes, img_info, spec, floor, dequantise)
    # Codes tie often, and a peer breaks ties in its own order, so there scores and labels must agree.
    check, name = (
        functools.partial(peers.assert_same_boxes, pixels=np.inf),
        f"`dequantize_generate_box`, {name}",
    )
    yield Row(name, ours, args, {"dequantise all": everything}, check, 10)
    yield Row(name, ours, args, filtering, check, 2)
    if in_transformations:
        yield Row(f"{name}, in `vmap`", jax.jit(jax.vmap(ours)), args, filtering, check, 2)
        gradient = jax.jit(jax.grad(lambda scale, *args: ours(*args, scale).boxes.sum()))
        yield Row(f"{name}, in `grad`", gradient, (scale, *args))


def int8_rows() -> Iterator[Row]:
    yield from _int8("real heads × 32", inputs.real(32, 0.25), in_transformations=True)
    yield from _int8("10,647 cells × 8", inputs.generated(8, 416, 80, "usual"))
