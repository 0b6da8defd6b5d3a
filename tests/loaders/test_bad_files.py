"""Each bad file is refused with its name, the cause and a next step. Each odd one draws what the good one draws."""

import itertools
import os
import re

import comfy.model_management
import pytest
import torch
from comfy.sd1_clip import SDClipModel

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.files import damage
from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests.support import bad_files, tiny_models
from comfy_nibble.tests.support.host_models import as_in_a_node  # noqa: F401
from comfy_nibble.tests.support.server import wait_for
from comfy_nibble.tests.support.small_pipeline import hollow

NEXT_STEP = r"\. .*\b(download|use|update|rename|put|run|give|unpack|let|wait|choose)\b[^.]+"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return bad_files.good_file(tmp_path_factory.mktemp("good") / "good.gguf")


@pytest.fixture(scope="module")
def expected(good, tmp_path_factory):
    with torch.inference_mode():
        return step(load_model(good.write(tmp_path_factory.mktemp("good") / "good.gguf")))


def step(model, scale=1.0):
    [[text, extras]] = tiny_models.conditioning("flux", **bad_files.SIZES)
    return tiny_models.sample(model, [[text * scale, extras]], tiny_models.latent("flux"), steps=1)


@pytest.fixture
def computes_in_float16(monkeypatch):
    """On a CPU, ComfyUI would compute a float16 model in float32."""
    monkeypatch.setattr(comfy.model_management, "should_use_fp16", lambda *_, **__: True)


def assert_explains(message, path, kind):
    assert message.startswith(f"{path.name} ")
    assert re.search(bad_files.BAD[kind][1], message.removeprefix(path.name)), message
    assert re.search(NEXT_STEP, message, re.IGNORECASE), message


@pytest.mark.parametrize("kind", [kind for kind in bad_files.BAD if kind not in bad_files.SEEN_IN_A_STEP])
def test_a_bad_file_is_refused_at_load(good, tmp_path, kind):
    path = bad_files.write(kind, good, tmp_path)
    with pytest.raises(ModelFileError) as refusal:
        load_model(path)
    assert_explains(str(refusal.value), path, kind)


@pytest.mark.parametrize("kind", bad_files.SEEN_IN_A_STEP)
@pytest.mark.parametrize(
    ("compute", "dtype"), list(itertools.product(["exact", "fast"], [torch.float32, torch.float16])), ids=str
)
@pytest.mark.usefixtures("computes_in_float16")
def test_a_damaged_scale_stops_the_first_step_every_time(good, tmp_path, kind, compute, dtype):
    path = bad_files.write(kind, good, tmp_path)
    model = load_model(path, compute, {"dtype": dtype})
    assert model.model.get_dtype_inference() == dtype
    for attempt in (model, model.clone()):
        with pytest.raises(ModelFileError) as refusal:
            step(attempt)
        assert_explains(str(refusal.value), path, kind)


@pytest.mark.usefixtures("computes_in_float16")
def test_a_float16_step_reads_again_only_the_weights_that_it_did_not_vouch_for(good, tmp_path, monkeypatch):
    searched = []
    monkeypatch.setattr(damage, "non_finite", lambda file: searched.extend(file.tensors))
    model = load_model(good.write(tmp_path / "a.gguf"), "exact", {"dtype": torch.float16})
    network = model.model.diffusion_model
    network.params.guidance_embed = False  # so its layers do not run
    step(model)
    step(model)
    assert sorted(searched) == ["guidance_in.in_layer.weight", "guidance_in.out_layer.weight"]
    assert not any(layer._forward_hooks for layer in network.modules())


def test_a_sound_file_is_not_blamed_for_a_bad_prompt(good, tmp_path):
    assert step(load_model(good.write(tmp_path / "a.gguf")), scale=torch.nan).isnan().all()


@pytest.mark.parametrize("kind", bad_files.ODD)
def test_an_odd_file_draws_the_same(good, expected, tmp_path, kind):
    assert step(load_model(bad_files.write(kind, good, tmp_path))).equal(expected)


