"""Where a model came from, and whether its file is still the same."""

import json
import os
import shutil

import comfy.sd
import pytest
import safetensors.torch
import torch

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import identity, origin
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.identity import Identity
from comfy_nibble.loaders.model import load_model
from comfy_nibble.loaders.origin import Loader
from comfy_nibble.tests.support import host_models, tiny_models
from comfy_nibble.tests.support.host_models import assert_same, sample

as_in_a_node = host_models.as_in_a_node
flux = host_models.flux


def test_a_clone_knows_its_file_and_options_and_refuses_a_replaced_file(flux, tmp_path):
    path = shutil.copy(flux.path, tmp_path / "a.gguf")
    model = load_model(path, "exact", {"dtype": torch.float32}).clone()
    found = origin.of(model)
    assert (found.loader, found.path, found.add_on, found.compute) == (Loader.MODEL, path, None, "exact")
    assert found.options == {"dtype": torch.float32}
    assert_same(sample(found.reload()), sample(model))

    os.replace(shutil.copy(flux.path, tmp_path / "b.gguf"), path)
    with pytest.raises(ModelFileError, match="^a.gguf was replaced or removed"):
        model.clone(force_deepcopy=True)


@pytest.mark.parametrize("loader", [Loader.COMFYUI_MODEL, Loader.COMFYUI_CHECKPOINT])
def test_comfyuis_own_loaders_are_understood_and_a_rebuilt_model_outlives_its_file(flux, tmp_path, loader):
    path = tmp_path / "a.safetensors"
    safetensors.torch.save_file({f"model.diffusion_model.{key}": value for key, value in flux.values.items()}, path)
    options = {"dtype": torch.float32}
    if loader is Loader.COMFYUI_MODEL:
        model = comfy.sd.load_diffusion_model(str(path), options)
    else:
        model = comfy.sd.load_checkpoint_guess_config(str(path), False, False, model_options=options)[0]
    found = origin.of(model)
    assert (found.loader, found.path, found.options) == (loader, path, options)
    assert_same(sample(found.reload()), sample(model))

    twice_rebuilt = origin.of(rebuilding.rebuilt(rebuilding.rebuilt(model, {}), {}))
    path.rename(tmp_path / "moved.safetensors")
    assert (twice_rebuilt.loader, twice_rebuilt.first.loader, twice_rebuilt.path) == (Loader.REBUILT, loader, path)
    assert_same(sample(twice_rebuilt.reload()), sample(model))


def test_a_model_from_a_state_dict_has_no_origin(flux):
    assert origin.of(tiny_models.load_dense(flux.values)) is None


def test_a_new_link_keeps_a_files_identity_and_a_new_config_does_not(tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"weights")
    known = Identity.of(path)
    os.link(path, tmp_path / "link")
    assert known.is_current()
    (tmp_path / "a.config.json").write_text("{}")
    assert not known.is_current()


def test_stamps_are_written_as_the_caches_records_hold_them(tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"weights")
    status = path.stat()
    assert identity.size_and_date(path) == [7, status.st_mtime_ns]
    recorded = json.loads(json.dumps(identity.sampled_stamp(path)))
    assert recorded == identity.sampled_stamp(path)
    assert recorded[:4] == [status.st_dev, status.st_ino, 7, status.st_mtime_ns]
