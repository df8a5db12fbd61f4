"""The specification of a table: methods on backbones as rows, datasets in phases as columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ipt
from ipt_tools.experiments.methods import Method


class Row(NamedTuple):
    """A method on a backbone."""

    method: Method
    backbone: str  # An open_clip model name, or "" if --data is an embeddings file.


@dataclass(frozen=True)
class PaperProtocol:
    """PNI has `phase_count` equal phases. PHI learns half of the classes before those."""

    name: str  # "PHI" or "PNI".
    phase_count: int

    def __str__(self) -> str:
        return f"{self.name} {self.phase_count}"

    def split_classes(self, classes: list[ipt.Label]) -> list[list[ipt.Label]]:
        """Split `classes`, which are in learning order, into phases."""
        return ipt.split_classes(classes, self.name, self.phase_count)


@dataclass(frozen=True)
class IncrementProtocol:
    """`base` classes first, if any, then `increment` per phase. The last phase may have fewer."""

    base: int
    increment: int

    def __str__(self) -> str:
        return f"B{self.base} Inc{self.increment}"

    def split_classes(self, classes: list[ipt.Label]) -> list[list[ipt.Label]]:
        """Split `classes`, which are in learning order, into phases."""
        if self.base >= len(classes):
            raise ValueError(
                f"--base must be below the class count {len(classes)}, got {self.base}"
            )
        phases = [classes[: self.base]] if self.base else []
        for start in range(self.base, len(classes), self.increment):
            phases.append(classes[start : start + self.increment])
        return phases


@dataclass(frozen=True)
class Column:
    """A dataset, and the protocol that splits its classes into phases."""

    dataset: str
    protocol: PaperProtocol | IncrementProtocol
    class_count: int | None = None  # If set, only this prefix of the class order is learned.

    @property
    def setting(self) -> str:
        """The column's heading without the dataset, such as "PHI 5"."""
        if self.class_count:
            return f"classes: {self.class_count}, {self.protocol}"
        return str(self.protocol)


@dataclass(frozen=True)
class Table:
    """A table, before flags select from it.

    Attributes:
        name: The prefix of its file names.
        title: Its heading.
        rows: The default rows.
        columns: The default columns.
        metrics: The keys of the printed metrics. The CSV file has the others too.
        orders: The default class orders.
        held_out: Whether it tests on held-out training data, as it must if it compares settings.
        extra_methods: The methods that get a row only if --methods names them.
        paper_table: The paper's table whose results it shows, if that is not `name`.
    """

    name: str
    title: str
    rows: Sequence[Row]
    columns: Sequence[Column]
    metrics: Sequence[str] = ("AIA", "final")
    orders: Sequence[str] = ("podnet1", "podnet2", "podnet3")
    held_out: bool = False
    extra_methods: Sequence[Method] = ()
    paper_table: str = ""


def make_rows(backbone: str, *methods: Method) -> list[Row]:
    return [Row(method, backbone) for method in methods]


def make_columns(dataset: str, protocol: str, *phase_counts: int) -> list[Column]:
    """One column of `dataset` for each of `phase_counts`. `protocol` is "PHI" or "PNI"."""
    return [Column(dataset, PaperProtocol(protocol, count)) for count in phase_counts]
