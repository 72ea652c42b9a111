"""Times random layers of detection and diffusion networks against cuDNN, on a GPU with PyTorch.

The rows are forward, with the channels last. With `--mixed` they take each direction and both layouts in turn. Other
flags go to `rockwise bench`.
"""

import random
import sys
from typing import Any

from seeded_suites import time_seeded

_PHOTOS = ((640, 640), (512, 512), (800, 1216), (768, 1344), (384, 640), (1024, 1024))
_LATENTS = ((64, 64), (96, 96), (128, 128), (64, 96), (104, 152))


def layer(
    batch: int, image: tuple[int, int], scale: int, channels: int, results: int, taps: int, stride: int = 1
) -> dict[str, Any]:
    """It reads the image at a size that is `scale` times smaller."""
    sizes = {"n": batch, "c": channels, "h": image[0] // scale, "w": image[1] // scale, "k": results}
    return sizes | {"r": taps, "s": taps, "stride": stride, "pad": taps // 2, "groups": 1}


def detection(rng: random.Random) -> dict[str, Any]:
    batch, image, level = rng.choice((1, 1, 2, 4, 8, 16)), rng.choice(_PHOTOS), rng.randrange(4)
    scale, width = 4 << level, rng.choice((48, 64, 64, 80)) << level
    stem = layer(batch, image, 1, 3, rng.choice((32, 64)), rng.choice((3, 7)), 2)
    depthwise = layer(batch, image, scale, 2 * width, 2 * width, rng.choice((3, 5))) | {"groups": 2 * width}
    backbone = [
        layer(batch, image, scale, width, width, 3),
        layer(batch, image, scale // 2, width // 2, width, 3, 2),
        layer(batch, image, scale, width, 4 * width, 1),
        layer(batch, image, scale, 4 * width, width, 1),
    ]
    pyramid = [layer(batch, image, scale, 4 * width, 256, 1), layer(batch, image, scale, 256, 256, 3)]
    head = layer(batch, image, 2 * scale, 256, rng.choice((36, 80, 720)), 3)
    return rng.choice([stem, depthwise, *backbone, *pyramid, head])


def diffusion(rng: random.Random) -> dict[str, Any]:
    batch, latent, level = rng.choice((1, 2, 2, 4, 8)), rng.choice(_LATENTS), rng.randrange(3)
    scale, width, joined = 1 << level, 320 << level, rng.choice((480, 640)) << level
    decoded, decoder_width = (8 * latent[0], 8 * latent[1]), 128 << level
    return rng.choice(
        [
            layer(batch, latent, scale, width, width, 3),
            layer(batch, latent, scale, width, width, 3, 2),
            layer(batch, latent, scale, joined, width, 3),
            layer(batch, latent, scale, joined, width, 1),
            layer(batch, latent, 1, *rng.choice(((4, 320), (320, 4))), 3),
            layer(1, decoded, scale, decoder_width, decoder_width, 3),
        ]
    )


def row(rng: random.Random, number: int) -> dict[str, Any]:
    network = (detection, diffusion)[number % 2]
    labels = {"name": f"{network.__name__}-{number}", "class": network.__name__}
    return labels | {"dtype": rng.choice(("f16", "bf16"))} | network(rng)


def mixed_row(rng: random.Random, number: int) -> dict[str, Any]:
    direction, layout = ("forward", "data", "weight")[number % 3], ("nhwc", "nchw")[number // 6 % 2]
    return row(rng, number) | {"class": direction, "layout": layout, "direction": direction}


if __name__ == "__main__":
    sys.exit(time_seeded(row, __doc__, mixed_row))
