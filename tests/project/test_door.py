"""Only ops/host touches what is private to ComfyUI, and the start-up check notices a change to any of it."""

import ast
import functools
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

from comfy_nibble.commands import comfyui
from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import contract

FOLDERS = ("commands", "kernels", "loaders", "nodes", "ops", "parallel", "quantize")
DOOR = comfyui.PACK / "ops" / "host"
OUTSIDE = sorted(
    path
    for path in (*comfyui.PACK.glob("*.py"), *(p for name in FOLDERS for p in (comfyui.PACK / name).rglob("*.py")))
    if DOOR not in path.parents
)
# Modules that node packs have no business with, underscore names, and globals that hold ComfyUI's state.
PRIVATE_NAME = re.compile(
    r"^(comfy_aimdo|execution|comfy\.(memory_management|model_prefetch|pinned_memory))\b|\._[a-z]"
    r"|^comfy\.\w+\.[A-Z_]{5,}\b|^folder_paths\.(filename_list_cache|cache_helper|folder_names_and_paths)"
    r"|\.current_loaded_models"
)
# What ComfyUI keeps for itself on patchers, models, layers, adapters and storages, under a name without an underscore.
BOOKKEEPING = re.compile(
    r"patches_uuid|backup|backup_buffers|cached_patcher_init|clone_base_uuid|get_clone_model_override|pinned"
    r"|hook_backup|hook_patches|cached_hook_patches|current_hooks|object_patches_backup|weight_wrapper_patches"
    r"|injections|current_weight_patches_uuid|model_loaded_weight_memory|model_lowvram|current_patcher"
    r"|dynamic_(vbars|pins|patchers)|(weight|bias)(_lowvram)?_function|is_lowvram_patch|loaded_keys"
    r"|comfy_(patched|cast|force_cast)_weights|comfy_force_forward|forward_comfy_cast_weights|\w+_comfy_model_dtype"
    r"|prompt_worker|_comfy_\w+"
)


@functools.cache
def comfyuis_underscore_names():
    """Those of its core that torch and kitchen do not have too."""

    def names(paths):
        return {name for path in paths for name in re.findall(r"(?:\.|def |\")(_[a-z]\w*)", path.read_text("utf-8"))}

    def sources(*modules):
        return [Path(pkgutil.resolve_name(module).__file__) for module in modules]

    core = names(sources("comfy.ops", "comfy.model_patcher", "comfy.model_management", "comfy.model_prefetch"))
    others = sources("torch.nn.modules.module", "torch.nn.modules.conv", "comfy_kitchen.tensor.base")
    return (core | {"_forward"}) - names(others)


def offences(source):
    tree = ast.parse(source)
    found = {need.name for need in contract.needs_in(tree) if PRIVATE_NAME.search(need.name)}
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node in tree.body}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.keyword(arg=str(name)):
                pass
            case ast.FunctionDef(name=name) if name not in own:
                pass
            case _:
                continue
        if BOOKKEEPING.fullmatch(name) or name in comfyuis_underscore_names():
            found.add(name)
    if re.search(r"""sys\.modules.*["']comfy\b(?!_nibble)|["']comfy\.[\w.]+["'] (not )?in sys\.modules""", source):
        found.add("a look into sys.modules")
    return sorted(found)


def test_no_file_outside_the_door_touches_comfyuis_private_state():
    found = {path.relative_to(comfyui.PACK).as_posix(): offences(path.read_text("utf-8")) for path in OUTSIDE}
    lines = [f"{path}: {', '.join(names)}" for path, names in found.items() if names]
    if lines:
        pytest.fail("\n".join(["These belong behind ops/host:", *lines]), pytrace=False)


@pytest.mark.parametrize(
    "source",
    [
        "import comfy.ops; comfy.ops._quantized_apply",
        "from comfy import model_management as mm; mm.STREAM_AIMDO_CAST_BUFFERS.clear()",
        "import comfy_aimdo.model_mmap; comfy_aimdo.model_mmap.ModelMMAP",
        "layer._v_signature = None",
        "getattr(layer, '_v', None)",
        "vars(layer).update(weight_function=[])",
        "class Ours:\n def _load_list(self): ...",
        "'comfy.model_management' in sys.modules",
    ],
)
def test_each_way_past_the_door_is_seen(source):
    assert offences(source)


def faults_of(source, monkeypatch):
    monkeypatch.setattr(contract, "needs", lambda: tuple(contract.needs_in(ast.parse(textwrap.dedent(source)))))
    return contract.faults()


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import comfy.ops\ncomfy.ops.gone()", "has no comfy.ops.gone"),
        ("from comfy.ops import gone\ngone", "has no comfy.ops.gone"),
        ("import comfy.ops\ncomfy.ops.cast_bias_weight(layer, renamed=1)", "has changed comfy.ops.cast_bias_weight"),
        ("import comfy.ops\ncomfy.ops.uncast_bias_weight(layer)", "has changed comfy.ops.uncast_bias_weight"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n gone: int", "has no .*ModelPatcher.gone"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n def load(self, renamed): ...", "has changed"),
        ("added_in('0.29.0', 'comfy.ops.gone')", "has no comfy.ops.gone"),
    ],
)
def test_the_start_up_check_derives_names_and_signatures_from_source(monkeypatch, source, fault):
    assert re.match(fault, faults_of(source, monkeypatch)[0])


def test_what_a_later_comfyui_adds_is_not_asked_of_this_one(monkeypatch):
    assert faults_of("added_in('999.0', 'comfy.ops.to_come')", monkeypatch) == []
    assert contract.added_in("999.0", "comfy.ops.to_come") is None


def test_the_installed_comfyui_has_all_that_the_door_uses():
    assert contract.faults() == []


def test_removing_any_name_that_the_door_uses_stops_the_start(monkeypatch):
    removed = 0
    for need in contract.needs():
        path, _, leaf = need.name.rpartition(".")
        if not path or need.since != contract.OLDEST or need.is_on_instances:
            continue
        owner = pkgutil.resolve_name(path)
        if leaf not in getattr(owner, "__dict__", ()) or inspect.ismodule(vars(owner)[leaf]):
            continue
        if inspect.isclass(owner) and (not owner.__module__.startswith("comfy") or hasattr(owner.__base__, leaf)):
            continue
        with monkeypatch.context() as changed, pytest.raises(NibbleError, match="Update ComfyUI"):
            changed.delattr(owner, leaf)
            changed.setattr(contract, "needs", lambda need=need: (need,))
            contract.require_host()
        removed += 1
    assert removed > 30
