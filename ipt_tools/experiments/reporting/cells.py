"""The metrics, and a cell of a table: one metric's values over the class orders."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import mean, stdev

import torch
lazy import open_clip

from ipt_tools.experiments.execution.records import Record
from ipt_tools.experiments.runs import RunStatus
from ipt_tools.experiments.tables import Row

BYTES_PER_MEGABYTE = 1e6


@dataclass(frozen=True)
class Metric:
    """A metric that a table can show."""

    result_field: str  # The field of `ipt.Result` from which it is computed.
    title: str
    is_incremental: bool = False  # Whether it is undefined for joint training.


METRICS = {
    "AIA": Metric("average_accuracy", "Average incremental accuracy, %", is_incremental=True),
    "final": Metric("final_accuracy", "Final accuracy, %"),
    "CDR": Metric("drift_rate", "Category drift rate, %"),
    "forgetting": Metric("average_forgetting", "Average forgetting, points", is_incremental=True),
    "FR-all": Metric(
        "forgetting_among_all",
        "Forgetting of the first phase, task-agnostic, points",
        is_incremental=True,
    ),
    "FR-own": Metric(
        "forgetting_among_own",
        "Forgetting of the first phase, task-aware, points",
        is_incremental=True,
    ),
    "transfer": Metric("backward_transfer", "Backward transfer, points", is_incremental=True),
    "MB": Metric("extra_bytes", "Extra memory, MB"),
    "share": Metric("extra_bytes", "Extra memory, % of CLIP's two encoders in float32"),
}


@dataclass(frozen=True)
class Cell:
    """One metric of one row and column.

    Attributes:
        values: The value of each finished run for which the metric is defined.
        run_count: The number of selected runs, one per class order.
        finished_count: The number of those runs that have a record.
        statuses: The statuses of the others. Under --report, most have none.
        paper_value: The paper's result, if it is comparable.
        decimals: The number of decimals with which the mean is printed.
    """

    values: Sequence[float]
    run_count: int
    finished_count: int
    statuses: Collection[RunStatus]
    paper_value: float | None
    decimals: int = 2

    @property
    def mean(self) -> float | None:
        """The mean of `values`, if there are any."""
        return mean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation of `values`, if there are at least two."""
        return stdev(self.values) if len(self.values) > 1 else None

    @property
    def difference(self) -> float | None:
        """The mean minus the paper's result, if there are both."""
        if self.mean is None or self.paper_value is None:
            return None
        return self.mean - self.paper_value

    @property
    def is_partial(self) -> bool:
        """Whether it has values, but for only some of its class orders."""
        return 0 < len(self.values) < self.run_count

    @property
    def is_applicable(self) -> bool:
        """False if its runs finished without this metric, as joint training has no forgetting."""
        return bool(self.values or self.statuses or not self.finished_count)

    def format_state(self) -> str:
        """The progress of the cell's runs, for the CSV column `state`."""
        if self.statuses:
            return ", ".join(sorted(status.value for status in self.statuses))
        if not self.finished_count:
            return "not run"
        return "done" if self.finished_count == self.run_count else "partly done"

    def format_mean(self) -> str:
        """The mean as every table prints it. The cell must have values."""
        return f"{self.mean:.{self.decimals}f}"

    def format_deviation(self) -> str:
        """The standard deviation as every table prints it, or "" if it rounds to zero."""
        text = f"{self.deviation or 0:.2f}"
        return text if float(text) else ""

    def format_value(self) -> str:
        """The measured result, such as "82.00 ± 2.00 [2 of 3]", or why there is none."""
        has_failed_run = RunStatus.FAILED in self.statuses
        if not self.values:
            if has_failed_run:
                return "failed"
            return "not run" if self.is_applicable else "n/a"
        text = self.format_mean()
        if deviation := self.format_deviation():
            text += f" ± {deviation}"
        if self.is_partial:
            failure_note = "; failed" if has_failed_run else ""
            text += f" [{len(self.values)} of {self.run_count}{failure_note}]"
        return text

    def __str__(self) -> str:
        """The measured result, then the paper's and their difference in parentheses."""
        if self.paper_value is None:
            return self.format_value()
        if self.difference is None:
            return f"{self.format_value()} ({self.paper_value:g})"
        return f"{self.format_value()} ({self.paper_value:g}, {self.difference:+.2f})"


def compute_metric(metric: str, record: Record, row: Row) -> float:
    """The `metric` of a `record` of `row`, or NaN if it is undefined or has no test samples."""
    value: float | None = record.result[METRICS[metric].result_field]
    if value is None or (row.method.joint and METRICS[metric].is_incremental):
        return math.nan
    if metric == "MB":
        return value / BYTES_PER_MEGABYTE
    if metric == "share":
        return 100 * value / count_model_bytes(row.backbone)
    return value


@cache
def count_model_bytes(backbone: str) -> float:
    """The float32 size of the image and text encoders of `backbone`, without allocating them."""
    if open_clip.get_model_config(backbone) is None:  # The name only labels an embeddings file.
        return math.nan
    logging.disable(logging.WARNING)  # open_clip would warn that the model has no weights.
    try:
        with torch.device("meta"):
            model = open_clip.create_model(backbone, device="meta")
        return sum(parameter.nbytes for parameter in model.parameters())
    finally:
        logging.disable(logging.NOTSET)
