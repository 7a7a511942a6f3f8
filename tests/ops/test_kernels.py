"""Where a compiled kernel could part from the JAX operator, beyond what the other tests of both reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import yolojax as yj
from tests.helpers import ANCHORS, COMPILED_BACKENDS, as_channels, assert_close, random_heads

SPEC = yj.DecodeSpec(ANCHORS, classes=3, post_nms_topn=64)
HEADS, IMG_INFO = random_heads(0)
CODES = [(head * 16).astype(np.int8) for head in HEADS]
NV12 = yj.AippConfig.rgb((4, 6)).replace(input_format="YUV420SP_U8").with_colour("jpeg")
DYNAMIC = yj.AippConfig(aipp_mode="dynamic", max_src_image_size=1000)
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 3, 6, 6, 1), np.uint8)
EXTREMES = [np.nan, np.inf, -np.inf, 1e30, -1e30, 31, 0]

pytestmark = pytest.mark.parametrize("backend", COMPILED_BACKENDS, indirect=True)


def assert_agrees(backend, operator, *args, atol=1e-3):
    """Gives the result, which must have come from a kernel."""
    compiled = jax.jit(functools.partial(operator, backend=backend)).lower(*args).compile()
    assert f"yolojax_{backend}" in compiled.as_text()
    results = compiled(*args)
    on_cpu = jax.device_put(args, jax.devices("cpu")[0])
    assert_close(results, jax.jit(functools.partial(operator, backend="jax"))(*on_cpu), atol)
    return results


def spoiled(array, share, seed=0):
    random = np.random.default_rng(seed)
    return np.where(random.random(array.shape) < share, random.choice(EXTREMES, array.shape), array).astype(
        np.float32
    )


def test_every_float16_passes_through_yolo_unchanged(backend):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    coord, *_ = yj.yolo(np.tile(every, (6, 1, 1)), 1, 1, backend=backend)
    np.testing.assert_array_equal(coord[2, : 2**16], every)


def test_aipp_rounds_to_float16_as_numpy_does_for_every_gain(backend):
    gains = np.arange(0x7C00, dtype=np.uint16).view(np.float16)[:-1].reshape(-1, 3)
    pixels = np.uint8([0, 1, 3, 77, 255]).repeat(3).reshape(1, 5, 3)
    config = yj.AippConfig.rgb((1, 5)).replace(min_chn=[0.5, -1e-7, 1])

    def with_gain(gain):
        return yj.aipp(pixels, config.replace(var_reci_chn=gain), layout="NHWC", backend=backend)

    with np.errstate(over="ignore"):
        expected = (pixels - config.min_chn.astype(np.float16)) * gains[:, None, None]
    assert np.asarray(jax.vmap(with_gain)(gains.astype(np.float32))).tobytes() == expected.tobytes()


def test_a_threshold_on_a_probability_selects_the_same_cells(backend):
    x = np.random.default_rng(0).uniform(-80, 20, (6, 1, 50_000)).astype(np.float32)
    on_cpu = jax.nn.sigmoid(jax.device_put(x[4, 0], jax.devices("cpu")[0]))
    np.testing.assert_array_equal(yj.yolo(x, 1, 1, backend=backend)[1][:50_000], on_cpu)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_aipp_of_pixels_that_are_no_bytes(backend, dtype):
    frames = spoiled(FRAMES + np.float32(0.5), 0.2)
    assert_agrees(backend, functools.partial(yj.aipp, dtype=dtype), frames, NV12, atol=0)


def test_dynamic_aipp_maps_over_strings_and_has_a_gradient(backend):
    params = np.stack([np.frombuffer(yj.aipp_params([NV12.replace(mean_chn_0=9)] * 3), np.uint8)] * 2)
    params[1, 4] = 99  # not the batch's size

    def run(frames, params, backend):
        def one(frames, params):
            return yj.aipp(frames, DYNAMIC, np.float32, "NHWC", params, output_size=(4, 6), backend=backend)

        features, pull_back = jax.vjp(lambda frames: jax.vmap(one)(frames, params), frames)
        return features, *pull_back(jnp.ones_like(features))

    features, gradient = assert_agrees(backend, run, FRAMES.astype(np.float32), params, atol=0)
    assert np.isnan(features).all(axis=(1, 2, 3, 4)).tolist() == [False, True]
    assert gradient[0].any()


def test_empty_batches(backend):
    assert yj.aipp(FRAMES[:, :0], NV12, backend=backend).shape == (2, 0, 3, 4, 6)
    assert yj.yolo(as_channels(HEADS[0])[:0], 2, 3, backend=backend)[2].shape == (0, 3, 32)


@pytest.mark.parametrize("mode", [{}, {"yolo_version": "V2", "softmax": True, "background": True}])
def test_nan_and_infinite_logits_give_the_same_boxes(backend, mode):
    heads, img_info = random_heads(1, batch=(40,))
    heads = [spoiled(head, 0.1, seed) for seed, head in enumerate(heads)]
    assert assert_agrees(
        backend, yj.postprocess, heads, img_info, SPEC.replace(**mode).at_threshold(0.1)
    ).count.all()


def test_heads_may_differ_in_anchors_and_dtype(backend):
    dtypes = [np.float16, jnp.bfloat16, np.float32]
    heads = [
        random_heads(count, grids=[(count, 3)], anchors=count, dtype=dtype)[0][0]
        for count, dtype in enumerate(dtypes, 1)
    ]
    spec = SPEC.replace(anchors=[[(9 * count, 20)] * count for count in (1, 2, 3)])
    assert assert_agrees(backend, yj.postprocess, heads, IMG_INFO, spec).count.all()


@pytest.mark.parametrize(
    ("nms", "softmax", "background"),
    [("per_class", True, False), ("per_class", False, True), ("agnostic", True, True)],
)
def test_codes_in_the_yolov2_modes_with_traced_scales_that_are_not_all_valid(
    backend, nms, softmax, background
):
    spec = SPEC.replace(nms=nms, yolo_version="V2", softmax=softmax, background=background).at_threshold(0.1)
    scale = np.full((2, 8), 0.06, np.float32)
    scale[1, 6] = -1

    def run(scales, backend):
        return yj.dequantize_generate_box(
            CODES, IMG_INFO, spec, scales=scales, zero_points=3, backend=backend
        )

    assert assert_agrees(backend, run, [np.float32(0.05), scale]).count.all()


@pytest.mark.parametrize("cap", [None, 1025])
def test_more_candidates_than_shared_memory_holds_are_refused_by_name(backend, cap):
    heads, img_info = random_heads(0, grids=[(2, 3), (20, 30)])
    codes, spec = [head.astype(np.int8) for head in heads], SPEC.replace(max_candidates=cap)
    with pytest.raises(ValueError, match=f"max_candidates is {cap}, .* hold 1,024"):
        yj.postprocess(heads, img_info, spec, backend=backend)
    with pytest.raises(ValueError, match=f"max_candidates is {cap}, .* hold 1,024"):
        yj.dequantize_generate_box(codes, img_info, spec, scales=1, backend=backend)


def test_every_one_of_10647_cells_firing_with_the_other_caps_lifted(backend):
    heads, img_info = random_heads(2, (1,), grids=[(13, 13), (26, 26), (52, 52)], anchors=3, shift=20)
    spec = yj.DecodeSpec([[(3, 3)] * 3] * 3, classes=3, pre_nms_topn=5000, post_nms_topn=5000)
    found = assert_agrees(backend, yj.postprocess, heads, img_info, spec)
    assert (found.overflow[0], found.count[0] > 1024) == (True, True)
