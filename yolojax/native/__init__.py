"""Building and calling `kernels_ascend/`. Importing this does not import JAX."""

from yolojax.native.building import build, library_path
from yolojax.native.calling import call, device_for
from yolojax.native.toolchains import BACKENDS

__all__ = ["BACKENDS", "build", "call", "device_for", "library_path"]
