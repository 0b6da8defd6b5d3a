"""Where a model came from, and how to load it again."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from comfy_nibble.loaders.identity import Identity
from comfy_nibble.ops.host import reloading
from comfy_nibble.ops.host.types import ModelPatcher


class Loader(enum.Enum):
    MODEL = enum.auto()  # `load_model`
    CHECKPOINT = enum.auto()  # `load_checkpoint`
    COMPONENT = enum.auto()  # our loader of a text encoder, a VAE or a ControlNet
    COMFYUI_MODEL = enum.auto()
    COMFYUI_CHECKPOINT = enum.auto()
    OTHER = enum.auto()  # another pack's
    REBUILT = enum.auto()  # Quantize Model: see `rebuilding.Rebuilt`


@dataclass(frozen=True, kw_only=True)
class Origin:
    """It goes with a patcher and its clones. While it lives, the cache keeps the entries among its files.

    A model that is more than its files has a subclass, with its own `reload`.
    """

    loader: Loader
    files: tuple[Identity, ...]  # a model's own and then its add-on's, or a text encoder's. Empty if unknown
    load: Callable[..., ModelPatcher]  # takes `disable_dynamic`, and checks nothing
    compute: str = "exact"
    options: Mapping[str, object] = field(default_factory=dict)  # ComfyUI's `model_options`, such as `dtype`

    @property
    def path(self) -> Path | None:
        return self.files[0].path if self.files else None

    @property
    def add_on(self) -> Path | None:
        """Of a diffusion model."""
        return self.files[1].path if len(self.files) > 1 else None

    def require_current(self) -> None:
        for file in self.files:
            file.require_current()

    def reload(self, disable_dynamic: bool = False) -> ModelPatcher:
        """A second copy, without patches. It must be the same model."""
        self.require_current()
        return self.load(disable_dynamic=disable_dynamic)


def attach(patcher: ModelPatcher, origin: Origin) -> None:
    """From now on ComfyUI gets its second copies from `origin.reload`."""
    reloading.set_reloader(patcher, origin)


def of(patcher: ModelPatcher) -> Origin | None:
    """Other loaders keep no identity of their file, so for their models it is the file as it is now."""
    attached = reloading.reloader_of(patcher)
    if isinstance(attached, Origin):
        return attached
    call = reloading.loader_call(patcher)
    if call is None:
        return None
    files = (Identity.of(call.path),) if call.path else ()
    return Origin(loader=_loader_of(call), files=files, load=call.repeat, options=call.model_options)


def _loader_of(call: reloading.LoaderCall) -> Loader:
    if call.is_core_model:
        return Loader.COMFYUI_MODEL
    return Loader.COMFYUI_CHECKPOINT if call.is_core_checkpoint else Loader.OTHER
