"""Targets, losses, the step and the loop."""

from yolojax.training.loop import Listener, train
from yolojax.training.loss import loss_terms, yolo_loss
from yolojax.training.settings import TrainingSettings
from yolojax.training.splits import Splits, load_splits

__all__ = ["Listener", "Splits", "TrainingSettings", "load_splits", "loss_terms", "train", "yolo_loss"]
