"""Loading a user's dataset from class directories or from an embeddings file."""

import shutil

import numpy as np
import pytest

import ipt
from ipt_tools.embedding_baselines import NearestMean
from ipt_tools.experiments.data.custom_datasets import load_custom_dataset, load_embeddings_file
from ipt_tools.tests.helpers import write_classes, write_dataset, write_embeddings
from test_ipt import make_embeddings

# ---- Class directories ----


def test_load_custom_dataset_tests_on_val_whatever_its_case(tmp_path):
    write_dataset(tmp_path, "ab", splits=("Train", "Val"))
    assert load_custom_dataset(tmp_path).size == (2, 8, 8)


@pytest.mark.parametrize("unlabeled", ["test", "test/images", "test/unknown", "test/test"])
def test_load_custom_dataset_prefers_val_to_an_unlabeled_test_split(tmp_path, unlabeled):
    write_dataset(tmp_path, "ab", splits=("train", "val"))
    write_classes(tmp_path, {unlabeled: 0})
    assert {path.parts[-3] for path in load_custom_dataset(tmp_path).test.inputs} == {"val"}


def test_load_custom_dataset_reads_prefixed_and_nested_splits(tmp_path):
    write_dataset(tmp_path, "ab", splits=("seg_train/seg_train", "seg_test/seg_test"))
    write_classes(tmp_path, {"seg_pred/seg_pred": 0})
    dataset = load_custom_dataset(tmp_path)
    assert dataset.classes == ["a", "b"]
    assert dataset.size == (2, 8, 8)


def test_load_custom_dataset_keeps_a_class_without_test_images(tmp_path):
    write_classes(tmp_path / "train", {"a": 0, "b": 1, "c": 2})
    write_classes(tmp_path / "test", {"b": 1})
    (tmp_path / "test" / "c").mkdir()
    dataset = load_custom_dataset(tmp_path)
    assert dataset.size == (3, 12, 4)
    assert dataset.untested_classes == ["a", "c"]


@pytest.mark.parametrize("parent", [".", "train"])
def test_load_custom_dataset_needs_no_test_split_with_held_out(tmp_path, parent):
    write_classes(tmp_path / parent, {"bus": 0, "car": 1, "train": 2}, count=5)
    with pytest.raises(ValueError, match="--held-out"):
        load_custom_dataset(tmp_path)
    dataset = load_custom_dataset(tmp_path, held_out=True).subsample(
        None, None, None, held_out=True
    )
    assert dataset.classes == ["bus", "car", "train"]
    assert dataset.size == (3, 12, 3)


def test_load_custom_dataset_finds_no_labeled_test_split_in_tiny_imagenet(tmp_path):
    directories = ["train/n01443537/images", "train/n01629819/images", "val/images", "test/images"]
    write_classes(tmp_path, dict.fromkeys(directories, 0))
    (tmp_path / "train" / "n01443537" / "n01443537_boxes.txt").write_text("0 10 63 58")
    with pytest.raises(ValueError, match=r"no labeled test split.*--held-out"):
        load_custom_dataset(tmp_path)
    assert load_custom_dataset(tmp_path, held_out=True).classes == ["n01443537", "n01629819"]


@pytest.mark.parametrize("held_out", [False, True])
def test_load_custom_dataset_rejects_nested_classes(tmp_path, held_out):
    write_classes(tmp_path / "images", {"fish": 0, "dog": 1})
    with pytest.raises(ValueError, match=r"deeper: pass .*images\."):
        load_custom_dataset(tmp_path, held_out)


@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (lambda root: (root / "train" / "empty").mkdir(), "class directory .*empty has no"),
        (lambda root: (root / "train" / "loose.jpg").touch(), "loose.jpg is in no class"),
        (lambda root: (root / "train" / "dangling").symlink_to("nowhere"), "dangling"),
        (lambda root: (root / "test" / "a").rename(root / "test" / "z"), r"test has.*\['z'\]"),
        (lambda root: (root / "test").rename(root / "other"), "no labeled test split.*--held-out"),
        (lambda root: (root / "train").rename(root / "other"), r"a train split.*only \['test'\]"),
        (shutil.rmtree, "no file or directory"),
    ],
)
def test_load_custom_dataset_names_the_invalid_path(tmp_path, damage, expected_message):
    damage(write_dataset(tmp_path, "ab"))
    with pytest.raises(ValueError, match=expected_message):
        load_custom_dataset(tmp_path)


# ---- Embeddings files ----


def test_load_embeddings_file_flattens_labels_of_shape_n_by_1(tmp_path):
    """Keras's datasets have labels of this shape."""
    labels = np.repeat(np.arange(4, dtype=np.uint8), 12)[:, None]
    path = write_embeddings(tmp_path / "e.npz", train_labels=labels, test_labels=labels)
    dataset = load_embeddings_file(path)
    assert dataset.train.labels == labels.flatten().tolist()
    assert dataset.test.labels == labels.flatten().tolist()


def test_load_embeddings_file_keeps_a_class_without_test_samples(tmp_path):
    test, labels = make_embeddings(range(3), seed=1)
    dataset = load_embeddings_file(
        write_embeddings(tmp_path / "e.npz", test=test, test_labels=labels)
    )
    model = NearestMean()
    result = ipt.evaluate(model, dataset.train, dataset.test, [[0, 1], [2, 3]])
    assert dataset.untested_classes == [3]
    assert model.classes == [0, 1, 2, 3]
    assert result.final_accuracy == 100


def test_load_embeddings_file_needs_no_test_split_with_held_out(tmp_path):
    path = write_embeddings(tmp_path / "e.npz", test=None, test_labels=None)
    dataset = load_custom_dataset(path, held_out=True).subsample(2, None, 1, held_out=True)
    assert dataset.size == (2, 20, 2)


def test_load_embeddings_file_indexes_text_by_integer_label(tmp_path):
    path = write_embeddings(tmp_path / "e.npz", text=np.eye(4, 16))
    assert load_embeddings_file(path).text[1].argmax() == 1


def test_load_embeddings_file_indexes_text_by_names_for_string_labels(tmp_path):
    labels = np.repeat(list("abcd"), 12)
    path = tmp_path / "e.npz"
    write_embeddings(
        path, text=np.eye(4, 16), names=list("dcba"), train_labels=labels, test_labels=labels
    )
    assert load_embeddings_file(path).text["d"].argmax() == 0


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"test": None}, "`test` is missing.*--held-out"),
        ({"test_labels": None}, "`test_labels` is missing"),
        ({"test": np.ones((48, 3))}, "one embedding dimension, got {'train': 16, 'test': 3}"),
        ({"train": np.full((48, 16), np.nan)}, "NaN"),
        ({"train_labels": [0, 1]}, "48 inputs but 2 labels"),
        ({"train_labels": np.zeros(48)}, "float"),
        ({"train_labels": np.zeros(48, dtype=object)}, "Object arrays"),
        ({"test_labels": [9] * 48}, r"not in `train_labels`: \[9\]"),
        ({"text": np.ones((3, 16))}, "index into `text`.*got 3 text embeddings"),
    ],
)
def test_load_embeddings_file_names_the_file_and_the_cause(tmp_path, overrides, expected_message):
    with pytest.raises(ValueError, match=rf"e\.npz.*{expected_message}"):
        load_embeddings_file(write_embeddings(tmp_path / "e.npz", **overrides))
