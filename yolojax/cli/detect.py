"""`yolojax detect`."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from yolojax.cli import options
from yolojax.cli.terminal import progress_bar, say, warn, warn_of_caps, warn_of_unreadable

IMAGES_AT_ONCE = 8


def command(
    model: options.Model,
    sources: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Images, folders of them, or videos.")
    ],
    threshold: options.Threshold = None,
    out: Annotated[
        Path | None, typer.Option(help="Where the drawn images go.", show_default="runs/detect")
    ] = None,
    json: options.Json = None,
    aipp: options.Aipp = None,
    backend: options.Backend = "jax",
    overwrite: options.Overwrite = False,
) -> None:
    """Find objects in images and videos, and draw their boxes.

    Example: `yolojax detect runs/cells photos/ clip.mp4 --threshold 0.4 --json boxes.json`
    """
    paths = _files_in(sources)
    out = out or options.fresh_folder("detect")
    options.check_outputs(model, paths, [json])
    drawn = _destinations(paths, out, overwrite)
    finder = detect_and_draw(options.open_model(model, threshold, aipp), drawn, backend)
    options.write_json(json, finder.rows)
    if finder.images:
        say(f"The boxes are drawn in {out}.")
    if finder.unreadable:
        warn_of_unreadable(finder.unreadable)
        raise typer.Exit(1)


@dataclasses.dataclass
class Finder:
    """Runs a detector over files, and keeps a row for each box."""

    detector: Any
    backend: str
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unreadable: list[str] = dataclasses.field(default_factory=list)
    images: int = 0
    overflowed: int = 0

    def draw_images(self, drawn: dict[Path, Path]) -> None:
        from yolojax.data import UnreadableImageError, read_image

        def readable() -> Iterator[tuple[dict[str, Any], Any]]:
            for path in drawn:
                try:
                    yield {"image": str(path)}, read_image(path)
                except UnreadableImageError as error:
                    self.unreadable.append(str(error))

        for source, picture, boxes in self._drawn(readable(), len(drawn)):
            picture.save(drawn[Path(source["image"])], quality=90)
            counts = collections.Counter(box["name"] for box in boxes).most_common()
            say(f"{source['image']}: {', '.join(f'{count} {name}' for name, count in counts) or 'nothing'}")

    def draw_video(self, path: Path, target: Path) -> None:
        import numpy as np

        from yolojax.data.video import Video, video_writer

        try:
            video, images, rows = Video(path), self.images, len(self.rows)
        except ValueError as error:
            self.unreadable.append(str(error))
            return
        frames = (({"image": str(path), "frame": number}, frame) for number, frame in enumerate(video))
        with video_writer(target, video.rate) as append:
            for _, picture, _ in self._drawn(frames, video.length):
                append(np.asarray(picture))
        say(f"{path}: {len(self.rows) - rows} boxes in {self.images - images} frames")
        if self.images - images < 0.9 * video.length:
            warn(f"{path} claims {video.length} frames, so it may be damaged or cut short.")

    def _drawn(self, images: Iterable[tuple[dict[str, Any], Any]], total: int) -> Iterator[tuple[Any, ...]]:
        """For each pair of a source and its image: the source, the image with its boxes, and their rows."""
        from yolojax.cli.drawing import draw_boxes

        stream = iter(images)
        with progress_bar("Detecting", total or None) as advance:
            while batch := list(itertools.islice(stream, IMAGES_AT_ONCE)):
                found = self.detector.detect([image for _, image in batch], backend=self.backend)
                self.images += len(batch)
                self.overflowed += int(found.overflow.sum())
                for index, (source, image) in enumerate(batch):
                    columns = (array[index, : found.count[index]].tolist() for array in found[:3])
                    boxes = [
                        source
                        | {"box": box, "score": score, "label": label, "name": self.detector.names[label]}
                        for box, score, label in zip(*columns, strict=True)
                    ]
                    self.rows += boxes
                    yield source, draw_boxes(image, boxes), boxes
                advance(len(batch))


def detect_and_draw(detector: Any, drawn: dict[Path, Path], backend: str = "jax") -> Finder:
    """Draws each file's boxes to its destination."""
    finder = Finder(detector, backend)
    for folder in {target.parent for target in drawn.values()}:
        folder.mkdir(parents=True, exist_ok=True)
    finder.draw_images({path: target for path, target in drawn.items() if not _is_video(path)})
    for path in filter(_is_video, drawn):
        finder.draw_video(path, drawn[path])
    warn_of_caps(finder.overflowed, finder.images)
    return finder


def _is_video(path: Path) -> bool:
    from yolojax.data.video import VIDEO_SUFFIXES

    return path.suffix.lower() in VIDEO_SUFFIXES


def _files_in(sources: list[Path]) -> list[Path]:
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
        target = out / absolute.relative_to(root)
        if target.suffix.lower() not in {".mp4", *IMAGE_SUFFIXES}:
            target = target.with_name(target.name + (".mp4" if _is_video(path) else ".png"))
        if target.resolve() in originals:
            raise FileExistsError(f"Drawing to {target} would replace the original. Choose another --out.")
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} exists. Choose another --out, or pass --overwrite.")
        drawn[path] = target
    return drawn
