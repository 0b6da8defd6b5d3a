"""Makes the template browser's workflows and thumbnails from example_workflows/api, in ComfyUI's own page."""

import io
import json
import tempfile
from pathlib import Path

from PIL import Image

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.tests.support import browser, server

EXAMPLES = PACK / "example_workflows"
# A thumbnail shows the node that its template is about, with no word about missing files.
FRAME = """(kind) => {
    const node = app.rootGraph.nodes.findLast((node) => node.type === kind);
    for (const other of app.rootGraph.nodes) other.has_errors = false;
    app.canvas.ds.scale = 1;
    app.canvas.ds.offset = [660 - node.pos[0] - node.size[0] / 2, 415 - node.pos[1] - node.size[1] / 2];
    app.canvas.draw(true, true);
}"""
SUBJECTS = "NibbleParallel", "NibbleCalibrate", "NibbleSaveModel", "NibbleLoadModel"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as base,
        server.serving(Path(base), folder="ComfyUI-Nibble") as call,
        browser.opened(call) as page,
    ):
        page.add_style_tag(content=".nibble-panel { color: transparent !important }")
        for source in sorted((EXAMPLES / "api").glob("*.json")):
            workflow = page.evaluate(browser.LAY_OUT, json.loads(source.read_bytes()))
            lines = [",\n".join(json.dumps(item) for item in workflow[part]) for part in ("nodes", "links")]
            counts = json.dumps({key: workflow[key] for key in ("version", "last_node_id", "last_link_id")})
            text = f'{counts[:-1]}, "nodes": [\n{lines[0]}\n], "links": [\n{lines[1]}\n]}}\n'
            (EXAMPLES / source.name).write_text(text, encoding="utf-8", newline="\n")
            kinds = {node["type"] for node in workflow["nodes"]}
            page.evaluate(FRAME, next(kind for kind in SUBJECTS if kind in kinds))
            page.wait_for_timeout(500)
            shot = page.screenshot(clip={"x": 420, "y": 160, "width": 480, "height": 480})
            Image.open(io.BytesIO(shot)).convert("RGB").save(EXAMPLES / f"{source.stem}.jpg", quality=60, optimize=True)
            print(EXAMPLES / source.name)


if __name__ == "__main__":
    main()
