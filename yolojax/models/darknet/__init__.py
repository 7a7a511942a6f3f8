"""Darknet's YOLOv2, v3 and v4 models."""

from yolojax.models.darknet.importing import from_cfg, from_weights
from yolojax.models.darknet.network import DarknetBackbone

__all__ = ["DarknetBackbone", "from_cfg", "from_weights"]
