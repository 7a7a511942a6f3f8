"""What a training run can be told."""

import dataclasses
import math
from typing import Any

from yolojax.data import Augmentation
from yolojax.ops import checks


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    """The defaults are meant for any dataset.

    Attributes:
        batch_size: over all devices together.
        learning_rate: AdamW's peak. By default 3e-3, and less for a model of over a million weights.
    """

    epochs: int = 30
    batch_size: int = 8
    seed: int = 0
    learning_rate: float | None = None
    weight_decay: float = 0.05
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        checks.whole_number("epochs", self.epochs, 1)
        checks.whole_number("batch_size", self.batch_size, 1)
        checks.whole_number("seed", self.seed, 0, 2**32 - 1)
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate is {self.learning_rate}, but must be above 0.")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "TrainingSettings":
        return cls(**values | {"augmentation": Augmentation(**values["augmentation"])})
