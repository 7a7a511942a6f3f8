"""`yolojax detect`."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from yolojax.cli import options
from yolojax.cli.terminal import progress_bar, say, warn_of_caps, warn_of_unreadable

IMAGES_AT_ONCE = 8


def command(
    model: options.Model,
    sources: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Images, or folders of them.")],
    threshold: options.Threshold = None,
    out: Annotated[
        Path | None, typer.Option(help="Where the drawn images go.", show_default="runs/detect")
    ] = None,
    json: options.Json = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Find objects in images, and draw their boxes.

    Example: `yolojax detect runs/cells photos/ --threshold 0.4 --json boxes.json`
    """
    paths = _image_paths(sources)
    out = out or options.fresh_folder("detect")
    options.check_outputs([json], paths)
    drawn = _destinations(paths, out, overwrite)
    rows, unreadable = detect_and_draw(options.open_model(model, threshold), drawn)
    options.write_json(json, rows)
    say(f"The drawn images are in {out}.")
    if unreadable:
        warn_of_unreadable(unreadable)
        raise typer.Exit(1)


def detect_and_draw(detector: Any, drawn: dict[Path, Path]) -> tuple[list[dict[str, Any]], list[str]]:
    """Draws each image to its destination. Gives a row for each box, and why any image was unreadable."""
    from yolojax.cli.drawing import draw_boxes
    from yolojax.data import UnreadableImageError, read_image

    rows: list[dict[str, Any]] = []
    unreadable, overflowed = [], 0

    def readable() -> Iterator[tuple[Path, Any]]:
        for path in drawn:
            try:
                yield path, read_image(path)
            except UnreadableImageError as error:
                unreadable.append(str(error))

    with progress_bar("Detecting", len(drawn)) as advance:
        stream = readable()
        while batch := dict(itertools.islice(stream, IMAGES_AT_ONCE)):
            found = detector.detect(list(batch.values()))
            overflowed += int(found.overflow.sum())
            for index, (path, image) in enumerate(batch.items()):
                boxes = [{"image": str(path), **box} for box in box_rows(found, index, detector.names)]
                drawn[path].parent.mkdir(parents=True, exist_ok=True)
                draw_boxes(image, boxes).save(drawn[path], quality=90)
                counts = collections.Counter(box["name"] for box in boxes).most_common()
                say(f"{path}: {', '.join(f'{count} {name}' for name, count in counts) or 'nothing'}")
                rows += boxes
            advance(len(batch))
    warn_of_caps(overflowed, len(drawn) - len(unreadable))
    return rows, unreadable


def box_rows(found: Any, index: int, names: Sequence[str]) -> list[dict[str, Any]]:
    boxes, scores, labels = (array[index, : found.count[index]].tolist() for array in found[:3])
    return [
        {"box": box, "score": score, "label": label, "name": names[label]}
        for box, score, label in zip(boxes, scores, labels, strict=True)
    ]


def _image_paths(sources: list[Path]) -> list[Path]:
    from yolojax.data import find_images

    paths = []
    for source in sources:
        source.stat()  # names a missing file before any work
        if not (found := find_images(source) if source.is_dir() else [source]):
            raise ValueError(f"{source} holds no images.")
        paths += found
    return list(dict.fromkeys(paths))


def _destinations(paths: list[Path], out: Path, overwrite: bool) -> dict[Path, Path]:
    """Each keeps its path below the folder that all share, so that equal names do not collide."""
    from yolojax.data.images import IMAGE_SUFFIXES

    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their own names)
    root, originals = os.path.commonpath([path.parent for path in whole]), {path.resolve() for path in paths}
    drawn = {}
    for path, absolute in zip(paths, whole, strict=True):
        drawn[path] = target = out / absolute.relative_to(root)
        if target.suffix.lower() not in IMAGE_SUFFIXES:
            drawn[path] = target = target.with_name(f"{target.name}.png")
        if target.resolve() in originals:
            raise FileExistsError(
                f"Drawing to {target} would replace the image itself. Choose another --out."
            )
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} exists. Choose another --out, or pass --overwrite.")
    return drawn
