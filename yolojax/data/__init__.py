"""Datasets, letterbox, augmentation and loading."""

from yolojax.data.dataset import Dataset, Example
from yolojax.data.images import UnreadableImageError, find_images, read_image
from yolojax.data.resizing import boxes_to_network, letterbox

__all__ = [
    "Dataset",
    "Example",
    "UnreadableImageError",
    "boxes_to_network",
    "find_images",
    "letterbox",
    "read_image",
]
