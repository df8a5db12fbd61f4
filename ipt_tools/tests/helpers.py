"""Data generators, measurements and assertions that several test modules share."""

import copy
import csv
import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import torch
import torchvision
from scipy.io import savemat
from timm.data.imagenet_info import ImageNetInfo

import run_experiments
from ipt_tools import IPTPlus
from ipt_tools.experiments.options import parse_options
from ipt_tools.experiments.plan import make_plan
from test_ipt import make_clip, make_embeddings, make_images

ROOT = Path(__file__).parents[2]
# Models saved by earlier releases. Commit d35526c wrote those named v1 (format 1), 484d632 v2 and
# 0e2aec6 v3. Commit b83f572 wrote those named 0.4, which are of format 3 too.
FIXTURES = Path(__file__).with_name("fixtures")

# ---- Backbones ----


def write_fixture_weights(directory):
    """Register the backbone of the models in FIXTURES as "old", and return its weights' path."""
    path = make_clip(directory, "old", width=16)
    path.write_bytes(gzip.decompress((FIXTURES / "old.pt.gz").read_bytes()))
    return path


def copy_backbone_to_meta(backbone):
    """Return a copy of `backbone` on the meta device, whose tensors have shapes but no values."""
    meta_backbone = copy.deepcopy(backbone)
    meta_backbone.device = torch.device("meta")
    meta_backbone.clip.to("meta")
    vars(meta_backbone).pop("normalization", None)
    return meta_backbone


# ---- Synthetic data ----


def write_classes(root, classes, count=4, seed=0):
    """Write a directory of `count` images for each key of `classes`. Its value seeds the color."""
    for name, color_seed in classes.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        images, _ = make_images([color_seed], count, seed)
        for index, image in enumerate(images):
            image.save(root / name / f"{seed}-{index}.png")
    return root


def write_dataset(root, names, count=4, splits=("train", "test")):
    """Write `count` images of each class in `names` to each of the subdirectories `splits`."""
    classes = {name: index for index, name in enumerate(names)}
    for seed, split in enumerate(splits):
        write_classes(root / split, classes, count, seed)
    return root


# ---- IPT+ ----

CENTERS = np.random.default_rng(0).normal(size=(100, 64))  # The true mean of each synthetic class.
HIGH_DIM_CENTERS = np.random.default_rng(0).normal(size=(100, 256))
TEXT = dict(enumerate(CENTERS))  # Perfect text embeddings for those classes.


def sample_classes(classes, count, seed=0, noise=2.0, centers=CENTERS):
    """Return `count` Gaussian samples of each class, and labels. By default the classes overlap."""
    labels = np.repeat(classes, count)
    deviations = np.random.default_rng(seed).normal(size=(len(labels), centers.shape[1]))
    return centers[labels] + noise * deviations, labels


TEST_X = sample_classes(range(8), 3, seed=1)[0]


def concatenate_samples(*datasets):
    """Return the concatenation of `datasets`, each a pair of samples and labels."""
    return [np.concatenate(arrays) for arrays in zip(*datasets, strict=True)]


def fit_plus(x, labels, text=None):
    model = IPTPlus(device="cpu")
    model.learn(x, labels, text=text)
    return model


def fit_plus_in_phases(phases=([0, 1, 2], [3, 4]), model=None):
    """Return `model`, by default a new one, after `phases`. Only even classes have names."""
    model = model or IPTPlus(device="cpu")
    x, labels = sample_classes(range(8), 6)
    for classes in phases:
        mask = np.isin(labels, classes)
        model.learn(x[mask], labels[mask], text={c: TEXT[c] for c in classes if c % 2 == 0})
    return model


def get_correct_mask(model, x, labels):
    return np.equal(model.predict(x), labels)


def measure_accuracy(model, x, labels):
    return get_correct_mask(model, x, labels).mean()


def measure_acceptance(model, x):
    """Return the fraction of `x` that `ipt predict --min-score 0.5` would give a label."""
    scores, known = model.score_open_set(x)
    return float((scores.exp().amax(dim=1) * known >= 0.5).double().mean())


def assert_statistics_close(model, expected_model, atol=1e-5, trace_only=False):
    """Compare counts, means and the scatter (or only its trace), in any class order."""
    order = [model.classes.index(label) for label in expected_model.classes]
    actual = model.statistics
    expected = expected_model.statistics
    torch.testing.assert_close(actual.counts[order], expected.counts)
    torch.testing.assert_close(actual.means[order], expected.means, rtol=0, atol=atol)
    scatters = [s.scatter.trace() if trace_only else s.scatter for s in (actual, expected)]
    torch.testing.assert_close(*scatters, rtol=0, atol=atol)


# ---- Miniature datasets, in the published layouts ----

WORDNET_IDS = ImageNetInfo().label_names()


