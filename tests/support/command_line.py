"""Runs the `nibble` command as a user of a clone does, and judges the demo's pictures."""

import subprocess
import sys

from PIL import Image
from torchvision.transforms.functional import to_tensor

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.demo import icons, model


def nibble(*arguments, **options):
    command = [sys.executable, PACK, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)


def recognise(picture):
    """The subject of a (3, size, size) picture or an image file, or None if it is no clean drawing of one.

    Each icon's best colours are fitted to the picture, since the seed chooses them.
    """
    if not hasattr(picture, "shape"):
        picture = to_tensor(Image.open(picture).resize((model.PICTURE_SIZE,) * 2, Image.Resampling.BOX))
    pixels = picture.flatten(1).T
    for subject in model.SUBJECTS:
        fills = icons.coverage(subject).flatten(1).T
        unexplained = (fills @ (fills.pinverse() @ pixels) - pixels).square().mean() / pixels.var(dim=0).mean()
        if unexplained < 0.15:
            return subject
    return None
