"""ComfyUI as its own main.py starts it (memory management, model paths, custom nodes), but with no port open."""

import importlib.util
import logging
import subprocess
import sys
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.commands.workflow import Workflow, node_label
from comfy_nibble.errors import NibbleError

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


def is_worth_showing(record: logging.LogRecord) -> bool:
    """Without --verbose: nothing about the web page, and no traceback of a fault that we report ourselves."""
    is_reported = record.module == "execution" and record.levelno == logging.ERROR
    is_about_page = record.module in ("frontend_management", "user_manager")
    return logging.root.isEnabledFor(logging.INFO) or not (is_reported or is_about_page)


def start(folder: Path, scratch: Path, flags: Sequence[str]) -> ModuleType:
    """Runs main.py up to where it would listen, and returns it. Once in a process."""
    sys.path.insert(0, str(folder))
    sys.argv = [
        str(folder / "main.py"),
        "--quick-test-for-ci",  # exit when the start-up is done
        "--disable-api-nodes",  # they need a signed-in browser
        "--verbose=WARNING",
        f"--front-end-root={scratch}",  # no page is served
        # A start empties the temp folder and locks the database, and a running ComfyUI may be using its own.
        f"--temp-directory={scratch}",
        "--database-url=sqlite:///:memory:",
        *flags,
    ]
    import comfy.options

    comfy.options.enable_args_parsing()
    from comfy.cli_args import args

    args.cpu = args.cpu or (args.directml is None and lacks_gpu())
    logging.root.addFilter(is_worth_showing)

    # Under any other name main.py leaves out --cuda-device and its choice of allocator.
    spec = importlib.util.spec_from_file_location("__main__", sys.argv[0])
    assert spec and spec.loader
    main = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(main)
    except SystemExit as stop:
        if stop.code:
            raise
    except ModuleNotFoundError as error:
        raise NibbleError(
            f"ComfyUI needs {error.name}, which {sys.executable} lacks. Run nibble with the Python that runs ComfyUI."
        ) from error

    import comfy.model_management
    import nodes
    import server

    # Not only a courtesy: ComfyUI's log capture raises if a progress bar is the first thing printed.
    print(f"ComfyUI in {folder} runs on {comfy.model_management.get_torch_device()}", file=sys.stderr)
    loop = server.PromptServer.instance.loop
    if "NibbleLoadModel" not in nodes.NODE_CLASS_MAPPINGS:  # the pack need not be in custom_nodes
        loop.run_until_complete(nodes.load_custom_node(str(PACK)))
    return main


def validate(workflow: Workflow, prompt_id: str) -> tuple[Workflow, list[str]]:
    """What POST /prompt does: returns the workflow to run and its output nodes. One bad output refuses them all."""
    import execution
    import nodes
    import server

    from comfy_nibble.nodes import migration

    host = server.PromptServer.instance
    for node in workflow.values():  # the server does this for our own nodes only
        migration.respell(node)
    workflow = host.trigger_on_prompt({"prompt": workflow})["prompt"]
    host.node_replace_manager.apply_replacements(workflow)
    if missing := sorted({node["class_type"] for node in workflow.values()} - nodes.NODE_CLASS_MAPPINGS.keys()):
        raise NibbleError(f"ComfyUI has no node named {', '.join(missing)}. Install the pack that provides it.")
    valid, error, outputs, faults = host.loop.run_until_complete(execution.validate_prompt(prompt_id, workflow, None))
    if faults:
        lines = [
            f"{node_label(workflow, node_id)}: {reason['message']}: {reason['details']}"
            for node_id, fault in faults.items()
            for reason in fault["errors"]
        ]
        advice = "Correct it there or with --set. A model's file must be in one of ComfyUI's model folders."
        raise NibbleError("\n  ".join(["The workflow cannot run:", *lines]) + f"\n{advice}")
    if not valid:
        raise NibbleError(f"The workflow cannot run: {error['message']}. {error['details']}".strip())
    return workflow, outputs


class Finished(Exception):
    """Ends ComfyUI's worker loop."""


def execute(main: ModuleType, workflow: Workflow) -> dict[str, dict[str, Any]]:
    """Runs the workflow in ComfyUI's own worker loop, on this thread. Returns what each output node showed."""
    import execution
    import server

    class OneJob(execution.PromptQueue):
        def task_done(self, *args: Any, **kwargs: Any) -> None:
            super().task_done(*args, **kwargs)
            raise Finished

    host, prompt_id = server.PromptServer.instance, str(uuid.uuid4())
    workflow, outputs = validate(workflow, prompt_id)
    # Nodes post progress to the server's loop, and some wait on it.
    threading.Thread(target=host.loop.run_until_complete, args=(host.publish_loop(),), daemon=True).start()
    queue = OneJob(host)
    queue.put((0, prompt_id, workflow, {}, outputs, {}))
    try:
        main.prompt_worker(queue, host)
    except Finished:
        pass
    history = queue.get_history(prompt_id)[prompt_id]
    if not history["status"]["completed"]:
        _, failure = history["status"]["messages"][-1]
        cause = failure.get("exception_message", "It was interrupted.").strip()
        raise NibbleError(f"{node_label(workflow, failure['node_id'])} failed: {cause}\n(--verbose shows where.)")
    shown: dict[str, dict[str, Any]] = history["outputs"]
    return shown
