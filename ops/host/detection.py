"""What ComfyUI makes of a diffusion model's names and shapes, asked without any values."""

from collections.abc import Mapping, Sequence

import comfy.model_detection
import torch
from torch import Tensor
from torch.nn import Module

from comfy_nibble.ops.host.types import ModelConfig

Shapes = Mapping[str, Sequence[int]]
Metadata = Mapping[str, str]
UnetConfig = dict[str, object]  # the arguments of a model's constructor

# Detection and the models' constructors trust the names and shapes that they meet.
_NOT_THAT_MODEL = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, AssertionError)


def stand_ins(shapes: Shapes) -> dict[str, Tensor]:
    """A state dict without values."""
    return {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}


def model_config(shapes: Shapes, metadata: Metadata) -> ModelConfig | None:
    try:
        config: ModelConfig | None = comfy.model_detection.model_config_from_unet(
            state_dict=stand_ins(shapes), unet_key_prefix="", metadata=metadata
        )
    except _NOT_THAT_MODEL:
        return None
    return config


def knows_no_such_names(shapes: Shapes, metadata: Metadata) -> bool:
    """Whether each way in which ComfyUI's loader tries a model passes these over. Not if one needs their values."""
    tensors = stand_ins(shapes)
    prefixes = "", comfy.model_detection.unet_prefix_from_state_dict(tensors)
    try:
        tries = [comfy.model_detection.detect_unet_config(tensors, prefix, metadata=metadata) for prefix in prefixes]
        tries.append(comfy.model_detection.convert_diffusers_mmdit(dict(tensors), ""))
        tries.append(comfy.model_detection.model_config_from_diffusers_unet(tensors))
    except _NOT_THAT_MODEL:
        return False
    return all(found is None for found in tries)


def unet_config(shapes: Shapes, metadata: Metadata) -> UnetConfig | None:
    return _unet_config_of(stand_ins(shapes), metadata)


def _unet_config_of(state_dict: dict[str, Tensor], metadata: Metadata) -> UnetConfig | None:
    try:
        config: UnetConfig | None = comfy.model_detection.detect_unet_config(
            state_dict=state_dict, key_prefix="", metadata=metadata
        )
    except _NOT_THAT_MODEL:
        return None
    return config


def is_same_model(found: ModelConfig | None, expected: ModelConfig) -> bool:
    return found is not None and type(found) is type(expected) and found.unet_config == expected.unet_config


class _NotingReads(dict[str, Tensor]):
    """A state dict that notes the tensors that are taken from it."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.taken: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Tensor | None = None) -> Tensor | None:  # type: ignore[override]
        return self[name] if name in self else default


def matrices_whose_width_is_read(shapes: Shapes, metadata: Metadata) -> set[str]:
    """Those that, stored at half their width, would make ComfyUI build another model."""
    tensors = stand_ins(shapes)
    noting = _NotingReads(tensors)
    expected = _unet_config_of(noting, metadata)

    def matters(name: str) -> bool:
        rows, columns = shapes[name]
        halved = tensors | stand_ins({name: (rows, columns // 2)})
        return _unet_config_of(halved, metadata) != expected

    return {name for name in noting.taken if len(shapes[name]) == 2 and matters(name)}


def as_loaded(config: ModelConfig, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file's tensors after ComfyUI has renamed, split and dropped some. One that it only renames keeps its object."""
    return dict(config.process_unet_state_dict(dict(tensors)))


def keys_in_model(config: ModelConfig, shapes: Shapes) -> dict[str, str]:
    """A file's name for a tensor -> the diffusion model's. A tensor that ComfyUI rearranges or drops has none."""
    tensors = stand_ins(shapes)
    key_of = {id(tensor): key for key, tensor in as_loaded(config, tensors).items()}
    return {name: key_of[id(tensor)] for name, tensor in tensors.items() if id(tensor) in key_of}


def layers_of_tensors(shapes: Shapes, metadata: Metadata, operations: type) -> dict[str, Module | None] | None:
    """For each tensor that the model holds as it is, the layer whose `weight` it is, if any.

    None if it cannot be built without its values.
    """
    built = network_without_values(shapes, metadata, operations)
    if built is None:
        return None
    network, keys = built
    layers = {f"{path}.weight": layer for path, layer in network.named_modules(remove_duplicate=False)}
    return {name: layers.get(key) for name, key in keys.items()}


def network_without_values(
    shapes: Shapes, metadata: Metadata, operations: type
) -> tuple[Module, dict[str, str]] | None:
    """The diffusion model, built from `operations` without memory, and its `keys_in_model`."""
    config = model_config(shapes, metadata)
    if config is None:
        return None
    try:
        config.set_inference_dtype(dtype=torch.float32, manual_cast_dtype=None)
        config.custom_operations = operations
        model = config.get_model(state_dict=stand_ins(shapes), prefix="", device=torch.device("meta"))
        keys = keys_in_model(config, shapes)
    except _NOT_THAT_MODEL:
        return None
    return model.diffusion_model, keys
