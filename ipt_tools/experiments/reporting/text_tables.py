"""A report as plain text for the terminal, and as Markdown."""

from collections import Counter
from collections.abc import Iterator

from ipt_tools.experiments.methods import Method
from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.captions import list_table_notes
from ipt_tools.experiments.reporting.cells import METRICS
from ipt_tools.experiments.reporting.report import Report, format_column_title
from ipt_tools.experiments.runs import Run
from ipt_tools.formatting import escape_control_characters, escape_markdown, format_table

type Grid = list[list[str]]  # The header row, then the other rows.


def format_terminal_report(report: Report) -> str:
    """The title, the notes and the tables of `report` as aligned text."""
    parts = [
        "\n".join(
            map(escape_control_characters, [report.plan.table.title, *list_table_notes(report)])
        )
    ]
    parts += [f"{heading}\n{format_table(grid)}" for heading, grid in iter_grids(report)]
    return "\n\n".join(parts)


def format_markdown_report(report: Report) -> str:
    """The title, the notes and the tables of `report` as a Markdown document."""
    parts = [f"# {escape_markdown(report.plan.table.title)}"]
    parts.append(escape_markdown(" ".join(list_table_notes(report))))
    for heading, grid in iter_grids(report):
        lines = ["| " + " | ".join(map(escape_markdown, texts)) + " |" for texts in grid]
        lines.insert(1, "|---" * len(grid[0]) + "|")
        parts += [f"## {heading}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def iter_grids(report: Report) -> Iterator[tuple[str, Grid]]:
    """Yield a heading and a grid for each printed metric of `report`, and then for its methods."""
    for metric in report.plan.table.metrics:
        grid = [["Method", *map(format_column_title, report.columns)]]
        has_paper_values = False
        for row in report.rows:
            cells = [report.compute_cell(metric, row, column) for column in report.columns]
            if any(cell.is_applicable or cell.paper_value is not None for cell in cells):
                grid.append([report.format_row_title(row), *map(str, cells)])
            has_paper_values |= any(cell.paper_value is not None for cell in cells)
        heading = METRICS[metric].title
        if has_paper_values:
            heading += ". In parentheses: the paper's result, and ours minus it"
        if len(grid) > 1:
            yield heading, grid

    grid = [["Method", "Stores", "Uses class names"]]
    for method in deduplicate(row.method for row in report.rows):
        grid.append([method.title, describe_storage(method), "yes" if method.names else "no"])
    yield "Methods", grid


def describe_storage(method: Method) -> str:
    """Describe what `method` stores between phases. For IPT, this follows from its `Config`."""
    config = method.config
    if config is None:
        return method.stores or "not stated"
    vector_count = 1 + config.examples_per_class
    vectors = f"{vector_count} vectors per class" if vector_count > 1 else "1 vector per class"
    return f"{vectors}, a prompt pool" if config.prompts else vectors


def format_run_outcome(report: Report, run: Run) -> str:
    """The progress line for `run`, which has just ended."""
    if record := report.records.get(run):
        return f"{run}: final accuracy {record.result['final_accuracy']:.2f}"
    return f"{run}: failed"


def format_blocked_reasons(report: Report) -> str:
    """Explain why runs of `report` failed or could not start, listing each reason once."""
    run_counts = Counter(state for state in report.unfinished_states.values() if state.reason)
    lines = []
    for state, run_count in run_counts.items():
        reason = "\n".join(map(escape_control_characters, state.reason.rstrip().split("\n")))
        lines.append(f"{state.status.value} (runs: {run_count}): {reason}")
    return "\n".join(lines)
