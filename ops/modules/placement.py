"""Where a packed layer's weight is."""

import enum


class Placement(enum.Enum):
    """ComfyUI decides which layers stay on the device. Our patcher then moves each, and sets its placement.

    A weight's "home" is where it is at first: in its mapped file or, if it has none, in RAM. Going back is free.

        UNLOADED -> PENDING -> RESIDENT | PINNED | OFFLOADED | PAGED -> PENDING -> ... -> UNLOADED
        UNLOADED -> SHARDED <-> GATHERED
    """

    UNLOADED = enum.auto()
    """On the offload device, which is usually its home. No patcher has loaded the model."""

    PENDING = enum.auto()
    """Wherever it was, while ComfyUI's loading code runs. The moves that this code makes pass the weight by."""

    RESIDENT = enum.auto()
    """On the device that computes."""

    PINNED = enum.auto()
    """In pinned RAM, from which ComfyUI copies it to the device for each call."""

    OFFLOADED = enum.auto()
    """The same, but from its home, since it could not be pinned."""

    PAGED = enum.auto()
    """At home. DynamicVRAM copies it to an address range on the device, and may evict it from there at any time."""

    SHARDED = enum.auto()
    """At home, where nothing reads it: each rank holds a share of its bytes. ComfyUI does not load the layer."""

    GATHERED = enum.auto()
    """Sharded, but for the moment the layer has the whole weight on loan, on the device."""

    @property
    def is_streamed(self) -> bool:
        """Whether a call must go through ComfyUI's cast, even if the weight seems to be on the input's device."""
        return self not in USED_IN_PLACE

    @property
    def is_sharded(self) -> bool:
        return self in (Placement.SHARDED, Placement.GATHERED)


USED_IN_PLACE = (Placement.RESIDENT, Placement.UNLOADED, Placement.GATHERED)
