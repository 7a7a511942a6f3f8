"""The rows of the operators that treat every value alike: `aipp` and `yolo`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np

import yolojax as yj
from experiments.benchmark import with_torch
from experiments.benchmark.timing import Row


def aipp_row(name: str, batch: int, height: int, width: int, goal: float | None = 4, **options: Any) -> Row:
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

    # Into buffers that it keeps, so that it meets no new pages.
    converted = list(np.zeros((batch, height, width, 3), np.uint8))
    result = cv2.dnn.blobFromImagesWithParams(converted, blob)

    def opencv() -> np.ndarray:
        for frame, rgb in zip(frames, converted, strict=True):
            cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12, rgb)
        return cv2.dnn.blobFromImagesWithParams(converted, result, blob)

    def in_torch(frames: Any) -> Any:
        blocks = frames[:, :height].reshape(batch, height // 2, 2, width // 2, 2)
        luma = (blocks.float() - 16) * 1.164
        u, v = (frames[:, height:].reshape(batch, height // 2, 1, width // 2, 2).float() - 128).split(1, -1)
        rgb = with_torch.torch.stack([luma + 1.596 * v, luma - 0.392 * u - 0.813 * v, luma + 2.017 * u], 1)
        planes = (rgb.clamp(0, 255) / 255).reshape(batch, 3, height, width)
        return planes.permute(0, 2, 3, 1).contiguous() if options.get("layout") == "NHWC" else planes.half()

    def check(ours: Any, theirs: Any) -> None:
        np.testing.assert_allclose(ours, with_torch.to_numpy(theirs), atol=1.5 / 255)

    others = {"OpenCV": opencv} | with_torch.peers(in_torch, frames)
    run, args = functools.partial(yj.aipp, **options), (jax.device_put(frames), config)
    return Row(f"`aipp`, NV12 {name}", run, args, others, check, goal)


def _transformed(row: Row, in_axes: Any) -> Iterator[Row]:
    yield dataclasses.replace(row, name=f"{row.name}, in `jit`", ours=jax.jit(row.ours))
    yield dataclasses.replace(row, name=f"{row.name}, in `vmap`", ours=jax.jit(jax.vmap(row.ours, in_axes)))

    def total(*args: Any) -> jax.Array:
        return sum(jnp.square(each.astype(jnp.float32)).sum() for each in jax.tree.leaves(row.ours(*args)))

    # Of the last argument: the logits, or the config.
    yield Row(f"{row.name}, in `grad`", jax.jit(jax.grad(total, len(row.args) - 1)), row.args)


def aipp_rows() -> Iterator[Row]:
    yield (row := aipp_row("608² × 8", 8, 608, 608))
    yield from _transformed(row, (0, None))
    yield aipp_row("1080p", 1, 1080, 1920)
    yield aipp_row("4K", 1, 2160, 3840, None)
    yield aipp_row("320² × 1", 1, 320, 320, None)
    yield aipp_row("320² × 128", 128, 320, 320, None)
    yield aipp_row("608² × 8, dynamic", 8, 608, 608, None, dynamic=True)
    yield aipp_row("320² × 8, to float32 NHWC", 8, 320, 320, None, dtype=np.float32, layout="NHWC")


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
    others |= with_torch.peers(
        lambda x: split(x, lambda shape: x.new_empty(shape), with_torch.torch.sigmoid), x
    )

    def check(ours: Any, theirs: Any) -> None:
        for pair in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(
                *map(with_torch.to_numpy, pair), atol=2e-3 if dtype == np.float16 else 1e-6
            )

    name = f"`yolo`, {side}² cells × {batch}, {order}, {np.dtype(dtype)}"
    return Row(name, functools.partial(yj.yolo, channel_order=order), (jax.device_put(x),), others, check, 2)


def yolo_rows() -> Iterator[Row]:
    yield (row := _yolo(8, 52, "field_major", np.float32))
    yield Row(
        "a plain copy of those logits",
        functools.partial(np.copyto, np.array(*row.args)),
        (np.array(*row.args),),
        traceable=False,
    )
    yield from _transformed(row, 0)
    yield _yolo(8, 52, "anchor_major", np.float32)
    yield _yolo(8, 52, "field_major", np.float16)
    yield _yolo(1, 13, "field_major", np.float32)
    yield _yolo(128, 10, "field_major", np.float32)
