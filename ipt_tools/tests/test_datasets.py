"""Loading the published datasets, tested on miniature copies in their real layouts."""

import builtins
import hashlib
import io
import re
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torchvision
from PIL import Image
from scipy.io import savemat

import ipt
from ipt_tools.experiments.data.class_lists import CARS_CLASSES, CIFAR100_CLASSES
from ipt_tools.experiments.data.custom_datasets import load_custom_dataset
from ipt_tools.experiments.data.published_datasets import (
    PUBLISHED_DATASETS,
    UCIR_CLASS_INDICES,
    DatasetNotDownloadedError,
)
from ipt_tools.experiments.data.published_labels import match_published_labels
from ipt_tools.experiments.execution.inputs import load_dataset
from ipt_tools.experiments.orders import PODNET, resolve_order, sort_classes
from ipt_tools.experiments.runs import DatasetSpec
from ipt_tools.tests.helpers import (
    WORDNET_IDS,
    make_cars,
    make_cifar100,
    make_flowers,
    make_imagenet,
    skip_checksums,
    write_dataset,
    write_embeddings,
)

MINIATURE_CIFAR_SIZE = (6, 24, 24)
FLOWER_NAMES = ["canterbury_bells", "pink_primrose", "sweet_pea", "tiger_lily"]

# ---- Layouts ----


@pytest.mark.parametrize(
    ("name", "make_dataset", "load_reference"),
    [
        ("cifar100", make_cifar100, lambda root: torchvision.datasets.CIFAR100(root, train=False)),
        ("cars", make_cars, lambda root: torchvision.datasets.StanfordCars(root, "test")),
        ("flowers", make_flowers, lambda root: torchvision.datasets.Flowers102(root, "test")),
    ],
)
def test_load_matches_torchvision(tmp_path, monkeypatch, name, make_dataset, load_reference):
    skip_checksums(monkeypatch)
    make_dataset(tmp_path)
    dataset = PUBLISHED_DATASETS[name].load(tmp_path, False)
    reference = load_reference(tmp_path)
    assert not PUBLISHED_DATASETS[name].is_full_size(dataset)
    assert list(dataset.names.values()) == list(reference.classes)
    assert dataset.test.labels == [label for _, label in reference]
    for sample, (expected_image, _) in zip(dataset.test.inputs, reference, strict=True):
        image = sample if isinstance(sample, Image.Image) else Image.open(sample)
        assert image.tobytes() == expected_image.tobytes()


def test_load_flowers_trains_on_the_validation_split(tmp_path):
    make_flowers(tmp_path)
    assert PUBLISHED_DATASETS["flowers"].load(tmp_path, False).size == (6, 24, 12)


@pytest.mark.parametrize("validation_name", ["val", "valid", "Validation"])
@pytest.mark.parametrize(("test_splits", "train_count"), [(["test"], 16), ([], 8)])
def test_load_flowers_trains_on_a_validation_directory_unless_it_is_the_test_split(
    tmp_path, validation_name, test_splits, train_count
):
    write_dataset(tmp_path / "flowers-102", "ab", splits=["train", validation_name, *test_splits])
    assert PUBLISHED_DATASETS["flowers"].load(tmp_path, False).size == (2, train_count, 8)


def test_load_cars_reads_nested_image_directories(tmp_path):
    make_cars(tmp_path)
    for name in "cars_train", "cars_test":
        directory = tmp_path / "stanford_cars" / name
        moved = directory.rename(tmp_path / name)
        directory.mkdir()
        moved.rename(directory / name)
    assert PUBLISHED_DATASETS["cars"].load(tmp_path, False).size == (6, 18, 18)


def test_load_cars_reports_a_copy_whose_images_have_one_size(tmp_path):
    make_cars(tmp_path)
    dataset = PUBLISHED_DATASETS["cars"].load(tmp_path, False)
    assert dataset.caveat == "its images are cropped or resized"
    Image.new("RGB", (50, 40)).save(dataset.test.inputs[0])
    assert PUBLISHED_DATASETS["cars"].load(tmp_path, False).caveat == ""


@pytest.mark.parametrize("parent", [".", "cifar100"])
def test_load_cifar_finds_the_pickles_beside_or_in_its_directory(tmp_path, monkeypatch, parent):
    skip_checksums(monkeypatch)
    (tmp_path / "cifar100").mkdir()
    make_cifar100(tmp_path / parent)
    assert PUBLISHED_DATASETS["cifar100"].load(tmp_path, False).size == MINIATURE_CIFAR_SIZE


