"""The examining process. Each stage imports for itself: ComfyUI must start before torch, and may be broken."""

import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from comfy_nibble import safety
from comfy_nibble.commands import headless
from comfy_nibble.commands.examination.findings import REPORT_IT, TRY_SAFE_MODE, Finding, Outcome, Stage
from comfy_nibble.commands.examination.journal import Journal
from comfy_nibble.errors import NibbleError, is_out_of_memory
from comfy_nibble.ops.host import consequences, contract, main_script
from comfy_nibble.ops.host.consequences import Use

if TYPE_CHECKING:
    import torch

KERNEL_SECONDS = 15.0
_CALLS_SHOWN = 3
_WITH_A_MODEL = (Stage.FIRST_LOAD, Stage.RESIDENT, Stage.OFFLOADED, Stage.STREAMED, Stage.TIMING)


def main(journal_path: str, comfyui: str, stage_names: str, *flags: str) -> None:
    examiner = Examiner(Journal(Path(journal_path)), Path(comfyui), flags)
    for stage in (Stage.START, *(Stage[name] for name in stage_names.split(","))):
        if not examiner.run(stage):
            break
    os._exit(0)  # whatever threads ComfyUI has left


class Examiner:
    def __init__(self, journal: Journal, comfyui: Path, flags: Sequence[str]) -> None:
        self._journal = journal
        self._comfyui = comfyui
        self._flags = flags
        self._scratch = journal.path.parent
        self._device: torch.device | None = None  # ComfyUI's, once it has started
        self._work: dict[Stage, Callable[[], None]] = {
            Stage.START: self._start,
            Stage.CONTRACT: self._contract,
            Stage.FIRST_LOAD: self._first_load,
            Stage.KERNELS: self._kernels,
            Stage.RESIDENT: lambda: self._model_in(Stage.RESIDENT),
            Stage.OFFLOADED: lambda: self._model_in(Stage.OFFLOADED),
            Stage.STREAMED: lambda: self._model_in(Stage.STREAMED),
            Stage.TIMING: self._timing,
        }
        self._is_refused = False

    def run(self, stage: Stage) -> bool:
        """Whether this process is fit to go on."""
        self._journal.begin(stage)
        try:
            if obstacle := self._obstacle(stage):
                self._note(stage, Outcome.NOT_RUN, obstacle)
            else:
                self._work[stage]()
        except Exception as error:
            self._note(stage, Outcome.FAILED, _described(error), _advice_after(stage, error))
        self._journal.end(stage)
        return self._is_device_alive()

    def _note(self, stage: Stage, outcome: Outcome, detail: str = "", advice: str = "") -> None:
        self._journal.note(Finding(stage.value, outcome, detail, advice))

    def _obstacle(self, stage: Stage) -> str | None:
        if stage not in _WITH_A_MODEL:
            return None
        if self._device is None:
            return "ComfyUI did not start"
        return "the loaders refuse this ComfyUI" if self._is_refused or consequences.refusal(Use.LOADING) else None

    def _is_device_alive(self) -> bool:
        """After an illegal address, all that a GPU is asked fails until the process ends."""
        if self._device is None:
            return True
        import torch

        try:
            torch.ones(1, device=self._device).item()
        except RuntimeError:
            return False
        return True

    def _start(self) -> None:
        # Other packs may take minutes to load, and the user's folders are none of our business.
        flags = ["--disable-all-custom-nodes", f"--base-directory={self._scratch}", *self._flags]
        (self._scratch / "custom_nodes").mkdir()
        main_script.run_main(self._comfyui, self._scratch, flags, headless.lacks_gpu)
        import comfy.model_management
        import comfyui_version

        from comfy_nibble.kernels import meters

        self._device = comfy.model_management.get_torch_device()
        self._journal.note_versions({"ComfyUI": comfyui_version.__version__, "device": meters.describe(self._device)})
        self._journal.note_routes({"safe mode": "on" if safety.is_on() else "off"})
        self._note(Stage.START, Outcome.PASSED)

    def _contract(self) -> None:
        for cost in consequences.losses():
            self._note(Stage.CONTRACT, Outcome.FAILED, consequences.lost(cost), consequences.remedy(cost))
        if not consequences.losses():
            names = {need.name for need in contract.needs() if contract.applies(need)}
            self._note(Stage.CONTRACT, Outcome.PASSED, f"{len(names)} names")

    def _first_load(self) -> None:
        from comfy_nibble.loaders.trial import first_load, known_hosts

        host = known_hosts.installed()
        is_tested = "tested" if host in known_hosts.TESTED else "not tested"
        self._journal.note_versions({"ComfyUI's source": f"{host.source} ({is_tested} by us)"})
        try:
            switched_off = first_load.check()
        except NibbleError as refusal:
            self._is_refused = True
            self._note(Stage.FIRST_LOAD, Outcome.FAILED, str(refusal), REPORT_IT)
            return
        for feature, reason in switched_off.items():
            advice = f"Nibble does without {feature.value}, so pictures are right, but may take longer. {REPORT_IT}"
            self._note(Stage.FIRST_LOAD, Outcome.FAILED, reason, advice)
        if not switched_off:
            self._note(Stage.FIRST_LOAD, Outcome.PASSED)

    def _kernels(self) -> None:
        from comfy_nibble.kernels import checkup, meters

        device = self._device or meters.default_device()
        for found in checkup.check(device, KERNEL_SECONDS):
            if found.passed:
                self._journal.note(Finding(found.route, Outcome.PASSED, found.reason or " ".join(found.formats)))
            else:
                advice = f"Update the graphics driver and torch. {TRY_SAFE_MODE}"
                self._journal.note(Finding(found.route, Outcome.FAILED, found.reason, advice))
        switched_off = {feature.value: "switched off" for feature in safety.switched_off()}
        self._journal.note_routes(checkup.routes_in_use(device) | switched_off)

    def _model_in(self, mode: Stage) -> None:
        from comfy_nibble.commands.examination import model_checks

        for finding in model_checks.in_mode(mode, self._scratch):
            self._journal.note(finding)

    def _timing(self) -> None:
        from comfy_nibble.commands.examination import step_times

        self._journal.note_times(step_times.measure(self._scratch))


def _described(error: Exception) -> str:
    calls = traceback.extract_tb(error.__traceback__)[-_CALLS_SHOWN:]
    places = [f'File "{call.filename}", line {call.lineno} in {call.name}' for call in reversed(calls)]
    return "\n".join([f"{type(error).__name__}: {error}", *places])


def _advice_after(stage: Stage, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "Run nibble with the Python that runs ComfyUI, and install ComfyUI's and the pack's requirements in it."
    if is_out_of_memory(error):
        return "Unload ComfyUI's models, close other programs that use the GPU, and run the doctor again."
    if stage is Stage.START:
        return f"See that ComfyUI itself starts with these flags. If it does, update ComfyUI-Nibble. {REPORT_IT}"
    return TRY_SAFE_MODE
