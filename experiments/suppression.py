"""The loss that reaches through suppression, off and on."""

from experiments.studies import compare, continued

arms = {
    "off": lambda seed: continued("float", seed),
    "on, weight 0.5": lambda seed: continued("suppression", seed, "--suppression-weight", 0.5),
}
compare("The suppression loss on BCCD", "suppression", arms)
