"""One reader for each way of storing labels, and the choice between them."""

import os
from pathlib import Path

from yolojax.data.dataset import Dataset
from yolojax.data.formats.coco import CocoJson
from yolojax.data.formats.data_yaml import DataYaml
from yolojax.data.formats.voc import VocFolder

ONLY_SPLIT = "all"  # what a dataset that is not divided calls itself


def load_dataset(path: str | os.PathLike[str], split: str = "val") -> Dataset:
    """Read one split of a `data.yaml` (or the folder that holds it), a Pascal VOC folder or a COCO JSON file.

    A dataset that is not divided into splits answers to any name.
    """
    reader = _reader(Path(path))
    if reader.splits and split not in reader.splits:
        raise ValueError(f"{path} has no split {split!r}. It has: {', '.join(reader.splits)}.")
    return reader.read(split)


def dataset_splits(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """The names that `load_dataset` takes as `split`."""
    return tuple(_reader(Path(path)).splits) or (ONLY_SPLIT,)


def _reader(path: Path) -> DataYaml | VocFolder | CocoJson:
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file or folder.")
    if path.is_dir():
        for description in (path / "data.yaml", path / "data.yml"):
            if description.is_file():
                return DataYaml(description)
        if (path / "Annotations").is_dir():
            return VocFolder(path)
    elif path.suffix.lower() in (".yaml", ".yml"):
        return DataYaml(path)
    elif path.suffix.lower() == ".json":
        return CocoJson(path)
    raise ValueError(
        f"{path} is not a dataset. Give a data.yaml or the folder that holds it, "
        "a Pascal VOC folder (with Annotations and JPEGImages in it), or a COCO JSON file."
    )
