"""The rows of the four operators."""

import functools
from collections.abc import Iterator
from typing import Any

import cv2
import jax
import numpy as np

import yolojax as yj
from experiments.benchmark import inputs, peers
from experiments.benchmark.timing import Row
from yolojax import native


def _postprocess(name: str, heads: inputs.Heads, goal: float | None = 2, run: Any = yj.postprocess) -> Row:
    is_half = heads.logits[0].dtype == np.float16  # we round as the chip does, and the peers do not
    check = functools.partial(peers.assert_same_boxes, **({"scores": 2e-3} if is_half else {}))
    args = *jax.device_put(heads[:2]), heads.spec
    return Row(f"`postprocess`, {name}", run, args, peers.postprocess_peers(*heads), check, goal)


def postprocess_rows() -> Iterator[Row]:
    for batch, threshold in (32, 0.25), (32, 0.005), (1, 0.25), (1, 0.005), (8, 0.25), (128, 0.25):
        yield _postprocess(
            f"real heads × {batch}, at {threshold}", inputs.real(batch, threshold), 2 if batch > 1 else 1
        )
    heads = inputs.real(32, 0.25)
    yield _postprocess("real heads × 32, in `jit`", heads, run=jax.jit(lambda *args: yj.postprocess(*args)))
    yield _postprocess(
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
        yield _postprocess(
            f"{side}² × {batch}, {classes} classes, {crowd}", inputs.generated(batch, side, classes, crowd)
        )
    yield _postprocess("608² × 8, 80 classes, float16", inputs.generated(8, 608, 80, "usual", np.float16))


def _int8(name: str, heads: inputs.Heads) -> Iterator[Row]:
    (logits, img_info, spec), scale, zero_point = heads, np.float32(0.07), 20
    codes = [np.clip(np.rint(head / scale + zero_point), -128, 127).astype(np.int8) for head in logits]
    decoder = peers.Decoder(codes, spec)
    floors = [int(np.floor(decoder.floor / scale + zero_point))] * len(codes)

    def dequantise(number: int, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float32) - zero_point) * scale

    def ours(codes: Any, img_info: Any) -> yj.Detections:
        return yj.dequantize_generate_box(codes, img_info, spec, scales=scale, zero_points=zero_point)

    for peer, goal, run in (
        (
            "dequantise all",
            10,
            lambda: decoder.decode_everything([dequantise(0, head) for head in codes], img_info),
        ),
        ("NumPy, filter codes", 2, lambda: decoder.filter_first(codes, img_info, floors, dequantise)),
    ):
        # Codes tie often, and a peer breaks ties in its own order, so there scores and labels must agree.
        check = functools.partial(peers.assert_same_boxes, pixels=np.inf)
        yield Row(
            f"`dequantize_generate_box`, {name}",
            ours,
            jax.device_put((codes, img_info)),
            {peer: run},
            check,
            goal,
        )


def int8_rows() -> Iterator[Row]:
    yield from _int8("real heads × 32", inputs.real(32, 0.25))
    yield from _int8("10,647 cells × 8", inputs.generated(8, 416, 80, "usual"))


