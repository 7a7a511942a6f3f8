import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from yolojax.data import UnreadableImageError, find_images, read_image
from yolojax.data.images import read_image_size

ORANGE = (250, 120, 10)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_an_exif_rotation_is_applied(tmp_path, suffix, orientation, turns):
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:8, :8] = 255
    exif, path = Image.Exif(), tmp_path / f"photo{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored).save(path, exif=exif)

    upright = np.rot90(stored, turns)
    np.testing.assert_array_equal(read_image(path) > 127, upright > 127)
    assert read_image_size(path) == upright.shape[:2]


@pytest.mark.parametrize(
    ("name", "mode", "colour", "shown"),
    [
        ("grey.png", "L", 90, (90, 90, 90)),
        ("bits.png", "1", 1, (255, 255, 255)),
        ("opaque.png", "RGBA", (*ORANGE, 255), ORANGE),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("half.png", "LA", (0, 128), (127, 127, 127)),
        ("palette.png", "P", ORANGE, ORANGE),
        ("deep.png", "I;16", 90 * 257, (90, 90, 90)),
        ("deep.tif", "I;16", 90 * 257, (90, 90, 90)),
        ("float.tif", "F", 0.2, (51, 51, 51)),
        ("print.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("我的 照片.JPG", "RGB", ORANGE, ORANGE),
    ],
)
def test_every_kind_of_image_comes_as_the_rgb_that_a_viewer_shows(tmp_path, name, mode, colour, shown):
    Image.new(mode, (6, 4), colour).save(tmp_path / name)
    image = read_image(str(tmp_path / name))
    assert (image.shape, image.dtype) == ((4, 6, 3), np.uint8)
    np.testing.assert_allclose(image[2, 2], shown, atol=2)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize(("share", "cause"), [(0, "empty"), (0.5, "cut short")])
def test_a_truncated_or_empty_image_is_named(tmp_path, suffix, share, cause):
    path = tmp_path / f"broken{suffix}"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UnreadableImageError, match=f"broken{suffix}: .*{cause}"):
        read_image(path)


def test_a_web_page_or_a_missing_file_is_named(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    with pytest.raises(UnreadableImageError, match=r"page\.jpg: not an image"):
        read_image(tmp_path / "page.jpg")
    with pytest.raises(UnreadableImageError, match=r"gone\.jpg: No such file"):
        read_image(tmp_path / "gone.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 2_000_000])
def test_a_header_that_claims_an_absurd_size_is_refused_with_the_limit(tmp_path, side):
    path = tmp_path / "huge.bmp"
    Image.new("RGB", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<ii", content, 18, side, side)
    path.write_bytes(content)
    with pytest.raises(UnreadableImageError, match="limit of 150,000,000 pixels"):
        read_image(path)


def test_finding_images_looks_below_the_folder_and_skips_hidden_files_and_loops(tmp_path):
    for name in ("b.JPG", "a.png", "._a.png", "notes.txt", "day 2/c.jpeg", ".checkpoints/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "day 2/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in ("a.png", "b.JPG", "day 2/c.jpeg")]
