"""A file that is written to while we read it. The writers are threads, which a lease holds as it does `cp`."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
import torch

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.building import loading
from comfy_nibble.loaders.checkpoint import load_checkpoint
from comfy_nibble.loaders.controlnet import load_controlnet
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.mapped import leases, watching
from comfy_nibble.quantize import encoding
from comfy_nibble.tests.loaders import test_components as components
from comfy_nibble.tests.support import fake_gpu, host_models
from comfy_nibble.tests.support.host_models import MLP, QKV, assert_differ, noise, sample
from comfy_nibble.tests.support.quantizing import quantize

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux
small_clip = components.small_clip
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
CHANGED = r"^copy\.gguf changed on disk"


@pytest.fixture
def path(flux, tmp_path):
    return shutil.copy2(flux.path, tmp_path / "copy.gguf")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    host_models.write_gguf(path := tmp_path_factory.mktemp("other") / "other.gguf", seed=1)
    return path


def truncate(path, other):
    path.write_bytes(b"")


def rewrite(path, other):
    with path.open("r+b") as file:
        file.write(other.read_bytes())


def rewrite_and_backdate(path, other):
    before = path.stat()
    rewrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def meanwhile(action, *args):
    """Starts the action, and gives it ample time to happen unless it is held back."""
    thread = threading.Thread(target=action, args=args)
    thread.start()
    thread.join(0.15)
    return thread


def within_a_layer(model, action, *args, name=MLP):
    """Once, after the layer has checked its file and before it reads its weight."""
    layer, threads = model.get_model_object(name), []
    runs_natively = layer.runs_natively

    def interrupted(weight):
        if not threads:
            threads.append(meanwhile(action, *args))
        return runs_natively(weight)

    layer.runs_natively = interrupted
    return threads


@pytest.mark.parametrize(
    ("mode", "write"),
    [("cpu", truncate), ("cpu", rewrite), ("cpu", rewrite_and_backdate), ("lowvram", truncate), ("streamed", rewrite)],
)
def test_a_write_during_a_step_ends_the_run_and_the_new_file_works(flux, path, other, mode, write):
    with fake_gpu.MODES[mode](flux.size):
        model = load_model(path)
        threads = within_a_layer(model, write, path, other)
        with pytest.raises(ModelFileError, match=CHANGED):
            sample(model)
        threads[0].join()
        shutil.copyfile(other, path)
        assert sample(load_model(path)).equal(sample(load_model(other)))


@pytest.mark.parametrize("write", [rewrite, rewrite_and_backdate])
def test_without_a_lease_the_last_step_is_checked_afterwards(path, other, write, monkeypatch):
    monkeypatch.setattr(leases, "take", lambda _: None)
    model = load_model(path)
    within_a_layer(model, write, path, other)
    with pytest.raises(ModelFileError, match=CHANGED):
        sample(model)


def test_a_model_that_is_merged_in_is_guarded_too(flux, path, other):
    merged = load_model(flux.path)
    merged.add_patches(load_model(path).get_key_patches("diffusion_model."), 0.5, 0.5)
    merged.get_model_object(QKV).register_forward_hook(lambda *_: meanwhile(truncate, path, other) and None)
    with pytest.raises(ModelFileError, match=CHANGED):
        sample(merged)


HARMLESS = {
    "opened for writing": lambda path: path.open("r+b").close(),
    "touched": lambda path: subprocess.run(["touch", path], check=True),
    "made read-only": lambda path: path.chmod(0o400),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("action", HARMLESS)
def test_what_changes_no_byte_loses_nothing(flux, path, action):
    model = load_model(path)
    threads = within_a_layer(model, HARMLESS[action], path)
    assert sample(model, steps=2).equal(sample(load_model(flux.path), steps=2))
    assert not threads[0].is_alive()


def test_an_idle_model_holds_no_writer_back_even_after_an_interruption(path, other):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = load_model(path)
    assert_differ(sample(model), sample(load_model(other)))
    model.get_model_object(MLP).register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sample(model)
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # which a lease would refuse


def test_a_writer_is_let_in_though_the_file_is_open_twice(path, other):
    first, second = (open_model_file(path).parts[0] for _ in range(2))
    with pytest.raises(ModelFileError, match=CHANGED), watching.in_use():
        first.keep()
        second.keep()
        writer, start = meanwhile(truncate, path, other), time.monotonic()
        assert writer.is_alive()
        first.keep()
    assert time.monotonic() - start < 1.5


def test_a_layer_is_guarded_outside_its_model(path, other):
    model = load_model(path)
    threads = within_a_layer(model, truncate, path, other)
    with contextlib.suppress(ModelFileError):  # the writer is let in as the call ends, and may beat its last check
        model.get_model_object(MLP)(torch.ones(2, 128))
    threads[0].join()
    with pytest.raises(ModelFileError, match=CHANGED):
        model.get_model_object(MLP)(torch.ones(2, 128))


@pytest.mark.usefixtures("small_clip")
def test_a_text_encoder_stops_and_a_vae_has_its_own_copy(tmp_path):
    components.write(path := tmp_path / "copy.gguf", components.pipeline())
    _, clip, vae = load_checkpoint(path)
    picture = vae.decode(noise(1, 16, 4, 4))
    threads = within_a_layer(clip.patcher, truncate, path, None, name=components.CLIP_LAYER)
    with pytest.raises(ModelFileError, match=CHANGED):
        clip.encode("a red cube")
    threads[0].join()
    assert vae.decode(noise(1, 16, 4, 4)).equal(picture)


def test_a_controlnet_stops(tmp_path):
    components.write(path := tmp_path / "copy.gguf", components.flux_controlnet())
    net = load_controlnet(path)
    within_a_layer(net.control_model_wrapped, truncate, path, None, name="double_blocks.0.img_mlp.0")
    with pytest.raises(ModelFileError, match=CHANGED):
        components.control(net)


@pytest.mark.parametrize("work", ["loading", "quantizing"])
def test_a_file_that_is_cut_while_it_is_decoded_gives_an_error(path, other, work, monkeypatch):
    owner, name = (loading.Loading, "_fit") if work == "loading" else (encoding.Encoder, "_converted")
    original, threads = getattr(owner, name), []

    def interrupted(*args):
        if not threads:
            threads.append(meanwhile(truncate, path, other))
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(ModelFileError, match=CHANGED):
        sample(load_model(path)) if work == "loading" else quantize(path, "F16")
    assert os.listdir(path.parent) == [path.name]
