"""Stand-ins for what ComfyUI does after the oldest version that we test on."""

import json

import comfy.ldm.flux.layers
import torch

from comfy_nibble.ops import weights


class Preference(torch.nn.Module):
    """It has no tensor of its own. It reads `config` as the bytes of JSON, and saves it in its own spelling."""

    __module__ = "later_comfyui"  # a model's copy leaves out what our own classes assign

    def __init__(self):
        super().__init__()
        self.config = None

    def _load_from_state_dict(self, state_dict, prefix, *_):
        if f"{prefix}config" in state_dict:
            self.config = json.loads(state_dict.pop(f"{prefix}config").numpy().tobytes())

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        if self.config is not None:
            destination[f"{prefix}config"] = weights.marker_tensor(self.config)


def give_flux_preferences(monkeypatch):
    """Each double block gets a `comfy_attention`."""
    block = comfy.ldm.flux.layers.DoubleStreamBlock
    build = block.__init__

    def build_with_preference(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.comfy_attention = Preference()

    monkeypatch.setattr(block, "__init__", build_with_preference)
