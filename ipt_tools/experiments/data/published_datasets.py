"""Loading the published datasets, from torchvision's layouts or from class directories.

Every loader takes the data root and whether it may download, and returns a `Dataset` with the
published labels, which start at 0. docs/data.md specifies the layouts.
"""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
lazy import torchvision
lazy from scipy.io import loadmat
lazy from sklearn.datasets import load_digits

from ipt import Label, Split, require, select_indices, to_indexable
from ipt_tools.console import print_to_stderr
from ipt_tools.experiments.data.class_lists import CARS_CLASSES, CIFAR10_CLASSES, CIFAR100_CLASSES
from ipt_tools.experiments.data.datasets import Dataset, make_split
from ipt_tools.experiments.data.published_labels import (
    describe_unmatched_names,
    match_published_labels,
)
from ipt_tools.image_directories import (
    find_images,
    find_images_by_class,
    find_split_directories,
    find_test_directories,
    find_test_images,
    list_subdirectories,
    unwrap_nested_directory,
)
from ipt_tools.locks import hold_lock
from ipt_tools.wordnet import load_imagenet_names

CARS_SOURCE = "https://github.com/pytorch/vision/issues/7545, which lists mirrors"
CARS_SIZE_CHECK_COUNT = 20  # The number of test images opened to detect a resized copy.
FLOWERS_SOURCE = "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/"

# UCIR's ImageNet-100, as indices into the 1,000 sorted WordNet ids.
UCIR_CLASS_INDICES = np.random.RandomState(1993).permutation(1000)[:100].tolist()
IMAGENET_MEAN_TRAIN_PER_CLASS = 1281
IMAGENET_TEST_PER_CLASS = 50
IMAGENET_TRAIN_TOLERANCE = 0.05  # Classes differ in size, and so do copies of the dataset.

DIGITS_SAMPLE_COUNT = 1000
DIGITS_TEST_STRIDE = 4  # Every fourth sample is in the test split.
DIGITS_MAX_PIXEL_VALUE = 16


class DatasetNotFoundError(ValueError):
    """The dataset's directory does not exist."""


class DatasetNotDownloadedError(DatasetNotFoundError):
    """The dataset is missing or incomplete, but loading it with `download=True` would fetch it."""


# ---- CIFAR ---------------------------------------------------------------------------------------


def load_cifar(name: str, root: Path, download: bool) -> Dataset:
    """Load "cifar10" or "cifar100" from class directories or torchvision's layout in `root`.

    Raises:
        DatasetNotDownloadedError: If there is no valid copy and `download` is false.
        ValueError: If the download fails, or the class directories are invalid.
    """
    directory = root / name
    if _has_train_directory(directory):
        return _load_class_directories(directory, PUBLISHED_DATASETS[name].list_class_names())

    dataset_class = getattr(torchvision.datasets, name.upper())
    if (directory / dataset_class.base_folder).is_dir():
        root = directory
    if dataset := _try_read_cifar(dataset_class, root):
        return dataset  # Reading takes no lock, so `root` may be read-only.
    if not download:
        raise DatasetNotDownloadedError("the dataset will be downloaded")

    title = PUBLISHED_DATASETS[name].title
    try:
        root.mkdir(parents=True, exist_ok=True)
        with hold_lock(root / f".{dataset_class.base_folder}.lock", f"downloading {title}"):
            if dataset := _try_read_cifar(dataset_class, root):
                return dataset  # Another process downloaded it while this one waited for the lock.
            _download_cifar(dataset_class, root)
            return _read_cifar(dataset_class, root)
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"cannot download {title} ({error}). Extract {dataset_class.url} into {root}, or put "
            f"class directories in {directory / 'train'} and {directory / 'test'}"
        ) from error


def _read_cifar(dataset_class: Any, root: Path) -> Dataset:
    """Read both splits of torchvision's `dataset_class` from `root`, as PIL images."""
    train = dataset_class(root, train=True)
    test = dataset_class(root, train=False)
    return Dataset(
        Split([Image.fromarray(pixels) for pixels in train.data], train.targets),
        Split([Image.fromarray(pixels) for pixels in test.data], test.targets),
        names=dict(enumerate(train.classes)),
    )


def _try_read_cifar(dataset_class: Any, root: Path) -> Dataset | None:
    """Like `_read_cifar`, but return None if a file is missing or fails its checksum."""
    try:
        return _read_cifar(dataset_class, root)
    except RuntimeError:
        return None


