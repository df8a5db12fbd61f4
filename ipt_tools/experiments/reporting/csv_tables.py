"""A report as two CSV files: one line per cell and metric, and one line per run and phase."""

import csv
import io
from itertools import accumulate, product
from typing import Any

from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.captions import list_table_notes
from ipt_tools.experiments.reporting.cells import METRICS
from ipt_tools.experiments.reporting.report import Report
from ipt_tools.experiments.tables import Column, Row
from ipt_tools.formatting import escape_csv

DECIMALS = 4
COORDINATES_HEADER = ["method", "backbone", "dataset", "setting"]
STATISTICS_HEADER = ["mean", "deviation", "runs", "paper", "difference"]
PROVENANCE_HEADER = ["record", "device", "backbone_device", "precision"]


def format_cells_csv(report: Report) -> str:
    """One CSV line per cell and metric of `report`, including metrics that it does not print."""
    notes = " ".join(list_table_notes(report))
    # "share" builds a CLIP model to measure it, so only a table that prints it has it.
    metrics = deduplicate([*report.plan.table.metrics, *(key for key in METRICS if key != "share")])
    lines: list[list[Any]] = [[*COORDINATES_HEADER, "metric", *STATISTICS_HEADER, "state", "notes"]]
    for metric, (row, column) in product(metrics, report.plan.cells):
        coordinates = get_cell_coordinates(report, row, column)
        cell = report.compute_cell(metric, row, column)
        statistics = [
            cell.mean,
            cell.deviation,
            len(cell.values),
            cell.paper_value,
            cell.difference,
        ]
        lines.append([*coordinates, metric, *statistics, cell.format_state(), notes])
    return format_csv(lines)


def format_phases_csv(report: Report) -> str:
    """One CSV line per phase of each finished run of `report`, with the accuracy after it."""
    header = [*COORDINATES_HEADER, "order", "phase", "classes", "accuracy", *PROVENANCE_HEADER]
    lines: list[list[Any]] = [header]
    for row, column in report.plan.cells:
        coordinates = get_cell_coordinates(report, row, column)
        for run in report.get_runs(row, column):
            record = report.records.get(run)
            if record is None:
                continue
            precision = record.precision and record.precision.removeprefix("torch.")
            provenance = [record.name, record.device, record.backbone_device, precision]
            for index, class_count in enumerate(accumulate(map(len, record.phases))):
                phase_result = [index + 1, class_count, record.result["accuracies"][index]]
                lines.append([*coordinates, str(run.order), *phase_result, *provenance])
    return format_csv(lines)


def get_cell_coordinates(report: Report, row: Row, column: Column) -> list[str]:
    """The values under `COORDINATES_HEADER`. An embeddings file replaces the backbone."""
    run = report.get_runs(row, column)[0]
    source = row.backbone if run.backbone_spec else str(run.data.path)
    return [row.method.title, source, column.dataset, column.setting]


def format_csv(lines: list[list[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(format_csv_value, line) for line in lines)
    return buffer.getvalue()


def format_csv_value(value: str | float | None) -> str:
    """Round a number, or escape a string so that a spreadsheet does not read it as a formula."""
    if isinstance(value, str):
        return escape_csv(value)
    return "" if value is None else str(round(value, DECIMALS))
