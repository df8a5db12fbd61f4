"""The benchmark of a steady training step through the backbone, for iCaRL and L2P."""

import time
from argparse import Namespace
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.flop_counter import FlopCounterMode

import ipt
from ipt_tools import rivals
from ipt_tools.acceleration.cuda_backbone import accelerate_backbone
from ipt_tools.benchmark.harness import (
    REFERENCE_BATCH_SIZE,
    REFERENCE_WORKER_COUNT,
    Table,
    has_bfloat16,
    load_backbone,
    load_open_clip,
    make_data_loader,
    time_best_rounds,
)
from ipt_tools.benchmark.plain_steps import CLASSES_PER_PHASE, PlainICaRL, PlainL2P
from ipt_tools.rivals.images import sample_crops

GPU_STEP_COUNT = 60
CPU_STEP_COUNT = 2
WARMUP_FRACTION = 1 / 3  # Steps before and after the timed ones, which fill and drain the prefetch.
DISTINCT_IMAGE_COUNT = 64
CIFAR_SIZE = (32, 32)
IMAGENET_SIZE = (375, 500)  # The most common height and width.
JPEG_QUALITY = 95
GPU_MATRIX_SIDE = 8192
CPU_MATRIX_SIDE = 512
MATRIX_PRODUCT_COUNT = 20


class StepTimer:
    """Times `step_count` steps in the middle of an epoch. Call `record_step` once in each step."""

    def __init__(self, step_count: int, device: torch.device) -> None:
        self.step_count = step_count
        self.warmup_count = max(1, round(WARMUP_FRACTION * step_count))
        self.epoch_images = REFERENCE_BATCH_SIZE * (step_count + 2 * self.warmup_count)
        self.device = device
        self.call_count = 0
        self.timestamps: list[float] = []

    def record_step(self) -> None:
        self.call_count += 1
        if self.call_count in (self.warmup_count, self.warmup_count + self.step_count):
            torch.ones(1, device=self.device).item()  # Waits for the device.
            self.timestamps.append(time.perf_counter())

    def take_rate(self) -> float:
        """Compute the images per second of the timed steps, and reset the timer."""
        start_time, end_time = self.timestamps
        self.timestamps = []
        self.call_count = 0
        return REFERENCE_BATCH_SIZE * self.step_count / (end_time - start_time)


def benchmark_training(options: Namespace) -> Table:
    """Time a step of iCaRL and of L2P, against open_clip with torchvision and a DataLoader."""
    device = options.device
    step_count = options.steps or (CPU_STEP_COUNT if device.type == "cpu" else GPU_STEP_COUNT)
    timer = StepTimer(step_count, device)
    sources = make_image_sources(timer.epoch_images, options.temporary_directory)
    model, transform = load_open_clip(options)
    plain_backbone = load_backbone(options)
    matrix_flops = measure_matrix_flops(device, plain_backbone.precision)
    utilization_header = f"% of {matrix_flops / 1e12:.3g} TFLOP/s"
    table = [["Step", "Images", "Implementation", "Images/s", "Ratio", utilization_header]]

    methods: list[tuple[str, Any, Any]] = [
        ("iCaRL", PlainICaRL, time_our_icarl),
        ("L2P", PlainL2P, time_our_l2p),
    ]
    for method_name, plain_type, time_ours in methods:
        plain = plain_type(model.visual, device)
        train_transform = plain.make_transform(model.visual, transform)
        image_flops = count_image_flops(plain, model.visual.image_size, device)
        for source_name, images in sources.items():
            rates = time_plain_steps(plain, images, train_transform, timer)
            with accelerate_backbone(plain_backbone) as backbone:
                rates["ours"] = time_ours(backbone, images, timer)
            rows = format_rate_rows(rates, peak_rate=matrix_flops / image_flops)
            table += [[method_name, source_name, *row] for row in rows]
    return table


def format_rate_rows(rates: dict[str, float], peak_rate: float) -> Table:
    """List each of `rates` by name, with its ratio to the first and its % of `peak_rate`."""
    reference_rate = next(iter(rates.values()))
    rows = []
    for name, rate in rates.items():
        utilization = 100 * rate / peak_rate
        rows.append([name, f"{rate:.1f}", f"{rate / reference_rate:.2f}", f"{utilization:.0f}"])
    return rows


