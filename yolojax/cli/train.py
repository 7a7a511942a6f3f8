"""`yolojax train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from yolojax.cli import options
from yolojax.cli.terminal import progress_bar, say, warn_of_caps

CURVES_FILE = "curves.png"


def command(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The run's folder. It then is a MODEL.")],
    epochs: Annotated[int | None, typer.Option(help="Passes over the data.", show_default="30")] = None,
    seed: Annotated[
        int | None, typer.Option(help="The same seed gives the same run.", show_default="0")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Over all devices.", show_default="8")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="AdamW's peak.", show_default="by the model's size")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="The network's input.", show_default="the model's own")
    ] = None,
    flip: Annotated[bool | None, typer.Option(help="Mirror images at random.", show_default="flip")] = None,
    val: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Validate on this dataset instead.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in --out, with its settings.")
    ] = False,
) -> None:
    """Train or fine-tune a detector. For other classes it keeps the backbone and renews the heads.

    Example: `yolojax train yolo-fastest-1.1.weights cells/data.yaml --out runs/cells --epochs 30`
    """
    from yolojax.models.loading import load_for_training
    from yolojax.training import TrainingSettings, load_splits
    from yolojax.training.checkpoint import read_record

    earlier = read_record(out) if resume else None
    settings = earlier.settings if earlier else TrainingSettings()
    given = {"epochs": epochs, "seed": seed, "batch_size": batch_size, "learning_rate": learning_rate}
    if flip is not None:
        given["augmentation"] = dataclasses.replace(settings.augmentation, flip=flip)  # type: ignore[assignment]
    settings = dataclasses.replace(
        settings, **{name: value for name, value in given.items() if value is not None}
    )  # type: ignore[arg-type]

    splits = load_splits(data, val)
    detector = load_for_training(model, splits.train.names, _parse_size(size), settings.seed)
    run(detector, splits, out, settings, resume)


def run(detector: Any, splits: Any, out: Path, settings: Any, resume: bool = False) -> None:
    import jax

    from yolojax.cli.plots import plot_training
    from yolojax.training import Listener, train

    class Printer(Listener):
        def note(self, text: str) -> None:
            say(text)

        def step(self, done: int, total: int, loss: float) -> None:
            update(completed=done, total=total, description=f"Training, loss {loss:.2f}")

        def epoch(self, history: list[dict[str, float]]) -> None:
            row = history[-1]
            say(
                f"Epoch {row['epoch']:>{len(str(settings.epochs))}}/{settings.epochs}  loss {row['loss']:6.3f}  "
                f"AP {row['ap']:.3f}  AP50 {row['ap50']:.3f}  {row['seconds']:.0f} s"
            )
            plot_training(history, out / CURVES_FILE)

    listener = Printer() if jax.process_index() == 0 else None
    with progress_bar("Compiling") as update:
        history = train(detector, splits, out, settings, resume=resume, listener=listener)
    if listener:
        best = max(reversed(history), key=lambda row: row["ap"])
        warn_of_caps(int(best["overflowed"]), len(splits.val))
        say(f"{out} holds the model of epoch {best['epoch']}, with validation AP {best['ap']:.3f}.", "bold")


def _parse_size(size: str | None) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size.lower().replace("×", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
        raise ValueError(f"--size is {size!r}, but must be like 320, or 384x640 for height and width.")
    return int(sides[0]), int(sides[-1])
