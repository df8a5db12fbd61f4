"""`ipt learn`: update a model to match its class directories. Start at `sync_model`."""

from itertools import chain
from pathlib import Path

import ipt
from ipt_tools.cli.diff import (
    ClassDiff,
    ImageSet,
    compute_diffs,
    detect_renames,
    find_label_conflicts,
)
from ipt_tools.cli.tracked_model import TrackedModel

UNTRACKED = "created or modified through the Python API, so its training images are not recorded"


def sync_model(tracked: TrackedModel, paths_by_class: dict[str, list[Path]]) -> None:
    """Rename classes, move images and learn new ones, so that `tracked` has `paths_by_class`.

    Raises:
        ValueError: Some change is ambiguous or cannot be applied exactly. Discard `tracked` then.
    """
    images = tracked.manifest.identify_images(chain.from_iterable(paths_by_class.values()))
    directories = {  # Duplicates within a directory collapse into one.
        name: {images[path].pixel_hash: images[path] for path in paths}
        for name, paths in paths_by_class.items()
    }
    renames = detect_renames(tracked.entries_by_name, tracked.labels_by_name, directories)
    for old, new in renames.items():
        tracked.rename(old, new)

    diffs = compute_diffs(tracked.entries_by_name, directories)
    untracked = tracked.labels_by_name.keys() - tracked.entries_by_name.keys()
    errors = find_label_conflicts({d.name: d.images for d in diffs if d.name not in untracked})
    for diff in diffs:
        if diff.moved:
            errors += find_move_errors(tracked, diff, diffs, untracked)
        if diff.name not in untracked:
            errors += find_orphan_errors(tracked, diff)
    ipt.require(not errors, "\n".join(["nothing was learned:", *errors]))

    images_to_learn = {}
    for diff in diffs:
        if diff.name in untracked:
            messages = [f"skipped: {UNTRACKED}"]
        else:
            if pending := unlearn_moved_images(tracked, diff):
                images_to_learn[diff.name] = pending
            messages = describe_diff(diff, will_learn=bool(pending))
        tracked.report += [[diff.name, message] for message in messages]
    if images_to_learn:
        tracked.learn(images_to_learn)


def unlearn_moved_images(tracked: TrackedModel, diff: ClassDiff) -> ImageSet:
    """Subtract `diff.moved` from its class, and return the images that the class must now learn."""
    if isinstance(tracked.model, ipt.IPT):  # It learns each class only once.
        return {} if diff.entry.hashes else diff.images
    if not diff.moved:
        return diff.added
    if find_unlearn_error(tracked, diff):  # `find_move_errors` has checked that no image is lost.
        tracked.remove(diff.name)
        return diff.images
    tracked.unlearn(diff.name, diff.moved)
    return diff.added


def find_unlearn_error(tracked: TrackedModel, diff: ClassDiff) -> str | None:
    """Explain why `diff.moved` cannot be subtracted exactly from its class. None if it can."""
    if not diff.entry.is_complete:
        return f"the Python API has added unrecorded images to {diff.name!r}"
    if tracked.get_sample_count(diff.name) != len(diff.entry.pixel_hashes):
        return f"an earlier version counted some images of {diff.name!r} as one"
    for image in diff.moved.values():
        if image.file_hash not in diff.entry.hashes:  # Its orientation or color profile may differ.
            return f"the metadata of {image.path} has changed since it was learned"
    return None


def find_move_errors(
    tracked: TrackedModel, diff: ClassDiff, diffs: list[ClassDiff], untracked: set[str]
) -> list[str]:
    """List the lines of an error and its remedies, if `diff.moved` cannot be moved correctly.

    `diffs` are those of all classes, and `untracked` names the classes without a manifest entry.
    """
    name = diff.name
    classes_to_remove = {name}
    cause: str | None
    if isinstance(tracked.model, ipt.IPT):
        cause = "IPT learns each class only once"
        classes_to_remove |= diff.moved_to.keys() & tracked.labels_by_name.keys()
    elif untracked_targets := untracked & diff.moved_to.keys():
        cause = f"the target class was {UNTRACKED}"
        classes_to_remove = untracked_targets
    elif is_possible_rename(diff, diffs):
        cause = f"its missing images may belong there too (if so, `ipt rename` {name!r})"
    else:
        cause = find_unlearn_error(tracked, diff)
        can_relearn = diff.entry.is_complete and diff.missing_count == 0
        if cause is None or can_relearn:
            return []

    example = next(iter(diff.moved.values())).path
    count = format_count(len(diff.moved))
    lines = [f"{count} of the class {name!r} cannot be moved, such as {example}: {cause}."]
    lines.append("Either undo the move, or:")
    for other in diffs:
        if other.name in classes_to_remove:
            loss = describe_data_loss(other, other.name in untracked)
            lines.append(f"  `ipt remove` the whole class {other.name!r}, and learn again. {loss}")
    return lines


def find_orphan_errors(tracked: TrackedModel, diff: ClassDiff) -> list[str]:
    """List the lines of an error, if a merge may have left some of `diff.added` in the model."""
    lines = []
    for label, orphan in tracked.manifest.orphans.items():
        if shared := orphan.pixel_hashes & diff.added.keys():
            targets = " or ".join(map(repr, tracked.incomplete_classes))
            lines += [
                f"{diff.added[min(shared)].path} was learned as {label!r}, which the Python API "
                f"has since either removed or merged into {targets}.",
                f"  If it was removed, confirm that: `ipt remove` {label!r}, and learn again.",
                "  If it was merged, take its images out of the directories, or `ipt remove` the "
                "class that it was merged into and learn again.",
            ]
    return lines


def is_possible_rename(diff: ClassDiff, diffs: list[ClassDiff]) -> bool:
    """Whether the directory of `diff` may have been renamed after losing some images.

    Then either another class's images have replaced its own, or its own are most of a new class.
    """
    if diff.unchanged_count or not diff.missing_count:
        return False
    for other in diffs:
        is_majority = 2 * len(diff.moved_to.get(other.name, ())) > len(other.images)
        if diff.name in other.moved_to or (is_majority and not other.entry.hashes):
            return True
    return False


def describe_data_loss(diff: ClassDiff, is_untracked: bool) -> str:
    """State what is lost by removing the class of `diff` and learning its directory again."""
    losses = []
    if diff.missing_count:
        losses.append(f"its {format_count(diff.missing_count, 'missing image')}")
    if is_untracked or not diff.entry.is_complete:
        losses.append("what it learned through the Python API")
    return f"That loses {' and '.join(losses) or 'no image'}."


def describe_diff(diff: ClassDiff, will_learn: bool) -> list[str]:
    """List the report's lines on how `diff` is applied, and on what is left to the user."""
    lines = [f"{format_count(len(moved))} moved to {name}" for name, moved in diff.moved_to.items()]
    if diff.added and will_learn:
        noun = "more image" if diff.entry.hashes else "image"
        lines.append(f"learned from {format_count(len(diff.added), noun)}")
    elif diff.added:
        advice = "IPT learns each class only once: `ipt remove` the class, then learn again"
        lines.append(f"unchanged; {format_count(len(diff.added), 'new image')} NOT used. {advice}")
    if not diff.images and not diff.missing_count:
        lines.append("removed, since it has no image left")
    if not lines:
        lines.append("unchanged; no new images")
    if diff.missing_count:
        missing = (
            f"{format_count(diff.missing_count)} missing from its directory, but still learned"
        )
        next_step = ", then learn again" if diff.images else ""
        lines.append(f"{missing}. To forget, `ipt remove` the class{next_step}")
    return lines


def format_count(count: int, noun: str = "image") -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
