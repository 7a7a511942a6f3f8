"""What the studies share: training runs on BCCD, kept in runs/studies, and their tables and figures."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import yolojax as yj
from experiments.common import BCCD, WEIGHTS, print_heading, print_row

SEEDS = (0, 1, 2)
RUNS = Path("runs/studies")
FIGURES = Path(__file__).parents[1] / "docs" / "figures"


def _train(name: str, model: Path, *options: object) -> Path:
    """A finished run is reused, and an unfinished one resumed."""
    command = [
        sys.executable,
        "-m",
        "yolojax",
        "train",
        model,
        BCCD,
        "--out",
        RUNS / name,
        "--resume",
        *options,
    ]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return RUNS / name


def baseline(seed: int) -> Path:
    """Yolo-Fastest, fine-tuned with the defaults."""
    return _train(f"baseline-{seed}", WEIGHTS, "--seed", seed)


def continued(name: str, seed: int, *options: object) -> yj.Detector:
    """That seed's baseline after six more epochs, so that the arms of a study differ in nothing else."""
    rate = () if "--qat" in options else ("--learning-rate", 1e-3)
    return yj.load(
        _train(f"{name}-{seed}", baseline(seed), "--seed", 100 + seed, "--epochs", 6, *rate, *options)
    )


def compare(title: str, figure: str, arms: Mapping[str, Callable[[int], yj.Detector]]) -> None:
    """Scores each arm's detector for each seed on the test split. The change is from the first arm's."""
    print_heading(("", "AP, mean (range)", "Change, by seed", "AP50", "AP at the model's thresholds"))
    aps = {}
    for name, arm in arms.items():
        detectors = [arm(seed) for seed in SEEDS]
        low, own = (
            [yj.evaluate(each, BCCD, split="test", threshold=at) for each in detectors]
            for at in (0.005, None)
        )
        aps[name] = ap = np.array([each.ap for each in low])
        changes = (
            ", ".join(f"{change:+.3f}" for change in ap - next(iter(aps.values()))) if len(aps) > 1 else ""
        )
        means = np.mean([each.ap50 for each in low]), np.mean([each.ap for each in own])
        print_row(
            (
                name,
                f"{ap.mean():.3f} ({ap.min():.3f}–{ap.max():.3f})",
                changes,
                *(f"{mean:.3f}" for mean in means),
            )
        )

    axes = new_axes(title, len(aps))
    for column, seed in enumerate(SEEDS):
        axes.plot([ap[column] for ap in aps.values()], list(aps), "o:", label=f"seed {seed}")
    axes.margins(x=0.1, y=0.25)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    save(axes, figure)


def new_axes(title: str, rows: int):
    axes = Figure(figsize=(7.5, 1.3 + 0.3 * rows), layout="constrained").subplots()
    axes.set(title=title, xlabel="AP")
    axes.invert_yaxis()
    return axes


def save(axes, name: str) -> None:
    FIGURES.mkdir(exist_ok=True)
    axes.figure.savefig(FIGURES / f"{name}.png", dpi=100)
