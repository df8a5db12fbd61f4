"""The `Dataset` container, with its subsampling and its hold-out split.

custom_datasets.py and published_datasets.py load one. splits.py selects the sample indices.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ipt import Label, Split, Text, require, select_indices, to_indexable, to_python_labels
from ipt_tools.experiments.data.splits import (
    SEED,
    find_groups,
    hold_out_groups,
    hold_out_samples,
    reject_subdirectories,
    sample_per_class,
)

CUSTOM_DATASET = "data"  # The name of the dataset given by --data, in records and file names.


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training split and a test split, of images or of precomputed embeddings.

    Attributes:
        train: The training split.
        test: The test split. Its labels are a subset of the training labels.
        names: The class name of each label, for the text encoder.
        text: The text embedding of each label, if the dataset is an embeddings file.
        caveat: How this copy differs from the published dataset, as a clause for captions.
        train_directories: The directories that contain the training class directories, if any.
        held_out: How `test` was held out of the training data, or "" if it was not.
        held_out_groups: The names of the groups that were held out.
    """

    train: Split
    test: Split
    names: Mapping[Label, str] | None = None
    text: Text | None = None
    caveat: str = ""
    train_directories: Sequence[Path] = ()
    held_out: str = ""
    held_out_groups: tuple[str, ...] = ()

    @property
    def classes(self) -> list[Label]:
        """The distinct training labels, sorted."""
        return sorted(set(to_python_labels(self.train.labels)))

    @property
    def untested_classes(self) -> list[Label]:
        """The training labels that have no test sample."""
        test_labels = set(to_python_labels(self.test.labels))
        return [label for label in self.classes if label not in test_labels]

    @property
    def size(self) -> tuple[int, int, int]:
        """The numbers of classes, training samples and test samples."""
        return len(self.classes), len(self.train.labels), len(self.test.labels)

    def subsample(
        self,
        class_count: int | None,
        train_per_class: int | None,
        test_per_class: int | None,
        held_out: bool,
        group_depth: int | None = None,
    ) -> Dataset:
        """Select classes and samples at random, with a fixed seed. A limit of None keeps all.

        Args:
            class_count: The maximum number of classes.
            train_per_class: The maximum number of training samples per class.
            test_per_class: The maximum number of test samples per class.
            held_out: Whether to replace the test split by about a fifth of the training samples,
                before the limits apply.
            group_depth: The value of --group-depth, if it is given.

        Raises:
            ValueError: If `held_out` is true, and the samples cannot be divided as requested.
        """
        shuffled_classes = np.random.default_rng(SEED).permutation(self.classes).tolist()
        selected_classes = set(shuffled_classes[:class_count])
        dataset = _hold_out_test_split(self, group_depth) if held_out else self
        train = dataset.train
        test = dataset.test
        if class_count or train_per_class:
            train = _subsample_split(train, selected_classes, train_per_class)
        if class_count or test_per_class:
            test = _subsample_split(test, selected_classes, test_per_class)
        dataset = replace(dataset, train=train, test=test)
        return _describe_held_out_groups(dataset, group_depth) if group_depth else dataset


def make_split(images_by_label: Mapping[Any, Sequence[Path]]) -> Split:
    """Concatenate the images of `images_by_label` into one split, in the mapping's order."""
    inputs: list[Path] = []
    labels = []
    for label, images in images_by_label.items():
        inputs += images
        labels += [label] * len(images)
    return Split(inputs, labels)


def _subsample_split(split: Split, classes: Collection[Label], max_per_class: int | None) -> Split:
    """Keep up to `max_per_class` random samples of each of `classes`, or all if it is None."""
    labels = to_python_labels(split.labels)
    max_counts = dict.fromkeys(classes, max_per_class or len(labels))
    return _select_samples(split, sample_per_class(labels, max_counts))


def _select_samples(split: Split, indices: Collection[int]) -> Split:
    """The samples of `split` at `indices`, in their original order."""
    sorted_indices = sorted(indices)
    labels = to_python_labels(split.labels)
    return Split(
        select_indices(split.inputs, sorted_indices), select_indices(labels, sorted_indices)
    )


def _hold_out_test_split(dataset: Dataset, group_depth: int | None) -> Dataset:
    """Divide the training samples of `dataset` into a training and a test split."""
    labels = to_python_labels(dataset.train.labels)
    samples = to_indexable(dataset.train.inputs)
    directories = dataset.train_directories
    if group_depth:
        require(directories, f"--group-depth {group_depth} needs images in class directories")
        test_indices = hold_out_groups(labels, find_groups(samples, directories, group_depth))
    else:
        if directories and group_depth is None:
            reject_subdirectories(samples, directories)
        test_indices = hold_out_samples(labels)
    return replace(
        dataset,
        train=_select_samples(dataset.train, set(range(len(labels))) - test_indices),
        test=_select_samples(dataset.train, test_indices),
        held_out="a random fifth of each class",
    )


def _describe_held_out_groups(dataset: Dataset, depth: int) -> Dataset:
    """Record in `dataset` which groups its test split has, and its share of the images."""
    _, train_count, test_count = dataset.size
    fraction = test_count / (train_count + test_count)
    groups = find_groups(to_indexable(dataset.test.inputs), dataset.train_directories, depth)
    return replace(
        dataset,
        held_out=f"whole groups at directory depth {depth}, {fraction:.0%} of the images",
        held_out_groups=tuple(sorted(set(groups))),
    )
