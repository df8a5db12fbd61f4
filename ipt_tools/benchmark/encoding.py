"""Benchmarks of inference: loading and encoding images, encoding names, and the `ipt` command."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

import ipt
from ipt_tools.acceleration.cuda_backbone import CudaBackbone
from ipt_tools.benchmark.harness import (
    REFERENCE_BATCH_SIZE,
    REFERENCE_WORKER_COUNT,
    ROUND_COUNT,
    Table,
    has_bfloat16,
    load_backbone,
    load_open_clip,
    make_data_loader,
    time_best_rounds,
    time_call,
)
from ipt_tools.class_names import build_text_prompt
from ipt_tools.experiments.data.backbones import make_backbone_spec
from ipt_tools.experiments.data.cache import hash_samples
from ipt_tools.experiments.data.embeddings import ImageEncoder
from ipt_tools.image_directories import find_images, find_images_by_class

# What a user would run instead of the `ipt` command. It only encodes the images.
REFERENCE_SCRIPT = """
import pathlib, sys, open_clip, torch, PIL.Image
model, transform = open_clip.create_model_from_pretrained(**{kwargs!r}, device={device!r})
source = pathlib.Path(sys.argv[1])
paths = sorted(source.glob("*/*")) if source.is_dir() else [source]
with torch.no_grad(), torch.autocast({device!r}, torch.bfloat16, {autocast}):
    for start in range(0, len(paths), 32):
        pixels = torch.stack([transform(PIL.Image.open(p)) for p in paths[start : start + 32]])
        model.eval().encode_image(pixels.to({device!r})).cpu()
"""


def list_image_paths(options: Namespace) -> list[Path]:
    """List the first `options.images` images under `options.directory`."""
    paths = list(islice(find_images(options.directory), options.images))
    if not paths:
        raise SystemExit(f"{options.directory} contains no image")
    return paths


def benchmark_loading(options: Namespace) -> Table:
    """Time the path from image files to the encoder's input, against a DataLoader."""
    paths = list_image_paths(options)
    backbone = load_backbone(options)
    _, transform = load_open_clip(options)

    def consume_batches(batches: Iterable[Tensor]) -> None:
        for pixels in batches:
            pixels = pixels.to(options.device)
        pixels[0].cpu()

    implementations: dict[str, Callable[[], None]] = {}
    for worker_count in 0, REFERENCE_WORKER_COUNT:
        loader = make_data_loader(paths, transform, worker_count, options.device)
        implementations[f"DataLoader, {worker_count} workers"] = partial(consume_batches, loader)
    implementations["ours"] = lambda: consume_batches(backbone.batches(paths))

    times = {name: seconds for name, (seconds, _) in time_best_rounds(implementations).items()}
    reference_seconds = min(seconds for name, seconds in times.items() if name != "ours")
    table = [["Loader", "Images/s", "Ratio to the faster DataLoader"]]
    for name, seconds in times.items():
        table.append([name, f"{len(paths) / seconds:.0f}", f"{reference_seconds / seconds:.2f}"])
    return table


def benchmark_encoding(options: Namespace) -> Table:
    """Time the path from images to embeddings, against open_clip with a DataLoader."""
    images: list[Any] = list_image_paths(options)
    if options.in_memory:
        images = [ipt.load_image(path) for path in images]
    backbone = load_backbone(options)
    implementations = make_open_clip_encoders(images, backbone.batch_size, options)
    backbone_spec = make_backbone_spec(
        options.backbone, options.weights, options.quick_gelu, options.device, None, accelerate=True
    )
    implementations["FastBackbone"] = partial(backbone.encode, images)

    def fill_empty_cache(image_encoder: ImageEncoder) -> Tensor:
        cache = Path(tempfile.mkdtemp(dir=options.temporary_directory))
        keys = hash_samples(images, cache / "digests")
        return torch.from_numpy(image_encoder.embed(keys, cache / "embeddings", intermediate=False))

    with ImageEncoder(backbone_spec, images) as image_encoder:
        is_accelerated = isinstance(image_encoder.backbone, CudaBackbone)
        name = "the experiments, --accelerate" if is_accelerated else "the experiments"
        implementations[name] = partial(fill_empty_cache, image_encoder)
        return tabulate_encoders(time_best_rounds(implementations), "Images/s")


