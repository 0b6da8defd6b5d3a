import os
import shutil
import subprocess
import sys
import zipfile

from comfy_nibble.commands.comfyui import PACK

NOT_SHIPPED = {"benchmarks", "demo", "scripts", "tests"}


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_wheel_holds_every_module_and_nothing_for_development(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(PACK, source, ignore=shutil.ignore_patterns(".*", "build", "output", "__pycache__", "*.egg-info"))
    modules = [path.relative_to(source) for path in source.rglob("*.py")]
    shipped = {f"comfy_nibble/{path.as_posix()}" for path in modules if path.parts[0] not in NOT_SHIPPED}

    python("import sys; sys.path.pop(0); import setuptools.build_meta as b; b.build_wheel('..')", cwd=source)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path / "installed")
    assert {name for name in names if name.endswith(".py")} == shipped
    assert not NOT_SHIPPED & {name.split("/")[1] for name in names}
    assert any(name.endswith("/LICENSE") for name in names)
    entry_point = "import importlib.metadata as m; m.distribution('comfyui-nibble').entry_points['nibble'].load()()"
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    assert "run" in python(entry_point, "--help", cwd=tmp_path, env=installed)


LOAD_AS_COMFYUI_DOES = """
import asyncio, os, sys
sys.path.insert(0, os.environ["COMFYUI_PATH"])
from comfy.cli_args import args
args.cpu, args.base_directory, args.front_end_root = True, ".", "."
import nodes, server

async def load():
    server.PromptServer(asyncio.get_running_loop())
    await nodes.init_public_apis()
    # torch and kitchen import Triton themselves. Forget that, so that an import by the pack shows.
    for name in [name for name in sys.modules if name.split(".")[0] in ("numba", "llvmlite", "triton")]:
        del sys.modules[name]
    before = set(sys.modules)
    assert await nodes.load_custom_node(sys.argv[1])
    print(*set(sys.modules) - before)

asyncio.run(load())
"""


def test_loading_the_pack_imports_no_compiler(tmp_path):
    imported = {name.split(".")[0] for name in python(LOAD_AS_COMFYUI_DOES, PACK, cwd=tmp_path)}
    assert "comfy_nibble" in imported
    assert not imported & {"numba", "llvmlite", "triton"}


def test_the_command_shows_its_help_without_importing_torch(tmp_path):
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); from comfy_nibble import cli; cli.build_parser()"
    assert "torch" not in python(f"{code}; print(*sys.modules)", PACK / "__init__.py", cwd=tmp_path)
