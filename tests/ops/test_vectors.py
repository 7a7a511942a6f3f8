"""The operators against expected values from the vendor's own kernels and scripts."""

import numpy as np
import pytest

import yolojax as yj
from tests.helpers import assert_same_rows, rows_of, vector_case


@pytest.mark.parametrize("number", range(48))
def test_aipp_gives_the_kernels_bits(backend, shared_data, number):
    case = vector_case(shared_data, "aipp", number)
    config, expected = yj.AippConfig(**case["config"]), case["features"]
    features = np.asarray(yj.aipp(case["images"], config, dtype=expected.dtype, backend=backend))
    assert (features.shape, features.dtype) == (expected.shape, expected.dtype)
    assert features.tobytes() == expected.tobytes()

    dtype = np.float32 if expected.dtype == np.float16 else np.uint8
    widened = yj.aipp(case["images"].astype(np.float32), config, dtype=dtype, layout="NHWC", backend=backend)
    np.testing.assert_array_equal(widened, expected.transpose(0, 2, 3, 1).astype(dtype), strict=True)


@pytest.mark.parametrize("order", ["field_major", "anchor_major"])
@pytest.mark.parametrize("number", range(12))
def test_yolo_gives_the_reference_scripts_values(backend, shared_data, number, order):
    case = vector_case(shared_data, "yolo", number)
    x = case["x"]
    if order == "anchor_major":
        x = x.reshape(len(x), -1, case["attrs"]["boxes"], *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)
    outputs = yj.yolo(x, **case["attrs"], channel_order=order, backend=backend)
    for output, name in zip(outputs, ("coord_data", "obj_prob", "classes_prob"), strict=True):
        assert (output.shape, output.dtype) == (case[name].shape, x.dtype)
        if x.dtype == np.float16:
            np.testing.assert_array_max_ulp(np.asarray(output), case[name], maxulp=1)
        else:
            np.testing.assert_allclose(output, case[name], atol=1e-6, rtol=0)


@pytest.mark.parametrize("out_box_dim", [2, 3])
@pytest.mark.parametrize("number", range(5))
def test_detection_output_gives_the_kernels_boxes(backend, shared_data, number, out_box_dim):
    case = vector_case(shared_data, "detection", number)
    attrs = {name: value for name, value in case["attrs"].items() if name != "name"}
    heads = [
        tuple(case[f"{part}{head}"] for part in ("coord", "obj", "classes"))
        for head in range(len(attrs["grids"]))
    ]
    box_out, box_out_num = yj.yolo_v3_detection_output(
        heads, case["img_info"], **attrs, out_box_dim=out_box_dim, backend=backend
    )
    assert box_out.shape[1:] == {2: (6 * 512,), 3: (6, 512)}[out_box_dim]
    for image, written in enumerate(np.asarray(box_out)):
        expected = case[f"boxes{image}"]
        count = len(expected)
        assert box_out_num[image].tolist() == [count, 0, 0, 0, 0, 0, 0, 0]
        rows, rest = np.split(written, [6 * count if out_box_dim == 2 else count], axis=-1)
        assert_same_rows(rows.reshape(6, count).T, expected)
        assert not rest.any()
        assert_same_rows(rows_of(yj.unpack_boxes(box_out, box_out_num), image), expected)
