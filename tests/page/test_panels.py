"""A panel tells the truth about its node, whatever the user does.

Each test meets both kinds of node and both themes, one on each front end. NIBBLE_EVERY_LOOK=1 tries every pairing.
"""

import io
import os
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from playwright.sync_api import expect

from comfy_nibble.tests.support import browser, editor, gguf_files, small_pipeline
from comfy_nibble.tests.support.editor import DENSE, TINY, messages, run, switch_to
from comfy_nibble.tests.support.server import wait_for
from comfy_nibble.tests.support.workflows import demo, node

pytestmark = pytest.mark.slow

LOOKS = ["canvas-dark", "vue-light", "canvas-light", "vue-dark"]  # each pair of neighbours has all four words
T5, VACE = "panels/t5.gguf", "panels/vace.gguf"
MMPROJ, CHECKPOINT = "panels/mmproj.gguf", "panels/checkpoint.safetensors"
LORAS = ["panels/first.safetensors", "panels/second.safetensors"]
LONG_NAME = f"panels/{'a-long-name-' * 12}.gguf"
OLD = "Old report"
LOADER, INSPECT, COMPARE, QUANTIZE = "NibbleLoadModel", "NibbleInspect", "NibbleCompare", "NibbleQuantizeFile"
SHOW_MODEL = node("PreviewAny", source=["1", 0])


@pytest.fixture(scope="module")
def odd_files(files, tab):
    folders = [files / name / "panels" for name in ("diffusion_models", "text_encoders", "vae", "loras")]
    for folder in folders:
        folder.mkdir(parents=True)
    matrix = torch.ones(32, 32)
    for name in (T5, LONG_NAME):
        gguf_files.write(files / "diffusion_models" / name, small_pipeline.t5_weights(), architecture="t5")
    gguf_files.write(files / "diffusion_models" / VACE, {"vace_blocks.0.ffn.0.weight": matrix}, architecture="wan")
    gguf_files.write(files / "text_encoders" / MMPROJ, {"v.blk.0.attn_q.weight": matrix}, architecture="clip")
    dense = safetensors.torch.load_file(files / "diffusion_models" / DENSE)
    whole = {f"model.diffusion_model.{name}": weight.shape for name, weight in dense.items()}
    small_pipeline.hollow(files / "vae" / CHECKPOINT, whole | {"vae.decoder.conv_in.weight": (8, 8, 3, 3)})
    for name in LORAS:
        layer = "diffusion_model.double_blocks.0.img_attn.proj"
        factors = {f"{layer}.lora_up.weight": torch.rand(256, 2), f"{layer}.lora_down.weight": torch.rand(2, 256) / 99}
        safetensors.torch.save_file(factors, files / "loras" / name)
    tab.evaluate("() => app.reloadNodeDefs()")
    yield
    editor.load(tab, browser.BLANK)
    editor.set_look(tab, False, "dark")
    for folder in folders:
        shutil.rmtree(folder)


@pytest.fixture(params=LOOKS if os.environ.get("NIBBLE_EVERY_LOOK") else [None], ids=lambda look: look or "sample")
def page(page, odd_files, request):
    turn = zlib.crc32(request.node.originalname.encode()) ^ ("[newest" in request.node.name)
    nodes, theme = (request.param or LOOKS[turn % len(LOOKS)]).split("-")
    editor.set_look(page, nodes == "vue", theme)
    editor.dismiss_messages(page)
    return page


def open_workflow(page, *nodes, name=None):
    """The nodes' ids count from 1."""
    graph = {str(number): each for number, each in enumerate(nodes, 1)}
    editor.load(page, page.evaluate(browser.LAY_OUT, graph), name)


def panel(page, kind):
    editor.look_at(page, kind)
    return page.locator(f".nibble-panel[data-node={kind}]:visible")


def problem(page, kind):
    return panel(page, kind).locator(".nibble-problem")


def choose(page, kind, widget, value):
    editor.look_at(page, kind)
    editor.choose(page, kind, widget, value)


