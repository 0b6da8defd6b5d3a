"""A diffusion model's file, from any producer, as the state dict that ComfyUI detects, and checks of what it builds."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

import comfy.model_detection
from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.building import diffusers_names
from comfy_nibble.loaders.files import dialects, scales
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor, View, lacks_tensors
from comfy_nibble.ops.host import consequences, detection
from comfy_nibble.ops.host.consequences import Use
from comfy_nibble.ops.modules import layers

Entry = TypeVar("Entry", Tensor, StoredTensor)

_CONNECTORS = ("audio_embeddings_connector", "video_embeddings_connector")


def weights(file: ModelFile, view: View = StoredTensor.raw, add_on: ModelFile | None = None) -> dict[str, Tensor]:
    """Plain and GGML tensors, which are views of the files unless their rows had to be joined or scaled."""
    state_dict = _read(file, view)
    if add_on:
        state_dict |= _in_new_layers(_read(add_on, view), state_dict)
    if comfy.model_detection.detect_unet_config(state_dict, "", dialects.metadata(file)) is not None:
        return state_dict
    if "conv_in.weight" in state_dict:  # ComfyUI renames a diffusers UNet's weights, and leaves their scales behind
        scales.widen_all(file, state_dict)
    return diffusers_names.translated(file, state_dict) or state_dict


def _read(file: ModelFile, view: View) -> dict[str, Tensor]:
    return scales.read(file, stored(file), view)


def stored(file: ModelFile) -> dict[str, StoredTensor]:
    return dialects.diffusion_tensors(file) | dialects.flags(file)


def _in_new_layers(added: Mapping[str, Entry], own: Collection[str]) -> dict[str, Entry]:
    own_layers = set(map(_layer_of, own))
    return {name: tensor for name, tensor in added.items() if _layer_of(name) not in own_layers}


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


class _AbsentConnector(Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def forward(self, *_: object) -> None:
        raise ModelFileError(
            self.path,
            "has no embeddings connectors, and the text encoder brought none. Give the text encoder loader the "
            "connectors' file that was published with this model, or use a file of the model that has them.",
        )


def remove_absent_connectors(file: ModelFile, given: Collection[str], network: Module) -> None:
    """LTX-2's are often published in the text encoder's second file, and ComfyUI then runs them there."""
    if not any(name.startswith(_CONNECTORS) for name in given):
        for name in network._modules.keys() & _CONNECTORS:
            setattr(network, name, _AbsentConnector(file.path))


def require_all_used(file: ModelFile, given: Collection[str], network: Module, add_on: ModelFile | None = None) -> None:
    """Raise if ComfyUI built a smaller model than the tensors named in `given` are for."""
    used = network.state_dict().keys()
    absent = [name for name in dialects.missing_parts(given, used) if hasattr(network, name.partition(".")[0])]
    if absent:
        raise lacks_tensors(file.path, absent)
    if add_on:
        _require_additions(file, add_on, used)


def require_useful(file: ModelFile, add_on: ModelFile) -> None:
    """Raise if the headers show that the add-on is not for this model."""
    own = stored(file)
    added = _in_new_layers(stored(add_on), own)
    used: Collection[str] = added
    if not consequences.cause(Use.QUANTIZING):  # `detection` may not work on a ComfyUI where the loaders still do
        shapes = {name: tensor.shape for name, tensor in (own | added).items()}
        if built := detection.network_without_values(shapes, dialects.metadata(file), layers.Operations):
            network, key_of = built
            used = network.state_dict().keys()
            have_places = [key_of[name] in used for name in own if name in key_of and name.endswith(".weight")]
            if 2 * sum(have_places) < len(have_places):  # it is a whole model, and ComfyUI would build that one
                used = ()
    _require_additions(file, add_on, used)


def _require_additions(file: ModelFile, add_on: ModelFile, used: Collection[str]) -> None:
    added = dialects.diffusion_tensors(add_on).keys() - dialects.diffusion_tensors(file).keys()
    if added.isdisjoint(used):
        raise ModelFileError(
            add_on.path, f"adds nothing that {file.path.name} can use. Choose a module made for it, or none."
        )
