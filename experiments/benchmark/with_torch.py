"""PyTorch peers: whether there are any, and how they run on the processor that JAX has."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

HAS_TORCH, HAS_TORCHVISION = (bool(importlib.util.find_spec(name)) for name in ("torch", "torchvision"))
if HAS_TORCH:
    import torch

compiles = False  # the command sets it: whether `torch.compile` is a peer too


def device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def tensor(array: Any) -> Any:
    return torch.from_numpy(np.array(array)).to(device())


def to_numpy(array: Any) -> np.ndarray:
    return array.detach().cpu().numpy() if hasattr(array, "detach") else np.asarray(array)


def waited_for(function: Callable, *args: Any) -> Callable[[], Any]:
    def run() -> Any:
        result = function(*args)
        torch.get_device_module(device()).synchronize()
        return result

    return run


def forms(function: Callable) -> dict[str, Callable]:
    return {"PyTorch": function} | ({"PyTorch, compiled": torch.compile(function)} if compiles else {})


def peers(function: Callable, *arrays: Any) -> dict[str, Callable[[], Any]]:
    """`function` of the arrays as tensors, in each form; nothing without PyTorch."""
    if not HAS_TORCH:
        return {}
    tensors = [tensor(array) for array in arrays]
    return {name: waited_for(form, *tensors) for name, form in forms(function).items()}
