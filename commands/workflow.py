"""Workflows in ComfyUI's API format: reading one, and changing an input from the command line."""

import argparse
import contextlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from comfy_nibble.commands import texts
from comfy_nibble.errors import NibbleError

Workflow = dict[str, dict[str, Any]]  # node id -> {"class_type": ..., "inputs": {...}}
EXPORT_ADVICE = "Open it in ComfyUI and choose File > Export (API)."


def is_node(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("class_type"), str) and type(value.get("inputs")) is dict


def _is_link(value: object) -> bool:
    """[a node's id, the number of its output]"""
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def read(path: Path) -> Workflow:
    text = texts.read(path)
    try:
        content = texts.parse_json(text)
    except ValueError as error:
        raise NibbleError(f"{path} is not JSON ({error}). {EXPORT_ADVICE}") from error
    if isinstance(content, dict) and "prompt" in content and not is_node(content["prompt"]):
        content = content["prompt"]  # the body of a POST /prompt
    if not isinstance(content, dict) or not content:
        raise NibbleError(f"{path} holds no workflow. Make one in ComfyUI with File > Export (API).")
    if isinstance(content.get("nodes"), list):
        raise NibbleError(f"{path} is in the editor's format, not the API format. {EXPORT_ADVICE}")
    for node_id, node in content.items():
        if not is_node(node):
            raise NibbleError(f"{path}: node {node_id} lacks its class_type or inputs. {EXPORT_ADVICE}")
        if not isinstance(node.get("_meta", {}), dict):
            raise NibbleError(f"{path}: the _meta of node {node_id} is not a JSON object. {EXPORT_ADVICE}")
        for name, value in node["inputs"].items():
            if _is_link(value) and value[0] not in content:
                raise NibbleError(f"{path}: {node_id}.{name} is linked to node {value[0]}, which is missing.")
    return content


def node_label(workflow: Workflow, node_id: str) -> str:
    return f"Node {node_id} ({workflow[node_id]['class_type']})"


class Setting(NamedTuple):
    node: str
    input: str
    text: str


def parse_setting(argument: str) -> Setting:
    if match := re.fullmatch(r"([^.=]+)\.([^=]+)=(.*)", argument, re.DOTALL):
        return Setting(*match.groups())
    raise argparse.ArgumentTypeError(f"{argument!r} is not of the form NODE.INPUT=VALUE")


def find_node(workflow: Workflow, name: str) -> str:
    """The id of the one node that has this id, title or class."""
    if name in workflow:
        return name
    found = [key for key, node in workflow.items() if name in (node["class_type"], node.get("_meta", {}).get("title"))]
    if len(found) != 1:
        choices = ", ".join(f"{key} ({workflow[key]['class_type']})" for key in found or workflow)
        raise NibbleError(f"--set: {len(found) or 'no'} nodes are called {name}. Use one of these ids: {choices}.")
    return found[0]


def _value(text: str) -> object:
    """A number or a truth value as people type them (.5, +2, True), or any JSON. Raises ValueError."""
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    with contextlib.suppress(ValueError):
        return int(word)
    try:
        number = float(word)
    except ValueError:
        return texts.parse_json(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def apply(workflow: Workflow, setting: Setting, node_classes: dict[str, Any]) -> None:
    """A text or a file name is taken as it is typed, and any other value as a number or JSON."""
    node_id = find_node(workflow, setting.node)
    node = workflow[node_id]
    label = node_label(workflow, node_id)
    schema = node_classes[node["class_type"]].INPUT_TYPES() if node["class_type"] in node_classes else {}
    declared = {**schema.get("required", {}), **schema.get("optional", {})}
    if setting.input in declared:
        kind = declared[setting.input][0]
        numeric_choice = type(node["inputs"].get(setting.input)) in (int, float)
        is_choice = isinstance(kind, list | tuple) or "COMBO" in kind
        is_text = kind == "STRING" or (is_choice and not numeric_choice)
    elif setting.input in node["inputs"]:
        is_text = isinstance(node["inputs"][setting.input], str)
    else:
        raise NibbleError(
            f"--set: {label} has no input {setting.input}. It has {', '.join(declared | node['inputs'])}."
        )
    try:
        node["inputs"][setting.input] = setting.text if is_text else _value(setting.text)
    except ValueError as error:
        raise NibbleError(
            f"--set: {label} cannot take {setting.text[:200]!r} as its {setting.input}. "
            'Give a number, true, false or a link such as ["4", 0].'
        ) from error