def _download_cifar(dataset_class: Any, root: Path) -> None:
    """Download the archive of `dataset_class` unless `root` has it, and extract it atomically."""
    temp_directory = root / f".{dataset_class.base_folder}.unpacking"
    torchvision.datasets.utils.download_and_extract_archive(
        dataset_class.url, root, temp_directory, dataset_class.filename, dataset_class.tgz_md5
    )
    target = root / dataset_class.base_folder
    if target.exists():  # Back it up, since the user may have modified it on purpose.
        backup = tempfile.mkdtemp(prefix=f"{target.name}-replaced-", dir=root)
        target.rename(Path(backup, target.name))
        print_to_stderr(
            f"{target} was incomplete or modified, so it is replaced. The old copy is in {backup}"
        )
    (temp_directory / dataset_class.base_folder).rename(target)
    temp_directory.rmdir()


# ---- Cars and Flowers ----------------------------------------------------------------------------


def load_cars(root: Path, download: bool) -> Dataset:
    """Load Stanford Cars, with a caveat if its images are resized. `download` is ignored."""
    directory = root / "stanford_cars"
    if _has_train_directory(directory):
        dataset = _load_class_directories(directory, CARS_CLASSES)
    else:
        dataset = _load_cars_annotations(directory)

    image_sizes = set()
    for path in to_indexable(dataset.test.inputs)[:CARS_SIZE_CHECK_COUNT]:
        with Image.open(path) as image:
            image_sizes.add(image.size)
    if len(image_sizes) == 1:  # The published images vary in size.
        caveats = filter(None, ["its images are cropped or resized", dataset.caveat])
        return replace(dataset, caveat="; ".join(caveats))
    return dataset


def _load_cars_annotations(directory: Path) -> Dataset:
    """Load Stanford Cars from the .mat files and the flat image directories in `directory`."""
    names_file = "devkit/cars_meta.mat"
    train_file = "devkit/cars_train_annos.mat"
    test_file = "cars_test_annos_withlabels.mat"
    entries = ["cars_train", "cars_test", names_file, train_file, test_file]
    _require_entries(directory, entries, CARS_SOURCE)

    def read_split(image_directory: Path, annotations_path: Path) -> Split:
        image_directory = unwrap_nested_directory(image_directory)
        annotations = _read_mat_variable(annotations_path, "annotations", ["fname", "class"])
        paths = [image_directory / str(name) for name in annotations["fname"]]
        return _make_annotated_split(paths, annotations["class"])

    class_names = _read_mat_variable(directory / names_file, "class_names").tolist()
    return Dataset(
        read_split(directory / "cars_train", directory / train_file),
        read_split(directory / "cars_test", directory / test_file),
        names=dict(enumerate(class_names)),
    )


def load_flowers(root: Path, download: bool) -> Dataset:
    """Load Flowers-102. `download` is ignored.

    The training split includes the validation split, as in CLIP's own evaluation.
    """
    class_names = torchvision.datasets.Flowers102.classes
    directory = root / "flowers-102"
    if _has_train_directory(directory):
        return _load_class_directories(
            directory, class_names, allow_numbers=True, train_on_validation=True
        )

    _require_entries(directory, ["jpg", "imagelabels.mat", "setid.mat"], FLOWERS_SOURCE)
    class_numbers = _read_mat_variable(directory / "imagelabels.mat", "labels")

    def read_split(*variables: str) -> Split:
        image_numbers = []  # Image numbers start at 1.
        for variable in variables:
            image_numbers += _read_mat_variable(directory / "setid.mat", variable).tolist()
        paths = [directory / "jpg" / f"image_{number:05d}.jpg" for number in image_numbers]
        return _make_annotated_split(paths, [class_numbers[number - 1] for number in image_numbers])

    return Dataset(
        read_split("trnid", "valid"), read_split("tstid"), names=dict(enumerate(class_names))
    )


def _read_mat_variable(path: Path, variable: str, fields: Sequence[str] = ()) -> Any:
    """Read the array `variable` from the MATLAB file `path`. It must have the struct `fields`."""
    # torchvision's readers do not name a damaged file, and reject a re-saved one by its checksum.
    try:
        array = np.asarray(loadmat(path, squeeze_me=True)[variable])
    except Exception as error:  # scipy raises many types, depending on the damage.
        raise ValueError(f"cannot read the variable {variable!r} from {path}: {error!r}") from error
    actual_fields = list(array.dtype.names or ())
    require(
        set(fields) <= set(actual_fields),
        f"{variable!r} in {path} must have the fields {fields}, got {actual_fields}",
    )
    return array


def _make_annotated_split(paths: list[Path], class_numbers: Sequence[Any]) -> Split:
    """Label `paths`, which must exist, by `class_numbers`, which start at 1 as in MATLAB."""
    for path in paths:
        require(path.is_file(), f"{path} is in the dataset's annotations, but does not exist")
    return Split(paths, [int(number) - 1 for number in class_numbers])


