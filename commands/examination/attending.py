"""Runs the checks in a child process, and goes on in another if one of them takes it down. Imports no torch."""

import contextlib
import functools
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.commands.examination import privacy
from comfy_nibble.commands.examination.findings import TRY_SAFE_MODE, Checkup, Finding, Outcome, Stage
from comfy_nibble.commands.examination.journal import Journal

PATIENCE = 180  # seconds without news, after which a check counts as hung
_PROCESSES = 3  # each start takes its time
_LAST_LINES = 8
_PACKAGES = ("torch", "comfy-kitchen", "comfy-aimdo", "gguf", "numba", "numpy")
_CHILD = """
import runpy, sys
runpy.run_path(sys.argv[1])
from comfy_nibble.commands.examination.stages import main
main(*sys.argv[2:])
"""
_CANNOT_START = "See that ComfyUI itself starts with this Python and these flags."


def examine(comfyui: Path, flags: Sequence[str]) -> Checkup:
    started = time.monotonic()
    report = Checkup(versions=_versions())
    cleaned = functools.partial(privacy.without_private_parts, folders=_labelled_folders(comfyui))
    report.versions["ComfyUI's flags"] = cleaned(" ".join(flags)) or "none"
    remaining = [stage for stage in Stage if stage is not Stage.START]
    for _ in range(_PROCESSES):
        begun = _one_process(comfyui, flags, remaining, report, cleaned)
        untried = [stage for stage in remaining if stage not in begun]
        has_advanced = untried != remaining
        remaining = untried
        if not (remaining and has_advanced):
            break
    report.checks += [Finding(stage.value, Outcome.NOT_RUN, "the checks could not go on") for stage in remaining]
    report.seconds = time.monotonic() - started
    return report


def _one_process(
    comfyui: Path, flags: Sequence[str], stages: Sequence[Stage], report: Checkup, cleaned: Callable[[str], str]
) -> set[Stage]:
    """Returns the stages that it began."""
    with tempfile.TemporaryDirectory(prefix="nibble-", ignore_cleanup_errors=True) as scratch:
        journal = Journal(Path(scratch, "journal"))
        log = Path(scratch, "log")
        names = ",".join(stage.name for stage in stages)
        arguments = [str(PACK / "__init__.py"), str(journal.path), str(comfyui), names, *flags]
        ending = _run([sys.executable, "-X", "faulthandler", "-c", _CHILD, *arguments], journal.path, log)
        ended = journal.read_into(report, cleaned) or {Stage.START: False}
        for stage in (stage for stage, has_ended in ended.items() if not has_ended):
            detail = cleaned(f"the process {ending}. Its last words:\n{_last_words(log)}")
            advice = _CANNOT_START if stage is Stage.START else TRY_SAFE_MODE
            report.checks.append(Finding(stage.value, Outcome.FAILED, detail, advice))
    return set(ended)


def _run(command: Sequence[str], journal: Path, log: Path) -> str:
    """Says how the process ended."""
    with log.open("wb") as output:
        # Not in the current folder, whose modules `-c` would let it import.
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=log.parent)
    try:
        while time.time() - journal.stat().st_mtime < PATIENCE:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return _ending(child.wait(timeout=1))
        return f"did nothing for {PATIENCE} s, and was stopped"
    finally:
        child.kill()
        child.wait()


def _ending(status: int) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"ended with status {status:#x}" if status > 255 else f"ended with status {status}"  # Windows' are in hex


def _last_words(log: Path) -> str:
    """After a crash, Python lists the calls that led to it, the latest first."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", log.read_text(encoding="utf-8", errors="replace"))
    calls = re.search(r"(?m)^(?:Current thread|Stack) .*\n((?:  File .*\n)+)", text)
    lines = calls[1].splitlines()[:_LAST_LINES] if calls else text.splitlines()[-_LAST_LINES:]
    return "\n".join(line.strip()[:300] for line in lines if line.strip())


def _labelled_folders(comfyui: Path) -> dict[str, Path]:
    return {"ComfyUI": comfyui, "Nibble": PACK, "Python": Path(sys.prefix)}


def _versions() -> dict[str, str]:
    versions = {"Nibble": _own_version(), "system": platform.platform(), "Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions


def _own_version() -> str:
    """A clone is not installed, and a wheel has no pyproject.toml."""
    project = PACK / "pyproject.toml"
    found = re.search(r'(?m)^version = "(.*)"', project.read_text(encoding="utf-8")) if project.exists() else None
    return found[1] if found else metadata.version("comfyui-nibble")
