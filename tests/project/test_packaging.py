import re
import shlex
import subprocess
import sys

import pytest
from comfy_config import config_parser

from comfy_nibble import cli
from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.ops.host import contract


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_registrys_metadata_is_complete_but_for_the_owners_own():
    config = config_parser.extract_node_configuration(PACK)
    project, comfy = config.project, config.tool_comfy
    assert re.fullmatch(r"\d+\.\d+\.\d+", project.version)
    assert project.description and project.license.text == "MIT" and comfy.display_name
    assert project.supported_comfyui_version == f">={contract.OLDEST}"
    assert project.dependencies == (PACK / "requirements.txt").read_text(encoding="utf-8").split()


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_a_commands_help_has_examples_that_it_accepts(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        _, unknown = cli.build_parser().parse_known_args(shlex.split(example)[1:])
        assert set(unknown) <= {"--lowvram"}  # ComfyUI's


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


@pytest.mark.slow
def test_loading_the_pack_imports_no_compiler(tmp_path):
    imported = {name.split(".")[0] for name in python(LOAD_AS_COMFYUI_DOES, PACK, cwd=tmp_path)}
    assert "comfy_nibble" in imported
    assert not imported & {"numba", "llvmlite", "triton"}


def test_the_command_shows_its_help_without_importing_torch(tmp_path):
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); from comfy_nibble import cli; cli.build_parser()"
    assert "torch" not in python(f"{code}; print(*sys.modules)", PACK / "__init__.py", cwd=tmp_path)
