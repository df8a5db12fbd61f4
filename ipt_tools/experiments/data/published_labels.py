"""Mapping class names to a published dataset's labels.

A class order is a permutation of labels. It gives the same phases on two copies of a dataset only
if they number the classes alike, and the published numbering is often not alphabetical.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ipt_tools.class_names import normalize_class_name


def match_published_labels(
    class_names: Collection[str], published_names: Sequence[str]
) -> dict[str, int]:
    """Map each of `class_names` that matches one of `published_names` to that name's index.

    Case, spaces and punctuation are ignored. Names that match the same class are all omitted.
    """
    label_by_key = {_make_match_key(name): label for label, name in enumerate(published_names)}
    keys = {name: _make_match_key(name) for name in class_names}
    key_counts = Counter(keys.values())
    labels = {}
    for name, key in keys.items():
        if key in label_by_key and key_counts[key] == 1:
            labels[name] = label_by_key[key]
    return labels


def describe_unmatched_names(class_names: Collection[str], labels: Mapping[str, int]) -> str:
    """The caption's caveat if any of `class_names` is not in `labels`, or else ""."""
    unmatched = sorted(name for name in class_names if name not in labels)
    if not unmatched:
        return ""
    return (
        "its classes may not be numbered as published, so a class order may give other phases "
        f"(class names without a published match: {len(unmatched)}, such as {unmatched[0]!r})"
    )


def _make_match_key(class_name: str) -> str:
    return "".join(filter(str.isalnum, normalize_class_name(class_name).casefold()))
