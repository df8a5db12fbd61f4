"""The images of the fine-tuning baselines: exemplars, and the training augmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ipt_tools.acceleration.preprocessing import load_image

MIN_CROP_AREA = 0.5  # A crop covers at least this fraction of the image's area.
MAX_CROP_ASPECT = 4 / 3  # A crop's aspect ratio is between 1 / MAX_CROP_ASPECT and this.
FLIP_PROBABILITY = 0.5
RANDOM_VALUE_COUNT = 5  # A `RandomCrop` has this many random fields.


@dataclass(frozen=True, eq=False)
class RandomCrop:
    """A random resized crop and horizontal flip of `source`, fixed by five values in [0, 1).

    The values are sampled in advance, so the crop is the same in any thread, process or device.
    """

    source: Any  # A path, a PIL image or an exemplar.
    output_size: tuple[int, int]  # Height and width.
    area: float
    aspect: float
    horizontal_offset: float
    vertical_offset: float
    flip: float

    @property
    def is_flipped(self) -> bool:
        return self.flip < FLIP_PROBABILITY

    def compute_box(self, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """The crop's left, top, right and bottom in an image of `image_size` (width, height)."""
        image_width, image_height = image_size
        area_fraction = MIN_CROP_AREA + self.area * (1 - MIN_CROP_AREA)
        area = image_width * image_height * area_fraction
        aspect_ratio = MAX_CROP_ASPECT ** (2 * self.aspect - 1)
        width = min(image_width, math.sqrt(area * aspect_ratio))
        height = min(image_height, math.sqrt(area / aspect_ratio))
        left = self.horizontal_offset * (image_width - width)
        top = self.vertical_offset * (image_height - height)
        return left, top, left + width, top + height

    def apply(self, image: Image.Image) -> Image.Image:
        """Crop `image`, resize the crop to `output_size`, and mirror it if `is_flipped`."""
        box = self.compute_box(image.size)
        crop = image.resize(self.output_size[::-1], Image.Resampling.BICUBIC, box)
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.is_flipped else crop


def sample_crops(
    sources: Sequence[Any], output_size: tuple[int, int], rng: np.random.Generator
) -> list[RandomCrop]:
    """Sample one crop for each of `sources`, without loading any image."""
    random_values = rng.random((len(sources), RANDOM_VALUE_COUNT)).tolist()
    pairs = zip(sources, random_values, strict=True)
    return [RandomCrop(source, output_size, *values) for source, values in pairs]


def load_source(source: Any) -> Image.Image:
    """Load a path, a PIL image, an exemplar (H, W, 3) or a `RandomCrop` as an RGB image."""
    if isinstance(source, RandomCrop):
        return source.apply(load_source(source.source))
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    return load_image(source)
