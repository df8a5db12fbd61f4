"""Pillow's bicubic crop and enlargement for a batch of images, as two matrix products.

A CIFAR image has 3 kB, and 150 kB at the encoder's size, so the device resizes it.
"""

import torch
from torch import Tensor

MAX_LEVEL = 255
CUBIC_COEFFICIENT = -0.5  # Pillow's `a`. torch's `interpolate` uses -0.75 without antialiasing.


def enlarge_crops(images: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Crop `images` (B, 3, height, width) and resize them to `side`, in levels of 0 to 255.

    Each row of `boxes` (B, 4) is left, top, right, bottom, and spans at most `side` pixels. A box
    whose left exceeds its right is flipped horizontally.
    """
    left, top, right, bottom = boxes.unbind(dim=1)
    horizontal_weights = compute_bicubic_weights(left, right, images.shape[3], side)
    vertical_weights = compute_bicubic_weights(top, bottom, images.shape[2], side)
    # Pillow rounds to 8 bits after each pass. Skipping that changes the embeddings of small images.
    widened = (images @ horizontal_weights.mT).round_().clamp_(0, MAX_LEVEL)
    return (vertical_weights @ widened).round_().clamp_(0, MAX_LEVEL)


def compute_bicubic_weights(
    start: Tensor, stop: Tensor, input_size: int, output_size: int
) -> Tensor:
    """The matrices (B, 1, output_size, input_size) that resample `start` to `stop` (B,)."""
    input_centers = torch.arange(input_size, device=start.device) + 0.5
    fractions = (torch.arange(output_size, device=start.device) + 0.5) / output_size
    output_centers = torch.lerp(start[:, None], stop[:, None], fractions)  # (B, output_size)
    distance = (output_centers[:, None, :, None] - input_centers).abs()

    # Keys' cubic convolution kernel, which is zero from a distance of 2.
    a = CUBIC_COEFFICIENT
    inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer = a * (distance - 1) * (distance.clamp(max=2) - 2) ** 2
    weights = torch.where(distance < 1, inner, outer)
    return weights / weights.sum(dim=-1, keepdim=True)
