"""An IPT or IPT+ model that is updated together with its manifest."""

from pathlib import Path

from tqdm import tqdm

import ipt
from ipt import require
from ipt_tools.class_names import build_text_prompt
from ipt_tools.cli.diff import Directories, ImageSet
from ipt_tools.cli.loading import Model, find_image_errors
from ipt_tools.cli.manifest import NOTES_KEY, Entry, Manifest
from ipt_tools.image_directories import normalize_unicode
from ipt_tools.plus.model import IPTPlus


class TrackedModel:
    """A model and its manifest, which every edit updates together.

    Methods identify a class by its *name*: its label as a string in Unicode NFC form.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.manifest = Manifest(model.notes, model.state_dict())
        # An orphan matters only while some class may have absorbed its images in a merge.
        if not (isinstance(model, IPTPlus) and self.incomplete_classes):
            self.manifest.orphans.clear()
        self.saved_classes = model.classes
        self.report: list[list[str]] = []  # Rows of a class name and a message for the user.

    @property
    def labels_by_name(self) -> dict[str, ipt.Label]:
        return {normalize_unicode(str(label)): label for label in self.model.classes}

    @property
    def entries_by_name(self) -> dict[str, Entry]:
        return {
            normalize_unicode(str(label)): entry for label, entry in self.manifest.entries.items()
        }

    @property
    def incomplete_classes(self) -> list[str]:
        """The names of the classes with training images that the manifest lacks."""
        complete = {name for name, entry in self.entries_by_name.items() if entry.is_complete}
        return [name for name in self.labels_by_name if name not in complete]

    def get_label(self, name: str) -> ipt.Label:
        labels = self.labels_by_name
        require(name in labels, f"the model has no class {name!r}: `ipt info` lists them")
        return labels[name]

    def get_sample_count(self, name: str) -> int:
        assert isinstance(self.model, IPTPlus) and self.model.statistics
        return int(self.model.statistics.counts[self.model.classes.index(self.get_label(name))])

    def rename(self, old: str, new: str) -> None:
        """Rename the class `old`, or merge it if `new` exists."""
        source = self.get_label(old)
        target = self.labels_by_name.get(new, new)
        if isinstance(source, int):
            require(new.removeprefix("-").isdecimal(), f"NEW must be an integer label, got {new!r}")
            target = int(new)
        require(
            new.strip() and target != source, f"NEW must be a new name for {old!r}, got {new!r}"
        )
        is_merge = target in self.model.classes
        if isinstance(self.model, IPTPlus) and isinstance(target, str) and not is_merge:
            self.model.rename(source, target, text=self._encode_names([new]))
        else:
            self.model.rename(source, target)

        source_entry = self.manifest.entries.pop(source, None)
        target_entry = self.manifest.entries.pop(target, None) if is_merge else Entry()
        if source_entry and target_entry:  # If either class is untracked, so is the result.
            self.manifest.entries[target] = source_entry.merge(target_entry)
        self.report.append([new, f"merged with {old}" if is_merge else f"renamed from {old}"])

    def remove(self, name: str) -> None:
        """Remove the class `name`. For an orphan, this confirms that it was not merged."""
        if name in self.manifest.orphans and name not in self.labels_by_name:
            del self.manifest.orphans[name]
            return
        label = self.get_label(name)
        self.model.remove(label)
        self.manifest.entries.pop(label, None)

    def unlearn(self, name: str, images: ImageSet) -> None:
        """Subtract `images` from the class `name` of IPT+. A class with none left is removed."""
        assert isinstance(self.model, IPTPlus)
        label = self.get_label(name)
        self.model.unlearn([image.path for image in images.values()], label)
        entry = self.manifest.entries.pop(label)
        if label in self.model.classes:
            hashes = {key: value for key, value in entry.hashes.items() if value not in images}
            self.manifest.entries[label] = Entry(hashes, entry.is_complete)

    def learn(self, images_by_class: Directories) -> None:
        """Learn `images_by_class` as one phase. Its classes may be new or known."""
        known_labels = self.labels_by_name
        paths = []
        labels = []
        for name, images in images_by_class.items():
            label = known_labels.get(name, name)
            paths += [image.path for image in images.values()]
            labels += [label] * len(images)
            added = Entry({image.file_hash: image.pixel_hash for image in images.values()})
            self.manifest.entries[label] = self.manifest.entries.get(label, Entry()).merge(added)
        text = self._encode_names([name for name in images_by_class if name not in known_labels])
        learn_with_progress(self.model, paths, labels, text)

    def save(self, path: Path) -> None:
        """Write the model to `path`, if its manifest or its classes changed, as any edit does."""
        manifest = self.manifest.serialize(self.model.state_dict())
        saved_manifest = self.model.notes.get(NOTES_KEY, {})
        if manifest != saved_manifest or self.model.classes != self.saved_classes:
            self.model.notes[NOTES_KEY] = manifest
            self.model.save(path)

    def _encode_names(self, names: list[str]) -> ipt.Text | None:
        """Embed the text prompts of `names`. IPT gets None, since it cannot validate names."""
        if not (names and isinstance(self.model, IPTPlus) and self.model.backbone):
            return None
        embeddings = self.model.backbone.encode_text([build_text_prompt(name) for name in names])
        return dict(zip(names, embeddings, strict=True))


def learn_with_progress(
    model: Model, paths: list[Path], labels: list[ipt.Label], text: ipt.Text | None
) -> None:
    """Call `model.learn` with a progress bar. An error lists every unreadable file in `paths`."""
    with tqdm(leave=False, disable=None) as bar:

        def update_bar(description: str, done: int, total: int) -> None:
            if done < bar.n or total != bar.total:
                bar.set_description_str(description)
                bar.reset(total)
            bar.update(done - bar.n)

        model.progress = update_bar
        try:
            model.learn(paths, labels, text=text)
        except ValueError as error:
            causes = "\n".join(find_image_errors(paths).values()) or error
            raise ValueError(f"nothing was learned:\n{causes}") from error
