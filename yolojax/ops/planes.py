"""The Yolo operator: one head's raw convolution output, split into activated planes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolojax.native import BACKENDS
from yolojax.ops import checks
from yolojax.ops.activations import Mode, probabilities
from yolojax.ops.batching import mapped

MAX_CLASSES = 1024
CHANNEL_ORDERS = ("field_major", "anchor_major")


def padded(length: int) -> int:
    """The length that the device gives a plane: whole blocks of 16, and one more."""
    return -(-length // 16) * 16 + 16


@functools.partial(
    jax.jit,
    static_argnames=(
        *("boxes", "classes", "yolo_version", "softmax", "background", "channel_order"),
        *("coords", "softmaxtree", "backend"),
    ),
)
def yolo(
    x: Any,
    boxes: Any = 3,
    classes: Any = 80,
    yolo_version: Any = "V3",
    softmax: bool = False,
    background: bool = False,
    channel_order: Any = "field_major",
    *,
    coords: Any = 4,
    softmaxtree: bool = False,
    backend: Any = "jax",
) -> tuple[Float[Array, "*n planes area"], Float[Array, "*n cells"], Float[Array, "*n k cells"]]:
    """Splits (..., B·(5+K), H, W) into `coord_data`, `obj_prob` and `classes_prob`, of the same dtype.

    `coord_data` has its planes in the order x, y, h, w. Each last axis is padded with zeros.

    Args:
        channel_order: "field_major" (channel = field·B + anchor, as the Ascend 950 reads) or
            "anchor_major" (channel = anchor·(5+K) + field, as Darknet and the older chips do).
    """
    checks.whole_number("boxes", boxes, 1)
    checks.whole_number("classes", classes, 1, MAX_CLASSES)
    checks.one_of("yolo_version", yolo_version, ("V2", "V3"))
    checks.one_of("channel_order", channel_order, CHANNEL_ORDERS)
    checks.one_of("coords", coords, (4,))
    checks.one_of("softmaxtree", softmaxtree, (False,))
    checks.one_of("backend", backend, BACKENDS[:1])
    _check_input(x, boxes, classes)

    mode = Mode.of(yolo_version, softmax, background)
    return mapped(lambda image: _split(image, boxes, mode, channel_order), x.ndim - 3)(x)


def _split(
    x: Float[Array, "channels h w"], boxes: Any, mode: Mode, channel_order: str
) -> tuple[Array, Array, Array]:
    area = x.shape[1] * x.shape[2]
    if channel_order == "field_major":
        fields = x.reshape(-1, boxes, area)
    else:
        fields = x.reshape(boxes, -1, area).swapaxes(0, 1)
    fields = fields.astype(jnp.float32)

    def stored(values: Array, *shape: int) -> Array:
        values = values.astype(x.dtype).reshape(shape)
        return jnp.pad(values, [(0, 0)] * (len(shape) - 1) + [(0, padded(shape[-1]) - shape[-1])])

    coord = jnp.concatenate([jax.nn.sigmoid(fields[:2]), fields[3:4], fields[2:3]])
    objectness, classes = probabilities(fields[4], fields[5:], mode, axis=0)
    return stored(coord, -1, area), stored(objectness, boxes * area), stored(classes, -1, boxes * area)


def _check_input(x: Any, boxes: int, classes: int) -> None:
    checks.array_of("x", x, "float16", "float32")
    if x.ndim < 3 or 0 in x.shape[-2:]:
        raise ValueError(f"x has shape {x.shape}, but must be (..., channels, H, W), with H and W above 0.")
    channels, needed = x.shape[-3], boxes * (5 + classes)
    if channels != needed:
        fits = channels % boxes == 0 and channels // boxes > 5
        hint = f" For this x, classes would be {channels // boxes - 5}." if fits else ""
        raise ValueError(
            f"x has {channels} channels, but boxes={boxes} and classes={classes} need {needed}.{hint}"
        )
