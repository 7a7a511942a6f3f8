"""Which camera an AIPP config expects."""

import numpy as np

from yolojax.data import Camera
from yolojax.ops import AippConfig
from yolojax.ops.aipp_keys import NV12
from yolojax.ops.colour import STANDARDS, standard_named


def likeliest_standard(config: AippConfig) -> str:
    """The colour standard whose preset, to RGB or to BGR, is nearest to the config's matrix."""
    if config.input_format != NV12 or not config.csc_switch:
        return "bt601_full"

    def distance(name: str) -> float:
        preset = np.array(STANDARDS[name].to_rgb)
        return float(min(np.abs(rows - config.matrix).sum() for rows in (preset, preset[::-1])))

    return min(STANDARDS, key=distance)


def camera_for(config: AippConfig, standard: str) -> Camera:
    _, to_yuv, biases = standard_named(standard)
    return Camera(
        input_format=config.input_format,
        frame_size=config.source_size,
        crop_start=(config.load_start_pos_h, config.load_start_pos_w) if config.crop else (0, 0),
        borders=config.borders,
        to_yuv=to_yuv,
        yuv_biases=biases,
        v_before_u=config.rbuv_swap_switch,
        x_before_rgb=config.ax_swap_switch,
    )
