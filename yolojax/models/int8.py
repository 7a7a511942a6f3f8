"""A quantised detector is a float one with quantisers. These add, remove and list them."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from yolojax.models.detector import Detector
from yolojax.models.rounding import BlockQuantiser, Quantiser, kernel_scales, round_kernel
from yolojax.models.taps import blocks_of


def is_quantised(detector: Detector) -> bool:
    return detector.heads[0].int8 is not None


def add_blank_quantisers(detector: Detector) -> None:
    """Of the right shapes, for values that are about to be loaded."""
    for block in blocks_of(detector).values():
        block.int8 = nnx.data(BlockQuantiser(0, 1, block.bias.size))
    for head in detector.heads:
        head.int8 = nnx.data(Quantiser(*np.zeros((2, head.boxes, 5 + head.classes))))


def remove_quantisers(detector: Detector) -> None:
    """Leaves the float weights that the rounded ones come from."""
    for module in (*blocks_of(detector).values(), *detector.heads):
        module.int8 = nnx.data(None)


def float_form(detector: Detector) -> Detector:
    """A copy with the rounded weights, batch norm folded, and no rounding of activations."""

    @jax.jit
    def rounded(detector: Detector) -> dict[str, Any]:
        folded = {
            name: block.folded() for name, block in blocks_of(detector).items() if block.int8 is not None
        }
        return {name: (round_kernel(kernel), bias) for name, (kernel, bias) in folded.items()}

    copy = nnx.clone(detector)
    blocks = blocks_of(copy)
    for name, (kernel, bias) in rounded(detector).items():
        block = blocks[name]
        block.kernel, block.bias = nnx.Param(kernel), nnx.Param(bias + block.int8.correction[...])
        block.scale = block.mean = block.variance = nnx.data(None)
    remove_quantisers(copy)
    return copy


def scales_of(detector: Detector) -> dict[str, Any]:
    """Every scale and zero point, in JSON's types."""

    def pair(quantiser: Any) -> dict[str, Any]:
        scale, zero_point = np.asarray(quantiser.scale[...]), np.asarray(quantiser.zero_point[...], int)
        return {"scale": scale.tolist(), "zero_point": zero_point.tolist()}

    blocks = blocks_of(detector)
    weights = jax.jit(
        lambda blocks: {name: kernel_scales(block.folded()[0]) for name, block in blocks.items()}
    )(blocks)
    return {
        "layers": {
            name: {"input": pair(block.int8), "weight_scales": weights[name].tolist()}
            for name, block in blocks.items()
        },
        "heads": [pair(head.int8) for head in detector.heads],
    }
