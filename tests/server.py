"""Fixtures for one real ComfyUI server on loopback, with the pack in custom_nodes, that all tests share."""

import socket
import subprocess
import sys
import time

import pytest
import requests

from comfy_nibble.commands import comfyui

PATIENCE = 300  # seconds


def wait_for(attempt):
    deadline = time.monotonic() + PATIENCE
    while not (result := attempt()):
        assert time.monotonic() < deadline, "ComfyUI did not answer"
        time.sleep(0.1)
    return result


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The server's base directory. Its extra model paths add elsewhere/flux to the diffusion models."""
    base = tmp_path_factory.mktemp("comfyui")
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes" / "ComfyUI-Nibble").symlink_to(comfyui.PACK, target_is_directory=True)
    (base / "paths.yaml").write_text("other:\n  base_path: elsewhere\n  diffusion_models: flux\n")
    return base


@pytest.fixture(scope="session")
def call(base):
    """`call(route)` gets and `call(route, body)` posts; both return the reply's JSON."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--cpu", "--listen=127.0.0.1", f"--port={port}", "--disable-api-nodes", f"--base-directory={base}"]
    flags += ["--database-url=sqlite:///:memory:", f"--extra-model-paths-config={base / 'paths.yaml'}"]
    log = base / "server.log"
    with log.open("wb") as output, requests.Session() as session:
        session.trust_env = False  # no proxy
        server = subprocess.Popen([sys.executable, comfyui.find() / "main.py", *flags], stdout=output, stderr=output)

        def is_listening():
            assert server.poll() is None, log.read_text(errors="replace")
            return b"To see the GUI go to" in log.read_bytes()

        def call(route, body=None):
            url = f"http://127.0.0.1:{port}{route}"
            reply = session.request("POST" if body else "GET", url, json=body, timeout=PATIENCE)
            assert reply.ok, reply.text
            return reply.json()

        try:
            wait_for(is_listening)
            yield call
        finally:
            server.kill()
            server.wait()
