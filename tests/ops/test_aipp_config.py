import cv2
import jax
import numpy as np
import pytest

import yolojax as yj

TEXT = """aipp_op {
  aipp_mode: static
  input_format: YUV420SP_U8
  src_image_size_w: 8
  src_image_size_h: 4
  var_reci_chn_1: 0.0039216
}
"""
CONFIG = yj.AippConfig(
    aipp_mode="static",
    input_format="YUV420SP_U8",
    src_image_size_w=8,
    src_image_size_h=4,
    var_reci_chn_1=0.0039216,
)


def read(tmp_path, content, **options):
    (tmp_path / "aipp.cfg").write_bytes(content if isinstance(content, bytes) else content.encode())
    return yj.AippConfig.from_file(tmp_path / "aipp.cfg", **options)


def test_the_vendors_valid_configs_load_and_survive_writing(shared_data, tmp_path):
    configs = {path.stem: yj.AippConfig.from_file(path) for path in (shared_data / "aipp/valid").iterdir()}
    assert len(configs) == 11
    assert configs["aipp_ut_test_09"].output_size == (224 + 10, 224 + 20)
    assert configs["two_keys_on_a_line"].matrix_r1c2 == -183
    assert configs["default_matrix"].matrix.tolist() == [[298, 516, 0], [298, -100, -208], [298, 0, 409]]
    for config in configs.values():
        config.to_file(tmp_path / "written.cfg")
        assert yj.AippConfig.from_file(tmp_path / "written.cfg") == config


@pytest.mark.parametrize(
    ("number", "cause"),
    [(5, "ax_swap_switch"), (25, "aipp_mode"), (26, "aipp_mode"), (27, "aipp_mode is NA"), (28, "is 221")],
)
def test_the_vendors_invalid_configs_are_refused(shared_data, number, cause):
    with pytest.raises(ValueError, match=f"test_{number:02}.cfg: .*{cause}"):
        yj.AippConfig.from_file(shared_data / f"aipp/invalid/aipp_ut_test_{number:02}.cfg")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "# 图像预处理\n" + TEXT,
        ("# 图像预处理\n" + TEXT).encode("gbk"),
        TEXT.replace(": ", ":").replace("\n  ", " "),
        TEXT.replace(
            "}", 'resize: false mean_chn_3: 4 related_input_name: "x" input_edge_idx: 0 crop_size_w: 9999 }'
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == CONFIG


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            TEXT.replace("size_h", "size_hh"),
            "line 5: 'src_image_size_hh' is not an AIPP key. Did you mean 'src_image_size_h'",
        ),
        (TEXT.replace("}", "resize: true }"), "does not resize"),
        (
            TEXT.replace("}", "mean_chn_0: 256 }"),
            "mean_chn_0 is 256, but must be a whole number from 0 to 255",
        ),
        (TEXT.replace("}", "min_chn_0: nan }"), "min_chn_0 is nan"),
        (TEXT.replace("}", "crop: true load_start_pos_h: 1 }"), "load_start_pos_h is 1"),
        (TEXT.replace("YUV420SP", "YUV400").replace("}", "csc_switch: true }"), "no colour"),
        ("aipp_op { aipp_mode: dynamic }", "max_src_image_size is 0"),
        (TEXT * 2, r"related_input_rank \[0, 0\]"),
        ("", "no aipp_op block"),
        ("#" * 2**21, "may have 1,048,576"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_several_blocks_are_told_apart_by_their_input(tmp_path):
    content = TEXT.replace("w: 8", "w: 16 related_input_rank: 1") + TEXT
    assert read(tmp_path, content) == CONFIG
    assert read(tmp_path, content, related_input_rank=1).src_image_size_w == 16


def test_a_file_that_we_write_must_give_every_size():
    with pytest.raises(ValueError, match="src_image_size_h is not set"):
        CONFIG.replace(src_image_size_h=0).to_text()


def test_changing_a_gain_compiles_nothing(backend):
    frame = np.full((6, 8, 1), 100, np.uint8)
    yj.aipp(frame, CONFIG, backend=backend)
    doubled = CONFIG.replace(var_reci_chn_0=2)
    with jax.no_tracing():
        features = yj.aipp(frame, doubled, backend=backend)
    assert features[0, 0, 0] == 200


def test_the_bt601_presets_agree_with_opencv(backend):
    random = np.random.default_rng(0)
    frame = random.integers(16, 236, (6, 8, 1), np.uint8)
    rgb = yj.aipp(frame, CONFIG.with_colour("bt601_limited"), np.uint8, "NHWC", backend=backend)
    np.testing.assert_allclose(np.int32(rgb), cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), atol=1)
    config = CONFIG.replace(input_format="RGB888_U8")
    yuv = yj.aipp(rgb, config.with_colour("jpeg"), np.uint8, "NHWC", backend=backend)
    np.testing.assert_allclose(
        np.int32(yuv), cv2.cvtColor(np.asarray(rgb), cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]], atol=1
    )
    grey = yj.aipp(rgb, config.with_colour("grey"), np.uint8, "NHWC", backend=backend)[..., 0]
    np.testing.assert_allclose(np.int32(grey), cv2.cvtColor(np.asarray(rgb), cv2.COLOR_RGB2GRAY), atol=1)


def test_subnormal_float16_features_are_kept(backend):
    config = yj.AippConfig(aipp_mode="static", input_format="YUV400_U8", min_chn_0=3e-6, var_reci_chn_0=2e-6)
    pixels = np.arange(256, dtype=np.uint8).reshape(1, -1, 1)
    expected = (pixels[..., 0].astype(np.float16) - np.float16(3e-6)) * np.float16(2e-6)
    for dtype in (np.float16, np.float32):
        np.testing.assert_array_equal(yj.aipp(pixels, config, dtype, backend=backend)[0], expected)
