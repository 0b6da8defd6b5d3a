"""Only ops/host touches what is private to ComfyUI, and the start-up check notices a change to any of it."""

import ast
import functools
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import comfy.model_patcher
import pytest

from comfy_nibble.commands import comfyui
from comfy_nibble.ops.host import consequences, contract
from comfy_nibble.ops.host.consequences import Use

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


def faults_of(source):
    return [fault.text for fault in contract.faults(contract.needs_in(ast.parse(source)))]


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import comfy.ops\ncomfy.ops.gone()", "has no comfy.ops.gone"),
        ("from comfy.ops import gone\ngone", "has no comfy.ops.gone"),
        ("import comfy.ops\ncomfy.ops.cast_bias_weight(layer, renamed=1)", "has changed comfy.ops.cast_bias_weight"),
        ("import comfy.ops\ncomfy.ops.uncast_bias_weight(layer)", "has changed comfy.ops.uncast_bias_weight"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n gone: int", "has no .*ModelPatcher.gone"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n def load(self, renamed): ...", "has changed"),
        # The module has namesakes of these, which belong to other objects.
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n weight: int", "has no .*ModelPatcher.weight"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n model_lowvram: int", "has no"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n def unpin_weight(self): ...", "has changed"),
        ("@mirrors('comfy.model_patcher.ModelPatcher')\nclass P:\n def __call__(self): ...", "has no"),
        ("@mirrors('comfy.ops', if_present='comfy.sd')\nclass P:\n _gone: int", "has no comfy.ops._gone"),
        ("import comfy.ops\ncomfy.ops.cast_bias_weight(layer, renamed=1, **more)", "has changed"),
        ("added_in('0.29.0', 'comfy.ops.gone')", "has no comfy.ops.gone"),
    ],
)
def test_the_start_up_check_derives_names_and_signatures_from_source(source, fault):
    assert re.match(fault, faults_of(source)[0])


def test_what_a_later_comfyui_adds_is_not_asked_of_this_one():
    assert faults_of("added_in('999.0', 'comfy.ops.to_come')") == []
    assert faults_of("@mirrors('comfy.to_come', if_present='comfy.to_come')\nclass P:\n name: int") == []
    assert contract.added_in("999.0", "comfy.ops.to_come") is None


def test_the_installed_comfyui_has_all_that_the_door_uses():
    assert contract.faults() == []


def test_another_packs_wrapper_of_a_method_is_no_fault(monkeypatch):
    own = comfy.model_patcher.ModelPatcher.load
    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "load", lambda me, where=None, **rest: own(me, where, **rest))
    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "__init__", lambda *args, **kwargs: None)
    assert contract.faults() == []


def test_each_private_name_that_the_door_spells_as_a_string_is_declared():
    declared = {need.name.rpartition(".")[2] for need in contract.needs()}
    nodes = [node for path in DOOR.glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    private = {text for text in strings if re.fullmatch(r"_[a-z]\w*", text)}
    assert "_comfy_source_path" in private
    assert private <= declared


def test_each_cost_is_for_a_place_that_uses_comfyui():
    places = {need.place for need in contract.needs()}
    assert consequences._COSTS.keys() <= places | {place.partition(".")[0] for place in places}


ASK_FIRST = "nodes/panel/files.py", "loaders/building/diffusion.py"  # they do without, if quantizing is refused


@pytest.mark.parametrize(
    ("use", "folders"),
    [
        (Use.TEXT_ENCODERS, ("loaders/text",)),
        (Use.QUANTIZING, ("quantize", "nodes/calibrate.py", "nodes/quantize.py", *ASK_FIRST)),
        (Use.PARALLEL, ("parallel",)),
        (Use.RUN, ("commands",)),
    ],
)
def test_a_module_whose_fault_spares_the_loaders_is_used_only_by_what_is_refused(use, folders):
    modules = [path.stem for path in DOOR.glob("*.py") if consequences.costs_of(path.stem) == (use,)]
    imported = re.compile(rf"ops\.host(\.| import .*\b)({'|'.join(modules)})\b")
    users = [path.relative_to(comfyui.PACK).as_posix() for path in OUTSIDE if imported.search(path.read_text("utf-8"))]
    assert users
    assert [user for user in users if not user.startswith(folders)] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has imported torch")
def test_a_sample_of_renames_and_new_signatures_is_noticed_and_gives_no_wrong_picture():
    command = [sys.executable, comfyui.PACK / "scripts" / "rename_host.py", "--sample=8"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 8 noticed" in done.stdout
