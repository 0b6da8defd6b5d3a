"""The demo's workflow with other loaders, and the files that the test server offers."""

import json
import shutil

import pytest

from comfy_nibble.demo import WEIGHTS, WORKFLOW, draw


def demo(**nodes):
    return json.loads(WORKFLOW.read_bytes()) | nodes


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


@pytest.fixture(scope="session")
def models(base):
    """The server's models folder, with the demo model in diffusion_models/demo, as F16 and as Q4_0."""
    shutil.copy(WEIGHTS, draw.quantize(base / "models" / "diffusion_models" / "demo").parent)
    return base / "models"


def touch(models, folder, *names):
    """For validation, which looks at names only."""
    (models / folder).mkdir(exist_ok=True)
    for name in names:
        (models / folder / name).touch()
