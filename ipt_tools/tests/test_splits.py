"""Per-class subsamples and the hold-out split."""

import json
import random
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

from ipt_tools.experiments.data.custom_datasets import load_custom_dataset
from ipt_tools.experiments.data.published_datasets import PUBLISHED_DATASETS
from ipt_tools.experiments.data.splits import hold_out_groups
from ipt_tools.experiments.execution.inputs import (
    DatasetMetadata,
    compute_dataset_metadata,
    list_samples,
    load_dataset,
)
from ipt_tools.experiments.runs import DatasetSpec
from ipt_tools.tests.helpers import write_dataset, write_embeddings


def write_empty_images(root, image_counts):
    """Write `image_counts[directory]` empty files into each directory. A split decodes none."""
    for directory, count in image_counts.items():
        (root / directory).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            (root / directory / f"{index}.png").touch()
    return root


def hold_out_images(root, image_counts, group_depth=None):
    """Return the hold-out split of a custom dataset with `image_counts` images per directory."""
    write_empty_images(root, image_counts)
    dataset = load_custom_dataset(root, held_out=True).subsample(
        None, None, None, True, group_depth
    )
    paths = [*dataset.train.inputs, *dataset.test.inputs]
    assert len(set(paths)) == len(paths) == sum(image_counts.values())
    return dataset


def get_parent_names(split):
    return {path.parent.name for path in split.inputs}


@pytest.mark.parametrize(
    ("held_out", "expected_train", "expected_test"),
    [(False, "a2 a4 a6 c1 c6 c8", "a2 c6"), (True, "a3 a6 a8 c3 c7 c8", "a2 c6")],
)
def test_subsample_selects_fixed_samples(tmp_path, held_out, expected_train, expected_test):
    """The results in the docs depend on this selection."""

    def format_samples(split):
        return " ".join(f"{path.parent.name}{path.stem}" for path in split.inputs)

    for split in "train", "test":
        write_empty_images(tmp_path / split, dict.fromkeys("abc", 10))
    subsample = load_custom_dataset(tmp_path).subsample(2, 3, 1, held_out)
    assert format_samples(subsample.train) == expected_train
    assert format_samples(subsample.test) == expected_test


def test_subsample_with_held_out_tests_only_on_unused_training_samples(tmp_path):
    dataset = load_custom_dataset(write_dataset(tmp_path, "abcd", count=10))
    subsample = dataset.subsample(3, 5, None, held_out=True)
    assert subsample.size == (3, 15, 6)
    assert set(subsample.test.inputs) <= set(dataset.train.inputs) - set(subsample.train.inputs)


def test_hold_out_rejects_classes_of_fewer_than_five_samples(tmp_path):
    with pytest.raises(ValueError, match=r"none of 8 .* 5 or more"):
        hold_out_images(tmp_path, {"a": 4, "b": 4})


# ---- Without --group-depth ----


@pytest.mark.parametrize(
    "directories",
    [
        ["a", "a/2024-06", "b", "c"],
        ["tumor/image", "tumor/mask", "normal/image"],
        ["a", "a/video1", "a/video2", "b", "b/video3", "b/video4"],
        ["a/images/video1", "a/images/video2", "b/images/video3", "b/images/video4"],
    ],
)
def test_hold_out_asks_for_a_depth_if_a_class_has_several_directories(tmp_path, directories):
    image_counts = dict.fromkeys(directories, 5)
    with pytest.raises(ValueError, match=r"--group-depth N.*--group-depth 0") as error:
        hold_out_images(tmp_path, image_counts)
    assert repr(directories[1]) in str(error.value)

    dataset = hold_out_images(tmp_path, image_counts, group_depth=0)
    assert len(dataset.test.labels) == len(directories)
    assert dataset.untested_classes == []
    assert dataset.held_out == "a random fifth of each class"


@pytest.mark.parametrize("directories", [["a", "b"], ["a/images", "b/images"], ["a/x/y", "b"]])
def test_hold_out_needs_no_depth_if_each_class_has_one_directory(tmp_path, directories):
    assert hold_out_images(tmp_path, dict.fromkeys(directories, 10)).test.labels == list("aabb")


def test_hold_out_does_not_treat_flowers_train_and_validation_splits_as_groups(tmp_path):
    write_dataset(tmp_path / "flowers-102", "ab", count=5, splits=("train", "valid", "test"))
    dataset = (
        PUBLISHED_DATASETS["flowers"]
        .load(tmp_path, False)
        .subsample(None, None, None, held_out=True)
    )
    assert dataset.size == (2, 16, 4)
    assert dataset.held_out == "a random fifth of each class"


# ---- With groups ----


@pytest.mark.parametrize(
    ("pattern", "depth"),
    [("{}/{}", 1), ("train/{}/{}", 1), ("{}/images/{}", 2), ("{}/{}/left", 1), ("{}/{}/left", 2)],
)
def test_hold_out_keeps_each_patient_in_one_split(tmp_path, pattern, depth):
    image_counts = {}
    for label in "ill", "well":
        image_counts |= {pattern.format(label, f"{label}{index}"): 3 for index in range(10)}
    dataset = hold_out_images(tmp_path, image_counts, depth)
    train_parents = {path.parent for path in dataset.train.inputs}
    assert train_parents.isdisjoint(path.parent for path in dataset.test.inputs)
    assert Counter(dataset.test.labels) == {"ill": 6, "well": 6}
    assert dataset.held_out == f"whole groups at directory depth {depth}, 20% of the images"


