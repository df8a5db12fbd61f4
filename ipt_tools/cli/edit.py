"""The subcommands that change a model: `learn`, `rename` and `remove`. Each is atomic."""

import os
import stat
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ipt import require
from ipt_tools.cli.loading import open_model, open_or_create_model
from ipt_tools.cli.sync import sync_model
from ipt_tools.cli.tracked_model import TrackedModel
from ipt_tools.formatting import escape_control_characters, format_table
from ipt_tools.image_directories import (
    find_images,
    find_images_by_class,
    list_subdirectories,
    normalize_unicode,
)
from ipt_tools.locks import hold_lock, remove_temporary_files


def run_learn(args: Namespace) -> None:
    # A class's images may be deleted once it is learned, but a new class needs some.
    is_new = not args.model.exists()
    paths_by_class = {}
    if is_new or not has_only_empty_directories(args.directory):
        paths_by_class = find_images_by_class(args.directory, skip_empty=not is_new)
    with edit_model(args) as tracked:
        names = {*paths_by_class, *tracked.labels_by_name}
        for path in list_subdirectories(args.directory):
            require(
                normalize_unicode(path.name) in names, f"the class directory {path} has no images"
            )
        sync_model(tracked, paths_by_class)


def has_only_empty_directories(root: Path) -> bool:
    return root.is_dir() and bool(list_subdirectories(root)) and not any(find_images(root))


def run_rename(args: Namespace) -> None:
    with edit_model(args) as tracked:
        tracked.rename(normalize_unicode(args.old), normalize_unicode(args.new))
    print("If it has a directory, rename that too: `ipt learn` takes labels from the directories.")


def run_remove(args: Namespace) -> None:
    with edit_model(args) as tracked:
        for name in dict.fromkeys(map(normalize_unicode, args.classes)):
            tracked.remove(name)
            tracked.report.append([name, "removed"])


@contextmanager
def edit_model(args: Namespace) -> Iterator[TrackedModel]:
    """Lock and yield the model at `args.model`. Unless the block raises, save it and report."""
    path = args.model.resolve()
    is_learn = args.command == "learn"
    require(is_learn or path.exists(), f"the model {args.model} does not exist")
    require(not is_read_only(path), f"{args.model} is read-only, or in a read-only directory")
    with hold_lock(path.with_name(f".{path.name}.lock"), f"changing {args.model}"):
        model = open_or_create_model(args) if is_learn else open_model(args, require_backbone=False)
        tracked = TrackedModel(model)
        yield tracked
        tracked.save(args.model)
        remove_temporary_files(path)
    print(format_table(tracked.report))
    class_count = "1 class" if len(model.classes) == 1 else f"{len(model.classes)} classes"
    print(f"{escape_control_characters(str(args.model))} has {class_count}.")


def is_read_only(path: Path) -> bool:
    """Whether `path` is write-protected. An atomic save would replace it regardless."""
    if not path.exists():
        return False
    is_protected = not path.stat().st_mode & stat.S_IWUSR  # For root, `os.access` is always true.
    return is_protected or not os.access(path, os.W_OK) or not os.access(path.parent, os.W_OK)