def test_load_imagenet_lists_and_names_the_classes_without_opening_an_image(tmp_path, monkeypatch):
    make_imagenet(tmp_path)
    opened_files = []
    original_open = io.open

    def record_open(file, *args, **kwargs):
        opened_files.append(str(file))
        return original_open(file, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", record_open)
    monkeypatch.setattr(io, "open", record_open)
    full = PUBLISHED_DATASETS["imagenet1000"].load(tmp_path, False)
    ucir = PUBLISHED_DATASETS["imagenet100"].load(tmp_path, False)
    podnet = PUBLISHED_DATASETS["imagenet100-podnet"].load(tmp_path, False)
    assert not [file for file in opened_files if file.endswith(".JPEG")]
    assert full.size == (1000, 2000, 1000)
    assert ucir.size == (100, 200, 100)
    assert full.names[0] == "tench"
    assert podnet.names[99] == "goose"
    assert len(set(full.names.values())) == 1000
    assert len(set(ucir.test.inputs) & set(podnet.test.inputs)) == 9
    assert ucir.test.inputs == sorted(ucir.test.inputs)
    assert list(ucir.names.values()) == [full.names[index] for index in sorted(UCIR_CLASS_INDICES)]


def test_import_defers_the_slow_libraries():
    program = "import sys, ipt_tools.experiments.data.published_datasets; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(ipt.__file__).parent
    )
    assert not {b"torchvision", b"scipy", b"sklearn", b"timm", b"open_clip"} & set(modules.split())


# ---- Labels and class orders ----


def test_ucir_classes_and_cifar100_orders_match_the_published_ones(real_data):
    directory = real_data / "class_lists"
    expected_ids = (directory / "imagenet100_ucir.txt").read_text().split()
    assert [WORDNET_IDS[index] for index in UCIR_CLASS_INDICES] == expected_ids
    lines = (directory / "cifar100_orders.txt").read_text().splitlines()
    expected_orders = dict(line.split(": ") for line in lines)
    for name in [*PODNET, "seed1993"]:
        assert ",".join(map(str, sort_classes(range(100), name))) == expected_orders[name]


def test_podnet_orders_apply_only_to_cifar100():
    assert resolve_order("cifar100", "podnet2") == "podnet2"
    assert resolve_order("cars", "podnet2") == "seed1994"
    with pytest.raises(ValueError, match="0 to 99"):
        sort_classes(range(1, 101), "podnet1")


def test_cars_and_cifar100_class_lists_match_the_published_ones(real_data):
    cars_names = (real_data / "benchmark_lists" / "cars_classes.txt").read_text().splitlines()
    assert [name.replace("/", "-") for name in CARS_CLASSES] == cars_names
    cifar_names = sorted(path.stem for path in (real_data / "cifar100" / "test").glob("*.webp"))
    assert cifar_names == CIFAR100_CLASSES


@pytest.mark.parametrize("name", PUBLISHED_DATASETS)
def test_match_published_labels_distinguishes_all_published_classes(name):
    class_names = PUBLISHED_DATASETS[name].list_class_names()
    labels = match_published_labels(class_names, class_names)
    assert list(labels.values()) == list(range(PUBLISHED_DATASETS[name].size[0]))


def test_load_flowers_gives_the_same_splits_for_named_and_numbered_directories(tmp_path):
    datasets = []
    for names in torchvision.datasets.Flowers102.classes, map(str, range(1, 103)):
        root = tmp_path / str(len(datasets))
        for label, name in enumerate(names):
            for split in "train", "test":
                (root / "flowers-102" / split / name).mkdir(parents=True)
                (root / "flowers-102" / split / name / f"{label}.jpg").touch()
        datasets.append(PUBLISHED_DATASETS["flowers"].load(root, False))
    named, numbered = datasets
    assert named.names == numbered.names
    for dataset in datasets:
        assert dataset.caveat == ""
        for split in dataset.train, dataset.test:
            assert [int(path.stem) for path in split.inputs] == split.labels == list(range(102))


@pytest.mark.parametrize(
    ("name", "directory", "expected_names"),
    [
        (
            "flowers",
            "flowers-102",
            {0: "001.Pink_Primrose", 11: "ColtsFoot", 59: "pink yellow dahlia"},
        ),
        ("cars", "stanford_cars", {1: "Acura RL Sedan 2012", 5: "Acura Integra Type R 2001"}),
        ("cars", "stanford_cars", {173: "Ram C-V Cargo Van Minivan 2012"}),
        ("cifar100", "cifar100", {0: "apple", 1: "Aquarium Fish", 99: "Worm"}),
        ("cifar10", "cifar10", {0: "airplane", 9: "Truck"}),
    ],
)
def test_load_gives_named_directories_their_published_labels(
    tmp_path, name, directory, expected_names
):
    write_dataset(tmp_path / directory, expected_names.values(), count=1)
    dataset = PUBLISHED_DATASETS[name].load(tmp_path, False)
    assert dataset.names == expected_names
    assert "numbered" not in dataset.caveat
    for split in dataset.train, dataset.test:
        assert [path.parent.name for path in split.inputs] == list(expected_names.values())
        assert split.labels == list(expected_names)


