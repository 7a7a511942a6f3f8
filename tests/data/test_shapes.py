import numpy as np
import pytest

from yolojax.data import load_dataset, write_shapes

SHARE_OF_BOX = {"circle": np.pi / 4, "square": 1, "triangle": 0.5}


def test_each_label_frames_the_shape_that_it_names(tmp_path):
    dataset = load_dataset(write_shapes(tmp_path, train=20, val=2, size=256), "train")
    assert (len(dataset), dataset.names) == (20, tuple(SHARE_OF_BOX))
    assert {len(example.labels) for example in dataset} == {1, 2, 3, 4}
    for example in dataset:
        assert min(example.image.shape[:2]) < max(example.image.shape[:2]) == 256
        for (x1, y1, x2, y2), label in zip(example.boxes.round().astype(int), example.labels, strict=True):
            bright = example.image[y1:y2, x1:x2].max(axis=-1) > 150
            assert bright.mean() == pytest.approx(SHARE_OF_BOX[dataset.names[label]], abs=0.07)


def test_the_seed_decides_the_images_and_the_splits_differ(tmp_path):
    def first_image(folder, seed, split):
        return load_dataset(write_shapes(tmp_path / folder, train=1, val=1, size=64, seed=seed), split)[
            0
        ].image

    assert np.array_equal(first_image("a", 0, "val"), first_image("b", 0, "val"))
    assert not np.array_equal(first_image("a", 0, "val"), first_image("c", 1, "val"))
    assert not np.array_equal(first_image("a", 0, "val"), first_image("a", 0, "train"))
