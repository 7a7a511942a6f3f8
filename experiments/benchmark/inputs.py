"""The logits that the post-processing rows run on."""

import functools
from typing import NamedTuple

import numpy as np

import yolojax as yj
from experiments.common import COCO128, yolo_fastest

# How many cells in a thousand hold an object.
CROWDS = {"empty": 0, "usual": 5, "crowded": 200}
ANCHORS = [
    [(116, 90), (156, 198), (373, 326)],
    [(30, 61), (62, 45), (59, 119)],
    [(10, 13), (16, 30), (33, 23)],
]


class Heads(NamedTuple):
    logits: list[np.ndarray]
    img_info: np.ndarray
    spec: yj.DecodeSpec


@functools.cache
def photographs() -> list[np.ndarray]:
    return [example.image for example in yj.load_dataset(COCO128)]


def letterboxed(batch: int) -> tuple[np.ndarray, np.ndarray]:
    pixels, img_info = zip(*(yj.letterbox(image, 320) for image in photographs()[:batch]), strict=True)
    return np.stack(pixels), np.stack(img_info)


@functools.cache
def _all_real() -> Heads:
    detector, (pixels, img_info) = yolo_fastest(), letterboxed(128)
    logits = [np.asarray(head) for head in detector(detector.features(pixels))]
    return Heads(logits, img_info, detector.spec.replace(pre_nms_topn=1024))  # the peers have no such cap


def real(batch: int, threshold: float) -> Heads:
    """Yolo-Fastest on photographs: 1,500 cells × 85."""
    logits, img_info, spec = _all_real()
    return Heads([head[:batch] for head in logits], img_info[:batch], spec.at_threshold(threshold))


def generated(batch: int, side: int, classes: int, crowd: str, dtype: type = np.float32) -> Heads:
    """YOLOv3's three heads. A cell with an object is sure of one class."""
    random, logits = np.random.default_rng(0), []
    for stride in (32, 16, 8):
        head = random.random((batch, side // stride, side // stride, 3, 5 + classes), np.float32)
        cells = head.reshape(-1, 5 + classes)
        cells -= np.float32([0.5] * 4 + [7] * (1 + classes))
        (objects,) = np.nonzero(random.random(len(cells)) < CROWDS[crowd] / 1000)
        cells[objects, 4] += 8
        cells[objects, 5 + random.integers(0, classes, len(objects))] += 9
        logits.append(head.astype(dtype, copy=False))
    img_info = np.tile(np.float32([side, side, 1080, 1920]), (batch, 1))
    return Heads(logits, img_info, yj.DecodeSpec(ANCHORS, classes, pre_nms_topn=1024))
