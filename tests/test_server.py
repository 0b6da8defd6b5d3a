"""Workflows posted to a running ComfyUI."""

import json

import pytest

from comfy_nibble.commands import comfyui
from comfy_nibble.demo import WORKFLOW, draw, model
from comfy_nibble.tests.command_line import recognise
from comfy_nibble.tests.server import wait_for


def run(call, name, subject="rocket"):
    workflow = json.loads(WORKFLOW.read_bytes())
    workflow["model"]["inputs"]["model_name"] = name
    workflow["subject"]["inputs"]["guidance"] = model.SUBJECTS.index(subject) + 1
    job = call("/prompt", {"prompt": workflow})["prompt_id"]
    return wait_for(lambda: call(f"/history/{job}"))[job]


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


def test_the_example_for_a_published_flux_is_accepted(call, base):
    workflow = json.loads((comfyui.PACK / "example_workflows" / "api" / "flux-dev.json").read_bytes())
    for node, folder in (("model", "diffusion_models"), ("clip", "text_encoders"), ("vae", "vae")):
        (base / "models" / folder).mkdir(parents=True, exist_ok=True)
        for key, name in workflow[node]["inputs"].items():
            if "_name" in key:
                (base / "models" / folder / name).touch()  # validation looks at names only

    assert call("/prompt", {"prompt": workflow})["node_errors"] == {}
