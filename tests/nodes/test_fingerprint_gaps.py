"""ComfyUI runs a loader again when any of its files changes."""

import folder_paths

from comfy_nibble.nodes.loaders import LoadModel


def test_the_loader_runs_again_when_its_add_on_changes(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], set()))
    inputs = {"model_name": "wan.gguf", "add_on": "vace.gguf"}
    for name in inputs.values():
        (tmp_path / name).write_bytes(b"weights")
    before = LoadModel.fingerprint_inputs(**inputs)
    assert LoadModel.fingerprint_inputs(**inputs) == before
    (tmp_path / "vace.gguf").write_bytes(b"other weights")
    assert LoadModel.fingerprint_inputs(**inputs) != before
