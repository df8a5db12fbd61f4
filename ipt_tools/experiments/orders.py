"""Class orders: the three that PODNet published, seeded permutations, and users' files."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ipt import Label, class_order, require
from ipt_tools.image_directories import normalize_unicode

MAX_LABELS_IN_ERROR = 5
FIRST_SEED = 1993  # This seed gives the class order of iCaRL, UCIR and PyCIL.

# The orders that PODNet published for CIFAR-100, which DyTox uses too.
PODNET = {
    "podnet1": """
        87 0 52 58 44 91 68 97 51 15 94 92 10 72 49 78 61 14 8 86 84 96 18 24 32 45 88 11 4 67 69 66
        77 47 79 93 29 50 57 83 17 81 41 12 37 59 25 20 80 73 1 28 6 46 62 82 53 9 31 75 38 63 33 74
        27 22 36 3 16 21 60 19 70 90 89 43 5 42 65 76 40 30 23 85 2 95 56 48 71 64 98 13 99 7 34 55
        54 26 35 39
    """,
    "podnet2": """
        58 30 93 69 21 77 3 78 12 71 65 40 16 49 89 46 24 66 19 41 5 29 15 73 11 70 90 63 67 25 59
        72 80 94 54 33 18 96 2 10 43 9 57 81 76 50 32 6 37 7 68 91 88 95 85 4 60 36 22 27 39 42 34
        51 55 28 53 48 38 17 83 86 56 35 45 79 99 84 97 82 98 26 47 44 62 13 31 0 75 14 52 74 8 20 1
        92 87 23 64 61
    """,
    "podnet3": """
        71 54 45 32 4 8 48 66 1 91 28 82 29 22 80 27 86 23 37 47 55 9 14 68 25 96 36 90 58 21 57 81
        12 26 16 89 79 49 31 38 46 20 92 88 40 39 98 94 19 95 72 24 64 18 60 50 63 61 83 76 69 35 0
        52 7 65 42 73 74 30 41 3 6 53 13 56 70 77 34 97 75 2 17 93 33 84 99 51 62 87 5 15 10 78 67
        44 59 85 43 11
    """,
}


@dataclass(frozen=True)
class OrderFile:
    """A class order that was read from a file."""

    path: Path = field(compare=False)  # Two files with the same labels are one order.
    labels: tuple[str, ...]  # Each is normalized by `normalize_label`.

    def __str__(self) -> str:
        return str(self.path)


type Order = str | OrderFile  # A string is a key of `PODNET`, or "seed" and an integer.


def resolve_order(dataset: str, order: Order) -> Order:
    """Replace a PODNet `order`, which exists only for CIFAR-100, on any other `dataset`.

    The three orders become the seeds 1993 to 1995.
    """
    if isinstance(order, str) and order in PODNET and dataset != "cifar100":
        return f"seed{FIRST_SEED + list(PODNET).index(order)}"
    return order


def sort_classes(
    classes: Collection[Label], order: Order, has_all_classes: bool = True
) -> list[Label]:
    """Sort `classes` into the class order `order`.

    An order file may list other labels only if `has_all_classes` is false, as in a subsample.

    Raises:
        ValueError: If `order` lacks one of `classes`, or a file lists a label that it may not.
    """
    if isinstance(order, OrderFile):
        return sort_classes_by_file(classes, order, is_subset=not has_all_classes)
    if order not in PODNET:
        return class_order(classes, seed=int(order.removeprefix("seed")))
    published = [int(label) for label in PODNET[order].split()]
    if unknown := sorted(set(classes) - set(published)):
        raise ValueError(
            f"the order {order} expects CIFAR-100's labels, 0 to 99, got {format_labels(unknown)}"
        )
    return [label for label in published if label in classes]


def read_order_file(path: Path) -> OrderFile:
    """Parse one label per line of `path`, ignoring blank lines and outer whitespace."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it in that encoding") from error
    labels = tuple(normalize_label(line) for line in lines if line.strip())
    duplicates = [label for label, count in Counter(labels).items() if count > 1]
    require(not duplicates, f"{path} repeats {format_labels(duplicates)}: expected each label once")
    return OrderFile(path, labels)


def sort_classes_by_file(
    classes: Collection[Label], order_file: OrderFile, is_subset: bool
) -> list[Label]:
    """Sort `classes` as in `order_file`, which may list other labels if `is_subset`."""
    labels_by_text = {normalize_label(label): label for label in classes}
    unknown = [text for text in order_file.labels if text not in labels_by_text]
    if unknown and not is_subset:
        raise ValueError(
            f"{order_file} has labels that the data lacks: {format_labels(unknown)}. "
            f"Expected one label per line, such as {format_labels(list(labels_by_text))}"
        )
    sorted_classes = [labels_by_text[text] for text in order_file.labels if text in labels_by_text]
    missing = sorted(set(classes) - set(sorted_classes))
    require(not missing, f"{order_file} lacks the labels {format_labels(missing)}")
    return sorted_classes


def normalize_label(label: Label) -> str:
    """The text by which `label` is matched with a line of an order file."""
    return normalize_unicode(str(label).strip())


def format_labels(labels: Sequence[Label]) -> str:
    """List the first few `labels` and count the others, for an error message."""
    text = ", ".join(map(repr, labels[:MAX_LABELS_IN_ERROR]))
    omitted_count = len(labels) - MAX_LABELS_IN_ERROR
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
