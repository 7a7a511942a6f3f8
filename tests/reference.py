"""A slow, plain NumPy reading of the operators' specification. It shares no code with the package."""

import numpy as np


def sigmoid(x):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def softmax(x):
    exponentials = np.exp(x - x.max())
    return exponentials / exponentials.sum()


def activate(cell, spec):
    joint = spec.yolo_version == "V2" and spec.softmax and spec.background
    if joint:
        both = softmax(cell[4:])
        return both[0], both[1:]
    objectness = cell[4] if spec.yolo_version == "V2" and spec.background else sigmoid(cell[4])
    return objectness, softmax(cell[5:]) if spec.yolo_version == "V2" and spec.softmax else sigmoid(cell[5:])


def candidates(heads, img_info, spec):
    """(corners, objectness, class probabilities, class logits) of each cell that passes, in scan order."""
    net_h, net_w, img_h, img_w = map(float, img_info)
    zoom = min(net_w / img_w, net_h / img_h)
    new_w, new_h = (net_w, net_h) if spec.resize == "stretch" else (img_w * zoom, img_h * zoom)
    for head, anchors, scale in zip(
        heads, spec.anchors, np.broadcast_to(spec.scale_x_y, len(heads)), strict=True
    ):

        def stored(value, dtype=head.dtype):
            return np.asarray(value).astype(dtype).astype(float)

        rows, columns = head.shape[:2]
        for anchor, row, column in np.ndindex(len(anchors), rows, columns):
            cell = head[row, column, anchor].astype(float)
            objectness, classes = map(stored, activate(cell, spec))
            if objectness > np.float32(spec.obj_threshold):
                x, y = scale * stored(sigmoid(cell[:2])) - (scale - 1) / 2
                cx = ((x + column) / columns - 0.5) * net_w / new_w + 0.5
                cy = ((y + row) / rows - 0.5) * net_h / new_h + 0.5
                w, h = np.exp(cell[2:4]) * anchors[anchor] / (new_w, new_h)
                yield (cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2), objectness, classes, cell[5:]


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def greedy_nms(rows, spec):
    """Rows are (corners, score, ...). Also says whether pre_nms_topn dropped any."""
    kept = []
    for row in sorted(rows, key=lambda row: -row[1])[: spec.pre_nms_topn]:
        if all(iou(row[0], other[0]) <= spec.iou_threshold for other in kept):
            kept.append(row)
    return kept, len(rows) > spec.pre_nms_topn


def postprocess(heads, img_info, spec):
    """One image's rows of x1, y1, x2, y2, score, label, and the names of the caps that dropped something."""
    passed = list(candidates(heads, img_info, spec))
    cells, floor = passed[: spec.max_candidates], np.float32(spec.score_threshold)
    caps = {"max_candidates": len(cells) < len(passed), "pre_nms_topn": False}
    if spec.nms == "agnostic":
        kept, caps["pre_nms_topn"] = greedy_nms(cells, spec)
        found = [
            (box, obj, logits.argmax()) for box, obj, p, logits in kept if obj * p[logits.argmax()] > floor
        ]
    else:
        found = []
        for label in range(spec.classes):
            rows = [(box, np.float32(obj * p[label]), label) for box, obj, p, _ in cells]
            kept, cut = greedy_nms([row for row in rows if row[1] > floor], spec)
            found += kept
            caps["pre_nms_topn"] |= cut
    caps["post_nms_topn"] = len(found) > spec.post_nms_topn
    h, w = map(float, img_info[2:])
    rows = [
        (max(x1 * w, 0), max(y1 * h, 0), min(x2 * w, w - 1), min(y2 * h, h - 1), score, label)
        for (x1, y1, x2, y2), score, label in found[: spec.post_nms_topn]
    ]
    return np.array(rows, float).reshape(-1, 6), {name for name, bit in caps.items() if bit}
