"""Faults in what the user gave us. A message is shown as it is: it names the thing, the cause and the next step."""

from pathlib import Path


class NibbleError(ValueError):
    """Bad input. The command line prints the message without a traceback and exits with status 1."""


class ModelFileError(NibbleError):
    """`problem` continues a sentence that starts with the file's name: "is empty. Download it again." """

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path.name} {problem}")
