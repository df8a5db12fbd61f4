"""From image files to 8-bit pixels at the encoder's size, within rounding of open_clip's steps."""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageCms

import ipt

type Pixels = NDArray[np.uint8]  # (height, width, 3), or a batch of those
type ImageLoader = Callable[[Any], Image.Image]

MAX_GROUPED_IMAGE_SIDE = 256
PROFILE_TEST_LEVELS = range(0, 256, 15)  # Of red, green and blue.


def load_image(source: ipt.File | Image.Image) -> Image.Image:
    """Call `ipt.load_image` with cached color transforms."""
    return ipt.load_image(source, convert_to_srgb)


def convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    transform = build_srgb_transform(profile, image.mode)
    return image if transform is None else transform.apply(image)


@lru_cache(maxsize=64)
def build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from `profile` in `mode` to sRGB, or None if it changes no color.

    Building a transform and applying it each take longer than decoding an image. But images share
    a few profiles, and most of those are sRGB under another name.
    """
    srgb = ImageCms.createProfile("sRGB")
    transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    if mode != "RGB":
        return transform
    colors = np.array([list(product(PROFILE_TEST_LEVELS, repeat=3))], dtype=np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(colors)), dtype=int)
    is_only_rounding = np.abs(converted - colors).max() <= 1
    return None if is_only_rounding else transform


def preprocess_images(
    load: ImageLoader, resize_steps: Sequence[Any], sources: Iterable[Any]
) -> list[Pixels]:
    """`load` each of `sources`, and resize it as open_clip's `resize_steps` would."""
    resize = resize_steps[0]
    is_bicubic_crop = isinstance(resize.size, int) and resize.interpolation.value == "bicubic"
    arrays: list[Pixels] = []
    for _, group in groupby(map(load, sources), get_resize_group):
        images: list[Any] = list(group)
        if is_bicubic_crop:
            arrays.extend(resize_and_crop(np.stack(images), resize.size))
        else:  # A few models squash or pad an image instead.
            for step in resize_steps:
                images = [step(image) for image in images]
            arrays.extend(np.stack(images))
    return arrays


def get_resize_group(image: Image.Image) -> object:
    """A key that `image` shares with the images that can be resized in the same call.

    Grouping small images spares the GIL. A large one stays alone, to keep few in memory at once.
    """
    return image.size if max(image.size) <= MAX_GROUPED_IMAGE_SIDE else id(image)


def resize_and_crop(images: Pixels, side: int) -> Pixels:
    """Resize the short side of `images` (B, height, width, 3) to `side`, and crop the center.

    On uint8, torch is several times as fast as Pillow and rounds as it does. On floats it would
    round differently, by enough to change the embeddings of small images.
    """
    _, height, width, _ = images.shape
    short_side = min(height, width)
    new_height = side * height // short_side
    new_width = side * width // short_side
    channels_first = torch.from_numpy(images.transpose(0, 3, 1, 2))
    resized = F.interpolate(channels_first, (new_height, new_width), mode="bicubic", antialias=True)
    channels_last: Pixels = resized.numpy().transpose(0, 2, 3, 1)
    top = round((new_height - side) / 2)
    left = round((new_width - side) / 2)
    return channels_last[:, top : top + side, left : left + side]
