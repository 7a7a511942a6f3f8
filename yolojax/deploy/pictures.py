"""Generated sample pictures, on which every known deployment mistake changes the result."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8

Picture = UInt8[np.ndarray, "_h _w 3"]
_ASPECTS = ((0.9, 1.4), (1.3, 0.8))  # of the network's size: unlike it, so that a stretch shows
_FIRST_SHAPES = 12
_NO_RESPONSE = 1e-3


def drawn_pictures(size: Sequence[int]) -> list[Picture]:
    """A wide and a tall one, in strong colours, so that swapping red and blue shows."""
    random, pictures = np.random.default_rng(0), []
    for aspect in _ASPECTS:
        height, width = np.ceil(np.multiply(size, aspect)).astype(int).tolist()
        picture = cv2.resize(random.integers(0, 256, (3, 3, 3), np.uint8), (width, height))
        for _ in range(_FIRST_SHAPES):
            picture = _with_shape(picture, random)
        pictures.append(picture)
    return pictures


def provoking(
    picture: Picture,
    rate: Callable[[list[Picture]], Float[np.ndarray, " n"]],
    enough: float,
    tries: int,
    batch: int,
) -> Picture:
    """`picture` with those random shapes painted on that raise its `rate`, until that is `enough`.

    A model that decodes on the device shows nothing but boxes, so its samples must give some.
    """
    random, best = np.random.default_rng(1), rate([picture])[0]
    for attempt in range(max(tries // batch, 1)):
        if best >= enough:
            break
        candidates = [_with_shape(picture, random) for _ in range(batch)]
        rates = rate(candidates)
        if attempt == 0 and abs(rate([255 - picture])[0] - best) < _NO_RESPONSE:
            break  # an untrained network, which barely sees its input
        if rates.max() > best:
            picture, best = candidates[rates.argmax()], rates.max()
    return picture


def _with_shape(picture: Picture, random: np.random.Generator) -> Picture:
    canvas, extent = picture.copy(), np.array(picture.shape[1::-1])
    centre, sides = random.uniform(0, extent), extent.min() * random.uniform(0.03, 0.45, 2)
    outline = (centre.tolist(), sides.tolist(), random.choice([0, random.uniform(0, 180)]))
    colour = random.integers(0, 256, 3).tolist()
    if random.random() < 0.5:
        cv2.ellipse(canvas, outline, colour, cv2.FILLED, cv2.LINE_AA)
    else:
        cv2.fillConvexPoly(canvas, cv2.boxPoints(outline).astype(np.int32), colour, cv2.LINE_AA)
    return canvas
