"""Each command from start to exit: with empty caches, and then again."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yolojax as yj
from experiments.benchmark.timing import timed
from experiments.common import BCCD, COCO128, WEIGHTS

HEADINGS = ("Command", "First run", "Second run", "Its peak memory")
# A child's peak starts at its parent's size, so a small process starts the command and reports on it.
_LAUNCHER = """import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "yolojax", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))"""


def command_table() -> Iterator[list[str]]:
    image = yj.load_dataset(COCO128).records[0].path
    with tempfile.TemporaryDirectory() as folder:
        for name, args in {
            "`--help`": ["--help"],
            "`detect`, one image": ["detect", WEIGHTS, image],
            "`detect`, 128 images": ["detect", WEIGHTS, image.parent],
            "`eval`, 128 images": ["eval", WEIGHTS, COCO128],
            "`parity`, 128 images": ["parity", WEIGHTS, COCO128],
            "`quantize`, 128 images": ["quantize", WEIGHTS, COCO128, "--out", "runs/int8"],
            "`train`, one epoch of BCCD": ["train", WEIGHTS, BCCD, "--epochs", 1, "--out", "runs/cells"],
            "`export`": ["export", WEIGHTS, "--soc", "Ascend310P3", "--out", "bundle", "--overwrite"],
            "`verify`": ["verify", "bundle"],
            "`kernels build`": ["kernels", "build"],
            "`kernels check`": ["kernels", "check"],
            "`demo`": ["demo"],
        }.items():
            shutil.rmtree(Path(folder, "cache", "yolojax", "compiled"), ignore_errors=True)
            (first, _), (second, peak) = (_run(args, Path(folder)) for _ in range(2))
            yield [name, f"{first:.1f} s", f"{second:.1f} s", f"{peak / 1e6:,.0f} MB"]


def _run(args: list, folder: Path) -> tuple[float, int]:
    shutil.rmtree(folder / "runs", ignore_errors=True)
    cache = folder / "cache"
    environment = os.environ | {
        "XDG_CACHE_HOME": str(cache),
        "JAX_COMPILATION_CACHE_DIR": str(cache / "yolojax" / "compiled"),
    }
    command = [sys.executable, "-c", _LAUNCHER, *map(str, args)]
    seconds, done = timed(
        lambda: subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return seconds, int(done.stdout)
