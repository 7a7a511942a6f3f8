import pytest

import yolojax as yj
from tests.deploy.models import DECODING, RAW, own_detector


@pytest.fixture(scope="session")
def detector():
    return own_detector()


@pytest.fixture(scope="session")
def bundles(detector, tmp_path_factory):
    """Tests that change one take a copy. The quiet ones' activations die out, and they find nothing."""
    folder, quiet = tmp_path_factory.mktemp("bundles"), own_detector(gain=1e-9)
    return {
        "decoding": yj.export(detector, folder / "it's $(a) 包", soc=DECODING),
        "raw": yj.export(detector, folder / "raw", soc=RAW),
        "quiet": yj.export(quiet, folder / "quiet", soc=DECODING),
        "quiet raw": yj.export(quiet, folder / "quiet raw", soc=RAW),
    }
