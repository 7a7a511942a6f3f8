"""A `data.yaml`: the class names, and where each split's images are. The labels are YOLO text."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from yolojax.data.dataset import Dataset, Record
from yolojax.data.formats.files import MAX_CLASSES, class_name, read_list, read_text
from yolojax.data.formats.label_text import read_labels
from yolojax.data.images import find_images

MAX_YAML_MEGABYTES = 2
_SPLIT_KEYS = {"train": "train", "valid": "val", "validation": "val", "val": "val", "test": "test"}
_NULLS = ("", "~", "null", "Null", "NULL")


class DataYaml:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.keys = _read_mapping(path)
        self.splits = {split: self.keys[key] for key, split in _SPLIT_KEYS.items() if key in self.keys}
        if not self.splits:
            raise ValueError(f"{path} has none of the keys train, val and test, which say where images are.")
        if "kpt_shape" in self.keys:
            raise ValueError(f"{path} has `kpt_shape`: its labels hold keypoints, which are not supported.")

    def read(self, split: str) -> Dataset:
        names = self._names()
        entries = self.splits[split] if isinstance(self.splits[split], list) else [self.splits[split]]
        images = list(dict.fromkeys(image for entry in entries for image in self._images(entry, split)))
        label_folders = cache(_label_folders)
        records = [_record(image, label_folders(image.parent), len(names)) for image in images]
        if not any(len(record.labels) for record in records):
            places = " and ".join(map(str, label_folders(images[0].parent)))
            raise ValueError(
                f"{self.path}: none of the {len(images)} images of {split!r} has a label. "
                f"Looked for files like {images[0].stem}.txt in {places}."
            )
        return Dataset(names, records)

    def _names(self) -> tuple[str, ...]:
        names, count = self.keys.get("names"), self.keys.get("nc")
        if count is not None and not (_is_count(count) and 0 < int(count) <= MAX_CLASSES):
            raise ValueError(
                f"{self.path}: `nc` must be a whole number, from 1 to the limit of {MAX_CLASSES:,}."
            )
        if names is None and count is not None:
            return tuple(map(str, range(int(count))))
        if isinstance(names, dict):
            numbered = {int(key): name for key, name in names.items() if _is_count(key)}
            if missing := set(range(len(names))) - set(numbered):
                raise ValueError(f"{self.path}: `names` must count up from 0, but has no {min(missing)}.")
            names = [numbered[number] for number in range(len(names))]
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError(
                f"{self.path}: `names` must be a list of class names, or a map from numbers to them."
            )
        if len(names) > MAX_CLASSES:
            raise ValueError(f"{self.path} has {len(names):,} names, over the limit of {MAX_CLASSES:,}.")
        if count is not None and int(count) != len(names):
            raise ValueError(f"{self.path}: `nc` is {count}, but `names` has {len(names)} classes.")
        return tuple(class_name(name) or str(number) for number, name in enumerate(names))

    def _images(self, entry: object, split: str) -> list[Path]:
        """The images that one entry of a split stands for: a folder, a `.txt` of paths or a single image."""
        root = self.keys.get("path", ".")
        if not isinstance(entry, str) or not isinstance(root, str):
            raise ValueError(
                f"{self.path}: `path` must be one path, and `{split}` a path or a list of paths."
            )
        here = self.path.absolute().parent
        # `path` often names where the dataset lay on its author's machine.
        bases = [here / _portable(root), here]
        # Roboflow writes "../train/images" for a folder that lies beside the file.
        places = [base / _portable(text) for text in (entry, entry.removeprefix("../")) for base in bases]
        source = _first_existing(places)
        if not source.exists():
            looked = " and ".join(map(str, dict.fromkeys(places)))
            raise FileNotFoundError(
                f"{self.path}: `{split}` names {entry}, which is missing. Looked for {looked}."
            )

        if source.is_dir():
            images = find_images(source)
        elif source.suffix.lower() == ".txt":
            bases = [source.parent, *bases]
            images = [
                _first_existing([base / _portable(line) for base in bases]) for line in read_list(source)
            ]
        else:
            images = [source]
        if not images:
            raise ValueError(f"{self.path}: `{split}` names {source}, which holds no images.")
        return images


def _read_mapping(path: Path) -> dict[str, Any]:
    """The file's keys that have a value. Scalars stay text, so a class may be called "no" or "007"."""
    text = read_text(path, MAX_YAML_MEGABYTES)
    try:
        keys = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, OverflowError, ValueError) as error:  # the last two: bad escapes
        raise ValueError(f"{path}: this is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(keys, dict):
        raise ValueError(f"{path} must hold keys such as `train`, `val` and `names`.")
    return {key: value for key, value in keys.items() if value and value not in _NULLS}


def _is_count(value: object) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 20


def _portable(text: str) -> Path:
    """A path that may have been written on Windows, or from the home folder."""
    text = text.replace("\\", "/")
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def _first_existing(places: list[Path]) -> Path:
    return next((place for place in places if place.exists()), places[0])


def _label_folders(folder: Path) -> list[Path]:
    """Where the labels of a folder's images may be: under `labels` in place of `images`, or beside them."""
    parts = folder.parts
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() in ("images", "jpegimages"):
            return [Path(*parts[:depth], "labels", *parts[depth + 1 :]), folder]
    return [folder]


def _record(image: Path, label_folders: list[Path], classes: int) -> Record:
    label_files = (folder / f"{image.stem}.txt" for folder in label_folders)
    label_file = next(filter(Path.exists, label_files), None)
    boxes = read_labels(label_file, classes) if label_file else []
    return Record.of(image, image.stem, boxes, in_fractions=True)
