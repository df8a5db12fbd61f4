"""A report as LaTeX to paste into a paper. Paths and the paper's results are only comments.

Each dataset has one table with its two accuracies, and one with any other metrics.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from ipt_tools.experiments.data.datasets import CUSTOM_DATASET
from ipt_tools.experiments.options import NONSTANDARD_FLAGS
from ipt_tools.experiments.orders import PODNET, Order, OrderFile
from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.captions import list_dataset_notes, list_notes
from ipt_tools.experiments.reporting.cells import METRICS
from ipt_tools.experiments.reporting.file_names import DIGEST_LENGTH, build_report_stem
from ipt_tools.experiments.reporting.latex_text import (
    UNICODE_MACRO,
    UNICODE_MACRO_DEFINITION,
    escape_text,
)
from ipt_tools.experiments.reporting.report import Report, format_dataset_title
from ipt_tools.experiments.runs import NO_ORDER
from ipt_tools.experiments.tables import Column, IncrementProtocol, PaperProtocol, Row
from ipt_tools.formatting import escape_control_characters
from ipt_tools.hashing import hash_value

ACCURACY_METRICS = ["AIA", "final"]
CAPTION_FLAGS = (*NONSTANDARD_FLAGS, "use_names", "seed", "precision")
PARTIAL_CELL_SYMBOL = r"$^\dagger$"
EMPTY_CELL = "--"
PROTOCOL_DEFINITIONS = {
    "PHI": "PHI $n$ (half initialization): half of the classes, then the rest in $n$ equal phases.",
    "PNI": "PNI $n$ (no initialization): all classes in $n$ equal phases.",
}
INCREMENT_DEFINITION = "B$b$ Inc$k$: $b$ base classes, then $k$ classes per phase."


def format_latex_report(report: Report) -> str:
    table = report.plan.table
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    lines += [format_comment(note) for note in [table.title, *list_notes(report)]]

    label_prefix = f"tab:{table.name}"
    stem = build_report_stem(report)
    if stem != table.name:  # Tables of two settings may be in one paper.
        label_prefix += f"-{hash_value(stem)[:DIGEST_LENGTH]}"
    other_metrics = [metric for metric in table.metrics if metric not in ACCURACY_METRICS]
    for dataset in deduplicate(column.dataset for column in report.columns):
        columns = [column for column in report.columns if column.dataset == dataset]
        label = f"{label_prefix}-{dataset}"
        if "AIA" in table.metrics:  # Table 4 measures only memory, and trains nothing.
            lines += format_table_lines(report, columns, ACCURACY_METRICS, label)
        if other_metrics:
            lines += format_table_lines(
                report, columns, other_metrics, "-".join([label, *other_metrics])
            )

    if any(UNICODE_MACRO in line for line in lines):
        lines.insert(1, UNICODE_MACRO_DEFINITION)
    return "\n".join(lines) + "\n"


def format_table_lines(
    report: Report, columns: list[Column], metrics: list[str], label: str
) -> list[str]:
    """The lines of a `table*` with `metrics` under each of one dataset's `columns`."""
    return [
        "",
        r"\begin{table*}",
        r"\centering\small",
        rf"\caption{{{format_caption(report, columns, metrics)}}}",
        rf"\label{{{label}}}",
        r"\smallskip\setlength{\tabcolsep}{4pt}",
        # This shrinks a table that is wider than the page, and enlarges none.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(columns) * len(metrics)}}}",
        r"\toprule",
        *format_header(columns, metrics),
        r"\midrule",
        *(line for row in report.rows for line in format_row(report, row, columns, metrics)),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]


def format_comment(text: str) -> str:
    """Make `text` a LaTeX comment, escaping line breaks so that none of it is typeset."""
    return f"% {escape_control_characters(text)}"


# ---- The caption ---------------------------------------------------------------------------------


def format_caption(report: Report, columns: list[Column], metrics: list[str]) -> str:
    """Describe the metrics, protocols, data and class orders of one dataset's `columns`."""
    dataset = columns[0].dataset
    sentences = []
    title = "The dataset"  # A custom dataset has only a path.
    if dataset != CUSTOM_DATASET:
        title = format_dataset_title(dataset)
        sentences.append(escape_text(f"{title}."))
    if report.shared_backbone:
        sentences.append(escape_text(f"Backbone: {report.shared_backbone}."))

    if metrics == ACCURACY_METRICS:
        sentences.append(r"Average incremental accuracy (AIA) and final accuracy, in \%.")
        sentences.append("The best incremental method is in bold.")
    else:
        for metric in metrics:
            sentences.append(escape_text(f"{format_heading(metric)}: {METRICS[metric].title}."))
    sentences += deduplicate(get_protocol_definition(column.protocol) for column in columns)
    for name, metadata in report.dataset_metadata:
        if name == dataset:
            sentences += map(escape_text, list_dataset_notes(dataset, title, metadata))

    if settings := describe_nonstandard_settings(report):
        sentences.append(escape_text(f"Non-standard settings: {settings}."))

    runs = [run for cell in product(report.rows, columns) for run in report.get_runs(*cell)]
    orders = deduplicate(run.order for run in runs if run.order != NO_ORDER)
    if orders:
        sentences.append(f"Class orders: {describe_orders(orders)}.")
    if len(orders) > 1:
        sentences.append(r"Mean $\pm$ standard deviation over the orders.")
    if any(report.compute_cell(*key).is_partial for key in product(metrics, report.rows, columns)):
        sentences.append(f"{PARTIAL_CELL_SYMBOL}Over only some of the orders.")
    return " ".join(sentences)


