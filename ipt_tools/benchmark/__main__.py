"""The command line of the benchmarks."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import open_clip
import torch

import ipt
from ipt_tools.benchmark import encoding, learners, training
from ipt_tools.console import parse_positive_int
from ipt_tools.formatting import format_table
from ipt_tools.machine import describe_device

BENCHMARKS = {
    "loading": encoding.benchmark_loading,
    "encoding": encoding.benchmark_encoding,
    "names": encoding.benchmark_names,
    "command": encoding.benchmark_command,
    "training": training.benchmark_training,
    "methods": learners.benchmark_methods,
    "prototypes": learners.benchmark_prototypes,
    "scale": learners.benchmark_scale,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ipt_tools.benchmark", description="Measure speed and memory."
    )
    parser.add_argument("--device", help="default: cuda if available, else cpu")
    subparsers = parser.add_subparsers(required=True, dest="benchmark")
    add = {}
    for name, function in BENCHMARKS.items():
        add[name] = subparsers.add_parser(name, help=function.__doc__).add_argument
    for name in "loading", "encoding", "names", "command", "training", "methods":
        add[name]("--backbone", default="ViT-B-16")
        add[name]("--weights", default="openai", help="a tag, a QuickGELU checkpoint, or random")
    for name, image_count in ("loading", 1000), ("encoding", 128):
        add[name]("directory", type=Path, help="of images")
        add[name]("--images", type=parse_positive_int, default=image_count)
    add["encoding"]("--in-memory", action="store_true", help="decode beforehand, as for CIFAR")
    add["names"]("--names", type=parse_positive_int, default=1000)
    add["command"]("directory", type=Path, help="with a subdirectory of images for each class")
    add["training"]("--steps", type=parse_positive_int, help="to time (default: 60, or 2 on a CPU)")
    add["methods"]("--images", type=parse_positive_int, default=256, help="per class")
    add["methods"]("--accelerate", action="store_true", help="as in the experiments")
    add["prototypes"]("file", type=Path, help="of embeddings")
    add["scale"]("--epochs", type=parse_positive_int, default=20)
    add["scale"](
        "--plus", action="store_true", help="IPT+ with intermediate features, instead of IPT"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark that `arguments` name, and print its table."""
    options = build_parser().parse_args(arguments)
    options.device = ipt.resolve_device(options.device)
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.temporary_directory = Path(temporary_directory)
        if vars(options).get("weights") == "random":
            options.weights = str(options.temporary_directory / "random.pt")
            torch.save(open_clip.create_model(options.backbone).state_dict(), options.weights)
        is_checkpoint = Path(vars(options).get("weights", "")).is_file()
        options.quick_gelu = True if is_checkpoint else None  # A tag records its own activation.
        table = BENCHMARKS[options.benchmark](options)
    print(describe_device(options.device))
    print(format_table(table))


if __name__ == "__main__":
    main()
