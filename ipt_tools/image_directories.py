"""Finds the images, class directories and splits in a directory tree.

docs/data.md specifies the layouts that are accepted and those that are rejected.
"""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from PIL import Image
from pillow_heif import register_heif_opener

# Unsupported formats are included, so that such a file raises an error instead of being skipped.
IMAGE_EXTENSIONS = frozenset(
    """
    jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm avif jp2 ico psd tga qoi dds
    heic heif hif jxl svg exr dcm raw dng cr2 cr3 nef arw orf raf rw2 pef srw
    """.split()  # noqa: SIM905
)
HEIC_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftypmif1")  # Bytes 4 to 11 of the file.
MAX_IMAGE_PIXELS = 250_000_000  # Pillow warns above this limit, and raises above twice the limit.
IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}

# These generic names usually denote all of a dataset's or a class's images, and not a class.
CONTAINER_NAMES = {"images", "imgs", "jpegimages", "data", "dataset"}
SPLIT_BY_KEYWORD = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
MONTH_PATTERN = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
DATE_PATTERN = re.compile(
    rf"""
    (19|20)\d\d ([-_.]?\d\d.*)?                   # 2024, 20240630, 2024-06 holiday
    | \d\d? [-_.] (\d\d? [-_.])? (19|20)\d\d .*   # 30.06.2024, 06-2024
    | [-_.,\s\d]* ({MONTH_PATTERN}) [-_.,\s\d]*   # June, 30 Jun 2024
    """,
    re.IGNORECASE | re.VERBOSE,
)


def configure_pillow() -> None:
    """Enable HEIC and 200-megapixel images in Pillow.

    Both settings are global to the process, so the commands call this and the library does not.
    """
    register_heif_opener()
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_IMAGE_PIXELS)


def normalize_unicode(name: str) -> str:
    """Convert `name` to Unicode NFC. macOS may store "é" as "e" and a combining accent."""
    return unicodedata.normalize("NFC", name)


# ---- Images --------------------------------------------------------------------------------------


def find_images(directory: Path, root: Path | None = None) -> Iterator[Path]:
    """Iterate lazily over the image paths at any depth in `directory`, sorted by name.

    Symbolic links are followed, except to a directory already visited, to `root`, or to an
    ancestor of `directory` or `root`.
    """
    visited: set[Path] = set()
    for start in (directory, root or directory):
        visited.add(start.resolve())
        visited.update(start.resolve().parents)

    def walk_directory(current: Path) -> Iterator[Path]:
        for entry in _list_entries(current):
            path = current / entry.name
            if _is_image(entry):
                yield path
            elif entry.is_dir() and path.resolve() not in visited:
                visited.add(path.resolve())
                yield from walk_directory(path)

    return walk_directory(directory)


def list_subdirectories(directory: Path) -> list[Path]:
    """The subdirectories of `directory`, sorted, except ignored ones and cyclic links."""
    subdirectories = []
    for entry in _list_entries(directory):
        path = directory / entry.name
        if os.path.isdir(entry) and not directory.resolve().is_relative_to(path.resolve()):
            subdirectories.append(path)
    return subdirectories


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """The entries of `directory`, sorted, except hidden ones and `IGNORED_NAMES`."""
    entries = []
    for entry in os.scandir(directory):  # A DirEntry caches its file type, which saves a stat call.
        if not entry.name.startswith(".") and entry.name.lower() not in IGNORED_NAMES:
            entries.append(entry)
    return sorted(entries, key=lambda entry: normalize_unicode(entry.name))


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is an image file, by its extension or, failing that, its header."""
    if entry.is_symlink() and not os.path.exists(entry):
        return True  # A broken link counts as an image, so that loading it reports the error.
    if not entry.is_file():
        return False
    extension = os.path.splitext(entry.name)[1].removeprefix(".")
    return extension.lower() in IMAGE_EXTENSIONS or _has_image_header(entry.path)


def _has_image_header(path: str) -> bool:
    """Whether the file at `path` starts with the signature of HEIC or of a Pillow image format."""
    with open(path, "rb") as file:
        if file.read(12)[4:] in HEIC_SIGNATURES:
            return True
        try:
            image = Image.open(file)
        except Image.DecompressionBombError:
            return True
        except Exception:  # Text can match a signature, such as "BM", and then fail in any way.
            return False
    return Image.MIME.get(image.format or "", "").startswith("image/")


# ---- Classes -------------------------------------------------------------------------------------


def find_images_by_class(root: Path, *, skip_empty: bool = False) -> dict[str, list[Path]]:
    """Group the image paths in `root` by class, which is the NFC name of their subdirectory.

    Args:
        root: The directory that contains one subdirectory per class.
        skip_empty: Whether to omit a class directory without images instead of raising.

    Raises:
        ValueError: If `root` has no class directory, has an image outside them, or appears to
            contain splits or to be an ancestor of the directory with the classes.
    """
    if not root.is_dir():
        raise ValueError(f"{root} is not a directory")
    if split_directories := find_split_directories(root):
        choices = " or ".join(map(str, split_directories.values()))
        raise ValueError(f"{root} contains splits, not classes: pass {choices}")

    images_by_directory = {
        path: list(find_images(path, root)) for path in list_subdirectories(root)
    }
    nonempty = {path: images for path, images in images_by_directory.items() if images}
    if not images_by_directory or (skip_empty and not nonempty):
        raise ValueError(
            f"{root} has no class directory: expected one directory of images per class"
        )
    _reject_nested_classes(root, nonempty)
    for entry in _list_entries(root):
        if _is_image(entry):
            raise ValueError(f"{root / entry.name} is in no class: move it into a class directory")

    images_by_class: dict[str, list[Path]] = {}
    for directory, images in images_by_directory.items():
        if images:
            images_by_class.setdefault(normalize_unicode(directory.name), []).extend(images)
        elif not skip_empty:
            raise ValueError(f"the class directory {directory} has no image")
    return images_by_class


def _reject_nested_classes(root: Path, images_by_directory: Mapping[Path, Sequence[Path]]) -> None:
    """Raise ValueError if the subdirectories of `root` appear to contain classes, not to be them.

    `images_by_directory` has the images of each nonempty subdirectory. Three layouts are suspect:
    an alphabetical index, a single subdirectory, and a subdirectory in `CONTAINER_NAMES`.
    """
    directories = list(images_by_directory)
    if directories and all(map(_is_alphabetical_index, directories)):
        example = list_subdirectories(directories[0])[0]
        raise ValueError(
            f"the classes in {root} appear to be nested under their first letters, as in "
            f"{example}: move or link them all into one directory, and pass that"
        )

    is_single = len(directories) == 1
    for directory, images in images_by_directory.items():
        is_container = directory.name.lower() in CONTAINER_NAMES
        if not (is_single or is_container):
            continue
        parents = {path.parent for path in images}
        common_ancestor = Path(os.path.commonpath(parents))
        if is_container and is_single and len(parents) == 1:
            raise ValueError(
                f"{root} has no class directory: all its images are in {common_ancestor}"
            )
        if not _can_be_classes(list_subdirectories(common_ancestor)) or _are_dates(
            list_subdirectories(directory)
        ):
            continue
        if is_container:
            remedy = "rename it"
        elif common_ancestor in parents:
            continue  # It is one class, with images beside its subdirectories.
        else:
            remedy = "move one of its images directly into it"
        raise ValueError(
            f"the classes in {root} appear to be nested deeper: pass {common_ancestor}. "
            f"If {directory} is one class, {remedy}"
        )


def _is_alphabetical_index(directory: Path) -> bool:
    """Whether `directory` only groups classes by initial, as `a` does `a/abbey` and `a/airport`."""
    if len(directory.name) > 1 or not directory.name.isalpha():
        return False
    if any(_is_image(entry) for entry in _list_entries(directory)):
        return False
    letter = directory.name.lower()
    return all(path.name.lower().startswith(letter) for path in list_subdirectories(directory))


def _can_be_classes(directories: Sequence[Path]) -> bool:
    """Whether there are several `directories`, and they are not named by date."""
    return len(directories) > 1 and not _are_dates(directories)


def _are_dates(directories: Sequence[Path]) -> bool:
    """Whether at least half of `directories` are named by date, as one class's parts may be."""
    dated = [path for path in directories if DATE_PATTERN.fullmatch(path.name)]
    return 2 * len(dated) >= len(directories)


