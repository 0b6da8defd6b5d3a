"""ComfyUI as its own main.py starts it (memory management, model paths, custom nodes), but with no port open."""

import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.commands.workflow import Workflow, node_label
from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import consequences, main_script
from comfy_nibble.ops.host.consequences import Use

NO_GPU = 3
GPU_PROBE = f"""
import runpy, sys
runpy.run_path(sys.argv[1])
from comfy_nibble.commands.comfyui import has_gpu
sys.exit(0 if has_gpu() else {NO_GPU})
"""


def lacks_gpu() -> bool:
    """Asked in another process, because main.py must set up CUDA's allocator before torch is imported."""
    probe = subprocess.run([sys.executable, "-c", GPU_PROBE, PACK / "__init__.py"], capture_output=True)
    return probe.returncode == NO_GPU


def start(folder: Path, scratch: Path, flags: Sequence[str]) -> ModuleType:
    """Returns ComfyUI's main.py, for `execute`. Only after this can ComfyUI be imported."""
    try:
        main = main_script.run_main(folder, scratch, flags, lacks_gpu)
    except ModuleNotFoundError as error:
        raise NibbleError(
            f"ComfyUI needs {error.name}, which {sys.executable} lacks. Run nibble with the Python that runs ComfyUI."
        ) from error
    consequences.require(Use.RUN)

    import comfy.model_management
    import nodes

    from comfy_nibble.ops.host import prompt_queue

    # Not only a courtesy: ComfyUI's log capture raises if a progress bar is the first thing printed.
    print(f"ComfyUI in {folder} runs on {comfy.model_management.get_torch_device()}", file=sys.stderr)
    if "NibbleLoadModel" not in nodes.NODE_CLASS_MAPPINGS:  # the pack need not be in custom_nodes
        prompt_queue.load_pack(PACK)
    return main


def execute(main: ModuleType, workflow: Workflow) -> dict[str, dict[str, Any]]:
    """Returns what each output node showed."""
    from comfy_nibble.ops.host import prompt_queue

    prompt_id = str(uuid.uuid4())
    workflow = _with_installed_nodes(workflow)
    result = prompt_queue.execute(main, workflow, prompt_id, _output_nodes(workflow, prompt_id))
    if result.failure:
        node_id, cause = result.failure
        raise NibbleError(f"{node_label(workflow, node_id)} failed: {cause}\n(--verbose shows where.)")
    return result.shown


def _with_installed_nodes(workflow: Workflow) -> Workflow:
    import nodes

    from comfy_nibble.nodes import migration
    from comfy_nibble.ops.host import prompt_queue

    for node in workflow.values():  # the server does this for our own nodes only
        migration.respell(node)
    workflow = prompt_queue.as_posted(workflow)
    used = {node["class_type"] for node in workflow.values()}
    if missing := sorted(used - nodes.NODE_CLASS_MAPPINGS.keys()):
        raise NibbleError(f"ComfyUI has no node named {', '.join(missing)}. Install the pack that provides it.")
    return workflow


def _output_nodes(workflow: Workflow, prompt_id: str) -> list[str]:
    """The server would run the sound ones. Here, one bad output refuses them all."""
    from comfy_nibble.ops.host import prompt_queue

    validation = prompt_queue.validate(workflow, prompt_id)
    if validation.node_faults:
        lines = [f"{node_label(workflow, node_id)}: {fault}" for node_id, fault in validation.node_faults]
        advice = "Correct it there or with --set. A model's file must be in one of ComfyUI's model folders."
        raise NibbleError("\n  ".join(["The workflow cannot run:", *lines]) + f"\n{advice}")
    if validation.refusal is not None:
        raise NibbleError(f"The workflow cannot run: {validation.refusal}")
    return validation.output_nodes
