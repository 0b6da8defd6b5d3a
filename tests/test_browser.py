"""The pack as a user meets it: ComfyUI's own page in Chromium, against a real server."""

import json
import re

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.tests import browser, small_pipeline, tiny_models
from comfy_nibble.tests.command_line import recognise
from comfy_nibble.tests.workflows import demo, node, touch

pytestmark = pytest.mark.skipif(not browser.CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=60_000)

TINY, DENSE = "demo/tiny-flux-Q4_0.gguf", "demo/tiny-flux-F16.safetensors"
EXAMPLES = sorted((PACK / "example_workflows" / "api").glob("*.json"))
# ComfyUI asks for these itself, and a bare test server has none of them.
NOT_OURS = re.compile("/userdata|user.css|/templates/|Error loading (fuse|core workflow)|graph accessed before init")


@pytest.fixture(scope="module")
def tab(call, models):
    touch(models, "text_encoders", "t5.gguf", "l.safetensors", "g.safetensors")
    shapes = tiny_models.shapes("flux", hidden=3072, depth=4, single=4)  # 4 GB
    small_pipeline.hollow(models / "diffusion_models" / "demo" / "large.safetensors", shapes, "BF16")
    with browser.opened(call) as page:
        yield page
    (models / "diffusion_models" / "demo" / "large.safetensors").unlink()


@pytest.fixture
def page(tab, tmp_path):
    yield tab
    tab.screenshot(path=tmp_path / "page.png")
    faults, tab.faults[:] = list(tab.faults), []
    assert [fault for fault in faults if not NOT_OURS.search(fault)] == []


def load(page, workflow):
    """Opens a workflow, and shows its first node. Returns what the page would queue."""
    page.evaluate("async (workflow) => { await app.loadGraphData(workflow, true, false) }", workflow)
    page.evaluate("() => { app.canvas.ds.scale = 1; app.canvas.ds.offset = [100, 170]; app.canvas.draw(true, true) }")
    return prompt(page)


def prompt(page):
    queued = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {key: node(found["class_type"], **found["inputs"]) for key, found in queued.items()}


def choose(page, kind, widget, value):
    """With the mouse, from the widget's list."""
    where = """([kind, name]) => {
        app.canvas.draw(true, true);
        const node = app.rootGraph.nodes.find((node) => node.type === kind);
        const { y } = node.widgets.find((widget) => widget.name === name);
        return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + y + 10]);
    }"""
    page.mouse.click(*page.evaluate(where, [kind, widget]))
    page.locator(".litecontextmenu").get_by_text(value, exact=True).click()


def command(page, name):
    page.evaluate("(name) => app.extensionManager.command.execute(name)", name)


def run(page):
    page.get_by_test_id("queue-button").click()


def drawn(page, base):
    """Runs the open workflow, and judges the picture that its Save Image node then shows."""
    page.evaluate("() => app.canvas.centerOnNode(app.rootGraph.findNodesByType('SaveImage')[0])")
    run(page)
    page.wait_for_function("() => app.rootGraph.findNodesByType('SaveImage')[0].imgs?.[0]?.naturalWidth")
    [saved] = page.evaluate("() => Object.values(app.nodeOutputs).flatMap((output) => output.images ?? [])")
    return recognise(base / "output" / saved["filename"])


def panel(page):
    return page.locator(".nibble-panel:visible").first


def test_add_the_loader_pick_a_file_read_its_summary_and_draw(page, base):
    graph = demo()
    del graph["model"], graph["sampler"]["inputs"]["model"]
    load(page, page.evaluate(browser.LAY_OUT, graph))

    page.mouse.move(150, 550)  # near an edge, the canvas would pan while the node is placed
    # Not a double click: ComfyUI ignores one whose presses share a timestamp, as scripted ones often do.
    command(page, "Workspace.SearchBox.Toggle")
    page.get_by_role("dialog").get_by_role("combobox").fill("Load Diffusion Model (Nibble)")
    page.get_by_role("option").filter(has_text="Load Diffusion Model (Nibble)").first.click()
    page.get_by_role("dialog").wait_for(state="hidden")
    page.mouse.click(250, 500)  # it follows the mouse until then
    page.wait_for_function("() => !app.canvas.state.ghostNodeId")
    choose(page, "NibbleLoadModel", "model_name", DENSE)
    expect(panel(page)).to_contain_text("Flux · F16 · 16.0 bits")
    choose(page, "NibbleLoadModel", "model_name", TINY)
    expect(panel(page)).to_contain_text("Flux · Q4_0")
    expect(panel(page)).to_contain_text("Runs on the CPU; fits in")
    page.evaluate("""() => {
        const find = (kind) => app.rootGraph.nodes.find((node) => node.type === kind);
        find("NibbleLoadModel").connect(0, find("KSampler"), "model");
    }""")

    assert drawn(page, base) == "rocket"
    assert "summary" not in json.dumps(prompt(page))


