"""Post-processing as the best users of NumPy, OpenCV and PyTorch write it. Each gives an image's rows."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

import yolojax as yj

HAS_TORCH, HAS_TORCHVISION = (bool(importlib.util.find_spec(name)) for name in ("torch", "torchvision"))
_CLASS_GAP = 4096.0  # moves every box to positive coordinates, which OpenCV's batched NMS needs


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


class Decoder:
    """Tables of every cell's place and anchor, made once, in the order that the network stores them."""

    def __init__(self, heads: Sequence[np.ndarray], spec: yj.DecodeSpec) -> None:
        self.spec, self.floor = spec, np.float32(np.log(spec.obj_threshold / (1 - spec.obj_threshold)))
        tables, ranks, self.starts = [], [], [0]
        for head, anchors in zip(heads, spec.anchors, strict=True):
            height, width = head.shape[1:3]
            row, column, anchor = np.indices(head.shape[1:4]).reshape(3, -1)
            tables.append(
                np.column_stack(
                    [column, row, np.tile([1 / width, 1 / height], (len(row), 1)), np.array(anchors)[anchor]]
                )
            )
            ranks.append(self.starts[-1] + (anchor * height + row) * width + column)
            self.starts.append(self.starts[-1] + len(row))
        self.table, self.scan_rank = np.concatenate(tables, dtype=np.float32), np.concatenate(ranks)

    def filter_first(
        self, heads: Sequence[np.ndarray], img_info: np.ndarray, floors: Any = None, read: Any = None
    ) -> list:
        """Compares the objectness as a logit, or as a code, and reads only the rows that pass."""
        results = []
        for image, info in enumerate(img_info):
            cells, rows = [], []
            for number, head in enumerate(heads):
                flat = head[image].reshape(-1, head.shape[-1])
                passing = np.flatnonzero(flat[:, 4] > (self.floor if floors is None else floors[number]))
                cells.append(passing + self.starts[number])
                rows.append(flat[passing] if read is None else read(number, flat[passing]))
            results.append(self._finish(np.concatenate(cells), np.concatenate(rows, dtype=np.float32), info))
        return results

    def decode_everything(self, heads: Sequence[np.ndarray], img_info: np.ndarray) -> list:
        results = []
        for image, info in enumerate(img_info):
            rows = np.concatenate(
                [head[image].reshape(-1, head.shape[-1]) for head in heads], dtype=np.float32
            )
            active = sigmoid(rows)
            boxes, scores = self._boxes(rows, active, self.table, info), active[:, 4:5] * active[:, 5:]
            cells = np.flatnonzero(active[:, 4] > self.spec.obj_threshold)
            cells = cells[self._within_cap(cells)]
            results.append(self._suppress(boxes[cells], scores[cells], info))
        return results

    def _within_cap(self, cells: np.ndarray) -> Any:
        cap = self.spec.max_candidates
        return slice(None) if len(cells) <= cap else np.argpartition(self.scan_rank[cells], cap)[:cap]

    def _finish(self, cells: np.ndarray, rows: np.ndarray, info: np.ndarray) -> np.ndarray:
        if not len(cells):
            return np.zeros((0, 6), np.float32)
        within = self._within_cap(cells)
        cells, rows = cells[within], rows[within]
        active = sigmoid(rows)
        return self._suppress(
            self._boxes(rows, active, self.table[cells], info), active[:, 4:5] * active[:, 5:], info
        )

    def _boxes(self, rows: np.ndarray, active: np.ndarray, table: np.ndarray, info: np.ndarray) -> np.ndarray:
        """x, y, width, height in image pixels."""
        network, image = info[1::-1], info[:1:-1]
        zoom = (network / image).min()
        sizes = np.exp(rows[:, 2:4]) * table[:, 4:] / zoom
        centres = ((active[:, :2] + table[:, :2]) * table[:, 2:4] - 0.5) * (network / zoom) + image / 2
        return np.concatenate([centres - sizes / 2, sizes], axis=1)

    def _suppress(self, boxes: np.ndarray, scores: np.ndarray, info: np.ndarray) -> np.ndarray:
        cell, labels = np.divmod(np.flatnonzero(scores > self.spec.score_threshold), scores.shape[1])
        boxes, scores = boxes[cell], scores[cell, labels]
        kept = self.nms(boxes, scores, labels) if len(cell) else cell
        found = np.column_stack([boxes[kept], scores[kept], labels[kept]])
        found[:, 2:4] = np.minimum(found[:, :2] + found[:, 2:4], info[:1:-1] - 1)
        found[:, :2] = np.maximum(found[:, :2], 0)
        return found

    def nms(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        shifted = boxes + np.array([_CLASS_GAP, _CLASS_GAP, 0, 0])
        return cv2.dnn.NMSBoxesBatched(shifted, scores, labels, 0, self.spec.iou_threshold)


class TorchvisionDecoder(Decoder):
    def nms(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        import torch
        import torchvision

        corners = (
            np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1, dtype=float) + _CLASS_GAP
        )
        tensors = map(torch.from_numpy, (corners, scores.astype(float), labels))
        return torchvision.ops.batched_nms(*tensors, self.spec.iou_threshold).numpy()


def postprocess_peers(
    logits: Sequence[np.ndarray], img_info: np.ndarray, spec: yj.DecodeSpec
) -> dict[str, Callable]:
    decoder = Decoder(logits, spec)
    peers = {"NumPy, filter first": lambda: decoder.filter_first(logits, img_info)}
    if sum(head.size for head in logits) < 1e7:  # beyond that it only makes the benchmark slow
        peers["NumPy, decode all"] = lambda: decoder.decode_everything(logits, img_info)
    if HAS_TORCHVISION:
        with_torchvision = TorchvisionDecoder(logits, spec)
        peers["torchvision NMS"] = lambda: with_torchvision.filter_first(logits, img_info)
    return peers


def assert_same_boxes(
    found: yj.Detections, theirs: Sequence[np.ndarray], pixels: float = 0.05, scores: float = 1e-5
) -> None:
    """In any order. One box in 500 may differ, since IoUs at the threshold round differently."""
    found, unmatched = yj.Detections(*map(np.asarray, found)), 0
    for boxes, own_scores, labels, count, _, other in zip(*found, theirs, strict=True):
        ours = np.column_stack([boxes, own_scores, labels])[:count]
        matches = (np.abs(ours[:, None] - other[None]) <= [pixels] * 4 + [scores, 0]).all(axis=2)
        unmatched += (~matches.any(axis=1)).sum() + (
            0 if count == len(labels) else (~matches.any(axis=0)).sum()
        )
    if unmatched > found.count.sum() / 500:
        raise AssertionError(f"{unmatched} of {found.count.sum()} boxes differ from a peer's.")