def inspecting(name):
    return node(INSPECT, source=f"diffusion_models/{name}")


def quantizing(preset, **more):
    return node(QUANTIZE, source=f"diffusion_models/{DENSE}", preset=preset, effort="quick", **more)


def expect_current_report(page, kind, text):
    expect(panel(page, kind).locator(".nibble-report")).to_contain_text(text)
    expect(panel(page, kind)).not_to_contain_text(OLD)


def press_run(page):
    """For a prompt that the server refuses, which the page logs as errors."""
    with page.expect_console_message(lambda line: "Prompt execution failed" in line.text):
        page.get_by_test_id("queue-button").click()
    page.faults[:] = [fault for fault in page.faults if not re.search("Prompt execution failed|/api/prompt", fault)]


def told(page):
    page.wait_for_function("() => told.length")
    return messages(page)


def test_the_panel_follows_a_choice_in_the_node_and_in_the_parameters_panel(page):
    open_workflow(page, node(LOADER, model_name=DENSE))
    choose(page, LOADER, "model_name", TINY)
    expect(panel(page, LOADER)).to_contain_text("Flux · Q4_0")
    choose(page, LOADER, "model_name", T5)
    expect(problem(page, LOADER)).to_contain_text("t5.gguf is a text encoder")

    editor.click_title(page, LOADER)
    toggle = page.get_by_role("button", name="Toggle properties panel")
    toggle.click()
    editor.choose_in(page.get_by_test_id("properties-panel"), "model_name", DENSE)
    expect(panel(page, LOADER)).to_contain_text("Flux · F16")
    toggle.click()

    choose(page, LOADER, "quantize", "lowrank_fp4")
    expect(panel(page, LOADER)).to_contain_text(
        re.compile("As lowrank_fp4: about.*Route: wider than 4 bits", re.DOTALL)
    )


def test_the_panel_follows_a_file_that_is_deleted_and_downloaded_again(page, host, files):
    whole = (files / "diffusion_models" / TINY).read_bytes()
    path = files / "diffusion_models" / "panels" / "coming.gguf"
    path.write_bytes(whole)
    open_workflow(page, node(LOADER, model_name="panels/coming.gguf"), SHOW_MODEL)
    expect(panel(page, LOADER)).to_contain_text("fits")

    path.unlink()
    press_run(page)
    expect(problem(page, LOADER)).to_contain_text(re.compile("coming.gguf is not in models/diffusion_models.*Put it"))
    [toast] = told(page)
    assert toast.endswith(problem(page, LOADER).inner_text())

    path.write_bytes(whole[:100_000])
    run(page, host)
    assert "coming.gguf is incomplete" in told(page)[0]
    expect(problem(page, LOADER)).to_contain_text("coming.gguf is incomplete")
    path.write_bytes(whole)
    expect(panel(page, LOADER)).to_contain_text("Flux · Q4_0")  # with no click at all


def test_a_report_grows_old_with_its_source_and_never_covers_a_problem(page, host):
    open_workflow(page, node(LOADER, model_name=TINY), name="Aside")
    open_workflow(page, inspecting(TINY), name="Inspecting")
    run(page, host)
    expect_current_report(page, INSPECT, "tiny-flux-Q4_0.gguf")

    choose(page, INSPECT, "source", f"diffusion_models/{DENSE}")
    expect(panel(page, INSPECT)).to_contain_text(re.compile(f"^Flux · F16.*{OLD}.*Q4_0", re.DOTALL))
    editor.edit_menu(page, "Undo")
    expect_current_report(page, INSPECT, "tiny-flux-Q4_0.gguf")

    choose(page, INSPECT, "source", "text_encoders/t5.gguf")
    expect(problem(page, INSPECT)).to_contain_text("t5.gguf is empty")
    switch_to(page, "Aside")
    expect(panel(page, LOADER)).to_contain_text("Flux · Q4_0")
    switch_to(page, "Inspecting")
    expect(problem(page, INSPECT)).to_contain_text("t5.gguf is empty")
    expect(panel(page, INSPECT).locator("> *")).to_have_count(1)


