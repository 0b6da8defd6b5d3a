"""A process that has not yet checked its ComfyUI, with a state folder of its own."""

import pytest

from comfy_nibble import safety
from comfy_nibble.loaders.trial import first_load
from comfy_nibble.ops.host import consequences


def restart():
    """Forgets what a process knows, and keeps what is on the disk."""
    consequences.cause.cache_clear()
    first_load._gate.has_passed = False
    safety.reset()


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv(safety.FOLDER_VARIABLE, str(tmp_path / "state"))
    restart()
    yield tmp_path / "state"
    monkeypatch.undo()
    restart()
    consequences.losses()  # now, and not under the next test's simulated GPU
