"""Calls a built library's operators from a JAX program."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolojax.native.building import library_path


def call(
    backend: str,
    name: str,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    scratch: Sequence[Any] = (),
    **settings: Any,
) -> list[Any]:
    """Traces one custom call. It has no gradient and no `vmap` rule.

    Args:
        operands: arrays, the first with the images along its first axis.
        outputs, scratch: the shape and dtype of each result, and of each work buffer.
        settings: numbers, or sequences of them, that are fixed at compile time.
    """
    import jax
    import numpy as np

    needed = device_for(backend).platform
    default = jax.default_device.value or jax.default_backend()
    if (current := getattr(default, "platform", default)) != needed:
        raise ValueError(
            f"The {backend} kernels are called from the {needed}, but JAX computes on the {current}. "
            f"Call them under `with jax.default_device(yolojax.native.device_for({backend!r}))`."
        )
    attributes = {
        key: np.array(value, float, ndmin=1) for key, value in {**settings, "outputs": len(outputs)}.items()
    }
    custom_call = jax.ffi.ffi_call(_registered(backend, library_path(backend)), [*outputs, *scratch])
    return list(custom_call(*operands, name=name, **attributes)[: len(outputs)])


def device_for(backend: str) -> Any:
    """The JAX device from which `backend` is called. If it cannot be used, the error says what to run."""
    import jax

    if backend == "jax":
        return jax.devices()[0]
    if not library_path(backend).exists():
        raise FileNotFoundError(
            f"The {backend} kernels are not built for this installation. "
            f"Run: yolojax kernels build --backend {backend}"
        )
    try:
        return jax.devices("cuda" if backend == "cuda" else "cpu")[0]
    except RuntimeError:
        if backend != "cuda":
            raise
        raise OSError(
            "The cuda kernels need an NVIDIA GPU, but JAX sees none. "
            "If there is one, run: pip install 'jax[cuda13]'"
        ) from None


@functools.cache
def _registered(backend: str, library: Path) -> str:
    """The name under which XLA knows the library's handler."""
    import jax

    try:
        handler = ctypes.CDLL(str(library)).yolojax_handler
    except OSError as error:
        raise OSError(
            f"The {backend} kernels do not load: {error}. "
            f"Run: yolojax kernels build --backend {backend} --force"
        ) from None
    target = f"yolojax_{library.stem.replace('-', '_')}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), "CUDA" if backend == "cuda" else "cpu")
    return target