@pytest.mark.parametrize(
    ("name", "directory", "class_names", "expected_caveat"),
    [
        ("cifar10", "cifar10", ["bird", "plane"], r"^its classes may not.*1, such as 'plane'"),
        ("flowers", "flowers-102", ["sweet pea", "sweet_pea"], "2, such as 'sweet pea'"),
        ("cars", "stanford_cars", ["Audi", "BMW"], "resized; its classes may not"),
    ],
)
def test_load_reports_alphabetical_labels_if_a_name_is_not_published(
    tmp_path, name, directory, class_names, expected_caveat
):
    write_dataset(tmp_path / directory, class_names, count=1)
    dataset = PUBLISHED_DATASETS[name].load(tmp_path, False)
    assert dataset.names == dict(enumerate(class_names))
    assert re.search(expected_caveat, dataset.caveat)


@pytest.mark.parametrize(
    ("name", "labels", "names", "expected_labels", "has_caveat"),
    [
        ("flowers", FLOWER_NAMES, FLOWER_NAMES, [2, 0, 3, 5], False),
        ("flowers", [0, 1, 2, 3], FLOWER_NAMES, [2, 0, 3, 5], False),
        ("flowers", [0, 1, 2, 3], None, [0, 1, 2, 3], False),
        ("flowers", [0, 1, 2, 3], list("abcd"), [0, 1, 2, 3], True),
        ("flowers", list("abcd"), list("abcd"), list("abcd"), True),
        ("data", FLOWER_NAMES, FLOWER_NAMES, FLOWER_NAMES, False),
    ],
)
def test_load_gives_an_embeddings_file_the_published_labels_of_its_class_names(
    tmp_path, name, labels, names, expected_labels, has_caveat
):
    labels = np.repeat(labels, 12)
    path = write_embeddings(
        tmp_path / "e.npz", train_labels=labels, test_labels=labels, names=names, text=np.eye(4, 16)
    )
    dataset = load_dataset(
        DatasetSpec(name, path, None, None, None, held_out=False), tmp_path, download=False
    )
    assert dataset.train.labels[::12] == dataset.test.labels[::12] == expected_labels
    assert [dataset.text[label].argmax() for label in expected_labels] == [0, 1, 2, 3]
    assert ("not be numbered as published" in dataset.caveat) == has_caveat


# ---- Invalid copies ----


@pytest.mark.parametrize(
    ("name", "directory"), [("cars", "stanford_cars"), ("flowers", "flowers-102")]
)
def test_load_rejects_numbered_directories_other_than_all_of_flowers(tmp_path, name, directory):
    write_dataset(tmp_path / directory, ["1", "2"], count=1)
    with pytest.raises(ValueError, match=r"named after their classes.* got 2 numbered"):
        PUBLISHED_DATASETS[name].load(tmp_path, False)


def test_load_rejects_class_directories_without_a_test_split(tmp_path):
    write_dataset(tmp_path / "cifar10", ["cat", "dog"], count=1, splits=["train"])
    with pytest.raises(ValueError, match=r"expected class directories in .*test or .*val"):
        PUBLISHED_DATASETS["cifar10"].load(tmp_path, False)


def test_load_cifar100_rejects_superclass_directories_that_a_custom_dataset_accepts(tmp_path):
    write_dataset(tmp_path / "cifar100", ["fish/ray", "fish/trout", "trees/oak_tree"], count=1)
    with pytest.raises(ValueError, match=r"superclass 'fish' with the classes \['ray', 'trout'\]"):
        PUBLISHED_DATASETS["cifar100"].load(tmp_path, False)
    assert load_custom_dataset(tmp_path / "cifar100").classes == ["fish", "trees"]


@pytest.mark.parametrize(
    ("directories", "class_count"),
    [
        (CIFAR100_CLASSES[:20], 20),
        (["ray/batch1", "ray/batch2", "trout/trout", "whale/sea"], 3),
        (["fish/batch1", "trees/batch1"], 2),
    ],
)
def test_load_cifar100_accepts_subsets_and_other_subdirectories(tmp_path, directories, class_count):
    write_dataset(tmp_path / "cifar100", directories, count=1)
    assert len(PUBLISHED_DATASETS["cifar100"].load(tmp_path, False).classes) == class_count


@pytest.mark.parametrize("name", ["cars", "flowers", "imagenet100", "imagenet1000"])
def test_load_gives_the_layout_and_source_of_a_missing_dataset(tmp_path, name):
    with pytest.raises(ValueError, match=r"Expected.*https://"):
        PUBLISHED_DATASETS[name].load(tmp_path, True)