def make_image_sources(image_count: int, directory: Path) -> dict[str, list[Any]]:
    """Make crops of two photographs: CIFAR-sized in memory, and ImageNet-sized in `directory`."""
    photographs = [Image.fromarray(array) for array in load_sample_images().images]
    originals = list(islice(cycle(photographs), DISTINCT_IMAGE_COUNT))
    small_images = []
    paths = []
    for index, crop in enumerate(sample_crops(originals, IMAGENET_SIZE, np.random.default_rng(0))):
        image = crop.apply(crop.source)
        small_images.append(image.resize(CIFAR_SIZE))
        paths.append(directory / f"{index}.jpg")
        image.save(paths[-1], quality=JPEG_QUALITY)
    return {
        "in memory": list(islice(cycle(small_images), image_count)),
        "JPEG files": list(islice(cycle(paths), image_count)),
    }


def measure_matrix_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the operations per second of large matrix products of `dtype` on `device`."""
    side = CPU_MATRIX_SIDE if device.type == "cpu" else GPU_MATRIX_SIDE
    matrix = torch.randn(side, side, device=device, dtype=dtype)

    def multiply_matrices() -> float:
        for _ in range(MATRIX_PRODUCT_COUNT):
            product = matrix @ matrix
        return product[0, 0].item()

    seconds, _ = time_best_rounds({"products": multiply_matrices})["products"]
    return 2 * side**3 * MATRIX_PRODUCT_COUNT / seconds


def count_image_flops(
    plain: PlainICaRL | PlainL2P, image_size: Sequence[int], device: torch.device
) -> float:
    """Count the operations per image in the matrix products of a step of `plain`."""
    pixels = torch.randn(REFERENCE_BATCH_SIZE, 3, *image_size, device=device)
    y = torch.zeros(REFERENCE_BATCH_SIZE, dtype=torch.long, device=device)
    with FlopCounterMode(display=False) as counter:
        plain.run_step(pixels, y, autocast=has_bfloat16(device))
    return float(counter.get_total_flops() / REFERENCE_BATCH_SIZE)


def time_plain_steps(
    plain: PlainICaRL | PlainL2P, images: list[Any], transform: Any, timer: StepTimer
) -> dict[str, float]:
    """Measure the images per second of `plain`, under autocast where that is fast."""
    device = timer.device
    worker_count = 0 if device.type == "cpu" else REFERENCE_WORKER_COUNT
    loader = make_data_loader(images, transform, worker_count, device)
    y = torch.arange(REFERENCE_BATCH_SIZE, device=device) % CLASSES_PER_PHASE
    autocast = has_bfloat16(device)
    for pixels in islice(loader, timer.warmup_count + timer.step_count):
        plain.run_step(pixels.to(device, non_blocking=True), y, autocast)
        timer.record_step()
    return {"open_clip, autocast" if autocast else "open_clip, float32": timer.take_rate()}


def make_labels(image_count: int, first_class: int) -> list[int]:
    """Cycle through one phase's classes, for `image_count` labels."""
    return [first_class + index % CLASSES_PER_PHASE for index in range(image_count)]


def time_our_icarl(backbone: ipt.Backbone, images: list[Any], timer: StepTimer) -> float:
    """The images per second of `ICaRL` in its second phase, which has a teacher."""

    def record_progress(stage: str, done: int, total: int) -> None:
        if stage == "training":
            timer.record_step()

    model = rivals.ICaRL(backbone, rivals.Settings(epochs=1, fit_steps=1, exemplars_per_class=1))
    model.learn(images[:CLASSES_PER_PHASE], make_labels(CLASSES_PER_PHASE, first_class=0))
    model.progress = record_progress
    model.learn(images, make_labels(len(images), first_class=CLASSES_PER_PHASE))
    return timer.take_rate()


def time_our_l2p(backbone: ipt.Backbone, images: list[Any], timer: StepTimer) -> float:
    """The images per second of stage 3 of `IPT`, which trains the prompts."""
    config = ipt.Config(prompts=True, prompt_epochs=1, epochs=0, examples_per_class=0)
    model = ipt.IPT(config, backbone)
    prompt_pool: Any = model.tuner
    prompt_pool.register_forward_hook(lambda *_: timer.record_step())
    queries = torch.randn(len(images), prompt_pool.keys.shape[1])
    model.learn(images, make_labels(len(images), first_class=0), embeddings=queries)
    return timer.take_rate()