def describe_nonstandard_settings(report: Report) -> str:
    """List the `CAPTION_FLAGS` that `report` was run with, naming weights without their paths."""
    options = report.plan.options
    weights_names = {backbone: Path(path).name for backbone, path in options.weights.items()}
    flags = replace(options, weights=weights_names).format_flags(CAPTION_FLAGS)
    return ", ".join(flag.removeprefix("--set ").removeprefix("--") for flag in flags)


def get_protocol_definition(protocol: PaperProtocol | IncrementProtocol) -> str:
    """The sentence that defines the column heading of `protocol`."""
    if isinstance(protocol, PaperProtocol):
        return PROTOCOL_DEFINITIONS[protocol.name]
    return INCREMENT_DEFINITION


def describe_orders(orders: Sequence[Order]) -> str:
    """Describe `orders` for a paper's reader, without this project's keys or any file name."""
    names = [order for order in orders if not isinstance(order, OrderFile)]
    podnet_numbers = [name.removeprefix("podnet") for name in names if name in PODNET]
    seeds = [name.removeprefix("seed") for name in names if name not in PODNET]
    file_count = len(orders) - len(names)

    descriptions = []
    if podnet_numbers:
        descriptions.append(f"PODNet's (no.~{', '.join(podnet_numbers)})")
    if seeds:
        noun = "seeds" if len(seeds) > 1 else "seed"
        descriptions.append(f"random ({noun} {', '.join(seeds)})")
    if file_count:
        descriptions.append(f"{file_count} custom")
    return "; ".join(descriptions)


# ---- The rows ------------------------------------------------------------------------------------


def format_header(columns: list[Column], metrics: list[str]) -> list[str]:
    """The header lines, in which each of `columns` spans the headings of all `metrics`."""
    span = len(metrics)
    column_headings = []
    rules = []
    for index, column in enumerate(columns):
        start = 2 + index * span  # LaTeX counts from 1, and column 1 has the methods.
        column_headings.append(rf"\multicolumn{{{span}}}{{c}}{{{escape_text(column.setting)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + span - 1}}}")
    metric_headings = [format_heading(metric) for metric in metrics] * len(columns)
    return [
        join_cells(["", *column_headings]),
        "".join(rules),
        join_cells(["Method", *metric_headings]),
    ]


def format_heading(metric: str) -> str:
    """Uppercase the first letter of `metric`. `str.capitalize` would lowercase the others."""
    return metric[0].upper() + metric[1:]


def format_row(report: Report, row: Row, columns: list[Column], metrics: list[str]) -> list[str]:
    """A comment with `row` as the terminal prints it, and then its line of the table.

    The list is empty if none of `metrics` applies to `row`.
    """
    keys = [(metric, row, column) for column, metric in product(columns, metrics)]
    cells = [report.compute_cell(*key) for key in keys]
    if not any(cell.is_applicable for cell in cells):
        return []
    title = escape_text(report.format_publication_title(row))
    return [
        format_comment(f"{report.format_row_title(row)}: {' | '.join(map(str, cells))}"),
        join_cells([title, *(format_cell(report, *key) for key in keys)]),
    ]


def format_cell(report: Report, metric: str, row: Row, column: Column) -> str:
    """Typeset a cell's mean and deviation: the best accuracy in bold, a dagger if partial."""
    cell = report.compute_cell(metric, row, column)
    if not cell.values:
        return EMPTY_CELL
    text = cell.format_mean().replace("-", "$-$")
    if metric in ACCURACY_METRICS and row in find_best_rows(report, metric, column):
        text = rf"\textbf{{{text}}}"
    if deviation := cell.format_deviation():
        text += rf"{{\scriptsize$\,\pm\,${deviation}}}"
    if cell.is_partial:
        text += PARTIAL_CELL_SYMBOL
    return text


def find_best_rows(report: Report, metric: str, column: Column) -> list[Row]:
    """Find the rows with the highest printed `metric` in `column`, excluding joint training."""
    printed_means = {}
    for row in report.rows:
        cell = report.compute_cell(metric, row, column)
        if cell.values and not row.method.joint:
            printed_means[row] = float(cell.format_mean())
    return [row for row, mean in printed_means.items() if mean == max(printed_means.values())]


def join_cells(texts: list[str]) -> str:
    """Join `texts` into one row of a `tabular`."""
    return " & ".join(texts) + r" \\"
