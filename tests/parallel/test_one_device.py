"""With one device the node says that it does nothing, and where the other GPUs may be."""

import logging

import pytest
import torch

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.model import load_model
from comfy_nibble.nodes.parallel import Parallel
from comfy_nibble.tests.support import host_models

flux = host_models.flux


@pytest.fixture
def model(flux, monkeypatch):
    """As on a machine where torch sees one GPU."""
    model = load_model(flux.path)
    model.load_device = torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return model


@pytest.mark.parametrize("are_hidden", [False, True])
def test_the_node_and_the_log_say_so(model, are_hidden, monkeypatch, caplog):
    if are_hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # as main.py does on Windows
    with caplog.at_level(logging.WARNING):
        output = Parallel.execute(model)
    [shown] = output.ui.as_dict()["text"]
    assert output[0] is model
    assert "does nothing" in shown
    assert ("--cuda-device" in shown) == are_hidden
    assert shown in caplog.text


def test_naming_a_hidden_gpu_says_how_to_show_it(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(NibbleError, match="names 'cuda:1'.*--cuda-device 0,1"):
        Parallel.execute(model, "cuda:0,cuda:1")