def test_a_report_grows_old_with_the_compared_model_and_its_lora(page, host):
    inputs = {"reference": ["1", 0], "model": ["3", 0], "positive": ["5", 0], "latent_image": ["6", 0], "steps": 2}
    open_workflow(
        page,
        node("UNETLoader", unet_name=DENSE),
        node(LOADER, model_name=TINY, compute="exact"),
        node("LoraLoaderModelOnly", model=["2", 0], lora_name=LORAS[0]),
        demo()["text"],
        node("FluxGuidance", conditioning=["4", 0]),
        node("EmptySD3LatentImage", width=64, height=64),
        node(COMPARE, **inputs),
    )
    run(page, host)
    expect_current_report(page, COMPARE, "Error of the predictions")
    expect(panel(page, COMPARE).get_by_role("img")).to_have_count(1)

    choose(page, "LoraLoaderModelOnly", "lora_name", LORAS[1])
    expect(panel(page, COMPARE)).to_contain_text(OLD)
    choose(page, "LoraLoaderModelOnly", "lora_name", LORAS[0])
    expect_current_report(page, COMPARE, "Error of the predictions")
    choose(page, LOADER, "model_name", DENSE)
    expect(panel(page, COMPARE)).to_contain_text(OLD)


def test_a_report_reaches_its_own_workflow_after_a_switch_of_tabs(page, host):
    open_workflow(page, inspecting(TINY), name="Bystander")
    open_workflow(page, inspecting(TINY), name="Runner")
    page.evaluate("() => { window.isDone = false; app.api.addEventListener('executed', () => (isDone = true)) }")

    with editor.queued(page, host):
        switch_to(page, "Bystander")
    page.wait_for_function("() => isDone")

    with page.expect_response("**/nibble/forecast"):
        choose(page, INSPECT, "source", f"diffusion_models/{DENSE}")
    expect(panel(page, INSPECT)).to_contain_text("Flux · F16")
    expect(panel(page, INSPECT).locator(".nibble-report, img")).to_have_count(0)
    assert page.evaluate("() => app.nodeOutputs[1]?.images") is None
    switch_to(page, "Runner")
    expect_current_report(page, INSPECT, "tiny-flux-Q4_0.gguf")
    expect(panel(page, INSPECT).get_by_role("img")).to_have_count(1)


def test_a_job_that_is_loaded_from_the_history_shows_its_report_as_old(page, host):
    prompt = {"1": inspecting(TINY)}
    saved = {"extra_pnginfo": {"workflow": page.evaluate(browser.LAY_OUT, prompt)}}
    editor.load(page, browser.BLANK)
    host.session.post(f"{host.url}/history", json={"clear": True}).raise_for_status()
    host("/prompt", {"prompt": prompt, "extra_data": saved})
    wait_for(lambda: host("/history"))

    page.evaluate("() => app.ui.history.show()")  # the old menu's: the new one's jobs come without their outputs
    page.locator(".comfy-list button", has_text="Load").dispatch_event("click")
    page.evaluate("() => app.ui.history.hide()")

    page.wait_for_function("() => app.rootGraph.nodes.length")
    expect(panel(page, INSPECT)).to_contain_text(re.compile(f"^Flux · Q4_0.*{OLD}.*tiny-flux-Q4_0.gguf", re.DOTALL))
    expect(panel(page, INSPECT).get_by_role("img")).to_have_count(1)


def test_a_new_file_is_listed_by_itself_and_r_keeps_the_report(page, host):
    open_workflow(page, quantizing("Q5_0"), node(LOADER, model_name=TINY))
    run(page, host)
    expect_current_report(page, QUANTIZE, "Q5_0")
    report = panel(page, QUANTIZE).inner_text()
    written = Path(report.splitlines()[-1])

    is_listed = "(name) => app.rootGraph.getNodeById(2).widgets[0].options.values.includes(name)"
    page.wait_for_function(is_listed, arg=written.name)
    choose(page, LOADER, "model_name", written.name)
    expect(panel(page, LOADER)).to_contain_text("Flux · Q5_0")
    editor.click_title(page, LOADER)
    with page.expect_response("**/object_info"):
        page.keyboard.press("r")
    expect(page.get_by_text("Node definitions updated").first).to_be_attached()
    choose(page, LOADER, "model_name", DENSE)
    expect(panel(page, LOADER)).to_contain_text("Flux · F16")
    assert panel(page, QUANTIZE).inner_text() == report
    written.unlink()


