"""Measure IPT+ on few-shot data, wrong names, class imbalance, open sets and incremental updates.

    python -m ipt_tools.plus_study EMBEDDINGS.npz [--held-out] [--pair LABEL LABEL]...

The file is as for `run_experiments.py --data`, with `text`. Results are means over five trials.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import ipt
from ipt_tools.embedding_baselines import ZeroShot
from ipt_tools.experiments.data.custom_datasets import load_embeddings_file
from ipt_tools.experiments.data.datasets import Dataset
from ipt_tools.formatting import format_table
from ipt_tools.plus import IPTPlus

TRIAL_COUNT = 5
FEW_SHOT_SIZES = (1, 2, 5, 20)  # Images per class.
MINORITY_SIZES = (1, 5, 20)  # Images of the minority class. The majority class has all of its own.
CALIBRATION_CASES = ((10, 20), (50, 5), (50, 20), (50, 100))  # Class count, images per class.
CALIBRATION_BIN_COUNT = 10
BATCH_COUNT = 10  # The number of `learn` calls that the training set is split into.

type Results = Iterator[tuple[str, float]]  # The name of each case, and its value in percent.


class Trial:
    """The measurements on `dataset`, with classes and images sampled by one `seed`."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        assert dataset.text
        self.dataset = dataset
        self.x = np.asarray(dataset.train.inputs)
        self.y = np.asarray(dataset.train.labels)
        self.rng = np.random.default_rng(seed)
        self.classes = self.rng.permutation(dataset.classes).tolist()
        self.text = np.array([dataset.text[label] for label in self.classes])

    def train_model(self, counts: Mapping[Any, int | None], use_names: bool = True) -> IPTPlus:
        """Train IPT+ on `counts[label]` random images of each class. None selects all."""
        indices: list[int] = []
        for label, count in counts.items():
            indices.extend(self.rng.permutation(np.flatnonzero(self.y == label))[:count])
        model = IPTPlus()
        model.learn(self.x[indices], self.y[indices], text=self.dataset.text if use_names else None)
        return model

    def measure_accuracy(self, model: Any, classes: Sequence[Any] = ()) -> float:
        """The test accuracy of `model` in percent, on `classes` or else on all of its own."""
        x, y, _ = self.dataset.test.select_classes(classes or model.classes)
        return float(100 * np.equal(model.predict(x), y).mean())

    def make_text_variants(self) -> dict[str, Any]:
        """Build text embeddings (C, D) by kind. Meaningless ones are random mixes of real ones."""
        real = self.text
        mixing = self.rng.normal(size=(len(real), len(real))) / len(real) ** 0.5
        random = real.mean(axis=0) + mixing @ (real - real.mean(axis=0))
        half_real = real.copy()
        half_real[1::2] = random[1::2]
        swapped = np.roll(real, 1, axis=0)
        return {"real": real, "half real": half_real, "meaningless": random, "swapped": swapped}

    def measure_few_shot(self) -> Results:
        zero_shot = ZeroShot()
        zero_shot.learn(self.text, self.classes, text=self.dataset.text)
        yield "Zero-shot", self.measure_accuracy(zero_shot)
        text_variants = self.make_text_variants()
        for size in FEW_SHOT_SIZES:
            model = self.train_model(dict.fromkeys(self.classes, size), use_names=False)
            yield f"{size} images per class, no names", self.measure_accuracy(model)
            for kind, text in text_variants.items():
                for label, embedding in zip(self.classes, text, strict=True):
                    model.rename(label, label, text={label: embedding})
                yield f"{size} images per class, {kind} names", self.measure_accuracy(model)

    def measure_imbalance(self, pairs: Sequence[Sequence[Any]]) -> Results:
        """Measure minority recall and accuracy, with each class in `pairs` as the minority once."""
        ordered_pairs = [ordered for pair in pairs for ordered in (pair, pair[::-1])]
        for size in MINORITY_SIZES:
            case = f"{size} images against all of a similar class"
            for minority, majority in ordered_pairs:
                model = self.train_model({minority: size, majority: None})
                yield f"{case}, recall", self.measure_accuracy(model, [minority])
                yield f"{case}, accuracy", self.measure_accuracy(model)

    def measure_calibration(self) -> Results:
        test = self.dataset.test
        for class_count, size in CALIBRATION_CASES:
            model = self.train_model(dict.fromkeys(self.classes[:class_count], size))
            case = f"{len(model.classes)} classes of {size}"
            x, y, _ = test.select_classes(model.classes)
            confidence = model.scores(x).exp().amax(dim=1).numpy()
            bins = np.minimum(CALIBRATION_BIN_COUNT * confidence, CALIBRATION_BIN_COUNT - 1)
            errors = np.bincount(bins.astype(int), confidence - np.equal(model.predict(x), y))
            yield f"{case}, expected calibration error", 100 * np.abs(errors).sum() / len(y)
            is_inlier = np.isin(test.labels, model.classes)
            if not is_inlier.all():
                auroc = roc_auc_score(is_inlier, model.known(test.inputs))
                yield f"{case}, AUROC of `known`", 100 * auroc

    def measure_updates(self) -> Results:
        incremental = IPTPlus()
        for indices in np.array_split(self.rng.permutation(len(self.y)), BATCH_COUNT):
            incremental.learn(self.x[indices], self.y[indices], text=self.dataset.text)
        model = self.train_model(dict.fromkeys(self.classes))
        yield "All images, at once", self.measure_accuracy(model)
        yield f"All images, in {BATCH_COUNT} batches", self.measure_accuracy(incremental)
        removed_count = len(self.classes) // 10 + 1
        for label in self.classes[:removed_count]:
            model.remove(label)
        yield f"{removed_count} classes removed", self.measure_accuracy(model)
        retrained = self.train_model(dict.fromkeys(self.classes[removed_count:]))
        yield f"{removed_count} classes never learned", self.measure_accuracy(retrained)


def main(argv: Sequence[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("embeddings", type=Path, help="an .npz file")
    parser.add_argument("--held-out", action="store_true", help="evaluate on a fifth of `train`")
    parser.add_argument("--pair", nargs=2, type=int, action="append", help="two similar labels")
    args = parser.parse_args(argv)
    try:
        dataset = load_embeddings_file(args.embeddings, args.held_out)
        dataset = dataset.subsample(None, None, None, args.held_out)
        ipt.require(dataset.text, f"{args.embeddings} has no array named 'text'")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    values_by_case = defaultdict(list)
    for seed in range(TRIAL_COUNT):
        trial = Trial(dataset, seed)
        accuracies = chain(trial.measure_few_shot(), trial.measure_imbalance(args.pair or []))
        for case, value in chain(accuracies, trial.measure_calibration(), trial.measure_updates()):
            values_by_case[case].append(value)
    print(
        format_table([[case, f"{np.mean(values):.2f}"] for case, values in values_by_case.items()])
    )


if __name__ == "__main__":
    main()
