"""The fused post-processes: from a network's heads, as floats or as 8-bit codes, straight to boxes."""

from collections.abc import Sequence
from typing import Any

import jax

from yolojax.ops import checks
from yolojax.ops.detections import Detections
from yolojax.ops.engine import find_boxes
from yolojax.ops.heads import Logits
from yolojax.ops.spec import DecodeSpec

FLOATS = ("float32", "float16", "bfloat16", "float64")


@jax.jit
def postprocess(logits: Any, img_info: Any, spec: DecodeSpec) -> Detections:
    """The boxes that `yolo` followed by `yolo_v3_detection_output` gives, for far less work.

    Gradients flow to the boxes and scores that were kept, with the selection held fixed.

    Args:
        logits: one (..., H, W, B, 5+K) array for each head, coarsest first.
        img_info: (..., 4): network height, network width, image height, image width.
    """
    batch = check_heads("logits", logits, spec, FLOATS)
    return find_boxes([Logits(head, spec.mode) for head in logits], img_info, spec, batch)


def check_heads(name: str, heads: Any, spec: DecodeSpec, dtypes: Sequence[str]) -> tuple[int, ...]:
    """The batch shape of `heads`, which must fit `spec`."""
    if not isinstance(spec, DecodeSpec):
        raise ValueError(f"spec is a {type(spec).__name__}, but must be a DecodeSpec.")
    if not isinstance(heads, list | tuple) or len(heads) != len(spec.anchors):
        came = f"has {len(heads)} heads" if isinstance(heads, list | tuple) else "is not a list"
        raise ValueError(f"{name} {came}, but spec.anchors needs a list of {len(spec.anchors)} arrays.")
    for number, (head, anchors) in enumerate(zip(heads, spec.anchors, strict=True)):
        checks.array_of(f"{name}[{number}]", head, *dtypes)
        last = (len(anchors), 5 + spec.classes)
        if head.ndim < 4 or head.shape[-2:] != last or 0 in head.shape[-4:]:
            raise ValueError(
                f"{name}[{number}] has shape {head.shape}, but {len(anchors)} anchors and "
                f"{spec.classes} classes need (..., H, W, {last[0]}, {last[1]}), with H and W above 0."
            )
        if head.shape[:-4] != heads[0].shape[:-4]:
            raise ValueError(
                f"{name}[{number}] has batch axes {head.shape[:-4]}, but {name}[0] has {heads[0].shape[:-4]}."
            )
    checks.coarsest_first(name, [head.shape[-4:-2] for head in heads])
    return heads[0].shape[:-4]
