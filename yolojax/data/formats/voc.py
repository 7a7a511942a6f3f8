"""A Pascal VOC folder: `Annotations/*.xml`, `JPEGImages/` and, for splits, `ImageSets/Main/*.txt`."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from yolojax.data.dataset import Dataset, LabelledBox, Record
from yolojax.data.formats.files import MAX_MEGABYTES, check_size, class_name, coordinate, read_list
from yolojax.data.images import find_images


class _Object(NamedTuple):
    name: str
    corners: tuple[float, float, float, float]
    difficult: bool


class VocFolder:
    def __init__(self, folder: Path) -> None:
        self.annotations, self.images = folder / "Annotations", folder / "JPEGImages"
        if not self.images.is_dir() and (folder / "images").is_dir():
            self.images = folder / "images"
        lists = {path.stem: path for path in _visible(folder / "ImageSets" / "Main", ".txt")}
        # Lists like "cat_train" say which images of "train" show a cat. They are not splits.
        self.splits = {
            name: path for name, path in lists.items() if "_" not in name or name.split("_")[-1] not in lists
        }

    def read(self, split: str) -> Dataset:
        # Every split is read, so that a class has the same number in all of them.
        objects = {path.stem: _read_objects(path) for path in _visible(self.annotations, ".xml")}
        names = sorted({item.name for items in objects.values() for item in items})
        numbers = {name: number for number, name in enumerate(names)}

        # As in VOC's own tools, the XML file's name finds the image: <filename> is often wrong.
        images = {path.stem: path for path in find_images(self.images)}
        if not images:
            raise FileNotFoundError(f"Found no images in {self.images}.")
        stems = sorted(objects.keys() | images.keys())
        if self.splits:
            stems = [_stem(line, images) for line in read_list(self.splits[split])]

        records = []
        for stem in stems:
            boxes = [
                LabelledBox(item.corners, numbers[item.name], difficult=item.difficult)
                for item in objects.get(stem, [])
            ]
            records.append(Record.of(images.get(stem) or self.images / f"{stem}.jpg", stem, boxes))
        if not any(len(record.labels) for record in records):
            source = self.splits.get(split, self.images)
            raise ValueError(f"No image of {source} has a label. Looked for XML files in {self.annotations}.")
        return Dataset(tuple(names), records)


def _visible(folder: Path, suffix: str) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == suffix)


def _stem(line: str, images: dict[str, Path]) -> str:
    """Some tools list "JPEGImages/a.jpg" where VOC lists "a"."""
    stem = Path(line).stem
    return stem if line not in images and stem in images else line


def _read_objects(path: Path) -> list[_Object]:
    check_size(path, MAX_MEGABYTES)
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two: its declared encoding
        raise ValueError(f"{path}: this is not valid XML in UTF-8: {error}.") from None
    objects = []
    # Only direct children are read, since a <part> has a <name> and a <bndbox> of its own.
    for number, element in enumerate(root.iterfind("{*}object"), 1):
        try:
            objects.append(_read_object(element))
        except ValueError as error:
            raise ValueError(f"{path}, <object> number {number}: {error}.") from None
    return objects


def _read_object(element: ElementTree.Element) -> _Object:
    name, box = class_name(element.findtext("{*}name", "")), element.find("{*}bndbox")
    if not name or box is None:
        raise ValueError("it needs a <name> and a <bndbox>")
    x1, y1, x2, y2 = (
        coordinate(box.findtext("{*}" + tag, "").strip(), f"<{tag}>")
        for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
    difficult = element.findtext("{*}difficult", "").strip().lower() in ("1", "1.0", "true")
    # VOC counts pixels from 1 and includes both ends: xmin = xmax = 1 covers 0 to 1.
    return _Object(name, (max(x1 - 1, 0.0), max(y1 - 1, 0.0), max(x2, 0.0), max(y2, 0.0)), difficult)
