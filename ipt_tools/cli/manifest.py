"""The manifest: the hashes of each class's training images, stored in the model's notes.

Only the `ipt` command maintains it, so the Python API may have changed the model since it was
written. Each entry therefore has a fingerprint of its class's learned state, which reveals that.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ipt import Label
from ipt_tools.cli.hashing import HashedImage, hash_bytes, hash_images

NOTES_KEY = "pictures"


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the learned state of a class, whatever its label."""

    count: int = 0  # The number of samples. IPT does not count them, and has 0.
    state_hash: str = ""  # It hashes vectors that change only if this class is trained.


@dataclass(frozen=True)
class Entry:
    """The training images of one class."""

    hashes: dict[str, str] = field(default_factory=dict)  # Maps file hashes to pixel hashes.
    is_complete: bool = True  # False if the Python API has added images.
    fingerprint: Fingerprint = Fingerprint()  # The class's fingerprint at the last save.

    @property
    def pixel_hashes(self) -> set[str]:
        return set(self.hashes.values())

    def merge(self, other: Entry) -> Entry:
        return Entry(self.hashes | other.hashes, self.is_complete and other.is_complete)


class Manifest:
    """The manifest in a model's `notes`, matched to the classes in its `state` dict.

    Attributes:
        entries: The entry of each class, by current label. A class that the Python API created, or
            removed images from, has no entry: it is *untracked*.
        orphans: The entries of classes that the Python API removed or merged, by former label.
    """

    def __init__(self, notes: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        current = compute_fingerprints(state)
        unmatched = {
            label: parse_entry(saved, current.get(label))
            for label, saved in notes.get(NOTES_KEY, {}).items()
        }
        self.entries: dict[Label, Entry] = {}
        self.orphans: dict[Label, Entry] = {}
        for label, entry in list(unmatched.items()):
            if entry.fingerprint == current.get(label):  # The class is unchanged.
                self.entries[label] = unmatched.pop(label)
            elif label not in current and entry.fingerprint not in current.values():
                self.orphans[label] = unmatched.pop(label)

        for label, fingerprint in current.items():
            old_labels = [old for old in unmatched if unmatched[old].fingerprint == fingerprint]
            if old_labels and label not in self.entries:  # The class was renamed.
                self.entries[label] = unmatched.pop(old_labels[0])

        for label in (current.keys() - self.entries.keys()) & unmatched.keys():
            if current[label].count > unmatched[label].fingerprint.count:  # It has gained samples.
                self.entries[label] = replace(unmatched[label], is_complete=False)

    def identify_images(self, paths: Iterable[Path]) -> dict[Path, HashedImage]:
        """Hash the images at `paths`, decoding only the files without a recorded pixel hash.

        Where an entry has a placeholder (see `parse_entry`), the pixel hash replaces it.
        """
        cache = {
            file_hash: pixel_hash
            for entry in (self.orphans | self.entries).values()
            for file_hash, pixel_hash in entry.hashes.items()
            if pixel_hash != file_hash
        }
        images = hash_images(list(paths), cache)
        computed = {image.file_hash: image.pixel_hash for image in images}
        for entry in (self.orphans | self.entries).values():
            entry.hashes.update({key: computed[key] for key in entry.hashes if key in computed})
        return {image.path: image for image in images}

    def serialize(self, state: Mapping[str, Any]) -> dict[Label, Any]:
        """Build the value for NOTES_KEY, with the fingerprints of the classes in `state`."""
        current = compute_fingerprints(state)
        saved = {}
        for label, entry in (self.orphans | self.entries).items():
            fingerprint = current[label] if label in self.entries else entry.fingerprint
            saved[label] = {
                # The hashes are one string, since a long list would be slow to load.
                "files": " ".join(map(":".join, sorted(entry.hashes.items()))),
                "whole": entry.is_complete,
                "count": fingerprint.count or None,
                "digest": fingerprint.state_hash,
            }
        return saved


def parse_entry(saved: Any, current: Fingerprint | None) -> Entry:
    """Parse one class's `saved` value from the notes, converting it if it is of format 2.

    Format 2 is a string of file hashes, which also serve as placeholders for the pixel hashes. It
    has no fingerprint, so it gets the `current` one of its class, if the class still exists.
    """
    if isinstance(saved, str):
        hashes = {file_hash: file_hash for file_hash in saved.split()}
        fingerprint = current or Fingerprint(len(hashes))
        return Entry(hashes, fingerprint.count <= len(hashes), fingerprint)
    hashes = dict(pair.split(":") for pair in saved["files"].split())
    return Entry(hashes, saved["whole"], Fingerprint(saved["count"] or 0, saved["digest"]))


def compute_fingerprints(state: Mapping[str, Any]) -> dict[Label, Fingerprint]:
    """Fingerprint each class in `state`, the state dict of an IPT or IPT+ model."""
    if saved := state.get("memory"):
        classes = zip(saved["classes"], saved["counts"].tolist(), saved["means"], strict=True)
    elif saved := state.get("bank"):
        counts = [0] * len(saved["classes"])
        classes = zip(saved["classes"], counts, saved["examples"].cpu(), strict=True)
    else:
        return {}
    return {
        label: Fingerprint(count, hash_bytes(vectors.numpy().tobytes()))
        for label, count, vectors in classes
    }
