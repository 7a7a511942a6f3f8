"""Training through NV12 against training on clean RGB, both scored on NV12."""

import yolojax as yj
from experiments.studies import compare, continued

STANDARD = "bt709_limited"


def on_nv12(detector: yj.Detector) -> yj.Detector:
    detector.aipp = detector.aipp.replace(input_format="YUV420SP_U8").with_colour(STANDARD)
    return detector


arms = {
    "trained on RGB": lambda seed: on_nv12(continued("float", seed)),
    "trained through NV12": lambda seed: continued("nv12", seed, "--aipp", STANDARD),
    "trained and scored on RGB": lambda seed: continued("float", seed),
}
compare("Scored on NV12 frames of BCCD", "nv12", arms)
