"""Post-training int8 against training through the rounding."""

import yolojax as yj
from experiments.common import BCCD
from experiments.studies import baseline, compare, continued

arms = {
    "float": lambda seed: yj.load(baseline(seed)),
    "post-training int8": lambda seed: yj.quantize(yj.load(baseline(seed)), yj.load_dataset(BCCD, "train")),
    "QAT, 6 more epochs": lambda seed: continued("qat", seed, "--qat"),
    "float, 6 more epochs": lambda seed: continued("float", seed),
}
compare("Int8 on BCCD", "int8", arms)
