"""The cache's dialog, with real clicks."""

import sys

import pytest
from playwright.sync_api import expect

from comfy_nibble.quantize import cache_folder, publishing
from comfy_nibble.tests.support import browser, editor
from comfy_nibble.tests.support.editor import DENSE
from comfy_nibble.tests.support.server import outputs, wait_for
from comfy_nibble.tests.support.workflows import node

pytestmark = pytest.mark.slow

MARKUP = "&lt;b&gt;" if sys.platform == "win32" else "<img src=x onerror=alert(1)>"


def test_entries_are_listed_and_removed_once_they_are_not_in_use(page, host, models):
    folder = models / cache_folder.FOLDER / cache_folder.LAYOUT
    loader = node("NibbleLoadModel", model_name=DENSE, quantize="Q5_0")
    page.evaluate(browser.LAY_OUT, {"1": loader})
    editor.look_at(page, "NibbleLoadModel")
    expect(editor.panel(page)).to_contain_text("not cached yet")
    outputs(host, {"1": loader, "2": node("PreviewAny", source=["1", 0])})
    expect(editor.panel(page)).to_contain_text("in the cache")
    (odd := folder / f"{MARKUP}.{'0' * 32}.gguf").write_bytes(bytes(2000))

    page.mouse.click(220, 155, button="right")  # the node's title
    page.get_by_text("Nibble Cache", exact=True).click()
    dialog = page.locator("dialog.nibble-cache")
    expect(dialog).to_contain_text(f"of 100.00 GB, in {folder.parent}")
    dialog.get_by_role("row").filter(has_text=f"{MARKUP}.gguf").get_by_role("button", name="Remove").click()
    expect(dialog).not_to_contain_text(MARKUP)
    assert not odd.exists()

    row = dialog.get_by_role("row").filter(has_text="tiny-flux-F16-Q5_0.gguf")
    row.get_by_role("button", name="Remove").click()
    expect(dialog.get_by_role("alert")).to_contain_text("is in use, so it was not removed. Choose Edit > Unload Models")
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)

    [entry] = [entry for entry in cache_folder.entries(folder) if "Q5_0" in entry.title]
    editor.edit_menu(page, "Unload Models and Execution Cache")
    wait_for(lambda: not publishing.is_held(entry.path))
    odd.write_bytes(bytes(2000))
    editor.edit_menu(page, "Nibble Cache")
    remove_all = dialog.get_by_role("button", name="Remove all")
    page.once("dialog", lambda question: question.dismiss())
    remove_all.click()
    dialog.get_by_role("button", name="Close").click()
    editor.edit_menu(page, "Nibble Cache")  # a new listing, by which time a removal would have ended
    expect(row).to_have_count(1)
    assert entry.path.exists() and odd.exists()
    page.once("dialog", lambda question: question.accept())
    remove_all.click()
    expect(dialog).to_contain_text("The cache is empty.")
    expect(remove_all).to_be_disabled()
    dialog.get_by_role("button", name="Close").click()
    assert not entry.path.exists() and not odd.exists()
    expect(editor.panel(page)).to_contain_text("not cached yet")
    editor.dismiss_messages(page)