def test_a_size_target_is_forecast_as_it_will_run(page, host):
    open_workflow(page, node("NibbleRecipe", target_size_gb=0.0001), quantizing("Q4_K_M", recipe=["1", 0]))
    for preset in ("Q4_K_M", "fp8_e4m3"):
        choose(page, QUANTIZE, "preset", preset)
        run(page, host)
        [toast] = told(page)
        expect(problem(page, QUANTIZE)).to_have_text(toast.partition(": ")[2])
        editor.dismiss_messages(page)

    editor.look_at(page, "NibbleRecipe")
    editor.click_title(page, "NibbleRecipe")
    page.keyboard.press("Control+b")
    expect(panel(page, QUANTIZE)).to_contain_text("As fp8_e4m3: about")
    promised = re.search(r"about ([\d.]+ MB)", panel(page, QUANTIZE).inner_text())[1]
    run(page, host)
    expect_current_report(page, QUANTIZE, f"-> {promised}")
    Path(panel(page, QUANTIZE).inner_text().splitlines()[-1]).unlink()


def test_a_file_for_another_loader_gets_that_loaders_refusal(page, host):
    wrong = {
        "mmproj": node("NibbleLoadTextEncoder", name1=MMPROJ),
        "VACE module": node(LOADER, model_name=VACE),
        "checkpoint": node("NibbleLoadVAE", vae_name=CHECKPOINT),
    }
    for what, loader in wrong.items():
        open_workflow(page, loader, SHOW_MODEL)
        expect(problem(page, loader["class_type"])).to_contain_text(re.compile(f" is a.*{what}"))
        forecast = problem(page, loader["class_type"]).inner_text()
        run(page, host)
        title = page.evaluate("() => app.rootGraph.getNodeById(1).title")
        assert told(page) == [f"{title}: {forecast}"]
        editor.dismiss_messages(page)


IN_A_SUBGRAPH = """() => {
    const root = app.rootGraph, { node: host, subgraph } = root.convertToSubgraph(new Set(root.nodes));
    const [loader] = subgraph.nodes, slot = loader.inputs[loader.findInputSlot("model_name")];
    subgraph.addInput("model_name", slot.type).connect(slot, loader);
    host.title = "Models";
    return [host.type, JSON.parse(JSON.stringify(root.serialize()))];
}"""
ENTER = "(kind) => app.canvas.openSubgraph(...app.rootGraph.findNodesByType(kind).flatMap((n) => [n.subgraph, n]))"


def test_a_file_promoted_out_of_a_subgraph_is_counted_in_each_place(page):
    open_workflow(page, node(LOADER, model_name=TINY))
    kind, workflow = page.evaluate(IN_A_SUBGRAPH)
    [first] = workflow["nodes"]
    workflow["nodes"].append(first | {"id": 90, "title": "Twin", "pos": [600, 0]})
    editor.load(page, workflow | {"last_node_id": 90})

    choose(page, kind, "model_name", "demo/large.safetensors")
    page.evaluate(ENTER, kind)

    expect(panel(page, LOADER)).to_contain_text(re.compile("Models › Load.*3.96 GB.*Twin › Load.*3.3 MB", re.DOTALL))
    editor.command(page, "Comfy.Graph.ExitSubgraph")  # or the page's address leads the next load to another tab
    page.wait_for_function("() => location.hash === `#${app.rootGraph.id}`")


