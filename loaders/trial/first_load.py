"""On a ComfyUI that we have not tested, the first load tries a tiny model with a LoRA against the dense one.

The contract sees names and signatures. This sees a change of meaning under them.
"""

import functools
import logging
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from comfy_nibble import safety
from comfy_nibble.errors import NibbleError, is_out_of_memory
from comfy_nibble.loaders.trial import known_hosts
from comfy_nibble.loaders.trial.small_model import SmallModel, relative_error
from comfy_nibble.ops.host import consequences, storages
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.safety import Feature

# What to do without, in the order in which it is tried.
_RETREATS = ((Feature.PREFETCH,), (Feature.BRANCHES,), (Feature.PREFETCH, Feature.BRANCHES))


class NoVerdictError(Exception):
    """The trial failed for a reason that says nothing about the pack, such as a full disk or device."""


class _Gate:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_trying = False  # the trial loads a model too
        self.has_passed = False


_gate = _Gate()


def require_sound_host() -> None:
    """Switches off what fails, or raises. A refusal is not remembered, so that a passing mishap does not last."""
    with _gate.lock:
        if _gate.has_passed or _gate.is_trying:
            return
        if known_hosts.installed() not in known_hosts.TESTED:
            try:
                _recall_or_check()
            except NoVerdictError as error:
                logging.warning("Nibble: could not check this ComfyUI, and will try at the next load: %s", error)
                return
        _gate.has_passed = True


def _recall_or_check() -> None:
    remembered = known_hosts.HostRecord().read()
    if remembered is None:
        logging.info("Nibble: this ComfyUI is new to the pack, which tries a tiny model on it, once.")
        check()
    else:
        _switch_off(remembered)


def check() -> dict[Feature, str]:
    """Runs the trial, whatever is known of this ComfyUI. Returns what it has switched off, and remembers that."""
    with _gate.lock:
        record = known_hosts.HostRecord()
        record.erase()
        _gate.is_trying = True
        try:
            failing = _failing_features()
        finally:
            _gate.is_trying = False
        record.write(failing)
        _switch_off(failing)
        _gate.has_passed = True
        return failing


def _switch_off(features: dict[Feature, str]) -> None:
    for feature, reason in features.items():
        safety.switch_off(feature, reason)


def _failing_features() -> dict[Feature, str]:
    """The kernels stay out of it: they prove themselves, and compiling them takes seconds."""
    try:
        scratch = tempfile.TemporaryDirectory(prefix="nibble-", ignore_cleanup_errors=True)
    except OSError as error:
        raise NoVerdictError(error) from error
    with scratch as folder, torch.inference_mode(), safety.paused(Feature.KERNELS, Feature.EIGHT_BIT):
        try:
            model = SmallModel(Path(folder))
            expected = _outputs(model, model.dense())
        except Exception as error:  # none of our layers has run yet
            raise NoVerdictError(f"{type(error).__name__}: {error}") from error
        return _diagnose(functools.partial(_fault, model, expected))


def _diagnose(fault: Callable[[], str | None]) -> dict[Feature, str]:
    first = fault()
    if first is None:
        return {}
    for retreat in _RETREATS:
        if Feature.PREFETCH in retreat and not storages.streams_from_files():
            continue
        with safety.paused(*retreat):
            is_cured = fault() is None
        if is_cured:
            is_to_blame = fault() is not None  # or the fault was a passing one
            return dict.fromkeys(retreat, f"on this ComfyUI, {first}") if is_to_blame else {}
    meanwhile = " Until then, try ComfyUI's --disable-dynamic-vram." if storages.streams_from_files() else ""
    raise NibbleError(
        f"Nibble will not load models on this ComfyUI, where they would come out wrong: {first}. "
        f"{consequences.UPDATE}{meanwhile} `nibble doctor` gives a report to send us."
    )


def _outputs(model: SmallModel, patcher: ModelPatcher) -> dict[str, Tensor]:
    """The LoRA comes first, so that one which stays behind shows too."""
    return {"with a LoRA": model.output(model.with_lora(patcher)), "without a LoRA": model.output(patcher)}


def _fault(model: SmallModel, expected: dict[str, Tensor]) -> str | None:
    try:
        found = _outputs(model, model.packed())
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise NoVerdictError(f"there is not enough memory or disk ({error})") from error
        return f"a test model fails with {type(error).__name__}: {str(error).rstrip('.')}"
    for case, output in found.items():
        distance = relative_error(output, expected[case])
        if distance > model.tolerance:
            return f"a test model {case} differs from the dense one by {distance:.1%}"
    return None
