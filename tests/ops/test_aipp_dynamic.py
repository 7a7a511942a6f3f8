import contextlib
import functools
import struct

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import yolojax as yj
from tests.helpers import vector_case

DYNAMIC = yj.AippConfig(aipp_mode="dynamic", max_src_image_size=1 << 20)
NV12 = yj.AippConfig(aipp_mode="static", input_format="YUV420SP_U8", src_image_size_h=8, src_image_size_w=10)
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 1), np.uint8)
CONFIGS = [
    NV12.with_colour("bt709_limited").replace(crop=True, load_start_pos_w=2, crop_size_h=5, crop_size_w=6),
    NV12.with_colour("bt709_limited").replace(
        **{"crop": True, "load_start_pos_h": 4, "crop_size_h": 3, "crop_size_w": 5, "mean_chn_1": 90},
        **{"padding": True, "top_padding_size": 2, "right_padding_size": 1, "var_reci_chn_2": 0.017},
    ),
]
PARAMS = yj.aipp_params(CONFIGS)


@functools.partial(jax.jit, static_argnames="backend")
def traced(frames, params, backend):
    return yj.aipp(frames, DYNAMIC, params=params, output_size=(5, 6), backend=backend)


@pytest.mark.parametrize("number", range(48))
def test_params_give_the_kernels_bits(backend, shared_data, number):
    case = vector_case(shared_data, "aipp", number)
    expected, ours = case["features"], yj.aipp_params([yj.AippConfig(**case["config"])] * len(case["images"]))
    for params in case["params"], ours:
        features = np.asarray(
            yj.aipp(case["images"], DYNAMIC, expected.dtype, params=params, backend=backend)
        )
        assert (features.shape, features.tobytes()) == (expected.shape, expected.tobytes())


def test_the_string_has_the_vendors_layout():
    header = struct.unpack_from("<B4b3x2i9h6x6B18x", PARAMS)
    assert header[:10] == (1, 1, 0, 0, 2, 10, 8, 298, 0, 459)
    assert header[-3:] == (16, 128, 128)
    second = struct.unpack("<4b4x12i4h8e16x", PARAMS[160:])
    assert second[:20] == (1, 0, 1, 0, 0, 4, 5, 3, 0, 0, 0, 0, 2, 0, 0, 1, 0, 90, 0, 0)
    assert second[26] == np.float16(0.017)


def test_each_image_has_its_own_settings_and_new_ones_compile_nothing(backend):
    traced(FRAMES, np.frombuffer(PARAMS, np.uint8), backend=backend)
    params = np.frombuffer(yj.aipp_params(CONFIGS[::-1]), np.uint8)
    with jax.no_tracing():
        features = traced(FRAMES, params, backend=backend)
    np.testing.assert_array_equal(
        features, [yj.aipp(*pair, backend=backend) for pair in zip(FRAMES, CONFIGS[::-1], strict=True)]
    )


def spoiled(offset, value):
    params = np.frombuffer(PARAMS, np.uint8).copy()
    params[offset] = value
    return params


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (0, 5, "format must be 1"),
        (1, 0, "biases must be 0 with csc off"),
        (3, 1, "ax swap"),
        (4, 3, "batch size must be 2"),
        (8, 12, "size must be the images'"),
        (65, 1, "scale and rotate"),
        (72, 1, "even sizes and crop starts"),
        (72, 6, "inside the image"),
        (104, 1, "padding must be 0 with padding off"),
        (121, 1, "means must lie"),
        (176, 4, "must come out 5 high and 6 wide"),
    ],
)
def test_a_bad_string_is_refused_or_if_traced_gives_nan(backend, offset, value, cause):
    with pytest.raises(ValueError, match=cause):
        yj.aipp(FRAMES, DYNAMIC, params=spoiled(offset, value), output_size=(5, 6), backend=backend)
    assert np.isnan(traced(FRAMES, spoiled(offset, value), backend=backend)).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: yj.aipp(FRAMES, DYNAMIC), "needs params"),
        (lambda: yj.aipp(FRAMES, NV12, params=PARAMS), "only it takes them"),
        (lambda: yj.aipp(FRAMES, DYNAMIC, params=PARAMS[:-1]), "need 256 bytes"),
        (lambda: yj.aipp(FRAMES, DYNAMIC.replace(max_src_image_size=239), params=PARAMS), "240 bytes"),
        (
            lambda: jax.jit(lambda params: yj.aipp(FRAMES, DYNAMIC, params=params))(spoiled(0, 1)),
            "output_size",
        ),
        (lambda: yj.aipp_params([NV12, CONFIGS[0]]), "a batch shares"),
        (lambda: yj.aipp_params([NV12.replace(padding=True, padding_value=3)]), "pads with 0"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 255), st.integers(0, 255), max_size=4))
def test_a_damaged_string_gives_our_error_exactly_where_tracing_gives_nan(backend, damage):
    params, features = spoiled(list(damage), list(damage.values())), None
    with contextlib.suppress(ValueError):
        features = yj.aipp(FRAMES, DYNAMIC, params=params, output_size=(5, 6), backend=backend)
    assert np.isnan(traced(FRAMES, params, backend=backend)).all() == (features is None)