@pytest.mark.skipif(os.name != "posix", reason="Windows does not let a mapped file change")
@pytest.mark.parametrize("change", ["overwritten", "truncated", "replaced"])
def test_a_file_that_changes_after_loading_never_draws_something_else(good, expected, tmp_path, change):
    path = good.write(tmp_path / "a.gguf")
    os.utime(path, (1, 1))
    model = load_model(path)
    step(model)
    if change == "replaced":
        bad_files.write("zero_tail", good, tmp_path).replace(path)
        assert step(model).equal(expected)
    else:
        path.write_bytes(bytes(path.stat().st_size if change == "overwritten" else 0))
        with pytest.raises(ModelFileError, match="^a.gguf changed on disk"):
            step(model)


# ---- In the server


@pytest.fixture(scope="module")
def folder(base):
    (folder := base / "models" / "diffusion_models").mkdir(parents=True, exist_ok=True)
    return folder


def queue(call, name, seed=0):
    """Samples the model, and returns the error that the user sees, or None."""
    sampler = {"model": ["1", 0], "positive": ["2", 0], "negative": ["2", 0], "latent_image": ["3", 0], "seed": seed}
    sampler |= {"steps": 1, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    nodes = {
        "NibbleLoadModel": {"model_name": name},
        "LotusConditioning": {},
        "EmptySD3LatentImage": {"width": 64, "height": 64, "batch_size": 1},
        "KSampler": sampler,
        "SaveLatent": {"samples": ["4", 0], "filename_prefix": "latent"},
    }
    return error_of(call, nodes)


def error_of(call, nodes):
    workflow = {str(n): {"class_type": node, "inputs": inputs} for n, (node, inputs) in enumerate(nodes.items(), 1)}
    job = call("/prompt", {"prompt": workflow})["prompt_id"]
    event, details = wait_for(lambda: call(f"/history/{job}"))[job]["status"]["messages"][-1]
    return None if event == "execution_success" else details["exception_message"]


@pytest.mark.slow
def test_the_server_refuses_each_bad_file_and_goes_on(call, folder, good):
    for kind in bad_files.BAD:
        path = bad_files.write(kind, good, folder)
        assert_explains(queue(call, path.name), path, kind)
        path.unlink()
    assert queue(call, good.write(folder / "good.gguf").name) is None


@pytest.mark.slow
def test_the_server_refuses_bad_text_encoders_and_goes_on(call, base, good):
    def encode(path):
        nodes = {
            "NibbleLoadTextEncoder": {"name1": path.name, "type": "stable_diffusion"},
            "CLIPTextEncode": {"clip": ["1", 0], "text": "a red cube"},
            "PreviewAny": {"source": ["2", 0]},
        }
        try:
            return error_of(call, nodes)
        finally:
            path.unlink()

    (folder := base / "models" / "text_encoders").mkdir(parents=True, exist_ok=True)
    for kind in ("html_page", "lfs_pointer", "cut_in_half", "missing_part", "huge_vocabulary"):
        assert_explains(encode(path := bad_files.write(kind, good, folder)), path, kind)
    assert "is a diffusion model, not a text encoder" in encode(good.write(folder / "flux.gguf"))
    with torch.device("meta"):
        shapes = {f"text_model.{k}": t.shape for k, t in SDClipModel().transformer.text_model.state_dict().items()}
    hollow(folder / "cut.safetensors", {name: shape for name, shape in shapes.items() if ".3.mlp." not in name})
    assert re.search("cut.safetensors is missing .*layers.3.mlp.fc1", encode(folder / "cut.safetensors"))
    hollow(folder / "whole.safetensors", shapes)
    assert encode(folder / "whole.safetensors") is None


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links, and a mapped file that can change")
def test_the_server_loads_from_odd_paths_and_follows_a_download(call, folder, good, tmp_path):
    (subfolder := folder / "my módels").mkdir()
    (subfolder / "模型 é #1 (100%) [a].GGUF").symlink_to(target := good.write(tmp_path / "blob"))
    subfolder.chmod(0o555)
    name = "my módels/模型 é #1 (100%) [a].GGUF"
    try:
        assert queue(call, name) is None
        target.write_bytes(b"")  # how cp and most downloaders begin
        assert "is empty" in queue(call, name, seed=1)
        good.write(target)
        assert queue(call, name, seed=2) is None
        assert [path.name for path in subfolder.iterdir()] == [name.partition("/")[2]]
    finally:
        subfolder.chmod(0o755)
