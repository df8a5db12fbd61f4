"""The specification of a run: one method, dataset, protocol and class order. It is picklable."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import ipt
from ipt_tools.experiments.data.backbones import BackboneSpec
from ipt_tools.experiments.methods import Method
from ipt_tools.experiments.orders import Order, sort_classes
from ipt_tools.experiments.tables import Column

NO_ORDER = "joint"  # The class order of a run that learns all classes in one phase.


@dataclass(frozen=True)
class DatasetSpec:
    """Which samples a run reads. The field names are keys of stored records.

    Attributes:
        name: The name of a published dataset, or that of the custom dataset.
        path: The directory or embeddings file of --data or --embeddings, if the run reads one.
        classes: The number of classes to keep, or None for all.
        per_class: The number of training samples to keep per class, or None for all.
        test_per_class: The number of test samples to keep per class, or None for all.
        held_out: Whether the test split is held out of the training data.
        group_depth: The value of --group-depth, if it is given.
    """

    name: str
    path: Path | None
    classes: int | None
    per_class: int | None
    test_per_class: int | None
    held_out: bool
    group_depth: int | None = None

    @property
    def is_subsampled(self) -> bool:
        """Whether it limits the number of classes or samples."""
        return bool(self.classes or self.per_class or self.test_per_class)


@dataclass(frozen=True)
class Run:
    """One class order of one cell of a table.

    Attributes:
        method: The method, with the overrides of the flags.
        code: The source files of its learner.
        code_digest: The digest of those files when the command started.
        data: The samples that it reads.
        backbone_spec: The backbone, or None if `data` is an embeddings file.
        precision: The value of --precision. None lets the hardware choose, and matches the
            records of any hardware.
        column: The dataset and the protocol.
        order: The class order.
        seed: The seed of Python's, numpy's and torch's generators.
    """

    method: Method
    code: tuple[Path, ...]
    code_digest: str
    data: DatasetSpec
    backbone_spec: BackboneSpec | None
    precision: str | None
    column: Column
    order: Order
    seed: int

    def __str__(self) -> str:
        source = self.backbone_spec.name if self.backbone_spec else self.data.path
        text = f"{self.method.key}, {source}, {self.data.name}"
        return text if self.order == NO_ORDER else f"{text} {self.column.setting}, {self.order}"

    def make_phases(self, classes: list[ipt.Label]) -> list[list[ipt.Label]]:
        """Sort the dataset's `classes` into the run's class order, and split them into phases."""
        if self.order == NO_ORDER:
            return [classes]
        sorted_classes = sort_classes(classes, self.order, has_all_classes=not self.data.classes)
        return self.column.protocol.split_classes(sorted_classes[: self.column.class_count])


class RunStatus(Enum):
    """The status of a run that has no record. The values appear in the CSV files."""

    READY = "ready"
    OTHER_JOB = "left to another job"
    TOO_LONG = "too long"  # It would exceed --hours.
    MISSING = "missing"  # It lacks an input, such as its dataset.
    FAILED = "failed"


@dataclass(frozen=True)
class RunState:
    """The status of a run that has no record, and the reason for it if there is one to print."""

    status: RunStatus
    reason: str = ""
