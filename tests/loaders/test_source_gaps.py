"""All that a model is made from is found, and is remembered."""

import os

import pytest
import safetensors.torch
import torch

from comfy_nibble.loaders import origin
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.identity import Identity
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml
from comfy_nibble.tests.support import gguf_files, host_models, tiny_models
from comfy_nibble.tests.support.host_models import noise

as_in_a_node = host_models.as_in_a_node


@pytest.fixture
def shards_from_zero(tmp_path):
    """Each file's tensors. The name gives the last number, and not the count."""
    shards = {tmp_path / f"a-{n:05}-of-00002.safetensors": {f"layer{n}.weight": noise(4, 8 + n)} for n in range(3)}
    for path, tensors in shards.items():
        safetensors.torch.save_file(tensors, path)
    return shards


def test_shards_that_count_from_zero_open_whole(shards_from_zero):
    expected = {name: tensor for tensors in shards_from_zero.values() for name, tensor in tensors.items()}
    for path in shards_from_zero:
        found = {name: tensor.decode() for name, tensor in open_model_file(path).tensors.items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_replacement_of_the_same_size_and_date_is_another_file(tmp_path):
    path = tmp_path / "a.gguf"
    other = tmp_path / "b.gguf"
    for file, content in ((path, b"old weights"), (other, b"new weights")):
        file.write_bytes(content)
        os.utime(file, (10**9, 10**9))
    known = Identity.of(path)
    assert known.is_current()
    other.replace(path)
    assert not known.is_current()


def test_a_model_that_is_rebuilt_twice_remembers_its_first_new_convolution(tmp_path):
    name = "x_embedder.proj.weight"
    key = f"diffusion_model.{name}"
    stored = gguf_files.write(tmp_path / "sd3.gguf", tiny_models.state_dict("sd3", depth=2))
    shape = stored[name].shape
    blocks, values = gguf_files.encode(noise(*shape).reshape(-1, 32), "Q8_0")
    once = rebuilding.rebuilt(load_model(tmp_path / "sd3.gguf"), {key: ggml.from_blocks(blocks, "Q8_0", shape)})

    recorded = origin.of(rebuilding.rebuilt(once, {}))

    on_another_rank = rebuilding.rebuilt(recorded.first.reload(), recorded.weights())
    assert on_another_rank.model.get_parameter(key).dequantize().equal(values.view(shape))
