"""Seeded selection of sample indices: per-class subsamples and the hold-out split.

A group is a subdirectory of a class directory, such as one patient's or one video's. Its images
are correlated, so testing on some after training on the others would overestimate accuracy. Only
the user knows which subdirectories are groups, and states it with --group-depth.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
lazy from sklearn.model_selection import StratifiedGroupKFold

from ipt import Label, require
from ipt_tools.image_directories import normalize_unicode

SEED = 0
HOLD_OUT_DIVISOR = 5  # The hold-out split has about 1/5 of the samples of each class.
MAX_NAMES_IN_ERROR = 4


def sample_per_class(labels: Sequence[Label], max_counts: Mapping[Label, int]) -> set[int]:
    """Sample indices into `labels` at random, at most `max_counts[label]` for each label."""
    remaining_counts = Counter(max_counts)
    indices = set()
    for index in np.random.default_rng(SEED).permutation(len(labels)).tolist():
        if remaining_counts[labels[index]] > 0:
            remaining_counts[labels[index]] -= 1
            indices.add(index)
    return indices


def hold_out_samples(labels: Sequence[Label]) -> set[int]:
    """Select the indices of a random fifth of each class, rounded down."""
    counts = {label: count // HOLD_OUT_DIVISOR for label, count in Counter(labels).items()}
    require(
        any(counts.values()),
        f"--held-out selected none of {len(labels)} training samples: expected a class with "
        f"{HOLD_OUT_DIVISOR} or more samples",
    )
    return sample_per_class(labels, counts)


def hold_out_groups(labels: Sequence[Label], groups: Sequence[str]) -> set[int]:
    """Select the indices of whole `groups`, so that every class has training and test samples.

    They are one of k stratified folds, where k = min(5, the lowest group count of any class): of
    those that put every class in both splits, the one nearest in size to a fifth of the samples.

    Raises:
        ValueError: If a class has only one group, or no fold has every class in both splits.
    """
    group_counts = Counter(label for label, _ in dict.fromkeys(zip(labels, groups, strict=True)))
    label, min_group_count = group_counts.most_common()[-1]
    require(
        min_group_count > 1,
        f"the class {label!r} has only the group {groups[labels.index(label)]!r}, so it cannot be "
        "both trained and tested: add a group, remove the class, or change --group-depth",
    )
    fold_count = min(HOLD_OUT_DIVISOR, min_group_count)
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=SEED)
    valid_folds = []
    missing_by_fold = []
    for train_indices, test_indices in splitter.split(labels, labels, groups):
        train_classes = {labels[index] for index in train_indices}
        test_classes = {labels[index] for index in test_indices}
        missing_by_fold.append(sorted(group_counts.keys() - (train_classes & test_classes)))
        if not missing_by_fold[-1]:
            valid_folds.append(set(test_indices.tolist()))
    require(
        valid_folds,
        f"none of {fold_count} folds of the groups gives every class training and test images; the "
        f"best one fails for {min(missing_by_fold, key=len)}. Create train/ and test/ yourself",
    )
    return min(valid_folds, key=lambda fold: abs(HOLD_OUT_DIVISOR * len(fold) - len(labels)))


def find_groups(paths: Sequence[Path], split_directories: Sequence[Path], depth: int) -> list[str]:
    """Name the group of each of `paths` by its first `depth` directories below the class."""
    groups = []
    for path in paths:
        _, *names = list_directory_names(path.parent, split_directories)
        require(
            len(names) >= depth,
            f"--group-depth {depth} expects each image at least that many directories below its "
            f"class directory, but {path} is {len(names)} below it",
        )
        groups.append("/".join(names[:depth]))
    return groups


def reject_subdirectories(paths: Sequence[Path], split_directories: Sequence[Path]) -> None:
    """Raise ValueError, asking for --group-depth, if a class of `paths` has several directories."""
    directories_by_class = defaultdict(set)
    for directory in dict.fromkeys(path.parent for path in paths):
        names = list_directory_names(directory, split_directories)
        directories_by_class[names[0]].add("/".join(names))
    for directories in directories_by_class.values():
        require(
            len(directories) == 1,
            f"a class in {split_directories[0]} has images in {len(directories)} directories, such "
            f"as {sorted(directories)[:MAX_NAMES_IN_ERROR]}. To hold out whole groups, such as "
            "patients or videos, pass --group-depth N: the first N directory names below the "
            "class are the group. To split the images at random, pass --group-depth 0",
        )


def list_directory_names(directory: Path, split_directories: Sequence[Path]) -> list[str]:
    """List the names on the path of `directory`, from its class directory on, in Unicode NFC."""
    split_directory = next(filter(directory.is_relative_to, split_directories))
    return [normalize_unicode(name) for name in directory.relative_to(split_directory).parts]
