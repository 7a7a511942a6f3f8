"""COCO's interpolated precision, computed by faster-coco-eval."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
MAX_DETECTIONS = 100  # COCO scores this many for each class of an image


class ScoredImage(NamedTuple):
    """An image's true and found boxes, both labelled with the dataset's class numbers."""

    image_id: int | str
    true_boxes: Float[np.ndarray, "n 4"]
    true_labels: Int[np.ndarray, " n"]
    crowd: Bool[np.ndarray, " n"]
    difficult: Bool[np.ndarray, " n"]
    boxes: Float[np.ndarray, "m 4"]
    labels: Int[np.ndarray, " m"]
    scores: Float[np.ndarray, " m"]


def coco_precision(
    images: Sequence[ScoredImage], labels: Sequence[int]
) -> Float[np.ndarray, "iou_thresholds recalls labels"]:
    """The precision at each of `IOU_THRESHOLDS` and `RECALLS`, for the ascending classes `labels`."""
    from faster_coco_eval import COCO, COCOeval_faster

    # Equal scores rank by image id in pycocotools.
    images = sorted(images, key=lambda image: (isinstance(image.image_id, str), image.image_id))

    def as_coco(annotations: Sequence[Iterator[dict[str, Any]]]) -> COCO:
        rows = [row | {"image_id": number} for number, own in enumerate(annotations, 1) for row in own]
        for number, row in enumerate(rows, 1):  # the matcher takes an id of 0 for "no match"
            row["id"] = number
        return COCO(
            {
                "images": [{"id": number + 1} for number in range(len(images))],
                "categories": [{"id": label} for label in labels],
                "annotations": rows,
            }
        )

    truth, found = as_coco([_truth(image) for image in images]), as_coco([_found(image) for image in images])
    evaluator = COCOeval_faster(truth, found, "bbox")
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]  # no split by size
    evaluator.params.iouThrs, evaluator.params.recThrs = IOU_THRESHOLDS, RECALLS
    evaluator.params.maxDets = [MAX_DETECTIONS]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., 0, 0]


def coco_rows(
    boxes: Float[np.ndarray, "n 4"], labels: Int[np.ndarray, " n"]
) -> Iterator[tuple[list[float], int]]:
    """Each box as COCO's x, y, width, height, with its label."""
    corners = boxes.astype(np.float64)
    corners[:, 2:] -= corners[:, :2]
    return zip(corners.tolist(), labels.tolist(), strict=True)


def _truth(image: ScoredImage) -> Iterator[dict[str, Any]]:
    rows = coco_rows(image.true_boxes, image.true_labels)
    for (bbox, label), crowd, difficult in zip(rows, image.crowd, image.difficult, strict=True):
        # COCO ignores a box whose area is out of range, and still matches it by plain IoU, as VOC does with
        # a difficult one. As a crowd, it would excuse every false box inside it.
        area = -1.0 if difficult else bbox[2] * bbox[3]
        yield {"bbox": bbox, "category_id": label, "area": area, "iscrowd": int(crowd)}


def _found(image: ScoredImage) -> Iterator[dict[str, Any]]:
    for (bbox, label), score in zip(coco_rows(image.boxes, image.labels), image.scores.tolist(), strict=True):
        yield {"bbox": bbox, "category_id": label, "area": bbox[2] * bbox[3], "score": score}
