"""ops/ stays shallow, and its tensor library needs no ComfyUI and keeps kitchen's private names in one file."""

import ast
import functools
from pathlib import Path

from comfy_nibble.ops.host.contract import HOST_MODULES

OPS = Path(__file__).resolve().parents[2] / "ops"
TREES = {
    ".".join(["comfy_nibble.ops", *path.relative_to(OPS).with_suffix("").parts]): ast.parse(path.read_bytes())
    for path in OPS.rglob("*.py")
}


def imported(module):
    names = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


@functools.cache
def longest_chain(module):
    return module, *max(map(longest_chain, imported(module) & TREES.keys()), key=len, default=())


def test_no_chain_of_imports_is_longer_than_eight_modules():
    chain = max(map(longest_chain, TREES), key=len)
    assert 2 <= len(chain) <= 8, chain


def test_the_tensor_library_imports_no_comfyui():
    library = {f"comfy_nibble.ops.{path.stem}" for path in OPS.glob("*.py")}
    names = {name for module in library for name in imported(module)}
    assert not {name.partition(".")[0] for name in names} & HOST_MODULES
    assert names & TREES.keys() - library == {"comfy_nibble.ops.mapped.watching"}


def test_one_module_knows_what_a_quantized_tensor_is_made_of():
    def attributes(tree):
        return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}

    knowing = [module for module, tree in TREES.items() if attributes(tree) & {"_qdata", "_params", "_layout_cls"}]
    assert knowing == ["comfy_nibble.ops.parts"]