def test_hold_out_keeps_the_visits_of_a_patient_together(tmp_path):
    image_counts = {}
    for label in "ill", "well":
        for index in range(3):
            image_counts |= {f"{label}/{label}{index}/{visit}": 2 for visit in ("may", "june")}
    dataset = hold_out_images(tmp_path, image_counts, group_depth=1)
    train_patients = {path.parents[1] for path in dataset.train.inputs}
    assert train_patients.isdisjoint(path.parents[1] for path in dataset.test.inputs)
    assert dataset.held_out.endswith("33% of the images")


def test_hold_out_puts_a_patient_of_two_classes_in_one_split(tmp_path):
    image_counts = {f"ill/p{index}": 2 + index % 3 for index in range(38)}
    image_counts |= {f"well/p{index}": 2 + index % 4 for index in range(2, 40)}
    dataset = hold_out_images(tmp_path, image_counts, group_depth=1)
    assert get_parent_names(dataset.train).isdisjoint(get_parent_names(dataset.test))
    assert set(dataset.held_out_groups) == get_parent_names(dataset.test)
    train_counts = Counter(dataset.train.labels)
    test_counts = Counter(dataset.test.labels)
    for label in "ill", "well":
        assert test_counts[label] / train_counts[label] == pytest.approx(1 / 4, abs=0.05)


def test_hold_out_keeps_a_dominant_group_for_training(tmp_path):
    image_counts = {f"{label}/video_{label}{index}": 5 for label in "ab" for index in range(6)}
    dataset = hold_out_images(tmp_path, image_counts | {"a/video_a0": 200}, group_depth=1)
    assert "video_a0" not in dataset.held_out_groups


def test_hold_out_describes_only_the_selected_classes(tmp_path):
    image_counts = {f"{label}/video_{label}{index}": 4 for label in "abc" for index in range(2)}
    dataset = load_custom_dataset(write_empty_images(tmp_path, image_counts), held_out=True)
    dataset = dataset.subsample(2, None, 1, held_out=True, group_depth=1)
    assert dataset.held_out.endswith("20% of the images")
    assert len(dataset.held_out_groups) == 2


def test_hold_out_matches_group_names_across_unicode_forms(tmp_path):
    image_counts = {}
    for label, form in ("ill", "NFC"), ("well", "NFD"):
        for index in range(5):
            image_counts[f"{label}/{unicodedata.normalize(form, 'Zoé')}{index}"] = 2
    dataset = hold_out_images(tmp_path, image_counts, group_depth=1)
    assert len(dataset.held_out_groups) == 1
    assert dataset.test.labels == ["ill", "ill", "well", "well"]


@pytest.mark.parametrize(
    ("directories", "depth", "message"),
    [
        ("a a/v1 a/v2 b/v3 b/v4", 1, r"a.0\.png is 0 below"),
        ("a/v1/x a/v2/x b/v3/x b/v4", 2, r"v4.0\.png is 1 below"),
        ("tumor/image tumor/mask normal/image", 1, "class 'normal' has only the group 'image'"),
        # No two of three groups can be divided so that each pair has one in each split.
        ("a/x a/y b/y b/z c/x c/z", 1, r"none of 2 folds .* fails for \['[abc]'"),
    ],
)
def test_hold_out_names_what_prevents_a_grouped_split(tmp_path, directories, depth, message):
    with pytest.raises(ValueError, match=message):
        hold_out_images(tmp_path, dict.fromkeys(directories.split(), 5), depth)


def test_hold_out_rejects_groups_without_class_directories(tmp_path):
    dataset = load_custom_dataset(write_embeddings(tmp_path / "e.npz"), held_out=True)
    assert dataset.subsample(None, None, None, True, group_depth=0).size == (4, 40, 8)
    with pytest.raises(ValueError, match="needs images in class directories"):
        dataset.subsample(None, None, None, True, group_depth=1)


def test_hold_out_groups_keeps_groups_whole_and_every_class_in_both_splits():
    rng = random.Random(0)
    split_count = 0
    for _ in range(100):
        labels = []
        groups = []
        for label in range(rng.randint(2, 6)):
            for group in rng.sample("abcdefgh", rng.randint(2, 8)):
                size = rng.randint(1, 8)
                labels += [label] * size
                groups += [group] * size
        try:
            test_indices = hold_out_groups(labels, groups)
        except ValueError as error:
            assert "the best one fails for" in str(error)
            continue
        split_count += 1
        train_indices = set(range(len(labels))) - test_indices
        assert {groups[i] for i in train_indices}.isdisjoint(groups[i] for i in test_indices)
        assert {labels[i] for i in train_indices} == set(labels)
        assert {labels[i] for i in test_indices} == set(labels)
    assert split_count > 80


def test_metadata_lists_the_held_out_groups(tmp_path):
    image_counts = {f"{label}/video_{label}{index}": 1 for label in "abc" for index in range(5)}
    write_empty_images(tmp_path, image_counts)
    spec = DatasetSpec("data", tmp_path, None, None, None, held_out=True, group_depth=1)
    dataset = load_dataset(spec, Path("unused"), download=False)
    metadata = compute_dataset_metadata(
        spec, dataset, [str(path) for path in list_samples(dataset)]
    )
    saved = json.loads(json.dumps(metadata.serialize()))
    assert saved["held_out_groups"] == sorted(get_parent_names(dataset.test))
    assert {DatasetMetadata.deserialize(saved)} == {metadata}

    del saved["held_out_groups"]  # Records of earlier releases lack the key.
    assert DatasetMetadata.deserialize(saved).held_out_groups == ()
