"""`yolojax parity`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from yolojax.cli import options
from yolojax.cli.terminal import progress_bar, say, show_table, warn, warn_of_caps, warn_of_unreadable


def command(
    model: options.Model,
    data: options.Data,
    split: options.Split = "val",
    aipp: options.Aipp = None,
    json: options.Json = None,
    chart: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where the chart goes.", show_default="runs/parity/parity.png"),
    ] = None,
) -> None:
    """Show what each stage of deployment costs in AP. The stages are simulated: no chip is used.

    Example: `yolojax parity runs/cells-int8 cells/data.yaml --aipp bt709_limited --json parity.json`
    """
    from yolojax.cli.plots import plot_parity
    from yolojax.data import load_dataset
    from yolojax.evaluation import parity
    from yolojax.models.loading import aipp_for

    options.check_outputs(model, [data], [json], chart)
    detector, dataset = options.open_model(model), load_dataset(data, split)
    with progress_bar("Scoring every stage", len(dataset)) as advance:
        report = parity(detector, dataset, aipp=aipp_for(detector, aipp) if aipp else None, progress=advance)

    stages = list(report.stages.items())
    last = stages[-1][1]
    changes = [
        "",
        *(f"{now.ap - before.ap:+.4f}" for (_, before), (_, now) in itertools.pairwise(stages)),
    ]
    rows = [
        (name, f"{each.ap:.4f}", f"{each.ap50:.4f}", change)
        for (name, each), change in zip(stages, changes, strict=True)
    ]
    show_table(("stage, at threshold 0.005", "AP", "AP50", "change in AP"), rows)
    rows = [
        (name, f"{each.ap:.4f}", f"{each.ap50:.4f}", f"{each.ap - last.ap:+.4f}")
        for name, each in report.beside.items()
    ]
    show_table(("the last stage, but with", "AP", "AP50", "change in AP"), rows)
    for name, peak in report.overflowing_layers.items():
        warn(f"The layer {name} reaches {peak:,.0f}, which overflows float16 (65,504) on a device.")
    if not report.overflowing_layers:
        say("No layer overflows float16.")
    warn_of_caps(last.overflowed, last.images)
    warn_of_unreadable(last.left_out.values())

    options.write_json(json, [{"stage": name, "ap": each.ap, "ap50": each.ap50} for name, each in stages])
    chart = chart or options.fresh_folder("parity") / "parity.png"
    stage_aps, other_aps = ({name: each.ap for name, each in part.items()} for part in report[:2])
    plot_parity(stage_aps, other_aps, chart)
    say(f"The chart is {chart}.")
