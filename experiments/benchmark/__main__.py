"""Every row against its peers, as a Markdown table: `python -m experiments.benchmark [GROUP ...]`."""

import argparse
import os

import jax

from experiments.benchmark import networks, operators
from experiments.benchmark.timing import HEADINGS, measure
from experiments.common import print_heading, print_row

GROUPS = {
    "postprocess": operators.postprocess_rows,
    "sweep": operators.sweep_rows,
    "int8": operators.int8_rows,
    "aipp": operators.aipp_rows,
    "yolo": operators.yolo_rows,
    "detect": networks.detect_rows,
    "training": networks.training_rows,
    "backends": operators.backend_rows,
    "commands": networks.command_rows,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; by default all")
groups = parser.parse_args().groups or list(GROUPS)
if unknown := set(groups) - set(GROUPS):
    parser.error(f"There is no group {unknown.pop()}.")

print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
print_heading(HEADINGS)
for group in groups:
    for row in GROUPS[group]():
        print_row(measure(row))