def make_open_clip_encoders(
    images: list[Any], our_batch_size: int, options: Namespace
) -> dict[str, Callable[[], Tensor]]:
    """Build functions that encode `images` with open_clip. The first is the reference."""
    device = options.device
    model, transform = load_open_clip(options)
    worker_count = 0 if device.type == "cpu" else REFERENCE_WORKER_COUNT

    @torch.no_grad()
    def encode_batches(batches: Iterable[Tensor], autocast: bool) -> Tensor:
        parts = []
        for pixels in batches:
            with torch.autocast(device.type, torch.bfloat16, autocast):
                parts.append(model.encode_image(pixels.to(device, non_blocking=True)).float())
        return torch.cat(parts).cpu()

    loader = make_data_loader(images, transform, worker_count, device)
    encoders: dict[str, Callable[[], Tensor]] = {}
    if has_bfloat16(device):
        encoders["open_clip, autocast"] = partial(encode_batches, loader, autocast=True)
    if has_bfloat16(device) and device.type != "cpu":
        large_loader = make_data_loader(images, transform, worker_count, device, our_batch_size)
        name = f"open_clip, autocast, batch {our_batch_size}"
        encoders[name] = partial(encode_batches, large_loader, autocast=True)
    if not encoders:
        encoders["open_clip, float32"] = partial(encode_batches, loader, autocast=False)
    return encoders


def benchmark_names(options: Namespace) -> Table:
    """Time the encoding of ImageNet's class names, against open_clip."""
    prompts = [build_text_prompt(name) for name in open_clip.IMAGENET_CLASSNAMES[: options.names]]
    model, _ = load_open_clip(options)

    @torch.no_grad()
    def encode_with_open_clip() -> Tensor:
        tokens = open_clip.get_tokenizer(options.backbone)(prompts).to(options.device)
        batches = tokens.split(REFERENCE_BATCH_SIZE)
        return torch.cat([model.encode_text(batch) for batch in batches]).cpu()

    implementations: dict[str, Callable[[], Tensor]] = {
        "open_clip": encode_with_open_clip,
        "ours": partial(load_backbone(options).encode_text, prompts),
    }
    return tabulate_encoders(time_best_rounds(implementations), "Names/s")


def tabulate_encoders(best_rounds: Mapping[str, tuple[float, Tensor]], unit: str) -> Table:
    """List each encoder's rate, and its speed and its embeddings relative to the first one."""
    reference_seconds, reference_embeddings = next(iter(best_rounds.values()))
    table = [["Encoder", unit, "Ratio to the first", "Minimum cosine"]]
    for name, (seconds, embeddings) in best_rounds.items():
        rate = len(embeddings) / seconds
        cosine = F.cosine_similarity(embeddings, reference_embeddings).min()
        table.append([name, f"{rate:.1f}", f"{reference_seconds / seconds:.2f}", f"{cosine:.5f}"])
    return table


def time_python(*arguments: Any, round_count: int = 1) -> float:
    """The least seconds that a new Python process takes with `arguments`."""
    command = [sys.executable, *map(str, arguments)]
    run_command = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return min(time_call(run_command)[0] for _ in range(round_count))


def benchmark_command(options: Namespace) -> Table:
    """Time whole `ipt` commands, against an open_clip script that only encodes the images."""
    directory = options.directory
    paths = [
        path for class_paths in find_images_by_class(directory).values() for path in class_paths
    ]
    script = REFERENCE_SCRIPT.format(
        kwargs=ipt.resolve_clip_kwargs(options.backbone, options.weights, options.quick_gelu),
        device=options.device.type,
        autocast=has_bfloat16(options.device),
    )
    all_images_seconds = time_python("-c", script, directory)
    one_image_seconds = time_python("-c", script, paths[0], round_count=ROUND_COUNT)

    model_path = options.temporary_directory / "model.ipt"
    device_flags = ["--device", options.device]
    backbone_flags = ["--backbone", options.backbone, "--weights", options.weights]
    if options.quick_gelu:
        backbone_flags.append("--quick-gelu")
    table = [[f"ipt, {len(paths)} images", "Seconds", "Ratio to the script's seconds"]]

    def add_row(name: str, arguments: list[Any], reference: float, round_count: int = 1) -> None:
        seconds = time_python("-m", "ipt_tools.cli", *arguments, round_count=round_count)
        table.append([name, f"{seconds:.2f}", f"{seconds / reference:.2f}"])

    all_images = [model_path, directory, *device_flags]
    one_image = [model_path, paths[0], *device_flags]
    add_row("learn", ["learn", *all_images, *backbone_flags], all_images_seconds)
    add_row("predict", ["predict", *all_images], all_images_seconds)
    add_row("evaluate", ["evaluate", *all_images], all_images_seconds)
    add_row("predict, one image", ["predict", *one_image], one_image_seconds, ROUND_COUNT)
    add_row("--help", ["--help"], one_image_seconds)
    return table
