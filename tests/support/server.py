"""Fixtures for one real ComfyUI server on loopback, with the pack in custom_nodes, that all tests share."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time

import pytest
import requests

from comfy_nibble.commands import comfyui

PATIENCE = 300  # seconds
FOLDER = "ComfyUI-Nibble 0.1 (copy)"  # a name under which ComfyUI alone serves none of our files


def wait_for(attempt):
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        assert time.monotonic() < deadline, "ComfyUI did not answer"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def serving(base, *more_flags, folder=FOLDER):
    """Gives `call`: `call(route)` gets and `call(route, body)` posts, both for JSON. `call.url` is the server's."""
    (base / "custom_nodes").mkdir(exist_ok=True)
    if sys.platform == "win32":  # where a link needs a privilege
        shutil.copytree(comfyui.PACK, base / "custom_nodes" / folder, ignore=shutil.ignore_patterns(".*", "build"))
    else:
        (base / "custom_nodes" / folder).symlink_to(comfyui.PACK, target_is_directory=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--cpu", "--listen=127.0.0.1", f"--port={port}", "--disable-api-nodes", f"--base-directory={base}"]
    flags += ["--database-url=sqlite:///:memory:", *more_flags]
    log = base / "server.log"
    with log.open("wb") as output, requests.Session() as session:
        session.trust_env = False  # no proxy
        server = subprocess.Popen([sys.executable, comfyui.find() / "main.py", *flags], stdout=output, stderr=output)

        def is_listening():
            assert server.poll() is None, log.read_text(errors="replace")
            return b"To see the GUI go to" in log.read_bytes()

        def call(route, body=None):
            reply = session.request("POST" if body else "GET", call.url + route, json=body, timeout=PATIENCE)
            assert reply.ok, reply.text
            return reply.json()

        call.url, call.session, call.pid = f"http://127.0.0.1:{port}", session, server.pid
        call.base = base
        try:
            wait_for(is_listening)
            yield call
        finally:
            server.kill()
            server.wait()


def finished(call, workflow):
    """The history of a workflow that was accepted whole and has ended."""
    reply = call("/prompt", {"prompt": workflow})
    assert reply["node_errors"] == {}
    return wait_for(lambda: call(f"/history/{reply['prompt_id']}"))[reply["prompt_id"]]


def outputs(call, workflow):
    history = finished(call, workflow)
    assert history["status"]["completed"], history["status"]["messages"][-1]
    return history["outputs"]


def with_other_pack(base):
    (base / "custom_nodes").mkdir()
    shutil.copy(comfyui.PACK / "tests" / "support" / "other_pack.py", base / "custom_nodes")
    return base


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The server's base directory. Its extra model paths add elsewhere/flux to the diffusion models."""
    base = with_other_pack(tmp_path_factory.mktemp("comfyui"))
    (base / "paths.yaml").write_text("other:\n  base_path: elsewhere\n  diffusion_models: flux\n")
    return base


@pytest.fixture(scope="session")
def call(base):
    with serving(base, f"--extra-model-paths-config={base / 'paths.yaml'}") as call:
        yield call