def saved_with(page, kind, values, graph=None):
    """The demo as another pack's user saved it: its first node is that pack's loader."""
    workflow = page.evaluate(browser.LAY_OUT, graph or demo())
    properties = {"Node name for S&R": kind, "cnr_id": "other-pack", "ver": "1.0"}
    workflow["nodes"][0] |= {"type": kind, "widgets_values": values, "size": [300, 58], "inputs": []}
    workflow["nodes"][0]["properties"] = properties
    return workflow


def test_a_comfyui_gguf_workflow_opens_and_draws(page, base):
    graph = demo(subject=node("FluxGuidance", conditioning=["text", 0], guidance=5))
    workflow = saved_with(page, "UnetLoaderGGUF", [TINY.replace("/", "\\")], graph)

    loader = load(page, workflow)["1"]

    assert loader == node("NibbleLoadModel", model_name=TINY, quantize="none", compute="auto", add_on="none")
    assert "other-pack" not in page.evaluate("() => JSON.stringify(app.rootGraph.serialize())")
    expect(panel(page)).to_contain_text("Flux · Q4_0")
    assert drawn(page, base) == "fish"


def test_old_loaders_keep_their_files_links_and_groups(page):
    def old(number, kind, y, values, **more):
        fixed = {"size": [300, 80], "flags": {}, "order": number, "mode": 0, "properties": {}}
        return {"id": number, "type": kind, "pos": [0, y], "widgets_values": values, **fixed, **more}

    linked = [{"name": "clip_name", "type": "COMBO", "widget": {"name": "clip_name"}, "link": 1}]
    source = [{"name": "COMBO", "type": "COMBO", "widget": {"name": "clip_name"}, "links": [1]}]
    nodes = [
        old(1, "TripleCLIPLoaderGGUF", 0, ["l.safetensors", "g.safetensors", "t5.gguf"]),
        old(2, "ClipLoaderGGUF", 180, ["t5.gguf", "wan", "cpu"], inputs=linked),
        old(3, "PrimitiveNode", 320, ["t5.gguf", "fixed", ""], outputs=source),
    ]
    groups = [{"title": "Wan", "bounding": [-20, 110, 400, 330]}]
    workflow = {"version": 0.4, "last_node_id": 3, "last_link_id": 1, "nodes": nodes, "groups": groups}

    queued = load(page, workflow | {"links": [[1, 3, 0, 2, 0, "COMBO"]]})

    first, second = queued["1"]["inputs"], queued["2"]["inputs"]
    assert [first[key] for key in ("name1", "name2", "name3", "name4", "type")] == [
        *nodes[0]["widgets_values"],
        "none",
        "sd3",
    ]
    assert [second[key] for key in ("name1", "type", "device")] == ["t5.gguf", "wan", "cpu"]
    saved = page.evaluate("() => app.rootGraph.serialize()")
    assert [slot["name"] for slot in saved["nodes"][1]["inputs"] if slot["link"]] == ["name1"]
    bottoms, tops = [n["pos"][1] + n["size"][1] for n in saved["nodes"]], [n["pos"][1] for n in saved["nodes"]]
    _, group_top, _, group_height = saved["groups"][0]["bounding"]
    assert bottoms[0] < group_top < tops[1] and bottoms[1] < tops[2] < group_top + group_height


