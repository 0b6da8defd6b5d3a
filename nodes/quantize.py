"""The nodes that quantize. Each imports the quantizer when it runs, which keeps ComfyUI's start quick."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io, ui

from comfy_nibble.loaders.files.opening import cache_key
from comfy_nibble.nodes import folders, on_load, outputs
from comfy_nibble.nodes.loaders import compute_input
from comfy_nibble.quantize import presets
from comfy_nibble.units import as_size

if TYPE_CHECKING:
    from comfy_nibble.quantize import recipes
    from comfy_nibble.quantize.calibration.sums import Calibration
    from comfy_nibble.quantize.plans import Plan
    from comfy_nibble.quantize.sources import Source

CATEGORY = "model/quantize"
SOURCE_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints", "controlnet")
RecipeType, CalibrationType = io.Custom("NIBBLE_RECIPE"), io.Custom("NIBBLE_CALIBRATION")
_saved_models = outputs.Reported()
_quantized_files = outputs.Reported()


def schema(node_id: str, title: str, description: str, **rest: Any) -> io.Schema:
    return io.Schema(node_id, f"{title} (Nibble)", CATEGORY, description=description, **rest)


def _model_input() -> Any:
    return io.Model.Input(
        "model", tooltip="From ComfyUI's loaders or ours, with any LoRAs and merges. 16 bits is best."
    )


def _preset_input() -> Any:
    tooltip = "Upper case: GGUF. Lower case: ComfyUI's own formats, which it loads without this pack."
    return io.Combo.Input("preset", options=list(presets.presets()), default="Q4_K_M", tooltip=tooltip)


def _tuning_inputs() -> list[Any]:
    return [
        RecipeType.Input("recipe", optional=True, tooltip="A size to meet, or rules that override the preset."),
        CalibrationType.Input("calibration", optional=True, tooltip="Gives GGUF types less error at the same size."),
    ]


def reported(value: Any, report: str) -> io.NodeOutput:
    logging.info(f"Nibble: {report}")
    return io.NodeOutput(value, ui=ui.PreviewText(report))


def pictured(node: type[io.ComfyNode], report: str, picture: Any) -> io.NodeOutput:
    """A report and a PIL picture, as the node's outputs and shown on it."""
    from comfy_nibble.nodes.charts import line_chart

    image = line_chart.as_image(picture)
    return io.NodeOutput(
        report, image, ui=ui.PreviewText(report).as_dict() | ui.PreviewImage(image, cls=node).as_dict()
    )


def _save(plan: "Plan", folder: str, prefix: str) -> tuple[Path, str]:
    """The file that holds the plan's result, and a report. It is written unless an earlier run has done that."""
    from comfy_nibble.quantize import convert, repeated_jobs

    series = outputs.series(folder, f"{prefix}-{plan.label}", convert.suffix(plan.preset))
    job = repeated_jobs.of(plan, folders.cache_root(), on_load.progress())
    if path := next(filter(job.is_in, series.files()), None):
        found = f"{plan.source.name} to {plan.label}: {as_size(path.stat().st_size)}"
        reason = "An earlier run saved the same weights with the same settings, so nothing new was written."
        return path, "\n".join([found, reason, *plan.source.notes, str(path)])
    path = series.new_path()
    return path, f"{job.write(path)}\n{path}"


def _plan(source: "Source", preset: str, recipe: "recipes.Recipe | None", calibration: "Calibration | None") -> "Plan":
    from comfy_nibble.quantize import from_model

    return from_model.planned(source, presets.preset_named(preset), recipe, None, calibration, on_load.progress())


class Recipe(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "NibbleRecipe",
            "Quantization Recipe",
            "A file size to meet, and rules that give some tensors another type than the preset does.",
            inputs=[
                io.Float.Input(
                    "target_size_gb",
                    default=0.0,
                    min=0.0,
                    max=10000.0,
                    step=1e-9,  # one byte: the page rounds a value to its step's decimals, whatever `round` says
                    tooltip="In GB of 1,000,000,000 bytes. Each tensor gets the GGUF type that loses least within "
                    "this size. 0 leaves the types to the preset.",
                ),
                io.String.Input(
                    "rules",
                    multiline=True,
                    default="",
                    placeholder="double_blocks.0.* = Q8_0\nmodulation = keep",
                    tooltip="One `pattern = type` a line. A pattern may match anywhere in a tensor's name, "
                    "* stands for anything, and the first rule that matches wins.",
                ),
            ],
            outputs=[RecipeType.Output(display_name="recipe")],
        )

    @classmethod
    def execute(cls, target_size_gb: float = 0.0, rules: str = "") -> io.NodeOutput:
        from comfy_nibble.quantize import recipes

        return io.NodeOutput(recipes.parse(rules, math.ceil(round(target_size_gb * 1e9, 3))))


class QuantizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "NibbleQuantizeModel",
            "Quantize Model",
            "Quantizes a loaded model in memory. Merges are baked in; LoRAs stay exact, as patches.",
            search_aliases=["gguf", "fp8"],
            inputs=[_model_input(), _preset_input(), compute_input(), *_tuning_inputs()],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(
        cls, model: Any, preset: str, compute: str = "auto", recipe: Any = None, calibration: Any = None
    ) -> io.NodeOutput:
        from comfy_nibble.quantize import from_model

        model, report = from_model.quantized(
            model, presets.preset_named(preset), recipe, compute, on_load.progress(), calibration
        )
        return reported(model, str(report))


class SaveModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A name, or subfolder/name, in output/diffusion_models. The preset and a number are added."
        return schema(
            "NibbleSaveModel",
            "Save Quantized Model",
            "Bakes the model's LoRAs and merges in at full precision, quantizes it and saves it.",
            search_aliases=["gguf", "export"],
            inputs=[
                _model_input(),
                _preset_input(),
                io.String.Input("filename_prefix", default="Nibble", tooltip=tooltip),
                *_tuning_inputs(),
            ],
            outputs=[io.String.Output(display_name="path")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = None, **_: object) -> int:
        return _saved_models.losses(filename_prefix)

    @classmethod
    def execute(
        cls, model: Any, preset: str, filename_prefix: str, recipe: Any = None, calibration: Any = None
    ) -> io.NodeOutput:
        from comfy_nibble.quantize import from_model

        plan = _plan(from_model.for_saving(model), preset, recipe, calibration)
        target, report = _save(plan, "diffusion_models", filename_prefix)
        _saved_models.add(filename_prefix, target)
        return reported(str(target), report)


class QuantizeFile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = folders.names_in(*SOURCE_FOLDERS)
        return schema(
            "NibbleQuantizeFile",
            "Quantize File",
            "Quantizes a model file into a new one that the loaders list, without loading the model.",
            search_aliases=["gguf", "convert"],
            inputs=[
                io.Combo.Input("source", options=names, tooltip="The file to read. It is not changed."),
                _preset_input(),
                *_tuning_inputs(),
            ],
            outputs=[io.String.Output(display_name="path")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, source: str, **_: Any) -> Any:
        return cache_key(folders.path(*folders.split(source))), _quantized_files.losses(source)

    @classmethod
    def execute(cls, source: str, preset: str, recipe: Any = None, calibration: Any = None) -> io.NodeOutput:
        from comfy_nibble.loaders.files import open_model_file
        from comfy_nibble.quantize import convert, sources

        folder, name = folders.split(source)
        path = folders.path(folder, name)
        plan = _plan(sources.of_file(open_model_file(path)), preset, recipe, calibration)
        target, report = _save(plan, folder, convert.stem(path))
        _quantized_files.add(source, target)
        return reported(str(target), report)
