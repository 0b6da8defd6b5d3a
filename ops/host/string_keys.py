"""Names that the other modules spell as strings, where the contract cannot see them. Each class has its own cost."""

from typing import Protocol

from comfy_nibble.ops.host.contract import mirrors


@mirrors("comfy.storage", if_present="comfy.storage")
class _StorageWithSource(Protocol):
    _comfy_source_path: str


@mirrors("comfy.model_prefetch")
class _TransformerOptions(Protocol):
    prefetch_dynamic_vbars: bool


@mirrors("comfy.pinned_memory")
class _PinnedCopy(Protocol):
    pin: object


@mirrors("comfy.quant_ops")
class _NativeFormat(Protocol):
    comfy_tensor_layout: str
