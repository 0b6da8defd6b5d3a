"""The doctor and the safe switch in the real page: the pinned front end, and the newest on a broken ComfyUI."""

import contextlib
import re
import shutil

import pytest
from playwright.sync_api import expect

from comfy_nibble import safety
from comfy_nibble.commands import comfyui
from comfy_nibble.tests.support import browser, server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not browser.CHROMIUM, reason="chromium is not on PATH")]
PATIENCE = 1000 * server.PATIENCE

# Of the doctor's models, only the one that is tried in each mode is 256 wide.
CRASH = """
_load_lora_for_models = load_lora_for_models

def load_lora_for_models(model, *args):
    if model.model.diffusion_model.hidden_size == 256:
        os.abort()
    return _load_lora_for_models(model, *args)
"""


@contextlib.contextmanager
def opened(folder, monkeypatch, *flags):
    monkeypatch.setenv(safety.FOLDER_VARIABLE, str(folder / "state"))
    with (
        server.serving(folder, *flags) as call,
        browser.opened(call, permissions=["clipboard-read", "clipboard-write"]) as page,
    ):
        yield call, page


def broken_comfyui(folder):
    """It lacks a name that only Parallel needs, and takes the process down in one of the checks."""
    shutil.copytree(comfyui.find(), folder, ignore=shutil.ignore_patterns(".*", "tests*", "blueprints"))
    patcher = folder / "comfy" / "model_patcher.py"
    patcher.write_bytes(patcher.read_bytes().replace(b"get_additional_models_with_key", b"additional_models_for"))
    with (folder / "comfy" / "sd.py").open("a") as source:
        source.write(CRASH)
    return folder


def doctors_report(page):
    page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    page.get_by_role("menuitem", name="Help", exact=True).hover()
    page.get_by_role("menuitem", name="Nibble Doctor").click()
    dialog = page.locator("dialog.nibble-doctor")
    dialog.get_by_role("button", name="Copy").click(timeout=PATIENCE)
    report = dialog.locator("pre").text_content()
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == report.splitlines()
    assert dialog.locator("pre *").count() == 0
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    return report


def flip_safe_switch(call, page):
    """Returns what the server then says of it."""
    page.evaluate("() => { app.extensionManager.command.execute('Comfy.ShowSettingsDialog') }")
    page.get_by_role("dialog").get_by_text("Nibble", exact=True).click()
    with page.expect_response("**/nibble/safe"):
        page.get_by_role("dialog").get_by_role("switch").press("Space")  # a warning may lie over it
    page.keyboard.press("Escape")
    page.get_by_role("dialog").wait_for(state="hidden")
    return call("/nibble/health")["safe"]


def test_a_sound_comfyui_passes_and_the_switch_shows_what_the_server_stores(tmp_path, monkeypatch):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "safe-mode").touch()  # from an earlier day, or another browser
    with opened(tmp_path, monkeypatch) as (call, page):
        page.wait_for_function("app.extensionManager.setting.get('Nibble.SafeMode')")
        assert flip_safe_switch(call, page) is False
        assert not (tmp_path / "state" / "safe-mode").exists()
        report = doctors_report(page)
        assert call.session.post(f"{call.url}/nibble/safe", data='"yes"').status_code == 400
    assert report.startswith("Nibble doctor: all checks hold"), report
    for line in (
        "safe mode +off",
        "passed +8-bit matmul|8-bit matmul +none",
        "passed +resident model, exact, with a LoRA",
    ):
        assert re.search(line, report), report
    assert re.search(r"not applicable +streamed model(.|\n)*decode-then-matmul +[\d.]+ ms", report)


def test_a_broken_comfyui_is_explained_and_a_crash_costs_one_check(tmp_path, monkeypatch):
    if not browser.NEWEST_FOLDER.exists():
        pytest.skip("`scripts/dev.py test` fetches the newest front end")
    monkeypatch.setenv("COMFYUI_PATH", str(broken_comfyui(tmp_path / "Jo's ComfyUI")))
    with opened(tmp_path, monkeypatch, f"--front-end-root={browser.NEWEST_FOLDER}") as (call, page):
        expect(page.get_by_text("Nibble cannot run a model on several devices").last).to_be_visible(timeout=PATIENCE)
        assert "NibbleParallel" in call("/object_info/NibbleParallel")
        assert flip_safe_switch(call, page) is True
        report = doctors_report(page)
    words = " ".join(report.split())
    assert words.startswith("Nibble doctor: 2 failed"), report
    assert "safe mode on" in words
    assert re.search("FAILED ComfyUI's names.* has no [^ ]*get_additional_models_with_key What to do: ", words)
    assert re.search('FAILED resident model: the process .* File "<ComfyUI>.comfy.sd.py".* What to do: ', words)
    assert "x dense" in words  # from the next process
    assert str(tmp_path) not in report and str(comfyui.PACK) not in report
