"""Workflows posted to a running ComfyUI."""

import json

import pytest

from comfy_nibble.demo import WORKFLOW, draw, model
from comfy_nibble.tests.support.command_line import recognise
from comfy_nibble.tests.support.server import finished

pytestmark = pytest.mark.slow


def run(call, name, subject="rocket"):
    workflow = json.loads(WORKFLOW.read_bytes())
    workflow["model"]["inputs"]["model_name"] = name
    workflow["subject"]["inputs"]["guidance"] = model.SUBJECTS.index(subject) + 1
    return finished(call, workflow)


@pytest.mark.parametrize(
    ("folder", "subject"), [("models/diffusion_models", "house"), ("models/unet", "fish"), ("elsewhere/flux", "cat")]
)
def test_a_file_in_any_model_folder_draws(call, base, folder, subject):
    draw.quantize(base / folder).rename(base / folder / f"{subject}.gguf")

    history = run(call, f"{subject}.gguf", subject)

    assert history["status"]["completed"], history["status"]
    [image] = history["outputs"]["save"]["images"]
    assert recognise(base / "output" / image["filename"]) == subject


def test_a_truncated_file_fails_in_the_loader_by_name(call, base):
    whole = draw.quantize(base / "models" / "unet")
    whole.with_name("cut.gguf").write_bytes(whole.read_bytes()[:1_000_000])

    event, failure = run(call, "cut.gguf")["status"]["messages"][-1]

    assert (event, failure["node_type"]) == ("execution_error", "NibbleLoadModel")
    assert failure["exception_message"].startswith("cut.gguf ")
