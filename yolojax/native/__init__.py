"""Building and calling `kernels_ascend/`. Importing this does not import JAX."""

BACKENDS = ("jax", "host", "cuda", "ascend")

__all__ = ["BACKENDS"]