def _require_entries(directory: Path, entries: Sequence[str], source: str) -> None:
    """Raise ValueError, citing the download page `source`, unless `directory` has `entries`."""
    for entry in entries:
        if not (directory / entry).exists():
            error_type = ValueError if directory.exists() else DatasetNotFoundError
            raise error_type(
                f"{directory / entry} does not exist. Expected in {directory}: "
                f"{', '.join(entries)}; or class directories in train/ and test/. "
                f"Download the dataset from {source}"
            )


# ---- ImageNet and the digits ---------------------------------------------------------------------


def load_imagenet(class_indices: Collection[int], root: Path, download: bool) -> Dataset:
    """Find the images of the ImageNet classes at `class_indices`, without opening any.

    `class_indices` index the 1,000 sorted WordNet ids, and the labels follow the same order.
    `download` is ignored.
    """
    directory = root / "imagenet"
    name_by_id = _select_imagenet_classes(class_indices)
    wordnet_ids = list(name_by_id)

    def read_split(split_name: str) -> Split:
        images_by_label = {}
        for label, wordnet_id in enumerate(wordnet_ids):
            class_directory = directory / split_name / wordnet_id
            images = list(find_images(class_directory)) if class_directory.is_dir() else []
            if not images:
                error_type = ValueError if directory.exists() else DatasetNotFoundError
                raise error_type(
                    f"{class_directory} has no image. Expected train/<WordNet id>/ and "
                    f"val/<WordNet id>/ in {directory}: download the ILSVRC2012 archives from "
                    "https://image-net.org, which torchvision.datasets.ImageNet extracts and sorts"
                )
            images_by_label[label] = images
        return make_split(images_by_label)

    test_split_name = "test" if (directory / "test" / wordnet_ids[0]).is_dir() else "val"
    return Dataset(
        read_split("train"),
        read_split(test_split_name),
        names=dict(enumerate(name_by_id.values())),
        train_directories=[directory / "train"],
    )


def _select_imagenet_classes(class_indices: Collection[int]) -> dict[str, str]:
    """Map the WordNet id of each class at `class_indices` to its name, sorted by id."""
    all_classes = list(load_imagenet_names().items())
    return dict(all_classes[index] for index in sorted(class_indices))


def load_demo_digits(root: Path, download: bool) -> Dataset:
    """Load scikit-learn's 8 by 8 digits, without class names. Both arguments are ignored."""
    digits = load_digits()
    pixels = digits.images[:DIGITS_SAMPLE_COUNT] * 255 / DIGITS_MAX_PIXEL_VALUE
    images = [Image.fromarray(array) for array in pixels.round().astype("uint8")]
    test_indices = list(range(DIGITS_TEST_STRIDE - 1, DIGITS_SAMPLE_COUNT, DIGITS_TEST_STRIDE))
    train_indices = sorted(set(range(DIGITS_SAMPLE_COUNT)) - set(test_indices))
    return Dataset(
        Split(select_indices(images, train_indices), digits.target[train_indices].tolist()),
        Split(select_indices(images, test_indices), digits.target[test_indices].tolist()),
    )


# ---- Class directories ---------------------------------------------------------------------------


def _has_train_directory(directory: Path) -> bool:
    return any(path.is_dir() for path in directory.glob("[Tt]rain"))


def _load_class_directories(
    root: Path,
    published_names: Sequence[str],
    *,
    allow_numbers: bool = False,
    train_on_validation: bool = False,
) -> Dataset:
    """Load a published dataset, or a subset of it, from the class directories of its splits.

    If a directory name matches no published class, all classes are numbered alphabetically, and
    the dataset's caveat reports it.

    Args:
        root: The directory that contains the splits.
        published_names: The dataset's class names, in label order.
        allow_numbers: Whether the class directories may be numbered from 1 instead of named.
        train_on_validation: Whether to add val/ to the training split if test/ is the test split.
    """
    split_directories = find_split_directories(root)
    require("train" in split_directories, f"expected class directories in {root / 'train'}")
    train_directory = split_directories["train"]
    train_images = find_images_by_class(train_directory)
    _reject_superclasses(train_directory, published_names)

    test_directories = find_test_directories(root, train_images)
    require(test_directories, f"expected class directories in {root / 'test'} or {root / 'val'}")
    test_images = find_test_images(test_directories[0], train_images)

    validation_directories = test_directories[1:] if train_on_validation else []
    for directory in validation_directories:
        validation_images = find_images_by_class(directory, skip_empty=True)
        for name, images in train_images.items():
            images += validation_images.get(name, [])

    caveat = ""
    class_names: dict[Label, str]
    if all(name.isdecimal() for name in train_images):
        labels = {name: int(name) - 1 for name in train_images}
        is_complete = sorted(labels.values()) == list(range(len(published_names)))
        require(
            allow_numbers and is_complete,
            f"expected the directories in {train_directory} to be named after their classes, "
            f"such as {published_names[0]!r}, got {len(labels)} numbered ones",
        )
        class_names = dict(enumerate(published_names))
    else:
        labels = match_published_labels(train_images, published_names)
        if caveat := describe_unmatched_names(train_images, labels):
            labels = {name: label for label, name in enumerate(sorted(train_images))}
        class_names = {labels[name]: name for name in sorted(labels, key=labels.__getitem__)}

    return Dataset(
        _make_labeled_split(train_images, labels),
        _make_labeled_split(test_images, labels),
        names=class_names,
        caveat=caveat,
        train_directories=[train_directory, *validation_directories],
    )


