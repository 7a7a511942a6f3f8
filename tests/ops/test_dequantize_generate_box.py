import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import yolojax as yj
from tests import reference
from tests.helpers import ANCHORS, assert_close, assert_same_rows, random_heads, rows_of

SPEC = yj.DecodeSpec(ANCHORS, classes=3, pre_nms_topn=100, post_nms_topn=200, max_candidates=250)
IMG_INFO = np.float32([[64, 96, 480, 640], [64, 96, 300, 200]])
GRIDS = [(4, 6), (8, 16)]  # the fine head has 256 cells


def quantised_heads(seed, dtype, per_channel):
    """Every field of the fine head holds each of the 256 codes."""
    random, low = np.random.default_rng(seed), np.iinfo(dtype).min
    coarse = random.integers(0, 256, (2, *GRIDS[0], 2, 8))
    fine = random.permuted(np.broadcast_to(np.arange(256)[:, None], (2, 256, 8)), axis=1).reshape(
        2, *GRIDS[1], 2, 8
    )
    shape = (2, 8) if per_channel else ()
    scales = [random.uniform(0.005, 0.03, shape).astype(np.float32) for _ in GRIDS]
    zero_points = [random.integers(100, 200, shape) + low for _ in GRIDS]
    return [(head + low).astype(dtype) for head in (coarse, fine)], scales, zero_points


def dequantised(codes, scales, zero_points):
    return [
        (c.astype(np.float32) - np.float32(z)) * s for c, s, z in zip(codes, scales, zero_points, strict=True)
    ]


def assert_equals_dequantising_first(codes, scales, zero_points, spec, backend):
    found = yj.dequantize_generate_box(
        codes, IMG_INFO, spec, scales=scales, zero_points=zero_points, backend=backend
    )
    logits = dequantised(codes, scales, zero_points)
    if backend != "jax" and spec.nms == "agnostic":
        # No kernel does this from floats. JAX on a CPU has the same sigmoid, but its own last bit in a box.
        expected = yj.postprocess(jax.device_put(logits, jax.devices("cpu")[0]), IMG_INFO, spec)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)
        expected = expected._replace(boxes=found.boxes)
    else:
        expected = yj.postprocess(logits, IMG_INFO, spec, backend=backend)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    return found


@pytest.mark.parametrize("nms", ["per_class", "agnostic"])
@pytest.mark.parametrize(("dtype", "per_channel"), [(np.int8, False), (np.uint8, True)])
def test_thresholds_on_and_between_every_code_and_at_0_and_1(backend, dtype, per_channel, nms):
    codes, scales, zero_points = quantised_heads(0, dtype, per_channel)
    on_codes = np.unique(jax.nn.sigmoid(dequantised(codes, scales, zero_points)[1][..., 4]))
    assert len(on_codes) >= 256
    spec, counts = SPEC.replace(nms=nms, score_threshold=0.05, iou_threshold=0.9), set()
    assert_equals_dequantising_first(codes, scales, zero_points, spec, backend=backend)
    for threshold in [0, 1, *on_codes, *np.nextafter(on_codes, 0), *(on_codes[1:] + on_codes[:-1]) / 2]:
        changed = spec.replace(obj_threshold=threshold)
        with jax.no_tracing():
            counts.add(
                assert_equals_dequantising_first(
                    codes, scales, zero_points, changed, backend=backend
                ).count.tolist()[0]
            )
    assert len(counts) > 30


@pytest.mark.parametrize("nms", ["per_class", "agnostic"])
@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), *[st.integers(0, 100).map(lambda percent: percent / 101)] * 3)
def test_it_equals_the_specification(backend, nms, seed, objectness, score, iou):
    spec = SPEC.replace(nms=nms, obj_threshold=objectness, score_threshold=score, iou_threshold=iou)
    codes, scales, zero_points = quantised_heads(seed, np.uint8, per_channel=True)
    found = assert_equals_dequantising_first(codes, scales, zero_points, spec, backend=backend)
    expected, _ = reference.postprocess(
        [head[0] for head in dequantised(codes, scales, zero_points)], IMG_INFO[0], spec
    )
    assert_same_rows(rows_of(found, 0), expected)


def test_no_float_copy_of_a_head_is_made(backend):
    spec = yj.DecodeSpec([[(10, 10)] * 3] * 3, classes=80)
    codes = [np.zeros((4, side, side, 3, 85), np.int8) for side in (13, 26, 52)]
    run = jax.jit(
        lambda codes: yj.dequantize_generate_box(
            codes, np.full(4, 416), spec, scales=[np.ones((3, 85))] * 3, backend=backend
        )
    )
    assert run.lower(codes).compile().memory_analysis().temp_size_in_bytes < 4 * codes[1].size


def test_it_maps_and_has_the_gradient_of_dequantising_first(backend):
    codes, scales, zero_points = quantised_heads(1, np.int8, per_channel=True)

    def fused(scales):
        run = jax.vmap(
            lambda *args: yj.dequantize_generate_box(
                *args, SPEC, scales=scales, zero_points=zero_points, backend=backend
            )
        )
        return run(codes, IMG_INFO).scores.sum()

    def plain(scales):
        return yj.postprocess(
            dequantised(codes, scales, zero_points), IMG_INFO, SPEC, backend=backend
        ).scores.sum()

    assert_close(jax.grad(fused)(scales), expected := jax.grad(plain)(scales), atol=0.01)
    assert np.abs(expected[1]).max() > 1


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        *[([0.1, bad], rf"scales\[1\] holds {bad}") for bad in (0.0, -0.5, np.nan, np.inf)],
        ([0.1], "scales has 1 entries"),
        ([0.1, np.ones(8)], r"scales\[1\] has shape \(8,\)"),
    ],
)
def test_a_bad_scale_is_refused_by_name(scales, cause):
    with pytest.raises(ValueError, match=cause):
        yj.dequantize_generate_box(quantised_heads(0, np.int8, False)[0], IMG_INFO, SPEC, scales=scales)


def test_floats_are_not_codes():
    with pytest.raises(ValueError, match=r"codes\[0\] has dtype float32"):
        yj.dequantize_generate_box(*random_heads(0), SPEC, scales=0.1)
