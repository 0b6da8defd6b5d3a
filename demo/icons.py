"""The demo's training pictures: six icons, each drawn in a random colour on a random background."""

import colorsys
import functools
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from comfy_nibble.demo.model import PICTURE_SIZE, SUBJECTS

BACKGROUND, MAIN, INK, WHITE, YELLOW, WATER = range(6)
FIXED_COLOURS = [(0.12, 0.10, 0.18), (1.0, 1.0, 1.0), (1.0, 0.8, 0.15), (0.15, 0.45, 0.85)]  # from INK on
CANVAS = 96  # the coordinates below, and twice the picture's size
SUPERSAMPLING = 4

# (ImageDraw method, fill, coordinates), back to front.
SHAPES: dict[str, list[tuple[str, int, tuple[int, ...]]]] = {
    "rocket": [
        ("polygon", YELLOW, (38, 70, 58, 70, 48, 94)),
        ("polygon", MAIN, (36, 48, 18, 68, 18, 80, 48, 62, 78, 80, 78, 68, 60, 48)),
        ("polygon", WHITE, (34, 26, 62, 26, 65, 46, 61, 72, 35, 72, 31, 46)),
        ("polygon", MAIN, (48, 3, 57, 14, 62, 26, 34, 26, 39, 14)),
        ("ellipse", WATER, (39, 34, 57, 52)),
    ],
    "house": [
        ("rectangle", INK, (64, 14, 74, 36)),
        ("rectangle", WHITE, (18, 44, 78, 88)),
        ("polygon", MAIN, (48, 8, 90, 46, 6, 46)),
        ("rectangle", MAIN, (26, 58, 44, 88)),
        ("rectangle", YELLOW, (52, 56, 70, 74)),
    ],
    "sailboat": [
        ("polygon", MAIN, (50, 6, 86, 60, 50, 60)),
        ("polygon", WHITE, (46, 18, 46, 60, 14, 60)),
        ("polygon", YELLOW, (8, 66, 88, 66, 72, 86, 24, 86)),
        ("rectangle", WATER, (-4, 82, 100, 100)),
    ],
    "mushroom": [
        ("ellipse", WHITE, (33, 36, 63, 92)),
        ("polygon", MAIN, (6, 54, 10, 34, 22, 18, 38, 9, 58, 9, 74, 18, 86, 34, 90, 54)),
        ("ellipse", WHITE, (17, 32, 33, 48)),
        ("ellipse", WHITE, (38, 16, 56, 34)),
        ("ellipse", WHITE, (62, 31, 79, 48)),
    ],
    "fish": [
        ("polygon", YELLOW, (64, 48, 92, 24, 86, 48, 92, 72)),
        ("polygon", YELLOW, (28, 30, 48, 10, 58, 32)),
        ("ellipse", MAIN, (4, 24, 74, 74)),
        ("polygon", YELLOW, (36, 52, 56, 42, 56, 64)),
        ("ellipse", WHITE, (15, 35, 31, 51)),
        ("ellipse", INK, (19, 40, 26, 47)),
    ],
    "cat": [
        ("polygon", MAIN, (12, 46, 14, 6, 44, 26)),
        ("polygon", MAIN, (84, 46, 82, 6, 52, 26)),
        ("ellipse", MAIN, (8, 20, 88, 90)),
        ("ellipse", YELLOW, (22, 39, 42, 59)),
        ("ellipse", YELLOW, (54, 39, 74, 59)),
        ("ellipse", INK, (29, 42, 35, 56)),
        ("ellipse", INK, (61, 42, 67, 56)),
        ("ellipse", WHITE, (33, 62, 63, 84)),
        ("polygon", INK, (42, 64, 54, 64, 48, 73)),
    ],
}


@functools.cache
def coverage(subject: str) -> Tensor:
    """(fills, size, size): the share of each pixel that each fill covers."""
    image = Image.new("L", (CANVAS * SUPERSAMPLING,) * 2, BACKGROUND)
    for method, fill, coordinates in SHAPES[subject]:
        draw: Any = getattr(ImageDraw.Draw(image), method)
        draw([value * SUPERSAMPLING for value in coordinates], fill=fill, outline=INK, width=2 * SUPERSAMPLING)
    fills = pil_to_tensor(image) == torch.arange(WATER + 1)[:, None, None]
    return torch.nn.functional.adaptive_avg_pool2d(fills.float(), PICTURE_SIZE)


def random_icon(subject: int) -> Tensor:
    """(4, size, size) in 0..1: red, green, blue, and the icon's silhouette."""
    main_hue, background_hue = torch.rand(2).tolist()
    colours = [colorsys.hsv_to_rgb(background_hue, 0.25, 0.95), colorsys.hsv_to_rgb(main_hue, 0.8, 0.9)]
    fills = coverage(SUBJECTS[subject])
    rgb = torch.einsum("fc,fhw->chw", torch.tensor(colours + FIXED_COLOURS), fills)
    return torch.cat((rgb, 1 - fills[:1]))
