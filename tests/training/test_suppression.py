import jax
import numpy as np
import pytest

import yolojax as yj
from tests import reference
from tests.helpers import ANCHORS, assert_same_rows, random_heads


@pytest.mark.parametrize("nms", ["per_class", "agnostic"])
def test_the_relaxed_result_converges_on_the_hard_one_as_the_temperature_falls(nms):
    spec = yj.DecodeSpec(ANCHORS, classes=3, iou_threshold=0.3, nms=nms)
    heads, img_info = random_heads(0)
    cold = yj.relaxed_postprocess(heads, img_info, spec, 1e-7)
    for image in range(3):
        rows = np.column_stack([np.asarray(array[image]) for array in cold[:3]])[
            np.asarray(cold.keep[image]) > 0.5
        ]
        expected, _ = reference.postprocess([head[image] for head in heads], img_info[image], spec)
        assert_same_rows(rows[np.argsort(rows[:, 5], stable=True)] if nms == "per_class" else rows, expected)
    hard = np.round(cold.keep)
    errors = [
        np.abs(yj.relaxed_postprocess(heads, img_info, spec, each).keep - hard).mean()
        for each in (0.1, 1e-2, 1e-3, 1e-4, 1e-6)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 0.05
    assert errors[-1] < 1e-4


def test_the_loss_pushes_apart_the_boxes_of_two_objects_that_suppress_each_other():
    spec = yj.DecodeSpec([[(32, 16)]], classes=1)
    logits = np.float32([[[[0.5, 0, 0, 0, 5, 5]], [[-0.5, 0, 0, 0, 4, 4]]]])
    boxes, labels, img_info = (
        np.float32([[0, 0, 22, 16], [10, 0, 32, 16]]),
        np.int32([0, 0]),
        np.float32([16, 32] * 2),
    )
    assert yj.postprocess([logits], img_info, spec).count == 1
    slope = jax.jit(jax.grad(lambda logits: yj.suppression_loss([logits], boxes, labels, spec, (16, 32))))
    for _ in range(10):
        logits -= 0.1 * slope(logits)
    assert yj.postprocess([logits], img_info, spec).count == 2
