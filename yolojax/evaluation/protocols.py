"""All that evaluation needs to know about a detector, so that any pipeline can be scored."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class DetectionsLike(Protocol):
    """Arrays with the fields of `Detections`: for a batch of images, or for one with no batch axis."""

    @property
    def boxes(self) -> Any: ...  # x1, y1, x2, y2 in image pixels
    @property
    def scores(self) -> Any: ...
    @property
    def labels(self) -> Any: ...
    @property
    def count(self) -> Any: ...  # the rows after this many are padding
    @property
    def overflow(self) -> Any: ...


@runtime_checkable
class DetectorLike(Protocol):
    @property
    def names(self) -> Any: ...
    @property
    def spec(self) -> Any: ...  # has `replace(obj_threshold=, score_threshold=)`
    def detect(self, images: list[np.ndarray], spec: Any = None) -> DetectionsLike: ...


DetectFunction = Callable[[list[np.ndarray]], DetectionsLike]