def test_a_loader_in_a_subgraph_keeps_its_promoted_file(page):
    load(page, page.evaluate(browser.LAY_OUT, demo(model=node("NibbleLoadModel", model_name=TINY))))
    workflow = page.evaluate("""() => {
        app.rootGraph.convertToSubgraph(new Set([app.rootGraph.getNodeById(1)]));
        return app.rootGraph.serialize();
    }""")
    [subgraph] = workflow["definitions"]["subgraphs"]
    [inner], [outer] = subgraph["nodes"], [n for n in workflow["nodes"] if n["type"] == subgraph["id"]]
    inner |= {"type": "UnetLoaderGGUF", "widgets_values": [TINY], "inputs": []}
    outer["properties"]["proxyWidgets"] = [[str(inner["id"]), "unet_name"]]

    queued = load(page, workflow)

    assert [n["inputs"]["model_name"] for n in queued.values() if n["class_type"] == "NibbleLoadModel"] == [TINY]
    assert page.evaluate("(id) => app.rootGraph.getNodeById(id).widgets.map((w) => w.value)", outer["id"]) == [TINY]


def test_a_dropped_api_workflow_keeps_its_old_loader(page):
    page.evaluate("(prompt) => app.loadApiJson(prompt, 'old')", {"1": node("UnetLoaderGGUF", unet_name=TINY.upper())})
    assert prompt(page)["1"]["inputs"]["model_name"] == TINY


def test_an_installed_packs_loader_stays_until_the_switch(page):
    workflow = saved_with(page, "LoaderGGUFAdvanced", [TINY, "float32", "default", False])
    before = load(page, workflow)
    assert before["1"]["class_type"] == "LoaderGGUFAdvanced"

    command(page, "Nibble.Switch")

    ours = node("NibbleLoadModel", model_name=TINY, quantize="none", compute="auto", add_on="none")
    assert prompt(page) == before | {"1": ours}
    command(page, "Comfy.Undo")
    assert prompt(page) == before


CANCEL_UNDER_WAY = """() => {
    window.seen = [];
    app.api.addEventListener("progress", ({ detail: { value, max } }) => {
        if (value > 0 && seen.push(value / max) === 1) app.extensionManager.command.execute("Comfy.Interrupt");
    });
    app.api.addEventListener("execution_interrupted", () => (window.cancelled = true));
}"""


def test_quantizing_shows_its_size_and_report_and_can_be_cancelled(page, base):
    load(page, page.evaluate(browser.LAY_OUT, {"1": node("NibbleQuantizeFile", source=f"diffusion_models/{DENSE}")}))
    choose(page, "NibbleQuantizeFile", "preset", "Q8_0")
    expect(panel(page)).to_contain_text("As Q8_0: about")
    promised = panel(page).inner_text().split("about ")[1].splitlines()[0]
    run(page)
    expect(panel(page)).to_contain_text(f"-> {promised}")
    expect(panel(page)).to_contain_text("Largest relative errors")

    written = set((base / "output").rglob("*"))
    choose(page, "NibbleQuantizeFile", "source", "diffusion_models/demo/large.safetensors")
    expect(panel(page)).to_contain_text("Flux · BF16")
    page.evaluate(CANCEL_UNDER_WAY)
    run(page)
    page.wait_for_function("() => window.cancelled")
    assert 0 < page.evaluate("() => seen[0]") < 1
    assert {path for path in (base / "output").rglob("*") if path.is_file()} <= written


def test_text_from_a_file_stays_text(page, models):
    markup = "<img src=x onerror=window.hacked=1>"
    safetensors.torch.save_file({markup: torch.ones(4)}, models / "diffusion_models" / "odd.safetensors")
    page.evaluate("() => app.refreshComboInNodes()")
    load(page, page.evaluate(browser.LAY_OUT, {"1": node("NibbleInspect", source="diffusion_models/odd.safetensors")}))
    run(page)
    expect(panel(page)).to_contain_text(markup)
    page.wait_for_function("() => app.rootGraph.nodes[0].imgs?.[0]?.naturalWidth")
    assert page.evaluate("() => window.hacked") is None


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_template_is_its_api_workflow(page, example):
    wanted = json.loads(example.read_bytes())
    ids = {key: str(number) for number, key in enumerate(wanted, 1)}

    queued = load(page, json.loads((example.parents[1] / example.name).read_bytes()))

    assert queued.keys() == set(ids.values())
    for key, expected in wanted.items():
        inputs = {name: [ids[v[0]], v[1]] if isinstance(v, list) else v for name, v in expected["inputs"].items()}
        assert queued[ids[key]] == node(expected["class_type"], **queued[ids[key]]["inputs"] | inputs)