def test_load_cars_names_a_test_list_without_labels(tmp_path):
    make_cars(tmp_path)
    path = tmp_path / "stanford_cars" / "cars_test_annos_withlabels.mat"
    savemat(path, {"annotations": np.array([("00000.jpg",)] * 2, dtype=[("fname", "O")])})
    with pytest.raises(ValueError, match=rf"{path.name} must have .*'class'.* got \['fname'\]"):
        PUBLISHED_DATASETS["cars"].load(tmp_path, False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:150]),
        lambda path: path.write_text("<html>Not found</html>"),
        lambda path: savemat(path, {"other": [1, 2]}),
    ],
    ids=["empty", "truncated", "html", "other_variable"],
)
@pytest.mark.parametrize(("name", "make_dataset"), [("cars", make_cars), ("flowers", make_flowers)])
def test_load_names_an_unreadable_mat_file(tmp_path, name, make_dataset, damage):
    make_dataset(tmp_path)
    paths = list(tmp_path.rglob("*.mat"))
    assert paths
    for path in paths:
        original = path.read_bytes()
        damage(path)
        with pytest.raises(ValueError, match=f"cannot read .* from .*{path.name}"):
            PUBLISHED_DATASETS[name].load(tmp_path, False)
        path.write_bytes(original)


# ---- Downloading CIFAR ----


@pytest.fixture
def downloaded_urls(tmp_path, monkeypatch):
    """Serve torchvision a local miniature CIFAR-100 archive, and return the log of downloads."""
    make_cifar100(tmp_path / "host")
    directory = tmp_path / "host" / "cifar-100-python"
    archive = tmp_path / "host" / "archive.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(directory, directory.name)

    def compute_md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    dataset_class = torchvision.datasets.CIFAR100
    monkeypatch.setattr(dataset_class, "url", archive.as_uri())
    monkeypatch.setattr(dataset_class, "tgz_md5", compute_md5(archive))
    monkeypatch.setattr(dataset_class, "train_list", [["train", compute_md5(directory / "train")]])
    monkeypatch.setattr(dataset_class, "test_list", [["test", compute_md5(directory / "test")]])
    monkeypatch.setitem(dataset_class.meta, "md5", compute_md5(directory / "meta"))
    urls = []

    def download_archive(url, path):
        urls.append(url)
        time.sleep(0.2)  # Concurrent jobs reach the lock during the download.
        shutil.copy(archive, path)

    monkeypatch.setattr(torchvision.datasets.utils, "_urlretrieve", download_archive)
    return urls


def test_load_cifar_does_not_download_unless_allowed(tmp_path, downloaded_urls):
    with pytest.raises(DatasetNotDownloadedError):
        PUBLISHED_DATASETS["cifar100"].load(tmp_path / "data", False)
    assert downloaded_urls == []


def test_load_cifar_downloads_once_for_concurrent_jobs(tmp_path, downloaded_urls):
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(PUBLISHED_DATASETS["cifar100"].load, tmp_path / "data", True)
            for _ in range(4)
        ]
    assert [job.result().size for job in jobs] == [MINIATURE_CIFAR_SIZE] * 4
    assert len(downloaded_urls) == 1


@pytest.mark.parametrize("file_name", ["train", "meta"])
def test_load_cifar_replaces_a_damaged_copy_and_backs_it_up(tmp_path, downloaded_urls, file_name):
    root = tmp_path / "data"
    load_cifar100 = PUBLISHED_DATASETS["cifar100"].load
    load_cifar100(root, True)
    (root / "cifar-100-python" / file_name).write_bytes(b"partial")
    with pytest.raises(DatasetNotDownloadedError):
        load_cifar100(root, False)
    assert load_cifar100(root, True).size == MINIATURE_CIFAR_SIZE
    assert load_cifar100(root, False).size == MINIATURE_CIFAR_SIZE
    assert len(downloaded_urls) == 1
    backups = root.glob(f"*-replaced-*/*/{file_name}")
    assert [path.read_bytes() for path in backups] == [b"partial"]


def test_load_cifar_repeats_an_interrupted_download_and_extraction(tmp_path, downloaded_urls):
    root = tmp_path / "data"
    temp_directory = root / ".cifar-100-python.unpacking"
    (temp_directory / "cifar-100-python").mkdir(parents=True)
    (temp_directory / "cifar-100-python" / "train").write_bytes(b"partial")
    (root / "cifar-100-python.tar.gz").write_bytes(b"partial")
    assert PUBLISHED_DATASETS["cifar100"].load(root, True).size == MINIATURE_CIFAR_SIZE
    assert not temp_directory.exists()


def test_load_cifar_gives_the_manual_steps_if_the_download_fails(tmp_path, downloaded_urls):
    (tmp_path / "host" / "archive.tar.gz").unlink()
    with pytest.raises(ValueError, match=r"cannot download CIFAR-100.*Extract file:"):
        PUBLISHED_DATASETS["cifar100"].load(tmp_path / "data", True)