def contrast(element):
    """As WCAG defines it, between the text's colour and the commonest pixel behind the text."""
    pixels = np.array(Image.open(io.BytesIO(element.screenshot())).convert("RGB")).reshape(-1, 3)
    colours, counts = np.unique(pixels, axis=0, return_counts=True)
    as_drawn = """(element) => {
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.fillStyle = getComputedStyle(element).color;
        context.fillRect(0, 0, 1, 1);
        return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    }"""
    both = np.array([colours[counts.argmax()], element.evaluate(as_drawn)]) / 255
    linear = np.where(both <= 0.04045, both / 12.92, ((both + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)


# Whether the element's first and last lines are what the mouse would meet there.
IS_IN_FULL_VIEW = """(element) => {
    const { left, top, bottom } = element.getBoundingClientRect();
    const isSeen = (y) => element.contains(document.elementFromPoint(left + 5, y));
    return element.scrollHeight <= element.clientHeight + 1 && isSeen(top + 3) && isSeen(bottom - 3);
}"""


def test_a_long_error_can_be_read_whole_on_the_node_and_in_the_toast(page, host):
    workflow = page.evaluate(browser.LAY_OUT, {"1": node(LOADER, model_name=LONG_NAME), "2": SHOW_MODEL})
    loader, below = sorted(workflow["nodes"], key=lambda found: found["id"])
    loader["size"] = [300, 10]  # it becomes as low as it may
    below["pos"] = [0, 290]
    editor.load(page, workflow)
    run(page, host)

    [message] = told(page)
    on_node = problem(page, LOADER)
    expect(on_node).to_have_text(message.partition(": ")[2])
    assert "Put it in models/text_encoders" in message
    for place in (on_node, page.get_by_text(message).locator("visible=true").last):
        assert contrast(place) >= 4.5
        assert place.evaluate(IS_IN_FULL_VIEW)


def test_an_error_that_only_a_run_finds_shows_until_an_input_changes(page, host):
    inputs = {"reference": ["1", 0], "model": ["1", 0], "positive": ["2", 0], "latent_image": ["3", 0], "steps": 1}
    open_workflow(
        page,
        node(LOADER, model_name=TINY, compute="exact"),
        node("RandomText", width=3),
        node("EmptySD3LatentImage", width=64, height=64),
        node(COMPARE, **inputs),
    )
    run(page, host)
    [toast] = told(page)
    expect(problem(page, COMPARE)).to_have_text(toast.partition(": ")[2])
    choose(page, LOADER, "model_name", DENSE)
    expect(problem(page, COMPARE)).to_have_count(0)


def test_a_larger_inspect_shows_more_lines(page, host):
    workflow = page.evaluate(browser.LAY_OUT, {"1": inspecting(TINY)})
    workflow["nodes"][0]["size"] = [560, 300]
    editor.load(page, workflow)
    run(page, host)
    report = panel(page, INSPECT).locator(".nibble-report")
    before = report.bounding_box()["height"]

    if editor.has_vue_nodes(page):
        box = editor.vue_node(page, INSPECT).bounding_box()
        x, y = box["x"] + box["width"], box["y"] + box["height"]
    else:
        x, y = page.evaluate("() => app.canvasPosToClientPos([...app.rootGraph.nodes[0].size])")
    page.mouse.move(x - 4, y - 4)
    page.mouse.down()
    page.mouse.move(x - 4, y + 250, steps=3)
    page.mouse.up()

    page.wait_for_function("([e, least]) => e.clientHeight > least", arg=[report.element_handle(), before + 5 * 13])


def test_reading_the_prompt_for_a_panel_uploads_nothing_and_edits_nothing(page):
    open_workflow(page, node(LOADER, model_name=DENSE), node("CLIPTextEncode", text="{a|b}"))
    page.evaluate("() => { app.rootGraph.getNodeById(2).widgets[0].serializeValue = () => (window.wasCalled = true) }")
    choose(page, LOADER, "model_name", LONG_NAME)
    expect(problem(page, LOADER)).to_be_visible()
    assert page.evaluate("() => window.wasCalled") is None

    editor.edit_menu(page, "Undo")

    expect(panel(page, LOADER)).to_contain_text("Flux · F16")
    expect(page.locator(".nibble-problem")).to_have_count(0)
