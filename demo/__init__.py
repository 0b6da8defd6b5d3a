"""A toy: a Flux of 4 million parameters that draws six icons."""

from pathlib import Path

WEIGHTS = Path(__file__).with_name("tiny-flux-F16.safetensors")
WORKFLOW = Path(__file__).with_name("workflow.json")
