"""On a ComfyUI that we have not tested, what fails is switched off or refused, and no picture is wrong."""

import tempfile
from unittest import mock

import comfy.lora
import comfy.model_management
import comfy.model_prefetch
import comfy.weight_adapter
import pytest
import torch

from comfy_nibble import safety
from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.trial import first_load, known_hosts, small_model
from comfy_nibble.loaders.trial.small_model import SmallModel, relative_error
from comfy_nibble.ops.modules import layers
from comfy_nibble.safety import Feature
from comfy_nibble.tests.support import fake_gpu, new_host

state = new_host.state


@pytest.fixture
def model(tmp_path):
    with torch.inference_mode():
        yield SmallModel(tmp_path)


@pytest.fixture
def trials(state, monkeypatch):
    """Makes this ComfyUI an untested one. Counts the trials."""
    monkeypatch.setattr(known_hosts, "TESTED", ())
    counted = mock.Mock(wraps=first_load._failing_features)
    monkeypatch.setattr(first_load, "_failing_features", counted)
    return counted


def lora_error(model):
    return relative_error(model.output(model.with_lora(model.packed())), model.output(model.with_lora(model.dense())))


def halve_loras(monkeypatch):
    """A ComfyUI whose LoRAs mean something else, under the same names."""
    own = comfy.weight_adapter.LoRAAdapter.calculate_weight

    def halved(self, weight, key, strength, *args, **kwargs):
        return own(self, weight, key, strength / 2, *args, **kwargs)

    monkeypatch.setattr(comfy.weight_adapter.LoRAAdapter, "calculate_weight", halved)


def test_the_comfyui_of_the_tests_is_known_by_its_content():
    sources = {host.source for host in known_hosts.TESTED if host.comfyui == known_hosts.installed().comfyui}
    assert sources <= {known_hosts.installed().source}  # a later one has none
    assert known_hosts._digest([b"a\r\n"]) == known_hosts._digest([b"a\n"]) != known_hosts._digest([b"b\n"])


def test_a_tested_comfyui_is_not_tried(model, trials, monkeypatch):
    monkeypatch.setattr(known_hosts, "TESTED", (known_hosts.installed(),))
    model.packed()
    assert trials.call_count == 0


def test_an_untested_one_is_tried_once_until_it_changes(model, trials, monkeypatch):
    for _ in range(2):
        model.packed()
        model.packed()
        new_host.restart()
    assert trials.call_count == 1
    assert safety.switched_off() == {}
    updated = known_hosts.installed()._replace(source="another commit")
    monkeypatch.setattr(known_hosts, "installed", lambda: updated)
    model.packed()
    assert trials.call_count == 2


@pytest.mark.parametrize("mode", ["cpu", "resident", "dynamic"])
def test_the_trial_leaves_the_users_models_and_seed_alone(model, trials, mode):
    with fake_gpu.MODES[mode](0):
        users = model.dense()
        comfy.model_management.load_models_gpu([users])
        before = comfy.model_management.loaded_models(), users.loaded_size(), torch.get_rng_state().tolist()
        assert first_load.check() == {}
        assert (comfy.model_management.loaded_models(), users.loaded_size(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("mode", ["resident", "dynamic"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_trial_passes_in_a_cards_own_dtype(trials, monkeypatch, mode, dtype):
    monkeypatch.setattr(small_model, "_usual_dtype", lambda device: dtype)
    with fake_gpu.MODES[mode](0):
        assert first_load.check() == {}


@pytest.mark.parametrize("error", [RuntimeError("VRAM grow failed: 4096 bytes"), MemoryError("VBAR OOM")], ids=repr)
def test_a_lack_of_memory_is_no_verdict(trials, monkeypatch, error):
    monkeypatch.setattr(layers.Linear, "forward", mock.Mock(side_effect=error))
    with pytest.raises(first_load.NoVerdictError):
        first_load.check()


def test_a_passing_fault_switches_nothing_off(trials, monkeypatch):
    own, faults = layers.Linear.forward, [RuntimeError("a mishap")]

    def forward(self, x):
        if faults:
            raise faults.pop()
        return own(self, x)

    monkeypatch.setattr(layers.Linear, "forward", forward)
    assert first_load.check() == {}
    assert not faults


def test_loras_that_mean_something_else_are_left_to_comfyui_and_stay_so(model, trials, monkeypatch):
    halve_loras(monkeypatch)
    with mock.patch.object(first_load, "require_sound_host"):
        assert lora_error(model) > 0.1
    for _ in range(2):
        assert lora_error(model) < 1e-4
        assert list(safety.switched_off()) == [Feature.BRANCHES]
        new_host.restart()
    assert trials.call_count == 1


def test_prefetching_that_fails_is_switched_off_alone(tmp_path, trials, monkeypatch):
    def changed(queue, device, transformer_options):
        raise KeyError("a new option")

    monkeypatch.setattr(comfy.model_prefetch, "make_prefetch_queue", changed)
    with torch.inference_mode(), fake_gpu.MODES["dynamic"](0):
        assert lora_error(SmallModel(tmp_path)) < 1e-4
    assert list(safety.switched_off()) == [Feature.PREFETCH]


def test_a_model_that_no_route_gets_right_is_refused_each_time(model, trials, monkeypatch):
    own = layers.Linear.forward
    monkeypatch.setattr(layers.Linear, "forward", lambda self, x: own(self, x) * 1.1)
    for _ in range(2):
        with pytest.raises(NibbleError, match="would come out wrong: a test model with a LoRA differs.*Update"):
            model.packed()
    assert safety.switched_off() == {}


def test_a_trial_that_cannot_run_refuses_nothing_and_is_tried_again(model, trials, tmp_path):
    with mock.patch.object(tempfile, "tempdir", str(tmp_path / "gone")):
        model.packed()
    model.packed()
    assert trials.call_count == 2


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"NEW": ""}', b"\xff"])
def test_a_damaged_record_means_another_trial(model, trials, state, damage):
    model.packed()
    [record] = state.rglob("*.json")
    record.write_bytes(damage)
    new_host.restart()
    model.packed()
    assert trials.call_count == 2


def test_a_state_folder_that_cannot_be_written_costs_one_trial_a_start(model, trials, state):
    state.touch()
    model.packed()
    model.packed()
    assert trials.call_count == 1
