"""The built-in networks by name."""

from typing import Any

from yolojax.models.backbones import Small, YoloV3, YoloV3Tiny
from yolojax.models.resnet import ResNet18

BUILT_IN: dict[str, Any] = {network.name: network for network in (Small, YoloV3Tiny, YoloV3, ResNet18)}