def make_cifar100(root, class_count=6):
    directory = root / "cifar-100-python"
    directory.mkdir(parents=True)
    names = [f"pickup_truck_{label}" for label in range(class_count)]
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": names}))
    for seed, split in enumerate(["train", "test"]):
        images, labels = make_images(range(class_count), 4, seed)
        pixels = np.stack(images).transpose(0, 3, 1, 2).reshape(len(images), -1)
        (directory / split).write_bytes(pickle.dumps({"data": pixels, "fine_labels": labels}))


def make_cars(root, class_count=6):
    directory = root / "stanford_cars"
    (directory / "devkit").mkdir(parents=True)
    names = np.array([f"Car {label}" for label in range(class_count)], dtype=object)
    savemat(directory / "devkit" / "cars_meta.mat", {"class_names": names})
    annotation_files = {
        "cars_train": "devkit/cars_train_annos.mat",
        "cars_test": "cars_test_annos_withlabels.mat",
    }
    for seed, (split, annotation_file) in enumerate(annotation_files.items()):
        (directory / split).mkdir()
        images, labels = make_images(range(class_count), 3, seed)
        entries = []
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            file_name = f"{index:05d}.jpg"
            image.save(directory / split / file_name)
            entries.append((label + 1, file_name))
        annotations = np.array(entries, dtype=[("class", "O"), ("fname", "O")])
        savemat(directory / annotation_file, {"annotations": annotations})


def make_flowers(root, class_count=6):
    directory = root / "flowers-102"
    (directory / "jpg").mkdir(parents=True)
    images, labels = make_images(range(class_count), 6)
    for number, image in enumerate(images, start=1):
        image.save(directory / "jpg" / f"image_{number:05d}.jpg")
    savemat(directory / "imagelabels.mat", {"labels": np.array(labels, dtype=np.uint8) + 1})
    numbers = np.arange(1, len(images) + 1, dtype=np.uint16)
    splits = {"trnid": numbers[::3], "valid": numbers[1::3], "tstid": numbers[2::3]}
    savemat(directory / "setid.mat", splits)


def make_imagenet(root):
    images, _ = make_images(range(1000), 1)
    for wordnet_id, image in zip(WORDNET_IDS, images, strict=True):
        for split, image_count in ("train", 2), ("val", 1):
            directory = root / "imagenet" / split / wordnet_id
            directory.mkdir(parents=True)
            for index in range(image_count):
                image.rotate(90 * index).save(directory / f"{wordnet_id}_{index}.JPEG")


def write_embeddings(path, **overrides):
    """Write an embeddings file of 4 classes to `path`. An override of None omits that array."""
    train, train_labels = make_embeddings(range(4))
    test, test_labels = make_embeddings(range(4), seed=1)
    arrays = {
        "train": train,
        "train_labels": train_labels,
        "test": test,
        "test_labels": test_labels,
    }
    arrays |= overrides
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


def skip_checksums(monkeypatch):
    """Make torchvision accept the miniature datasets."""
    monkeypatch.setattr(
        torchvision.datasets.cifar, "check_integrity", lambda path, md5: os.path.isfile(path)
    )
    monkeypatch.setattr(torchvision.datasets.Flowers102, "_check_integrity", lambda self: True)


# ---- The flags and output files of run_experiments.py ----


def parse_flags(flags):
    """Return the `Options` of the command line `flags`."""
    tables = list(run_experiments.TABLES)
    return parse_options(flags.split(), "", tables, list(run_experiments.FIGURES))


def build_plan(flags):
    """Return the `Plan` of the command line `flags`, which has no --data."""
    options = parse_flags(flags)
    return make_plan(run_experiments.select_table(options, loader=None), options)


def read_cells(prefix=""):
    """Return the lines of the only per-cell CSV file whose name starts with `prefix`."""
    paths = Path("results").glob(f"{prefix}*.csv")
    (path,) = [path for path in paths if not path.name.endswith("-phases.csv")]
    return read_csv(path)


def read_final_cells(prefix=""):
    """Return the lines for final accuracy in the only per-cell CSV file with this `prefix`."""
    return [cell for cell in read_cells(prefix) if cell["metric"] == "final"]


def read_phases_csv():
    """Return the lines of the only per-phase CSV file."""
    (path,) = Path("results").glob("*-phases.csv")
    return read_csv(path)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_output_file(suffix):
    """Return the text of the only table file with this `suffix`."""
    (path,) = Path("results").glob(f"*{suffix}")
    return path.read_text("utf-8")


def delete_output_files():
    """Delete the tables and figures, and keep the records."""
    for path in Path("results").glob("*.*"):
        path.unlink()


def read_records():
    """Return the contents of every record."""
    return [json.loads(path.read_text()) for path in Path("results").rglob("*.json")]


def get_method_key(record):
    return record["run"].split(",")[0]


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def flip_bit(path):
    """Corrupt one bit in the middle of the file at `path`."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
