"""Benchmarks of whole learners: a check of each on a device, prototype training, and scale."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock
lazy import resource  # Windows lacks it.

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import ipt
from ipt_tools import IPTPlus, rivals
from ipt_tools.acceleration.cuda_backbone import accelerate_backbone
from ipt_tools.benchmark.harness import Table, load_backbone, time_call
from ipt_tools.experiments.data.custom_datasets import load_embeddings_file
from ipt_tools.experiments.options import LARGE_BATCH

GIGABYTE = 1e9
COLOR_PHASES = [[0, 1], [2, 3]]  # Red and green, then blue and black.
COLOR_LEVEL = 200
NOISE_LEVELS = 56
COLOR_IMAGE_SIDE = 64
EMBEDDING_DIM = 512  # Of ViT-B.
INTERMEDIATE_DIM = 768  # Of IPT+'s intermediate-layer features on ViT-B.
SYNTHETIC_TRAIN_PER_CLASS = 1280  # As in ImageNet.
SYNTHETIC_TEST_PER_CLASS = 10
SYNTHETIC_CENTER_STD = 0.2  # Around a common mean of 1, so the centers lie in a cone, as CLIP's do.


def make_color_split(images_per_class: int, rng: np.random.Generator) -> ipt.Split:
    """Generate noisy images of four classes: red, green, blue and black."""
    labels = np.repeat(range(4), images_per_class)
    colors = COLOR_LEVEL * np.eye(4, 3)
    noise = rng.integers(NOISE_LEVELS, size=(len(labels), COLOR_IMAGE_SIDE, COLOR_IMAGE_SIDE, 3))
    arrays = (colors[labels, None, None] + noise).astype(np.uint8)
    return ipt.Split([Image.fromarray(array) for array in arrays], labels)


def list_learner_factories() -> dict[str, Callable[..., Any]]:
    """Each method's constructor, with one epoch of any training through the backbone."""
    factories: dict[str, Callable[..., Any]] = {
        "IPT": ipt.IPT,
        "IPT+": IPTPlus,
        "L2P + IPT": partial(ipt.IPT, ipt.Config(prompts=True, prompt_epochs=1)),
    }
    for name, baseline in rivals.BASELINES.items():
        factories[name] = partial(baseline, settings=rivals.Settings(epochs=1))
    return factories


def benchmark_methods(options: Namespace) -> Table:
    """Check that each method learns two phases of colors on the device, and give its memory."""
    rng = np.random.default_rng(0)
    train = make_color_split(options.images, rng)
    test = make_color_split(options.images, rng)
    plain_backbone = load_backbone(options)
    prepare_backbone = accelerate_backbone if options.accelerate else nullcontext
    is_cuda = options.device.type == "cuda"
    table = [["Method", "Seconds", "Peak GPU GB", "Accuracy by phase; chance is 50, 25"]]
    for name, make_learner in list_learner_factories().items():
        if is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(options.device)
        with prepare_backbone(plain_backbone) as backbone:
            evaluate = partial(ipt.evaluate, train=train, test=test, phases=COLOR_PHASES)
            seconds, result = time_call(partial(evaluate, make_learner(backbone=backbone)))
        peak = "n/a"
        if is_cuda:  # Reserved memory, since a CUDA graph's pool does not count as allocated.
            peak = f"{torch.cuda.max_memory_reserved(options.device) / GIGABYTE:.1f}"
        accuracies = ", ".join(f"{accuracy:.0f}" for accuracy in result.accuracies)
        table.append([name, f"{seconds:.1f}", peak, accuracies])
    return table


def compute_normalized_cosines(vectors: Tensor, prototypes: Tensor) -> Tensor:
    """Eq. (3) as it is usually written, with both sides normalized first."""
    return F.normalize(vectors, dim=-1) @ F.normalize(prototypes, dim=-1).mT


