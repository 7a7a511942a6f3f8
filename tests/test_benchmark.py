"""The benchmark's peers compute what we do, and it times nothing that disagrees."""

import dataclasses

import pytest

import yolojax as yj
from experiments.benchmark import inputs, pixelwise, timing
from experiments.benchmark.postprocessing import postprocess_row


@pytest.fixture(autouse=True)
def one_quick_round(monkeypatch):
    for name, value in {"ROUNDS": 1, "ROUND_SECONDS": 0, "PAUSE_SECONDS": 0}.items():
        monkeypatch.setattr(timing, name, value)


@pytest.mark.parametrize(("crowd", "has_whole_batch"), [("empty", True), ("usual", True), ("crowded", False)])
def test_every_peer_finds_our_boxes(crowd, has_whole_batch):
    row = postprocess_row(crowd, inputs.generated(3, 320, 4, crowd))
    cells = dict(zip(timing.HEADINGS, timing.measure(row), strict=True))
    assert cells["Fastest peer"] in row.peers
    assert ("NumPy and OpenCV, whole batch" in row.peers) == has_whole_batch  # it has no cap


def test_a_row_whose_results_differ_is_not_timed():
    def stricter(logits, img_info, spec):
        return yj.postprocess(logits, img_info, spec.at_threshold(0.75))

    with pytest.raises(AssertionError, match="boxes differ from a peer's"):
        timing.measure(postprocess_row("", inputs.generated(3, 320, 4, "usual"), run=stricter))


def test_a_goal_is_marked_only_when_it_is_missed():
    row = pixelwise.aipp_row("", 2, 32, 48)
    goals = [timing.measure(dataclasses.replace(row, goal=goal))[5] for goal in (1e-9, 1e9)]
    assert goals == ["1e-09×", "1e+09×, **missed**"]
