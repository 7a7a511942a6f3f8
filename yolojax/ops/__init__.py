"""The operators and their two descriptions: arrays in, arrays out."""

from yolojax.ops.aipp_bytes import aipp_params
from yolojax.ops.aipp_config import AippConfig
from yolojax.ops.detection_output import unpack_boxes, yolo_v3_detection_output
from yolojax.ops.detections import Detections
from yolojax.ops.fused import dequantize_generate_box, postprocess
from yolojax.ops.planes import yolo
from yolojax.ops.preprocess import aipp
from yolojax.ops.relaxation import relaxed_postprocess
from yolojax.ops.spec import DecodeSpec

__all__ = [
    "AippConfig",
    "DecodeSpec",
    "Detections",
    "aipp",
    "aipp_params",
    "dequantize_generate_box",
    "postprocess",
    "relaxed_postprocess",
    "unpack_boxes",
    "yolo",
    "yolo_v3_detection_output",
]
