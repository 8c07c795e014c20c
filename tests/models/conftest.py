import json
import shutil

import pytest


@pytest.fixture(autouse=True)
def _blank_curves(blank_curves):
    pass


@pytest.fixture(scope="session")
def small_image_encoder(tiny_encoder, tmp_path_factory):
    """`tiny_encoder` for images of 64 pixels instead of 224, for tests that encode many clips."""
    directory = shutil.copytree(tiny_encoder, tmp_path_factory.mktemp("small") / "encoder")
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_size": 64}))
    return directory
