import numpy as np
import pytest

import yolojax as yj
from yolojax.evaluation.stages import whole_pixel_letterbox


def test_each_stage_shows_its_own_cost(trained, shapes):
    detector = yj.load(trained)
    # The same network, but with an overflow that float32 survives; a cap that bites; and a wrong gain.
    first, second = (detector.backbone.blocks[name] for name in "01")
    first.scale[...], first.bias[...], second.kernel[...] = (
        first.scale[...] * 1e6,
        first.bias[...] * 1e6,
        second.kernel[...] / 1e6,
    )
    detector.spec = detector.spec.replace(post_nms_topn=1)
    report = yj.parity(detector, shapes, aipp=detector.aipp.replace(var_reci_chn=[0.001] * 3))
    ap = {name: each.ap for name, each in report.stages.items()}
    assert list(ap) == ["float, no caps", "AIPP pixels", "float16", "device caps"]
    assert ap["float, no caps"] == pytest.approx(yj.evaluate(yj.load(trained), shapes).ap, abs=0.003)
    assert ap["float, no caps"] > ap["AIPP pixels"] > ap["float16"] == 0
    assert list(report.overflowing_layers) == ["backbone.blocks.0"]


def test_the_usual_resize_rounds_the_size_and_the_place():
    pixels, img_info = whole_pixel_letterbox(np.zeros((7, 20, 3), np.uint8), (8, 8), "letterbox")
    assert pixels[:, 0, 0].tolist() == [128, 128, 0, 0, 0, 128, 128, 128]  # 2.8 rows from 2.6
    assert img_info.tolist() == [8, 8, 7, 20]
