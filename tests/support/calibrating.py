"""A sampler's run that is small enough to calibrate the tests' Flux with."""

from comfy_nibble.quantize.calibration.runs import SamplerRun
from comfy_nibble.tests.support import tiny_models
from comfy_nibble.tests.support.host_models import SIZES


def small_run(steps=2, **options):
    conditioning = tiny_models.conditioning("flux", tokens=3, **SIZES)
    return SamplerRun(conditioning, {"samples": tiny_models.latent("flux", 4)}, 0, steps, **options)
