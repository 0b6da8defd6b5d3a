"""Workflows for other GGUF packs, built and saved in the real page with the loaders of tests/support/other_pack.py."""

import json

from comfy_nibble.tests.support import browser
from comfy_nibble.tests.support.workflows import node

# No file is the first of its list, which is what a lost value becomes.
MODEL, OTHER_MODEL = "demo/tiny-flux-Q4_0.gguf", "demo/z.gguf"
CLIP, T5, OTHER_T5 = "l.safetensors", "t5.gguf", "more/t5-Q4_0.gguf"
ADVANCED = {"dequant_dtype": "float32", "patch_dtype": "default", "patch_on_device": True}
PROMPT = {
    "1": node("LoaderGGUFAdvanced", gguf_name=MODEL, **ADVANCED),
    "2": node("DualCLIPLoaderGGUFDynamicVRAM", clip_name1=CLIP, clip_name2=T5, type="flux"),
    "3": node("ModelSamplingSD3", model=["1", 0], shift=7),
    "4": node("CLIPTextEncode", clip=["2", 0], text="a red cube"),
    "5": node("PreviewAny", source=["3", 0]),
}
# The installed loaders, as the ones of ComfyUI-GGUF that have the same inputs. The test server lacks those.
AS_MISSING = {"LoaderGGUFAdvanced": "UnetLoaderGGUFAdvanced", "gguf_name": "unet_name", "DynamicVRAM": ""}

_TOOLS = """
    const root = app.rootGraph;
    const find = (graph, kind) => graph.nodes.find((node) => node.type.includes(kind));
    const set = (node, name, value) => (node.widgets.find((widget) => widget.name === name).value = value);
    const promote = (node, name) => {
        const slot = node.inputs[node.findInputSlot(name)];
        node.graph.addInput(name, slot.type).connect(slot, node);
    };
    const wrap = (...nodes) => root.convertToSubgraph(new Set(nodes)).node;
    const [model, clip, shift] = [1, 2, 3].map((id) => root.getNodeById(id));
"""
_PROMOTED = f"""
    const host = wrap(model, clip, shift), inner = host.subgraph;
    for (const name of ["gguf_name", "dequant_dtype", "patch_on_device"]) promote(find(inner, "Advanced"), name);
    promote(find(inner, "Sampling"), "shift");
    for (const name of ["clip_name2", "type"]) promote(find(inner, "Dual"), name);
    set(host, "gguf_name", "{OTHER_MODEL}");
    set(host, "shift", 2);
    set(host, "clip_name2", "{OTHER_T5}");
"""
EDITS = {
    "plain": "",
    "primitive and reroute": f"""
        const primitive = LiteGraph.createNode("PrimitiveNode");
        root.add(primitive);
        primitive.connect(0, clip, "clip_name2");
        primitive.widgets[0].value = "{OTHER_T5}";
        primitive.applyToGraph();
        root.createReroute([320, 20], root.getLink(shift.inputs[0].link));
    """,
    "promoted": _PROMOTED,
    "nested, and used twice": f"""{_PROMOTED}
        const outer = wrap(host);
        for (const name of ["dequant_dtype", "gguf_name", "clip_name2"]) promote(outer.subgraph.nodes[0], name);
        set(outer, "gguf_name", "{MODEL}");
        const second = LiteGraph.createNode(outer.type);
        root.add(second);
        set(second, "gguf_name", "{OTHER_MODEL}");
        set(second, "clip_name2", "{T5}");
    """,
    "app": """
        const controls = [[model, 0], [model, 1], [clip, 1]].map(([node, n]) => node.widgets[n]);
        const inputs = controls.map(({ widgetId, name }) => [widgetId, name]);
        inputs[2][0] = 2; // as earlier front ends name a node
        root.extra.linearData = { inputs, outputs: [5] };
    """,
}


def saved(page, edit):
    """The text of the workflow's file."""
    page.evaluate(browser.LAY_OUT, PROMPT)
    page.evaluate(f"() => {{ {_TOOLS} {EDITS[edit]} }}")
    return page.evaluate("() => JSON.stringify(app.rootGraph.serialize())")


def with_pack_missing(text):
    for installed, missing in AS_MISSING.items():
        text = text.replace(installed, missing)
    return text


def from_windows(text):
    for name in (MODEL, OTHER_MODEL, OTHER_T5):
        text = text.replace(json.dumps(name), json.dumps(name.replace("/", "\\").upper()))
    return text