def _aipp(name: str, batch: int, height: int, width: int, goal: float | None = 4, **options: Any) -> Row:
    frames = np.random.default_rng(0).integers(16, 236, (batch, height * 3 // 2, width, 1), np.uint8)
    config = (
        yj.AippConfig.rgb((height, width)).replace(input_format="YUV420SP_U8").with_colour("bt601_limited")
    )
    if options.pop("dynamic", False):
        options["params"] = yj.aipp_params([config] * batch)
        config = yj.AippConfig(aipp_mode="dynamic", max_src_image_size=frames.size)
    blob = cv2.dnn.Image2BlobParams()
    blob.scalefactor = (1 / 255,) * 3
    blob.datalayout = cv2.dnn.DNN_LAYOUT_NHWC if options.get("layout") == "NHWC" else cv2.dnn.DNN_LAYOUT_NCHW

    def opencv() -> np.ndarray:
        return cv2.dnn.blobFromImagesWithParams(
            [cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12) for frame in frames], blob
        )

    check = functools.partial(np.testing.assert_allclose, atol=1.5 / 255)
    args = jax.device_put(frames), config
    return Row(
        f"`aipp`, NV12 {name}", functools.partial(yj.aipp, **options), args, {"OpenCV": opencv}, check, goal
    )


def aipp_rows() -> Iterator[Row]:
    yield _aipp("608² × 8", 8, 608, 608)
    yield _aipp("1080p", 1, 1080, 1920)
    yield _aipp("4K", 1, 2160, 3840, None)
    yield _aipp("320² × 1", 1, 320, 320, None)
    yield _aipp("608² × 8, dynamic", 8, 608, 608, None, dynamic=True)
    yield _aipp("320² × 8, to float32 NHWC", 8, 320, 320, None, dtype=np.float32, layout="NHWC")


def _yolo(batch: int, side: int, order: str, dtype: type) -> Row:
    x = np.random.default_rng(0).normal(size=(batch, 255, side, side)).astype(dtype)
    area = side * side
    shapes = [
        (batch, *shape[:-1], -(-shape[-1] // 16) * 16 + 16)
        for shape in ((12, area), (3 * area,), (80, 3 * area))
    ]

    def split(x: Any, empty: Any, sigmoid: Any) -> list:
        fields = (
            x.reshape(batch, 85, 3, area)
            if order == "field_major"
            else x.reshape(batch, 3, 85, area).swapaxes(1, 2)
        )
        coord, obj, classes = outputs = [empty(shape) for shape in shapes]
        coord[..., area:], obj[..., 3 * area :], classes[..., 3 * area :] = 0, 0, 0
        planes = coord[..., :area].reshape(batch, 4, 3, area)
        planes[:, 2], planes[:, 3] = fields[:, 3], fields[:, 2]
        sigmoid(fields[:, :2], out=planes[:, :2])
        sigmoid(fields[:, 4], out=obj[..., : 3 * area].reshape(batch, 3, area))
        sigmoid(fields[:, 5:], out=classes[..., : 3 * area].reshape(batch, 80, 3, area))
        return outputs

    def in_place_sigmoid(x: np.ndarray, out: np.ndarray) -> None:
        np.reciprocal(np.add(np.exp(np.negative(x, out=out), out=out), 1, out=out), out=out)

    others = {"NumPy": lambda: split(x, functools.partial(np.empty, dtype=dtype), in_place_sigmoid)}
    if peers.HAS_TORCH:
        import torch

        tensor = torch.from_numpy(x)
        others["PyTorch"] = lambda: split(tensor, tensor.new_empty, torch.sigmoid)

    def check(ours: Any, theirs: Any) -> None:
        for pair in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(*map(np.asarray, pair), atol=2e-3 if dtype == np.float16 else 1e-6)

    name = f"`yolo`, {side}² cells × {batch}, {order}, {np.dtype(dtype)}"
    return Row(name, functools.partial(yj.yolo, channel_order=order), (jax.device_put(x),), others, check, 2)


def yolo_rows() -> Iterator[Row]:
    yield _yolo(8, 52, "field_major", np.float32)
    yield _yolo(8, 52, "anchor_major", np.float32)
    yield _yolo(8, 52, "field_major", np.float16)
    yield _yolo(1, 13, "field_major", np.float32)


def backend_rows() -> Iterator[Row]:
    """The compiled kernels, which have no goal to meet."""
    backend = "cuda" if jax.default_backend() == "gpu" else "host"
    native.build(backend)
    for threshold in (0.25, 0.005):
        run = functools.partial(yj.postprocess, backend=backend)
        yield _postprocess(
            f"real heads × 32, at {threshold}, on `{backend}`", inputs.real(32, threshold), None, run
        )
    yield _aipp(f"608² × 8, on `{backend}`", 8, 608, 608, None, backend=backend)
