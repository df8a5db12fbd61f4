"""Loading a user's dataset from class directories or from an embeddings file.

docs/data.md specifies both formats.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ipt import Label, Split, Text, normalize_embeddings, require, select_indices, to_python_labels
from ipt_tools.experiments.data.datasets import Dataset, make_split
from ipt_tools.experiments.data.published_labels import (
    describe_unmatched_names,
    match_published_labels,
)
from ipt_tools.image_directories import (
    find_images_by_class,
    find_split_directories,
    find_test_directories,
    find_test_images,
)

HOLD_OUT_ADVICE = "pass --held-out to test on a fifth of the training data"
ZIP_SIGNATURE = b"PK"  # An .npz file is a ZIP archive.


def load_custom_dataset(
    path: Path, held_out: bool = False, published_names: Sequence[str] = ()
) -> Dataset:
    """Load the embeddings file or the directory of images at `path`.

    Args:
        path: An .npz file, or a directory that contains either splits or class directories. The
            names of the class directories are the labels.
        held_out: Whether to leave the test split empty, for `Dataset.subsample` to fill. `path`
            then needs none.
        published_names: For a file that replaces a published dataset, that dataset's class names
            in label order.

    Raises:
        ValueError: If `path` does not exist, or is not in a supported format.
    """
    if path.is_file():
        return load_embeddings_file(path, held_out, published_names)
    require(path.is_dir(), f"there is no file or directory {path}")
    return _load_image_directory(path, held_out)


def _load_image_directory(root: Path, held_out: bool) -> Dataset:
    """Find the images under `root`. With `held_out`, the test split is left empty."""
    split_directories = find_split_directories(root)
    if split_directories and "train" not in split_directories:
        raise ValueError(f"expected a train split in {root}, got only {list(split_directories)}")
    train_directory = split_directories.get("train", root)
    train_images = find_images_by_class(train_directory)

    test_images = {}
    if not held_out:
        test_directories = find_test_directories(root, train_images)
        require(
            test_directories,
            f"{root} has no labeled test split: put class directories in test/ or val/, "
            f"or {HOLD_OUT_ADVICE}",
        )
        test_images = find_test_images(test_directories[0], train_images)

    return Dataset(
        make_split(train_images),
        make_split(test_images),
        names={name: name for name in train_images},
        train_directories=[train_directory],
    )


# ---- Embeddings files ----------------------------------------------------------------------------


def load_embeddings_file(
    path: Path, held_out: bool = False, published_names: Sequence[str] = ()
) -> Dataset:
    """Load the .npz file `path`. `load_custom_dataset` describes the other parameters.

    Raises:
        ValueError: If the file is damaged, or an array is missing or invalid.
    """
    try:
        with path.open("rb") as file:
            is_zip = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
            require(is_zip, "expected an .npz file, as numpy.savez writes")
            file.seek(0)
            arrays = dict(np.load(file))
        dataset = _parse_arrays(arrays, held_out)
        if published_names:
            file_names = arrays.get("names", np.array([])).astype(str).tolist()
            return _apply_published_labels(dataset, file_names, published_names)
        return dataset
    except (BadZipFile, TypeError, ValueError, zlib.error) as error:
        hint = ": save strings with .astype(str)" if "Object arrays" in str(error) else ""
        raise ValueError(f"cannot load {path}: {error}{hint}") from error


def _parse_arrays(arrays: Mapping[str, Any], held_out: bool) -> Dataset:
    """Validate the `arrays` of an .npz file. With `held_out`, the test split is left empty."""
    train = _parse_split(arrays, "train")
    if held_out:
        test = Split(select_indices(train.inputs, []), [])
    else:
        require("test" in arrays, f"the array `test` is missing: add it, or {HOLD_OUT_ADVICE}")
        test = _parse_split(arrays, "test")

    dimensions = {}
    for name in ("train", "test", "text"):
        if name in arrays:
            dimensions[name] = normalize_embeddings(arrays[name], name).shape[1]
    require(
        len(set(dimensions.values())) == 1, f"expected one embedding dimension, got {dimensions}"
    )

    classes = set(train.labels)
    unknown_labels = sorted(set(test.labels) - classes)
    require(
        not unknown_labels,
        f"`test_labels` has labels that are not in `train_labels`: {unknown_labels}",
    )
    return Dataset(train, test, text=_parse_text_embeddings(arrays, classes))


def _parse_split(arrays: Mapping[str, Any], split_name: str) -> Split:
    """Pair the embeddings of `split_name`, "train" or "test", with their labels in `arrays`."""
    labels_name = f"{split_name}_labels"
    for name in (split_name, labels_name):
        require(name in arrays, f"the array `{name}` is missing")
    embeddings = arrays[split_name]
    return Split(embeddings, to_python_labels(arrays[labels_name], embeddings))


def _parse_text_embeddings(arrays: Mapping[str, Any], classes: Collection[Label]) -> Text | None:
    """Map each label to its embedding in `arrays["text"]`, if there is such an array.

    `text[i]` belongs to the label i or, if `classes` are strings, to the label `names[i]`.
    """
    if "text" not in arrays:
        return None
    embeddings = arrays["text"]
    if set(classes) <= set(range(len(embeddings))):
        return dict(enumerate(embeddings))
    names = arrays["names"].tolist() if "names" in arrays else []
    if set(classes) <= set(names) and len(names) == len(embeddings):
        return dict(zip(names, embeddings, strict=True))
    raise ValueError(
        "each label must be an index into `text`, from 0, or an entry of an equally long `names`; "
        f"got {len(embeddings)} text embeddings, {len(names)} names, and labels from "
        f"{min(classes)!r} to {max(classes)!r}"
    )


def _apply_published_labels(
    dataset: Dataset, file_names: Sequence[str], published_names: Sequence[str]
) -> Dataset:
    """Relabel `dataset` by its classes' indices in `published_names`.

    If a class name has no match, the labels are unchanged and the dataset gets a caveat.
    A string label is its class's name, and the name of the integer label i is `file_names[i]`.
    Integer labels of a file without names are assumed to be the published ones.
    """
    if isinstance(dataset.classes[0], int) and len(file_names) == 0:
        return dataset
    name_by_index: dict[Label, str] = dict(enumerate(file_names))
    class_names = [str(name_by_index.get(label, label)) for label in dataset.classes]

    labels = match_published_labels(class_names, published_names)
    if caveat := describe_unmatched_names(class_names, labels):
        return replace(dataset, caveat=caveat)
    new_labels = {old: labels[name] for old, name in zip(dataset.classes, class_names, strict=True)}

    def relabel_split(split: Split) -> Split:
        return Split(split.inputs, [new_labels[label] for label in split.labels])

    text = None
    if dataset.text is not None:
        text = {new: dataset.text[old] for old, new in new_labels.items()}
    return Dataset(relabel_split(dataset.train), relabel_split(dataset.test), text=text)
