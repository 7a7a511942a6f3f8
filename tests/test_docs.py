"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest

from yolojax import native

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", PAGES[page].read_text())


def run_examples(page):
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page, "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if page != "README.md" and examples(page)])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    native.build("host")
    assert "yj" in (names := run_examples(page)) or "dataset" in names


def test_the_readmes_training_step_lowers_the_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    losses = run_examples("README.md")["losses"]
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page].read_text())
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []
