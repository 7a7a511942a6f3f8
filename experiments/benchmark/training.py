"""The rows of a training step of Yolo-Fastest, in a loop of the user's own.

Both sides take the logits' mean square as their loss, so that the first step's can be compared.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from experiments.benchmark import inputs, with_torch
from experiments.benchmark.timing import Row
from experiments.common import yolo_fastest


def training_rows() -> Iterator[Row]:
    yield _step(8, goal=1)
    yield _step(32)
    if jax.default_backend() != "cpu":
        yield _step(32, is_mixed=True)


def _step(batch: int, goal: float | None = None, is_mixed: bool = False) -> Row:
    detector, optimiser = yolo_fastest(), optax.adamw(1e-5)
    detector.train()
    features = detector.features(inputs.letterboxed(batch)[0])
    graph, params, rest = nnx.split(detector, nnx.Param, ...)

    def loss(params: Any, rest: Any, features: jax.Array) -> Any:
        model = nnx.merge(graph, params, rest, copy=True)
        heads = model(features.astype(jnp.bfloat16) if is_mixed else features)
        value = sum(jnp.square(head.astype(jnp.float32)).mean() for head in heads)
        return value, nnx.split(model, nnx.Param, ...)[2]

    @jax.jit
    def step(params: Any, rest: Any, moments: Any, features: jax.Array) -> Any:
        (value, rest), gradients = jax.value_and_grad(loss, has_aux=True)(params, rest, features)
        updates, moments = optimiser.update(gradients, moments, params)
        return value, optax.apply_updates(params, updates), rest, moments

    def check(ours: Any, theirs: float) -> None:
        np.testing.assert_allclose(ours[0], theirs, rtol=3e-2 if is_mixed else 1e-3)

    args = jax.device_put((params, rest, optimiser.init(params), features))
    others = _pytorch(features, is_mixed) if with_torch.HAS_TORCH else {}
    return Row(f"a training step × {batch}" + ", bfloat16" * is_mixed, step, args, others, check, goal)


def _pytorch(features: jax.Array, is_mixed: bool) -> dict[str, Callable[[], float]]:
    import torch

    from experiments.benchmark.torch_network import Darknet

    x, device = with_torch.tensor(features).permute(0, 3, 1, 2), with_torch.device()

    def loss_of(model: Darknet) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            return sum(head.float().square().mean() for head in model(x))

    def step(loss_of: Callable, model: Darknet, optimiser: torch.optim.Optimizer) -> float:
        optimiser.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimiser.step()
        return loss.item()

    steps = {}
    for name, form in with_torch.forms(loss_of).items():
        model = Darknet().to(device)
        steps[name] = functools.partial(
            step, form, model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        )
    return steps
