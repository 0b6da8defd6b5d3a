import pytest

from comfy_nibble import safety


@pytest.fixture(autouse=True)
def state_folder(tmp_path_factory, monkeypatch):
    """No test sees the switches or the crashes of another."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv(safety.FOLDER_VARIABLE, str(folder))
    monkeypatch.delenv(safety.SAFE_VARIABLE, raising=False)
    safety.reset()
    yield folder
    monkeypatch.undo()
    safety.reset()