def benchmark_prototypes(options: Namespace) -> Table:
    """Time a PHI 5 run on held-out embeddings, against a literal reading of the paper's loop."""
    dataset = load_embeddings_file(options.file, held_out=True)
    dataset = dataset.subsample(None, None, None, held_out=True)
    phases = ipt.split_classes(ipt.class_order(dataset.classes), "PHI", 5)
    device = options.device

    def time_run(model: ipt.IncrementalModel) -> tuple[float, ipt.Result]:
        splits = (dataset.train, dataset.test)
        return time_call(partial(ipt.evaluate, model, *splits, phases, text=dataset.text))

    runs = {}
    # The literal loop normalizes before each cosine, and computes all of Eq. (7) at each step.
    with mock.patch.object(ipt, "similarity", compute_normalized_cosines):
        runs["literal"] = time_run(ipt.IPT(ipt.Config(example_batch=None), device=device))
        runs["literal, with D7's sampling"] = time_run(ipt.IPT(device=device))
    runs["IPT"] = time_run(ipt.IPT(device=device))
    runs["IPT, large batch"] = time_run(ipt.IPT(ipt.Config(**LARGE_BATCH), device=device))
    runs["IPT+"] = time_run(IPTPlus(device=device))

    literal_seconds, _ = runs["literal"]
    table = [["Loop", "Seconds", "Ratio to literal", "AIA"]]
    for name, (seconds, result) in runs.items():
        ratio = literal_seconds / seconds
        table.append([name, f"{seconds:.1f}", f"{ratio:.2f}", f"{result.average_accuracy:.2f}"])
    return table


def benchmark_scale(options: Namespace) -> Table:
    """Time PHI 10 on 100 and 1,000 classes of 1,280 synthetic embeddings, all in memory."""
    device = options.device
    feature_dim = EMBEDDING_DIM + INTERMEDIATE_DIM if options.plus else EMBEDDING_DIM
    table = [["Classes", "Seconds", "Prediction, ms per image", "Peak GB", "Final accuracy"]]
    for class_count in 100, 1000:
        rng = torch.Generator().manual_seed(0)
        centers = 1 + SYNTHETIC_CENTER_STD * torch.randn(class_count, 1, feature_dim, generator=rng)
        train = make_synthetic_split(centers, SYNTHETIC_TRAIN_PER_CLASS, rng)
        test = make_synthetic_split(centers, SYNTHETIC_TEST_PER_CLASS, rng)
        model: IPTPlus | ipt.IPT
        if options.plus:
            model = IPTPlus(inner=INTERMEDIATE_DIM, device=device)
        else:
            model = ipt.IPT(ipt.Config(**LARGE_BATCH, epochs=options.epochs), device=device)
        phases = ipt.split_classes(ipt.class_order(range(class_count)), "PHI", 10)
        seconds, result = time_call(partial(ipt.evaluate, model, train, test, phases))
        prediction_seconds, _ = time_call(partial(model.predict, test.inputs))
        prediction_milliseconds = 1000 * prediction_seconds / len(test.inputs)
        peak_gigabytes = read_peak_memory_bytes() / GIGABYTE
        values = [seconds, prediction_milliseconds, peak_gigabytes, result.final_accuracy]
        table.append([str(class_count), *(f"{value:.3f}" for value in values)])
    return table


def read_peak_memory_bytes() -> int:
    """This process's peak resident memory, which macOS reports in bytes and Linux in KiB."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def make_synthetic_split(centers: Tensor, per_class: int, rng: torch.Generator) -> ipt.Split:
    """Generate `per_class` L2-normalized samples around each of `centers` (C, 1, D)."""
    class_count, _, feature_dim = centers.shape
    x = torch.randn(class_count, per_class, feature_dim, generator=rng).add_(centers).flatten(0, 1)
    x.div_(x.norm(dim=1, keepdim=True))  # In place, so that no copy adds to the peak memory.
    return ipt.Split(x, torch.arange(class_count).repeat_interleave(per_class))
