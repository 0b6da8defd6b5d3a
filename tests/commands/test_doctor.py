"""The doctor's checks and report. tests/nodes/test_health_page.py runs the whole command, from the page."""

import getpass
import json
import platform
import re
from pathlib import Path

import pytest
import torch

from comfy_nibble import cli
from comfy_nibble.commands.examination import attending, model_checks, privacy
from comfy_nibble.commands.examination.findings import Outcome, Stage
from comfy_nibble.loaders.trial.small_model import SmallModel
from comfy_nibble.ops.host import trial_steps
from comfy_nibble.ops.modules import layers
from comfy_nibble.tests.support import fake_gpu


def outcomes(mode, folder):
    return [finding.outcome for finding in model_checks.in_mode(mode, folder)]


@pytest.mark.parametrize("mode", [Stage.OFFLOADED, Stage.STREAMED])
def test_a_mode_that_the_cpu_cannot_have_is_not_passed(mode, tmp_path):
    assert outcomes(mode, tmp_path) == [Outcome.NOT_APPLICABLE]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [Stage.RESIDENT, Stage.OFFLOADED, Stage.STREAMED])
def test_each_mode_of_a_simulated_gpu_passes_and_a_fault_in_it_fails(mode, tmp_path, monkeypatch):
    with fake_gpu.MODES["dynamic"](0):
        assert outcomes(mode, tmp_path) == [Outcome.PASSED] * 4
        own = layers.Linear.forward
        monkeypatch.setattr(layers.Linear, "forward", lambda self, x: own(self, x) * 1.1)
        assert outcomes(mode, tmp_path) == [Outcome.FAILED] * 4


def test_the_streamed_check_moves_weights_that_were_resident(tmp_path):
    with torch.inference_mode(), fake_gpu.MODES["dynamic"](0) as gpu:
        model = SmallModel(tmp_path)
        patcher = model.packed()
        with trial_steps.loaded(patcher):
            model.step(patcher)
            trial_steps.evict(patcher)
            before = gpu.streamed
            model.step(patcher)
    assert gpu.streamed - before > model.path.stat().st_size / 2


def comfyui_that_runs(folder, main):
    (folder / "comfy").mkdir(parents=True)
    (folder / "comfy" / "options.py").write_text(main)
    (folder / "comfy" / "cli_args.py").touch()
    return folder


@pytest.mark.parametrize(
    ("main", "words"),
    [
        ("import os; print('no driver in', __file__, flush=True); os._exit(7)", "status 7.*\nno driver in <ComfyUI>"),
        (
            "import faulthandler, os; faulthandler.enable(all_threads=False); os.abort()",  # as main.py sets it
            'last words:\nFile "<ComfyUI>.comfy.options.py", line 1',
        ),
        ("import time; time.sleep(60)", "did nothing for"),
    ],
)
def test_a_comfyui_that_ends_or_hangs_at_its_start_is_reported(main, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("comfy_nibble.commands.terminal.guard", lambda: None)
    if "sleep" in main:
        monkeypatch.setattr(attending, "PATIENCE", 0.5)
    assert cli.main(["doctor", "--json", f"--comfyui={comfyui_that_runs(tmp_path / 'Jo Doe', main)}"]) == 1
    printed = capsys.readouterr().out
    report = json.loads(printed)
    start, *others = report["checks"]
    assert (report["passed"], start["outcome"]) == (False, "failed")
    assert re.search(words, start["detail"]) and start["advice"]
    assert {check["outcome"] for check in others} == {"not run"}
    assert "Jo Doe" not in printed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/srv/Jo Doe/ComfyUI/comfy/sd.py", line 3', 'File "<ComfyUI>/comfy/sd.py", line 3'),
        ("see /srv/Jo Doe/ComfyUI-old/main.py", "see .../main.py"),
        ("Delete /home/Jo Doe/.local/state/comfy-nibble/crash.json to retry", "Delete .../crash.json to retry"),
        (r"No such file: 'C:\\Users\\Jo Doe\\AppData\\a.dll'", "No such file: '.../a.dll'"),
        (r"in D:\Clients\O'Neil, Jo\torch.dll", "in .../torch.dll"),
        (r"from \\nas\jdoe\models\a.gguf", "from .../a.gguf"),
        ("--models-directory=/mnt/secret/models", "--models-directory=.../models"),
        ("JDoe on jo-laptop", "<name> on <name>"),
        (
            "3/4 of it, I/O and/or https://pytorch.org/get-started/",
            "3/4 of it, I/O and/or https://pytorch.org/get-started/",
        ),
    ],
)
def test_a_report_has_no_folders_or_names(text, expected, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(platform, "node", lambda: "jo-laptop")
    assert privacy.without_private_parts(text, {"ComfyUI": Path("/srv/Jo Doe/ComfyUI")}) == expected


@pytest.mark.parametrize(
    "text",
    [
        r"cl -IC:\Users\JOSMIT~1\Acme\include",
        r"['-LD:\\Acme client\\py\\libs']",
        "cc -I/home/jo/Acme/include",
        r"\\?\C:\Users\JOSMIT~1\Acme\x.dll",
        "file:///C:/Users/Jo Smith/Acme/x.dll",
        "file:///home/jo/Acme/x.so",
        r"error:C:\Acme\x.dll",
    ],
)
def test_a_path_loses_its_folders_wherever_a_compiler_or_windows_puts_it(text):
    cleaned = privacy.without_private_parts(f"{text}\nsee https://example.org/a/b", {})
    assert "Acme" not in cleaned
    assert cleaned.endswith("see https://example.org/a/b")
