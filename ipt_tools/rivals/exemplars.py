"""The exemplar buffer of iCaRL, UCIR, BiC and DyTox: a fixed number of images per class."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ipt_tools.acceleration.preprocessing import Pixels

from .images import load_source


def select_by_herding(features: Tensor, count: int) -> list[int]:
    """iCaRL's Algorithm 4: select up to `count` distinct indices into one class's `features`.

    Each step adds the sample that brings the mean of the selected features closest to the mean of
    all (N, D).
    """
    x = F.normalize(features, dim=-1)
    class_mean = x.mean(dim=0)
    selected_sum = torch.zeros_like(class_mean)
    indices: list[int] = []
    for k in range(1, min(count, len(x)) + 1):
        distances = (class_mean - (selected_sum + x) / k).norm(dim=-1)  # (N,)
        distances[indices] = torch.inf
        indices.append(int(distances.argmin()))
        selected_sum += x[indices[-1]]
    return indices


def to_exemplar(source: Any, max_side: int) -> Pixels:
    """Load `source` as 8-bit pixels, downscaled if its short side exceeds `max_side`."""
    image = load_source(source)
    factor = max_side / min(image.size)
    if factor < 1:
        size = (round(factor * image.width), round(factor * image.height))
        image = image.resize(size, Image.Resampling.BICUBIC)
    return np.array(image)


@dataclass(frozen=True, eq=False)
class ExemplarBuffer:
    """Exemplars as 8-bit arrays on the CPU, class after class."""

    images: tuple[Pixels, ...] = ()
    class_indices: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self.images)

    def with_class(self, sources: list[Any], max_side: int) -> ExemplarBuffer:
        """Copy the buffer, adding `sources` as the exemplars of the next class."""
        class_index = self.class_indices[-1] + 1 if self.class_indices else 0
        images = tuple(to_exemplar(source, max_side) for source in sources)
        class_indices = (class_index,) * len(images)
        return ExemplarBuffer(self.images + images, self.class_indices + class_indices)
