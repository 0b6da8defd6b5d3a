"""What calibration costs at the size of Flux: a layer of each shape is measured, and counted as often as it occurs."""

import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from comfy_nibble.benchmarks.targets import at_most
from comfy_nibble.commands.layer_bench.contestants import noise
from comfy_nibble.kernels import meters
from comfy_nibble.kernels.encode import ENCODABLE, encode, hessian
from comfy_nibble.kernels.encode.feedback import encode_with_feedback
from comfy_nibble.quantize.calibration import imatrix
from comfy_nibble.quantize.calibration.recorder import Recorder
from comfy_nibble.quantize.calibration.sums import Calibration, LayerSums

# (rows, columns): layers, and different inputs among them. All 76 modulation layers see the same one.
FLUX = {
    (9216, 3072): (76, 39),
    (3072, 3072): (38, 38),
    (12288, 3072): (38, 38),
    (3072, 12288): (38, 38),
    (18432, 3072): (38, 0),
    (21504, 3072): (38, 38),
    (3072, 15360): (38, 38),
}


def recorded(columns: int) -> LayerSums:
    model = torch.nn.Sequential(torch.nn.Linear(columns, 64))
    with Recorder(model) as recorder:
        model(noise(512, columns) + noise(512, 16, seed=1) @ noise(16, columns, seed=2))
    return LayerSums(recorder.sums()["0.weight"])


def saved_bytes(layer: LayerSums) -> int:
    with tempfile.TemporaryDirectory() as folder:
        imatrix.save(Calibration("", {"weight": layer}), path := Path(folder, "layer.gguf"))
        return path.stat().st_size


def main() -> None:
    torch.set_grad_enabled(False)
    device = meters.default_device()
    fmt = ENCODABLE["Q4_K"]
    totals = dict.fromkeys(("plain", "importance", "factors", "feedback"), 0.0)
    size = 0
    encode(noise(8, 256), fmt, torch.ones(256))  # compiles what feedback uses
    for (rows, columns), (count, inputs) in FLUX.items():
        weight = (noise(rows, columns) / 50).bfloat16()
        layer = recorded(columns)
        assert layer.hessian
        quick = {"plain": partial(encode, weight, fmt), "importance": partial(encode, weight, fmt, layer.importance)}
        slow: dict[str, meters.Work] = {
            "factors": partial(hessian.factorized, layer.hessian),
            "feedback": partial(encode_with_feedback, weight, fmt, hessian.factorized(layer.hessian), device),
        }
        for name, seconds in (meters.seconds(quick, device, 3) | meters.seconds(slow, device, 1)).items():
            totals[name] += count * seconds
        size += inputs * saved_bytes(layer) + (count - inputs) * (4 * columns + 1024)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{meters.describe(device)}. Q4_K, for all of Flux:")
    print(f"  plain           {totals['plain']:.0f} s")
    print(f"  importance      {totals['importance']:.0f} s, {at_most(totals['importance'] / totals['plain'], 1.5)}")
    print(f"  error feedback  {totals['feedback']:.0f} s, and {totals['factors']:.0f} s to factorize")
    print(f"  calibration     {at_most(size / 1e9, 2, ' GB')}")
    print(f"  RAM             {peak / 1e9:.2f} GB, and with the calibration {at_most((peak + size) / 1e9, 8, ' GB')}")


if __name__ == "__main__":
    main()
