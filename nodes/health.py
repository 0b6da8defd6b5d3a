"""The page's routes to the doctor and to safe mode."""

import asyncio
import logging
import subprocess
import sys
from pathlib import Path

import nodes
from aiohttp import web

from comfy_nibble import safety
from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import consequences

_PACK = Path(__file__).resolve().parents[1]
# Of this server's flags, those that decide how a model runs. Its device is in the environment.
_PASSED_ON = (
    *("--cpu", "--gpu-only", "--highvram", "--lowvram", "--novram", "--force-fp16", "--force-fp32"),
    *("--disable-dynamic-vram", "--enable-dynamic-vram", "--disable-async-offload", "--disable-pinned-memory"),
    *("--cuda-malloc", "--disable-cuda-malloc", "--disable-mmap", "--fast-disk"),
)
_examining = asyncio.Lock()


async def status(request: web.Request) -> web.Response:
    problems = [consequences.explained(cost) for cost in consequences.losses()]
    return web.json_response({"safe": safety.is_on(), "problems": problems})


async def set_safe(request: web.Request) -> web.Response:
    try:
        is_on = await request.json()
    except (ValueError, RecursionError):
        is_on = None
    if not isinstance(is_on, bool):
        raise web.HTTPBadRequest(text="Send true or false.")
    try:
        safety.set_on(is_on)
    except NibbleError as error:
        raise web.HTTPInternalServerError(text=str(error)) from error
    return await status(request)


async def run_doctor(request: web.Request) -> web.Response:
    """Nothing of the request reaches the command."""
    if _examining.locked():
        raise web.HTTPConflict(text="The doctor is already running. Try again in a minute.")
    async with _examining:
        return web.Response(text=await asyncio.to_thread(_doctors_report))


def _doctors_report() -> str:
    comfyui = Path(nodes.__file__).parent
    flags = [flag for flag in _PASSED_ON if flag in sys.argv]
    command = [sys.executable, str(_PACK), "doctor", f"--comfyui={comfyui}", *flags]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if not done.stdout:  # its traceback has private paths, and this text is for pasting into a report
        logging.error("Nibble: the doctor could not run:\n%s", done.stderr)
    return done.stdout or "The doctor could not run. ComfyUI's log says why."
