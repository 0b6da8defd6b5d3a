"""What a worker makes of a model's description. No worker is started."""

import json

import torch

from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import weights
from comfy_nibble.parallel import model_description, replica_origin
from comfy_nibble.tests.support import all_families, gguf_files, host_models

as_in_a_node = host_models.as_in_a_node


def test_a_worker_loads_the_add_on_too(tmp_path, monkeypatch):
    all_families.shrink_detection(monkeypatch, "WAN21_Vace")
    whole = all_families.state_dict("WAN21_Vace", torch.float32)
    module = {name: tensor for name, tensor in whole.items() if name.startswith("vace_")}
    expected = gguf_files.write(tmp_path / "wan.gguf", {name: whole[name] for name in whole if name not in module})
    expected |= gguf_files.write(tmp_path / "vace.gguf", module)
    model = load_model(tmp_path / "wan.gguf", add_on=tmp_path / "vace.gguf")

    sent = json.dumps(model_description.as_json(replica_origin.of(model), False, lambda: None))
    replica = model_description.from_json(json.loads(sent), None, None).reload()

    found = {name: weights.decoded(tensor) for name, tensor in replica.model.diffusion_model.state_dict().items()}
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
