import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yolojax.data.formats.label_text import read_labels

CLEAN = "1 0.5 0.5 0.5 0.25\n0 0.25 0.75 0.5 0.5\n"
CLEAN_BOXES = [(1, (0.25, 0.375, 0.75, 0.625)), (0, (0, 0.5, 0.5, 1))]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "cat.txt"

    def write_and_read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(box.label, box.corners) for box in read_labels(path, classes=3)]

    return write_and_read


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(" ", "\t"),
    "commas": CLEAN.replace(" ", ","),
    "commas and spaces": CLEAN.replace(" ", ", "),
    "blank lines": "\n" + CLEAN.replace("\n", "  \n \n"),
    "comment": "# class x y w h\n" + CLEAN,
    "float class": CLEAN.replace("1 ", "1.0 "),
    "exponents": CLEAN.replace("0.5", "5.0e-01").replace("1 5", "1E+00 5", 1),
    "repeated row": CLEAN + "1 0.50 0.5 0.5 0.25",
    "decimal commas": CLEAN.replace(".", ","),
    "decimal commas and semicolons": CLEAN.replace(".", ",").replace(" ", ";"),
    "polygons": "1 0.25 0.375 0.75 0.4 0.5 0.625\n0 0 0.5 0.5 0.5 0.5 1 0 1\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_boxes_of_a_clean_file(read, spelling):
    assert read(SPELLINGS[spelling]) == CLEAN_BOXES


def test_a_coordinate_just_past_the_edge_is_clipped(read):
    assert read("0 0.5 0.5 1.0004 1.0004") == [(0, (0, 0, 1, 1))]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"0 320 240 50 80", "320 is not from 0 to 1.*pixels"),
        (b"3 0.5 0.5 0.1 0.1", "class is 3.*0 to 2"),
        (b"-1 0.5 0.5 0.1 0.1", "class is -1"),
        (b"0.5 0.5 0.1 0.1 1", r"class is 0\.5"),
        (b"cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        (b"0 0.5 0.5 0.1", "found 4"),
        (b"0 0.5 0.5 0.1 0.1 0.97", "found 6"),
        (b"0 nan 0.5 0.1 0.1", "nan is not"),
        (b"0 0.5 0.5 -0.05 0.1", "negative size"),
        (b"0,0,5,0,5,0,2,0,2", "5 is not from 0 to 1"),
        (b"\xff\xfe0", "not UTF-8"),
    ],
)
def test_a_bad_row_is_refused_with_file_line_and_cause(read, row, cause):
    with pytest.raises(ValueError, match=rf"cat\.txt, line 3: .*{cause}"):
        read(CLEAN.encode() + row)


def test_an_absurdly_large_file_is_refused_with_the_limit(read):
    with pytest.raises(ValueError, match="limit of 16 MiB"):
        read(b"\n" * 17 * 2**20)


FIELDS = st.one_of(st.floats(0, 1).map(str), st.floats().map(str), st.text("012.,;e-#", max_size=5))
ROWS = st.builds(
    lambda label, fields: " ".join([label, *fields]),
    st.sampled_from("0123"),
    st.lists(FIELDS, min_size=4, max_size=6),
)


@settings(max_examples=250)
@given(st.one_of(st.binary(), st.text(), st.lists(ROWS, max_size=2).map("\n".join)))
def test_any_content_gives_sound_boxes_or_our_own_error(read, content):
    try:
        boxes = read(content)
    except ValueError as error:
        if "cat.txt, line " in str(error):
            return
        raise
    for label, (x1, y1, x2, y2) in boxes:
        assert label in range(3)
        assert 0 <= x1 <= x2 <= 1
        assert 0 <= y1 <= y2 <= 1
