"""The search for the encoder's learning rate: python -m ipt_tools.rivals.search DIRECTORY

DIRECTORY has training images in class directories. Some are held out, so no test image is used.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import ipt
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.console import parse_nonnegative_int, parse_positive_int
from ipt_tools.experiments.data.custom_datasets import load_custom_dataset
from ipt_tools.rivals import BASELINES, Settings

BASELINES_BY_CLASS_NAME = {baseline.__name__: baseline for baseline in BASELINES.values()}
DEFAULT_LEARNING_RATES = [3e-7, 1e-6, 3e-6, 1e-5, 3e-5]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ipt_tools.rivals.search",
        description="Compare learning rates of the fine-tuning baselines on held-out images.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    names = list(BASELINES_BY_CLASS_NAME)
    add("directory", type=Path, help="training images, in a subdirectory for each class")
    add("--backbone", default="ViT-B-32", help="an open_clip name")
    add("--weights", default="openai", help="an open_clip tag")
    add("--methods", nargs="+", choices=names, default=names, help="to search")
    add("--rates", nargs="+", type=float, default=DEFAULT_LEARNING_RATES, help="to compare")
    add("--classes", type=parse_positive_int, default=9, help="in all")
    add("--phases", type=parse_positive_int, default=3, help="of equal size")
    add("--images", type=parse_positive_int, default=25, help="training images per class")
    add("--held-out", type=parse_positive_int, default=20, help="per class, up to a fifth")
    add("--group-depth", type=parse_nonnegative_int, help="as in run_experiments.py")
    add("--exemplars", type=parse_positive_int, default=4, help="per class")
    add("--epochs", type=parse_positive_int, default=2, help="per phase")
    add("--seed", type=int, default=0, help="of the class order and the training")
    return parser


def search_learning_rates(options: argparse.Namespace) -> None:
    """Print each method's accuracy at each of `options.rates`, and its rate with the best AIA."""
    dataset = load_custom_dataset(options.directory, held_out=True)
    sizes = (options.classes, options.images, options.held_out)
    dataset = dataset.subsample(*sizes, held_out=True, group_depth=options.group_depth)
    order = ipt.class_order(dataset.classes, options.seed)
    phases = ipt.split_classes(order, "PNI", options.phases)
    settings_by_rate = {
        rate: Settings(options.epochs, options.exemplars, learning_rate=rate, seed=options.seed)
        for rate in options.rates
    }
    backbone = FastBackbone(options.backbone, options.weights)

    print(f"{'method':<12}{'rate':>9}{'average':>9}{'final':>7}")
    for name in options.methods:
        accuracy_by_rate = {}
        for rate, settings in settings_by_rate.items():
            model = BASELINES_BY_CLASS_NAME[name](backbone, settings)
            result = ipt.evaluate(model, dataset.train, dataset.test, phases)
            accuracy_by_rate[rate] = result.average_accuracy
            accuracies = f"{result.average_accuracy:>9.1f}{result.final_accuracy:>7.1f}"
            print(f"{name:<12}{rate:>9g}{accuracies}", flush=True)
        best_rate = max(accuracy_by_rate, key=lambda rate: accuracy_by_rate[rate])
        print(f"{name}: the best rate is {best_rate:g}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = build_parser()
    try:
        search_learning_rates(parser.parse_args(arguments))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
