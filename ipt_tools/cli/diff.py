"""Compare the class directories with the manifest. Nothing here changes a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ipt_tools.cli.hashing import HashedImage
from ipt_tools.cli.manifest import Entry

type ImageSet = dict[str, HashedImage]  # By pixel hash.
type Directories = Mapping[str, ImageSet]  # By class name.


@dataclass(frozen=True)
class ClassDiff:
    """The difference for one class, which may be new or have no directory."""

    name: str
    entry: Entry
    images: ImageSet  # The images in the class's directory.
    added: ImageSet  # Those of `images` that are not in `entry`. Another class may have them.
    moved_to: dict[str, ImageSet]  # Those of `entry` that are in other directories, by class name.

    @property
    def moved(self) -> ImageSet:
        return {key: image for images in self.moved_to.values() for key, image in images.items()}

    @property
    def unchanged_count(self) -> int:
        return len(self.images) - len(self.added)

    @property
    def missing_count(self) -> int:
        """The number of images in `entry` that are in no directory."""
        return len(self.entry.pixel_hashes) - self.unchanged_count - len(self.moved)


def compute_diffs(entries: Mapping[str, Entry], directories: Directories) -> list[ClassDiff]:
    """Compare `directories` with the manifest's `entries`, for each class that is in either."""
    class_by_hash = {key: name for name, images in directories.items() for key in images}
    diffs = []
    for name in dict.fromkeys([*directories, *entries]):
        entry = entries.get(name, Entry())
        learned = entry.pixel_hashes
        images = directories.get(name, {})
        added = {key: image for key, image in images.items() if key not in learned}
        moved_to: dict[str, ImageSet] = {}
        for key in sorted((learned & class_by_hash.keys()) - images.keys()):
            target = class_by_hash[key]
            moved_to.setdefault(target, {})[key] = directories[target][key]
        diffs.append(ClassDiff(name, entry, images, added, moved_to))
    return diffs


def detect_renames(
    entries: Mapping[str, Entry], class_names: Collection[str], directories: Directories
) -> dict[str, str]:
    """Map each class in `entries` whose directory was renamed to its new name.

    Such a class has no directory, and most of its images are in one that is not in `class_names`.
    """
    renames: dict[str, str] = {}
    new_names = [name for name in directories if name not in class_names]
    for old in sorted(entries.keys() - directories.keys()):
        learned = entries[old].pixel_hashes
        for new in new_names:
            if 2 * len(learned & directories[new].keys()) > len(learned):
                renames[old] = new
                new_names.remove(new)
                break
    return renames


def find_label_conflicts(directories: Directories) -> list[str]:
    """List an error message for each image that is in more than one of `directories`."""
    seen: ImageSet = {}
    errors = []
    for images in directories.values():
        for key, image in images.items():
            if key in seen:
                errors.append(f"{image.path} is in two classes: it is also {seen[key].path}")
            seen.setdefault(key, image)
    return errors
