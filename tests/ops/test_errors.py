import numpy as np
import pytest

import yolojax as yj
from tests.helpers import ANCHORS, random_heads

SPEC = yj.DecodeSpec(ANCHORS, classes=3)
HEADS, IMG_INFO = random_heads(0)
X = np.zeros((3, 255, 4, 4), np.float32)
RGB = yj.AippConfig(aipp_mode="static", input_format="RGB888_U8")
PIXELS = np.zeros((1, 6, 8, 3), np.uint8)


def detection_output(**changes):
    planes = (
        np.zeros((3, 12, 32), np.float32),
        np.zeros((3, 64), np.float32),
        np.zeros((3, 80, 64), np.float32),
    )
    arguments = {"heads": [planes], "img_info": IMG_INFO, "biases": [[1, 2, 3, 4, 5, 6]], "grids": [(4, 4)]}
    return yj.yolo_v3_detection_output(**arguments | changes)


MISTAKES = {
    "x has 255 channels, but boxes=3 and classes=20 need 75. For this x, classes would be 80": lambda: (
        yj.yolo(X, classes=20)
    ),
    "x has dtype int32": lambda: yj.yolo(X.astype(np.int32)),
    "classes is 1025": lambda: yj.yolo(X, classes=1025),
    "boxes is 0": lambda: yj.yolo(X, boxes=0),
    "yolo_version is 'V4'": lambda: yj.yolo(X, yolo_version="V4"),
    "channel_order is 'nchw'": lambda: yj.yolo(X, channel_order="nchw"),
    "softmaxtree is True": lambda: yj.yolo(X, softmaxtree=True),
    "H and W above 0": lambda: yj.yolo(X[..., :0]),
    r"a 8×8 grid need \(3, 12, 80\)": lambda: detection_output(grids=[(8, 8)]),
    "1 heads, 1 biases and 2 grids": lambda: detection_output(grids=[(4, 4), (8, 8)]),
    r"biases\[0\] has 2 pairs": lambda: detection_output(biases=[[1, 2, 3, 4]]),
    "out_box_dim is 1": lambda: detection_output(out_box_dim=1),
    r"img_info has shape \(2, 4\)": lambda: detection_output(img_info=IMG_INFO[:2]),
    "logits has 1 heads": lambda: yj.postprocess(HEADS[:1], IMG_INFO, SPEC),
    "logits is not a list": lambda: yj.postprocess(HEADS[0], IMG_INFO, SPEC),
    "coarsest first": lambda: yj.postprocess(HEADS[::-1], IMG_INFO, SPEC),
    r"4 classes need \(..., H, W, 2, 9\)": lambda: yj.postprocess(HEADS, IMG_INFO, SPEC.replace(classes=4)),
    r"logits\[1\] has batch axes \(2,\)": lambda: yj.postprocess([HEADS[0], HEADS[1][:2]], IMG_INFO, SPEC),
    "obj_threshold is 25": lambda: SPEC.replace(obj_threshold=25),
    "iou_threshold is nan": lambda: SPEC.replace(iou_threshold=float("nan")),
    "post_nms_topn is 0": lambda: SPEC.replace(post_nms_topn=0),
    "nms is 'soft'": lambda: SPEC.replace(nms="soft"),
    "pairs for each head": lambda: SPEC.replace(anchors=[(10, 13), (16, 30)]),
    "must be above 0": lambda: SPEC.replace(anchors=[[(10, -13)]]),
    "or 2 of them": lambda: SPEC.replace(scale_x_y=(1, 1, 1)),
    r"RGB888_U8 needs \(..., H, W, 3\)": lambda: yj.aipp(PIXELS[..., :1], RGB),
    "images has dtype int32": lambda: yj.aipp(PIXELS.astype(np.int32), RGB),
    "6 high and 8 wide, but src_image_size_h is 8": lambda: yj.aipp(PIXELS, RGB.replace(src_image_size_h=8)),
    "reach beyond src_image_size_w, 8": lambda: yj.aipp(
        PIXELS, RGB.replace(crop=True, crop_size_h=2, crop_size_w=9)
    ),
    "crop_size_h or crop_size_w of 0": lambda: yj.aipp(PIXELS, RGB.replace(crop=True)),
    "src_image_size_w is 4097": lambda: yj.aipp(np.zeros((2, 4097, 3), np.uint8), RGB),
    "src_image_size_w is 7, but YUV420SP_U8 needs an even": lambda: yj.aipp(
        PIXELS[..., :7, :1], RGB.replace(input_format="YUV420SP_U8")
    ),
    "uint8 output needs 0 to 255": lambda: yj.aipp(
        PIXELS, RGB.replace(padding=True, padding_value=-1), np.uint8
    ),
    "mean_chn_0 is 0.485, but must be a whole number": lambda: RGB.replace(mean_chn=[0.485, 0.456, 0.406]),
    "var_reci_chn_2 is 100000.0": lambda: RGB.replace(var_reci_chn=np.array([1, 1, 1e5])),
    "grids is 13": lambda: detection_output(grids=13),
    "layout is 'CHW'": lambda: yj.aipp(PIXELS, RGB, layout="CHW"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