def _make_labeled_split(
    images_by_name: Mapping[str, list[Path]], labels: Mapping[str, int]
) -> Split:
    """Concatenate `images_by_name` into a split sorted by label, which is `labels[name]`."""
    images_by_label = {labels[name]: images for name, images in images_by_name.items()}
    return make_split(dict(sorted(images_by_label.items())))


def _reject_superclasses(train_directory: Path, published_names: Sequence[str]) -> None:
    """Raise ValueError if a directory that is not one of `published_names` contains one."""
    directories = {path.name: path for path in list_subdirectories(train_directory)}
    labels = match_published_labels(directories, published_names)
    for name, directory in directories.items():
        if name in labels:
            continue
        subdirectory_names = [path.name for path in list_subdirectories(directory)]
        if nested_classes := match_published_labels(subdirectory_names, published_names):
            raise ValueError(
                f"expected class directories in {train_directory}, got the superclass {name!r} "
                f"with the classes {list(nested_classes)}. Move or link the class directories of "
                "each split up one level, or use --data to classify the superclasses"
            )


# ---- The registry --------------------------------------------------------------------------------


@dataclass(frozen=True)
class PublishedDataset:
    """A dataset that --datasets can select.

    Attributes:
        title: Its name in tables.
        load: Loads the dataset, given the data root and whether downloading is allowed.
        size: The published numbers of classes, training images and test images.
        list_class_names: Returns the class names in label order. Some lists need a slow import.
        train_tolerance: The fraction by which a complete copy's training size may differ.
    """

    title: str
    load: Callable[[Path, bool], Dataset]
    size: tuple[int, int, int]
    list_class_names: Callable[[], Sequence[str]]
    train_tolerance: float = 0

    def is_full_size(self, dataset: Dataset) -> bool:
        """Whether `dataset` has the published size, and so is not a subset."""
        expected_class_count, expected_train_count, expected_test_count = self.size
        class_count, train_count, test_count = dataset.size
        max_train_difference = self.train_tolerance * expected_train_count
        return (
            class_count == expected_class_count
            and test_count == expected_test_count
            and abs(train_count - expected_train_count) <= max_train_difference
        )


def _make_imagenet_entry(title: str, class_indices: Collection[int]) -> PublishedDataset:
    """The `PUBLISHED_DATASETS` entry for the ImageNet classes at `class_indices`."""
    count = len(class_indices)
    return PublishedDataset(
        title,
        partial(load_imagenet, class_indices),
        size=(count, IMAGENET_MEAN_TRAIN_PER_CLASS * count, IMAGENET_TEST_PER_CLASS * count),
        list_class_names=lambda: list(_select_imagenet_classes(class_indices).values()),
        train_tolerance=IMAGENET_TRAIN_TOLERANCE,
    )


PUBLISHED_DATASETS = {
    "cifar100": PublishedDataset(
        "CIFAR-100",
        partial(load_cifar, "cifar100"),
        (100, 50_000, 10_000),
        lambda: CIFAR100_CLASSES,
    ),
    "cifar10": PublishedDataset(
        "CIFAR-10", partial(load_cifar, "cifar10"), (10, 50_000, 10_000), lambda: CIFAR10_CLASSES
    ),
    "cars": PublishedDataset("Cars", load_cars, (196, 8144, 8041), lambda: CARS_CLASSES),
    "flowers": PublishedDataset(
        "Flowers", load_flowers, (102, 2040, 6149), lambda: torchvision.datasets.Flowers102.classes
    ),
    "imagenet100": _make_imagenet_entry("ImageNet-100", UCIR_CLASS_INDICES),
    "imagenet100-podnet": _make_imagenet_entry("ImageNet-100 (PODNet's list)", range(100)),
    "imagenet1000": _make_imagenet_entry("ImageNet-1000", range(1000)),
    "digits": PublishedDataset(
        "Digits", load_demo_digits, (10, 750, 250), lambda: list("0123456789")
    ),
}
