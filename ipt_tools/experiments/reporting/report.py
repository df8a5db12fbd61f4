"""A report: the cells of a plan, computed from records and run states without reading any data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ipt_tools.experiments.data.published_datasets import PUBLISHED_DATASETS
from ipt_tools.experiments.execution.inputs import DatasetMetadata
from ipt_tools.experiments.execution.records import Record
from ipt_tools.experiments.options import NONSTANDARD_FLAGS
from ipt_tools.experiments.orders import OrderFile
from ipt_tools.experiments.plan import Plan, deduplicate
from ipt_tools.experiments.reporting import paper
from ipt_tools.experiments.reporting.cells import Cell, compute_metric
from ipt_tools.experiments.runs import Run, RunState, RunStatus
from ipt_tools.experiments.tables import Column, Row

OURS_SUFFIX = " [ours]"  # It ends the title of a built-in method that is not the paper's.


@dataclass(frozen=True)
class Report:
    """A plan, with the records of its finished runs and the states of the others."""

    plan: Plan
    records: Mapping[Run, Record]
    states: Mapping[Run, RunState]  # A record supersedes the state of its run.

    def with_updates(self, records: Mapping[Run, Record], states: Mapping[Run, RunState]) -> Report:
        """Copy the report, adding `records` and `states` to its own."""
        return Report(self.plan, {**self.records, **records}, {**self.states, **states})

    # ---- Progress ----

    @cached_property
    def shown_records(self) -> dict[Run, Record]:
        """The records behind the cells, in the table's order."""
        runs = [run for row, column in self.plan.cells for run in self.get_runs(row, column)]
        return {run: self.records[run] for run in runs if run in self.records}

    @property
    def unfinished_runs(self) -> list[Run]:
        """The runs that have no record."""
        return [run for run in self.plan.runs if run not in self.records]

    @cached_property
    def unfinished_states(self) -> dict[Run, RunState]:
        return {run: state for run, state in self.states.items() if run not in self.records}

    @property
    def has_failed_runs(self) -> bool:
        """Whether a run started and failed."""
        return any(state.status is RunStatus.FAILED for state in self.unfinished_states.values())

    @property
    def has_blocked_runs(self) -> bool:
        """Whether a run failed or could not start."""
        unblocked = (RunStatus.READY, RunStatus.OTHER_JOB)
        return any(state.status not in unblocked for state in self.unfinished_states.values())

    # ---- Cells ----

    @cached_property
    def rows(self) -> list[Row]:
        return deduplicate(row for row, _ in self.plan.cells)

    @cached_property
    def columns(self) -> list[Column]:
        return deduplicate(column for _, column in self.plan.cells)

    @cached_property
    def dataset_metadata(self) -> list[tuple[str, DatasetMetadata]]:
        """The name and the metadata of each dataset behind the cells."""
        return deduplicate((run.data.name, r.metadata) for run, r in self.shown_records.items())

    def get_runs(self, row: Row, column: Column) -> list[Run]:
        """A cell's runs, without those whose order file repeats another of its class orders."""
        runs = self.plan.cells[row, column]
        seen_record_names = set()
        duplicates = set()
        for run in sorted(runs, key=lambda run: isinstance(run.order, OrderFile)):  # Files go last.
            if record := self.records.get(run):
                if isinstance(run.order, OrderFile) and record.name in seen_record_names:
                    duplicates.add(run)
                seen_record_names.add(record.name)
        return [run for run in runs if run not in duplicates]

    def get_records(self, row: Row, column: Column) -> list[Record]:
        """The records of a cell's finished runs."""
        return [self.records[run] for run in self.get_runs(row, column) if run in self.records]

    def compute_cell(self, metric: str, row: Row, column: Column) -> Cell:
        """Collect `metric`, a key of `METRICS`, over a cell's runs, with any paper value."""
        runs = self.get_runs(row, column)
        values = [compute_metric(metric, record, row) for record in self.get_records(row, column)]
        states = [self.unfinished_states[run] for run in runs if run in self.unfinished_states]
        paper_value = None
        if self.is_comparable_with_paper(row, column):
            table_name = self.plan.table.paper_table or self.plan.table.name
            paper_value = paper.get_result(table_name, metric, row, column)
        return Cell(
            values=[value for value in values if not math.isnan(value)],
            run_count=len(runs),
            finished_count=len(values),
            statuses={state.status for state in states},
            paper_value=paper_value,
            decimals=4 if column.class_count else 2,  # The memory of one class is tiny (Table 4).
        )

    def is_comparable_with_paper(self, row: Row, column: Column) -> bool:
        """Whether the cell of `row` and `column` has the paper's settings and data."""
        if self.plan.options.format_flags(NONSTANDARD_FLAGS):
            return False
        for dataset, metadata in self.dataset_metadata:
            if dataset == column.dataset and (metadata.caveat or not metadata.is_full_size):
                return False
        return not any(has_dimension_mismatch(row, r) for r in self.get_records(row, column))

    # ---- Titles ----

    def format_row_title(self, row: Row) -> str:
        """The method of `row`, with its backbone or embeddings files unless all rows share them."""
        source = self.describe_source(row)
        return (
            row.method.title if source == self.shared_source else f"{row.method.title} ({source})"
        )

    def format_publication_title(self, row: Row) -> str:
        """The title of `row` for a paper: no file name, and no backbone that all rows share."""
        title = row.method.title
        if row.method.is_built_in:
            title = title.removesuffix(OURS_SUFFIX)
        backbone = self.get_backbone_name(row)
        return title if backbone == self.shared_backbone else f"{title} ({backbone})"

    @cached_property
    def shared_source(self) -> str:
        """The `describe_source` of all rows, or "" if they differ."""
        sources = set(map(self.describe_source, self.rows))
        return sources.pop() if len(sources) == 1 else ""

    @cached_property
    def shared_backbone(self) -> str:
        """The `get_backbone_name` of all rows, or "" if they differ."""
        backbones = set(map(self.get_backbone_name, self.rows))
        return backbones.pop() if len(backbones) == 1 else ""

    def describe_source(self, row: Row) -> str:
        """Name the backbone of `row`, or the --embeddings files that replace it."""
        sources = []
        for column in self.columns:
            for run in self.get_runs(row, column):
                if row.backbone and run.data.path and not run.backbone_spec:
                    sources.append(self.format_embeddings_path(run.data.path))
                else:
                    sources.append(row.backbone)
        return ", ".join(deduplicate(sources))

    def get_backbone_name(self, row: Row) -> str:
        """The backbone of `row`, or "" if its embeddings cannot have come from that backbone."""
        records = [record for column in self.columns for record in self.get_records(row, column)]
        return "" if any(has_dimension_mismatch(row, r) for r in records) else row.backbone

    def format_embeddings_path(self, path: Path) -> str:
        """The file name of `path`, or the whole path if two --embeddings files have that name."""
        paths = {
            other for other in self.plan.options.embeddings.values() if other.name == path.name
        }
        return path.name if len(paths) == 1 else str(path)


def has_dimension_mismatch(row: Row, record: Record) -> bool:
    """Whether `record` used an embeddings file whose dimension is not that of `row.backbone`."""
    dimension = record.metadata.embedding_dim
    return dimension is not None and dimension != paper.EMBEDDING_DIMS.get(row.backbone, dimension)


def format_dataset_title(dataset: str) -> str:
    """The display name of `dataset`, such as "CIFAR-100"."""
    return PUBLISHED_DATASETS[dataset].title if dataset in PUBLISHED_DATASETS else "Your data"


def format_column_title(column: Column) -> str:
    """The heading of `column`, such as "CIFAR-100 PHI 5"."""
    return f"{format_dataset_title(column.dataset)} {column.setting}"
