"""Convolution and pooling on NHWC arrays, each in the form that runs fastest where it is compiled."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from yolojax.ops.platforms import by_platform

Maps = Float[Array, "_n _h _w _c"]
Kernel = Float[Array, "size size _inputs _outputs"]


def convolve(x: Maps, kernel: Kernel, stride: int, padding: int, groups: int, training: bool = True) -> Maps:
    """With `training`, a CPU's depthwise form has a faster gradient, but no forward mode."""

    def plain(x: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, kernel, (stride, stride), [(padding, padding)] * 2, None, None, layout, groups
        )

    def on_cpu(x: Array, kernel: Array) -> Array:
        size = len(kernel)
        if groups == x.shape[-1] == kernel.shape[-1] and padding < size:
            return (_depthwise if training else _depthwise.fun)(x, kernel[:, :, 0], stride, padding)
        if (size, stride, padding, groups) == (1, 1, 0, 1):
            # With more axes than two, the kernel's gradient would transpose `x` first.
            return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*x.shape[:3], kernel.shape[-1])
        if groups == 1 and size == 3 and len(x) == 1 and x.shape[-1] <= 4:
            # A first layer has too few channels for XLA's convolution, and one image's patches stay in cache.
            patches = jnp.concatenate(_taps(_padded(x, padding), size, stride), axis=-1)
            return patches @ kernel.reshape(-1, kernel.shape[-1])
        return plain(x, kernel)

    # For its gradient, the kernel must be on the mesh of `x`, and in a `shard_map` vary as `x` does.
    if not jax.typeof(x).sharding.mesh.empty:
        kernel = kernel + lax.full_like(x, 0, shape=(), sharding=_whole(x))
    return by_platform(x, kernel, cpu=on_cpu, accelerator=plain)


def max_pool(x: Maps, size: int, stride: int, padding: tuple[int, int]) -> Maps:
    """The padding, before and after on both axes, never wins."""

    def plain(x: Array) -> Array:
        pads = [(0, 0), padding, padding, (0, 0)]
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), pads)

    def on_cpu(x: Array) -> Array:
        # Rows, then columns, as shifted slices: these vectorise, and so do their gradients.
        for axis in (1, 2):
            padded = jnp.pad(
                x, [padding if each == axis else (0, 0) for each in range(4)], constant_values=-jnp.inf
            )
            x = functools.reduce(_first_larger, _shifts(padded, axis, size, stride))
        return x

    return by_platform(x, cpu=on_cpu, accelerator=plain)


def upsample(x: Maps, factor: int = 2) -> Maps:
    """Nearest neighbour."""
    return x.repeat(factor, axis=1).repeat(factor, axis=2)


def _whole(x: Array) -> jax.NamedSharding:
    return jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P())


def _first_larger(a: Array, b: Array) -> Array:
    return jnp.where(b > a, b, a)


def _shifts(x: Array, axis: int, size: int, stride: int) -> list[Array]:
    """What each of a window's `size` taps sees, as it slides along `axis`."""
    last = (x.shape[axis] - size) // stride * stride
    return [lax.slice_in_dim(x, tap, tap + last + 1, stride, axis) for tap in range(size)]


def _padded(x: Array, padding: int) -> Array:
    return jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])


def _taps(padded: Array, size: int, stride: int) -> list[Array]:
    """What each tap of a square window sees, row by row."""
    batch, height, width, channels = padded.shape
    rows, columns = ((length - size) // stride * stride + 1 for length in (height, width))
    return [
        lax.slice(padded, (0, y, x, 0), (batch, y + rows, x + columns, channels), (1, stride, stride, 1))
        for y, x in itertools.product(range(size), repeat=2)
    ]


def _sum_of_taps(padded: Array, kernel: Array, stride: int) -> Array:
    size = len(kernel)
    weights = _taps(kernel[None], size, 1)
    return functools.reduce(lax.add, map(lax.mul, _taps(padded, size, stride), weights))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _depthwise(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """A sum of shifted slices. XLA's own grouped convolution is many times slower on a CPU."""
    return _sum_of_taps(_padded(x, padding), kernel, stride)


def _depthwise_forward(x: Array, kernel: Array, stride: int, padding: int) -> Any:
    padded = _padded(x, padding)
    return _sum_of_taps(padded, kernel, stride), (padded, kernel)


def _depthwise_backward(stride: int, padding: int, saved: Any, gradient: Array) -> Any:
    padded, kernel = saved
    size = len(kernel)

    # Row by row, the products stay in the cache. Autodiff would store a whole array for each tap.
    def add_row(row: Array, totals: list[Array]) -> list[Array]:
        below = lax.dynamic_slice_in_dim(gradient, row, 1, axis=1, allow_negative_indices=False)
        window = lax.dynamic_slice_in_dim(padded, row * stride, size, axis=1, allow_negative_indices=False)
        return [
            total + tap * below for total, tap in zip(totals, _shifts(window, 2, size, stride), strict=True)
        ]

    zeros = jnp.zeros_like(_shifts(padded[:, :size], 2, size, stride)[0])
    totals = lax.fori_loop(0, gradient.shape[1], add_row, [zeros] * size)
    of_kernel = jnp.stack([total.sum((0, 2)) for total in totals], axis=1)

    edge = size - 1 - padding
    spread = [(edge, edge + (length - size) % stride, stride - 1) for length in padded.shape[1:3]]
    gradient = lax.pad(gradient, jnp.zeros((), gradient.dtype), [(0, 0, 0), *spread, (0, 0, 0)])
    return _sum_of_taps(gradient, kernel[::-1, ::-1], 1), of_kernel


_depthwise.defvjp(_depthwise_forward, _depthwise_backward)