# ---- Splits --------------------------------------------------------------------------------------


def find_split_directories(root: Path) -> dict[str, Path]:
    """Map "train", "test" and "val" to those split directories that `root` has, if any.

    The names of splits differ only in their keyword, as `seg_train` and `seg_test` do. So
    `bullet_train` and `test_tube` are classes, and so is `train` beside `bus`.
    """
    directories = list_subdirectories(root)
    # The affix is the name without its keyword, such as "seg_".
    splits_by_affix: dict[str, dict[str, Path]] = {}
    for directory in directories:
        name = directory.name.lower()
        for word in re.findall("[a-z]+", name):
            if word in SPLIT_BY_KEYWORD:
                splits = splits_by_affix.setdefault(name.replace(word, ""), {})
                splits.setdefault(SPLIT_BY_KEYWORD[word], directory)

    for affix, splits in sorted(splits_by_affix.items()):
        subdirectory_lists = [list_subdirectories(directory) for directory in splits.values()]
        has_subdirectories = any(subdirectory_lists)
        has_only_splits = len(splits) == len(directories)
        if len(splits) > 1:
            are_splits = has_only_splits or has_subdirectories
        elif affix:
            are_splits = False
        else:
            has_classes = _can_be_classes(subdirectory_lists[0])
            are_splits = has_classes or (has_only_splits and has_subdirectories)
        if are_splits:
            return {name: unwrap_nested_directory(path) for name, path in splits.items()}
    return {}


def find_test_directories(root: Path, class_names: Collection[str]) -> list[Path]:
    """Select the labeled ones of the test and validation splits in `root`, in that order.

    A split is labeled if it has several subdirectories, or one that is in `class_names`. A single
    other subdirectory, such as images/ or unknown/, is not a class.
    """
    split_directories = find_split_directories(root)
    labeled_directories = []
    for split_name in ("test", "val"):
        if directory := split_directories.get(split_name):
            names = [normalize_unicode(path.name) for path in list_subdirectories(directory)]
            if len(names) > 1 or any(name in class_names for name in names):
                labeled_directories.append(directory)
    return labeled_directories


def find_test_images(directory: Path, class_names: Collection[str]) -> dict[str, list[Path]]:
    """Group the image paths in the test split `directory` by class, skipping empty classes.

    Raises:
        ValueError: If it has a class that is not in `class_names`, the training classes.
    """
    images_by_class = find_images_by_class(directory, skip_empty=True)
    if unknown := sorted(set(images_by_class) - set(class_names)):
        raise ValueError(f"{directory} has classes that are not in the training split: {unknown}")
    return images_by_class


def unwrap_nested_directory(directory: Path) -> Path:
    """Descend into `directory/<its own name>` if that is the only subdirectory of `directory`.

    Archives, especially Kaggle's, often extract to `name/name/`.
    """
    nested = directory / directory.name
    return nested if nested.is_dir() and list_subdirectories(directory) == [nested] else directory
