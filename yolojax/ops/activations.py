"""The Yolo operator's four ways from logits to objectness and class probabilities."""

import enum
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

# Well below the 4,096 values from which XLA hands a sum to a library that the engine's kernel cannot call.
_LONGEST_SUM = 2048


class Mode(enum.Enum):
    SIGMOID = 1
    SOFTMAX_CLASSES = 2
    RAW_OBJECTNESS = 3
    JOINT_SOFTMAX = 4

    @classmethod
    def of(cls, yolo_version: str, softmax: bool, background: bool) -> "Mode":
        return cls.SIGMOID if yolo_version == "V3" else cls(1 + bool(softmax) + 2 * bool(background))

    @property
    def couples_classes(self) -> bool:
        """Whether one class's probability depends on the others' logits."""
        return self in (Mode.SOFTMAX_CLASSES, Mode.JOINT_SOFTMAX)


def probabilities(
    objectness: Float32[Array, "..."], classes: Float32[Array, "..."], mode: Mode, axis: int = -1
) -> tuple[Float32[Array, "..."], Float32[Array, "..."]]:
    """Activates both. `classes` has the axes of `objectness`, and the classes along `axis`."""
    if mode is Mode.JOINT_SOFTMAX:
        joint = _softmax(jnp.concatenate([jnp.expand_dims(objectness, axis), classes], axis), axis)
        objectness, classes = jnp.split(joint, [1], axis)
        return objectness.squeeze(axis), classes
    return (
        objectness if mode is Mode.RAW_OBJECTNESS else jax.nn.sigmoid(objectness),
        _softmax(classes, axis) if mode is Mode.SOFTMAX_CLASSES else jax.nn.sigmoid(classes),
    )


def _softmax(x: Float32[Array, "*shape"], axis: int) -> Float32[Array, "*shape"]:
    if x.shape[axis] <= _LONGEST_SUM:
        return jax.nn.softmax(x, axis)
    pieces = jnp.split(x, list(range(_LONGEST_SUM, x.shape[axis], _LONGEST_SUM)), axis)
    totals = (jax.nn.logsumexp(piece, axis, keepdims=True) for piece in pieces)
    return jnp.exp(x - functools.reduce(jnp.logaddexp, totals))
