"""What `nibble inspect` says about a file: plain data for scripts, and that data as text. Needs no ComfyUI."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.files import damage, dialects, gguf_file, kinds, model_file, scales
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.units import as_size

Report = dict[str, Any]

_PROVENANCE = ("general.", "modelspec.", "nibble.", "quantize.")
_NOT_PROVENANCE = ("general.architecture", "general.alignment", "general.quantization_version", "modelspec.thumbnail")
_NOT_WEIGHTS = (*scales.COMPANIONS, *scales.RESPELLED, "scaled_fp8", "spiece_model", "tekken_model", "tokenizer_json")
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.(?!(weight|bias)$))")  # the 0 of `mlp.0.weight` tells two layers apart


def describe(file: ModelFile, verify: bool = False, formats: Collection[str] = scales.EVERY_COMFYUIS_FORMATS) -> Report:
    """From the header alone, unless `verify` is set. `formats` are ComfyUI's. docs/files.md lists the fields."""
    kind, problems = kinds.kind_of(file), []
    try:
        verdict.require_loadable(file, formats)
    except ModelFileError as error:
        problems.append(str(error))
    markers = native_markers(file)
    tensors = [_row(tensor, markers.get(name.removesuffix(".weight"))) for name, tensor in file.tensors.items()]
    if verify:
        problems += _faults_in_data(file)
    total = _totals(tensors)
    metadata = {key: _plain(v) for key, v in file.metadata.items() if not key.startswith(gguf_file.ORIGINAL_SHAPE)}
    return {
        "file": file.path.name,
        "container": file.container,
        "parts": [{"file": part.path.name, "bytes": len(part)} for part in file.parts],
        "kind": kind.name,
        "node": kind.node,
        "folder": kind.folder,
        "architecture": file.strings.get("general.architecture", file.strings.get("modelspec.architecture")),
        "parameters": total["parameters"],
        "bits_per_weight": total["bits_per_weight"],
        "memory": {
            "weights": total["bytes"],
            "largest_tensor": max(tensor["bytes"] for tensor in tensors),
            "weights_in_16_bits": 2 * total["parameters"],
        },
        "types": [{"type": name, **_totals(rows)} for name, rows in _grouped(tensors, (t["type"] for t in tensors))],
        "layers": [
            {"name": name, "types": dict(Counter(row["type"] for row in rows)), **_totals(rows)}
            for name, rows in _grouped(tensors, (_BLOCK_NUMBER.sub("*", t["name"]) for t in tensors))
        ],
        "provenance": {k: v for k, v in metadata.items() if k.startswith(_PROVENANCE) and k not in _NOT_PROVENANCE},
        "metadata": metadata,
        "tensors": tensors,
        "gaps": dialects.missing_parts(file.tensors),
        "verified": verify,
        "problems": problems,
    }


def native_markers(file: ModelFile) -> dict[str, scales.Marker]:
    try:
        return scales.markers(file, file.tensors)
    except ModelFileError:  # the verdict names it
        return {}


def bytes_by_layer(report: Report) -> dict[str, Counter[str]]:
    """Each layer's bytes by type, summed over the blocks."""
    layers = defaultdict[str, Counter[str]](Counter)
    for row in report["tensors"]:
        layers[_BLOCK_NUMBER.sub("*", row["name"])][row["type"]] += row["bytes"]
    return layers


def _faults_in_data(file: ModelFile) -> list[str]:
    try:
        damage.refuse_unfinished(file, thorough=True)
        damage.refuse_non_finite(file)
    except ModelFileError as error:
        return [str(error)]
    return []


def _row(tensor: model_file.StoredTensor, marker: scales.Marker | None) -> Report:
    native = marker["format"] if marker and tensor.type in ("I8", "U8") else None
    counted = tensor.name.rpartition(".")[2] not in _NOT_WEIGHTS
    return {
        "name": tensor.name,
        "type": native or tensor.type,
        "shape": list(tensor.shape),
        "parameters": counted * scales.weights_in(tensor.numel, native or ""),
        "bytes": tensor.size,
    }


def _totals(rows: Sequence[Report]) -> Report:
    parameters, size = (sum(row[field] for row in rows) for field in ("parameters", "bytes"))
    bits = round(8 * size / parameters, 3) if parameters else None
    return {"tensors": len(rows), "parameters": parameters, "bytes": size, "bits_per_weight": bits}


def _grouped(rows: Sequence[Report], keys: Iterable[str]) -> list[tuple[str, list[Report]]]:
    """The largest group first."""
    groups = defaultdict(list)
    for key, row in zip(keys, rows, strict=True):
        groups[key].append(row)
    return sorted(groups.items(), key=lambda group: -sum(row["bytes"] for row in group[1]))


def _plain(value: Any) -> Any:
    """As JSON can hold it. A vocabulary stays in the file."""
    if isinstance(value, gguf_file.Array):
        return [_plain(item) for item in value.read()] if value.is_short else {"items": len(value)}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_text(report: Report, most_layers: int = 25) -> str:
    memory, parts, layers = report["memory"], report["parts"], report["layers"]
    split = f" in {len(parts)} parts" if len(parts) > 1 else ""
    summary = {
        "File": f"{report['file']} ({report['container']}, {as_size(sum(part['bytes'] for part in parts))}{split})",
        "Kind": report["kind"],
        "Architecture": report["architecture"],
        "Load with": not report["problems"] and report["node"] and f"{report['node']}, from models/{report['folder']}",
        "Weights": f"{report['parameters']:,} in {len(report['tensors']):,} tensors, {_bits(report)} bits each",
        "Memory": f"{as_size(memory['weights'])} for the weights ({as_size(memory['weights_in_16_bits'])} in 16 bits); "
        f"the largest tensor is {as_size(memory['largest_tensor'])}",
        "May lack": report["gaps"] and model_file.listed(report["gaps"]),
        "Data": report["verified"] and ("has problems" if report["problems"] else "all read, no faults found"),
    }
    types = [[row["type"], f"{row['tensors']:,}", as_size(row["bytes"]), _bits(row)] for row in report["types"]]
    shown = [
        [row["name"], ", ".join(f"{n} {name}" for name, n in row["types"].items()), as_size(row["bytes"]), _bits(row)]
        for row in layers[:most_layers]
    ]
    if rest := layers[most_layers:]:
        shown.append([f"({len(rest):,} smaller ones)", "", as_size(_totals(rest)["bytes"]), _bits(_totals(rest))])
    tables = [
        [[label, value] for label, value in summary.items() if value],
        [["Type", "Tensors", "Size", "Bits"], *types],
        [["Layer", "Types", "Size", "Bits"], *shown],
        [[key, str(value)] for key, value in report["provenance"].items()],
    ]
    return "\n\n".join(_table(rows) for rows in tables if rows)


def _table(rows: list[list[str]]) -> str:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _printable(text: str, most: int = 160) -> str:
    """Text from a file must not steer the terminal."""
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:most])
    return shown + "..." * (len(text) > most)


def _bits(row: Report) -> str:
    return "-" if row["bits_per_weight"] is None else f"{row['bits_per_weight']:.2f}"
