"""How ComfyUI loads a second copy of a model, as it does for hooks, torch.compile, training and other GPUs."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import comfy.sd

from comfy_nibble.ops.host.contract import mirrors
from comfy_nibble.ops.host.types import ModelPatcher


@mirrors("comfy.model_patcher.ModelPatcher")
class _HasFactory(Protocol):
    # A function, its arguments, and, if it returns several things, which of them is the patcher.
    cached_patcher_init: tuple[Any, ...] | None


@mirrors("comfy.sd")
class _CoreLoaders(Protocol):
    """The parameters that `loader_call` reads by name."""

    def load_diffusion_model(self, unet_path: str, *, model_options: dict[str, Any]) -> object: ...

    def load_checkpoint_guess_config(self, ckpt_path: str, *, model_options: dict[str, Any]) -> object: ...


class Reloader(Protocol):
    def reload(self, disable_dynamic: bool = False) -> ModelPatcher: ...


@dataclass(frozen=True)
class LoaderCall:
    """How a loader that is not ours made a model."""

    repeat: Callable[..., ModelPatcher]  # takes `disable_dynamic`
    path: Path | None
    model_options: dict[str, Any]
    is_core_model: bool = False  # Load Diffusion Model
    is_core_checkpoint: bool = False  # Load Checkpoint


def set_reloader(patcher: ModelPatcher, reloader: Reloader) -> None:
    """The patcher's clones get it too."""
    cast(_HasFactory, patcher).cached_patcher_init = _reload, (reloader,)


def reloader_of(patcher: ModelPatcher) -> Reloader | None:
    """What `set_reloader` was given."""
    init = cast(_HasFactory, patcher).cached_patcher_init
    if init is None or init[0] is not _reload:
        return None
    reloader: Reloader = init[1][0]
    return reloader


def loader_call(patcher: ModelPatcher) -> LoaderCall | None:
    """None if the model's loader left no word of itself."""
    init = cast(_HasFactory, patcher).cached_patcher_init
    if init is None:
        return None
    factory, arguments = init[:2]
    repeat = functools.partial(_repeat, init)
    is_model = factory is comfy.sd.load_diffusion_model
    is_checkpoint = factory is comfy.sd.load_checkpoint_guess_config
    if is_model or is_checkpoint:
        named = inspect.signature(factory).bind(*arguments).arguments
        path = Path(named["unet_path" if is_model else "ckpt_path"])
        return LoaderCall(repeat, path, named.get("model_options", {}), is_model, is_checkpoint)
    files = (Path(argument) for argument in arguments if isinstance(argument, str) and os.path.isfile(argument))
    return LoaderCall(repeat, next(files, None), {})


def _reload(reloader: Reloader, disable_dynamic: bool = False) -> ModelPatcher:
    return reloader.reload(disable_dynamic)


def _repeat(init: tuple[Any, ...], disable_dynamic: bool = False) -> ModelPatcher:
    factory, arguments, *index = init
    result = factory(*arguments, disable_dynamic=disable_dynamic)
    patcher: ModelPatcher = result[index[0]] if index else result
    return patcher
