"""The device's rounding, with the gradient of the unrounded value."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

HALF_MAX = 65504.0
_SMALLEST_NORMAL_HALF = 2.0**-14
_SUBNORMAL_STEP = 2.0**-24


@jax.custom_jvp
def with_gradient_of(value: Float32[Array, "*n"], smooth: Float32[Array, "*n"]) -> Float32[Array, "*n"]:
    """Exactly `value`, differentiated as `smooth`. Adding and subtracting `smooth` would round."""
    return value


@with_gradient_of.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return with_gradient_of(*primals), tangents[1]


def round_to_half(x: Float32[Array, "*n"]) -> Float32[Array, "*n"]:
    """The nearest float16, still as float32."""
    # XLA may drop a cast to float16 and back, and `reduce_precision` alone flushes subnormals.
    known = lax.stop_gradient(x)
    subnormal = jnp.round(known * (1 / _SUBNORMAL_STEP)) * _SUBNORMAL_STEP
    normal = lax.reduce_precision(known, exponent_bits=5, mantissa_bits=10)
    return with_gradient_of(jnp.where(jnp.abs(known) < _SMALLEST_NORMAL_HALF, subnormal, normal), x)
