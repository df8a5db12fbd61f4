"""What the benchmarks share: timing, model loading and the reference's DataLoader."""

import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

import ipt
from ipt_tools.acceleration.cuda_backbone import MAX_DECODING_PROCESSES
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.machine import count_cores

type Table = list[list[str]]  # The header, then the rows.

ROUND_COUNT = 3
REFERENCE_BATCH_SIZE = 32
REFERENCE_WORKER_COUNT = min(count_cores(), MAX_DECODING_PROCESSES)  # As many as decode for ours.


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Call `function`, for its seconds and its result. It must itself wait for a GPU."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_best_rounds(functions: Mapping[str, Callable[[], Any]]) -> dict[str, tuple[float, Any]]:
    """Time each of `functions`, and keep the seconds and the result of its fastest round.

    The functions take turns, so that noise affects all alike. The fastest round excludes the
    start-up of workers and compilation, on both sides.
    """
    best_rounds: dict[str, tuple[float, Any]] = {}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            seconds, result = time_call(function)
            if name not in best_rounds or seconds < best_rounds[name][0]:
                best_rounds[name] = (seconds, result)
    return best_rounds


def load_backbone(options: Namespace) -> FastBackbone:
    return FastBackbone(
        options.backbone, options.weights, quick_gelu=options.quick_gelu, device=options.device
    )


def load_open_clip(options: Namespace) -> tuple[Any, Any]:
    """Load open_clip's own model of the same weights, in float32, and its transform."""
    kwargs = ipt.resolve_clip_kwargs(options.backbone, options.weights, options.quick_gelu)
    model, transform = open_clip.create_model_from_pretrained(**kwargs, device=options.device)
    return model.eval(), transform


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` has bfloat16 units. Without them, autocast is many times slower."""
    return ipt.resolve_precision(None, device) == torch.bfloat16


def make_data_loader(
    images: Any,
    transform: Any,
    worker_count: int,
    device: torch.device,
    batch_size: int = REFERENCE_BATCH_SIZE,
) -> DataLoader[Any]:
    return DataLoader(
        images,
        batch_size,
        num_workers=worker_count,
        collate_fn=partial(transform_images, transform),
        pin_memory=device.type == "cuda",
        persistent_workers=worker_count > 0,
    )


def transform_images(transform: Any, sources: Sequence[Path | Image.Image]) -> Tensor:
    images = [Image.open(source) if isinstance(source, Path) else source for source in sources]
    return torch.stack([transform(image) for image in images])
