"""The figures of a report: accuracy per phase as PNG and PDF, and the paper's Figure 4."""

import io
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import ipt
from ipt_tools.experiments.data.datasets import CUSTOM_DATASET
from ipt_tools.experiments.execution.records import Record
from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.captions import list_notes
from ipt_tools.experiments.reporting.cells import Cell
from ipt_tools.experiments.reporting.report import Report, format_column_title
from ipt_tools.experiments.tables import Column, Row
from ipt_tools.formatting import escape_control_characters

# The curves of a panel of Figure 4. The key is the initialization of the example prototypes, and
# whether old category prototypes are "free" or "frozen". A curve maps example counts to AIA cells.
type AblationCurves = dict[tuple[str, str], dict[int, Cell]]

INITIALIZATION_TITLES = {"kmeans": "k-means", "random": "random"}
# A method's color depends on its key alone, so it is the same in every figure.
METHOD_COLORS = {
    "ipt": "tab:red",
    "baseline": "tab:orange",
    "plus": "tab:blue",
    "plus-plain": "tab:cyan",
    "zero-shot": "tab:gray",
    "lda": "tab:green",
    "l2p": "tab:purple",
    "l2p-ipt": "tab:pink",
    "icarl": "tab:brown",
    "ucir": "tab:olive",
    "bic": "teal",
    "dytox": "navy",
    "joint": "black",
    "d3": "goldenrod",
    "d5": "darkgreen",
}
OTHER_COLORS = colormaps["tab20b"]  # Any other key selects one of these by its checksum.
MARKERS = "osD^vP<X>*hdp"  # Markers and line styles distinguish the curves in grayscale.
LINE_STYLES = ["-", "--", ":", "-."]
MAX_MARKERS_PER_CURVE = 12
BAND_OPACITY = 0.15
GRID_OPACITY = 0.3

# The PNG is for a screen. Sizes are in inches.
PNG_PANEL_WIDTH = 4
PNG_PANEL_HEIGHT = 3.2
PNG_PANELS_PER_ROW = 3
PNG_MIN_WIDTH = 7
PNG_TITLE_AND_LEGEND_HEIGHT = 1.6
PNG_LEGEND_COLUMN_WIDTH = 3.5
PNG_TITLE_CHARACTERS_PER_INCH = 12
PNG_DPI = 130

# The PDF has the size at which it is printed: one column of a two-column paper.
PDF_WIDTH = 3.25
PDF_PANELS_PER_ROW = 2
PDF_PANEL_ASPECT = 0.8  # Height divided by width.
PDF_AXIS_LABEL_HEIGHT = 0.2
PDF_LEGEND_LINE_HEIGHT = 0.135
PDF_CHARACTERS_PER_LINE = 48
PDF_STYLE: Any = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 3,
    "axes.linewidth": 0.5,
    "grid.linewidth": 0.4,
    "lines.linewidth": 0.8,
    "lines.markersize": 2,
    "lines.markeredgewidth": 0.5,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "legend.labelspacing": 0.3,
    "pdf.fonttype": 42,  # TrueType, since many publishers reject matplotlib's default, Type 3.
}

# This decorates each function that draws a figure, so that a "$" in a title is not parsed as math.
use_figure_style = rc_context(
    {"text.parse_math": False, "text.usetex": False, "lines.markersize": 4}
)

# ---- Accuracy per phase --------------------------------------------------------------------------


@use_figure_style
def write_accuracy_png(report: Report, path: Path) -> None:
    """Write the accuracy curves of `report` to `path`, under the table's title and notes."""
    columns = list_finished_columns(report)
    figure, panels = make_png_panels(len(columns), PNG_PANELS_PER_ROW)
    for axes, column in zip(panels, columns, strict=True):
        axes.set(
            title=format_column_title(column), xlabel="Number of classes", ylabel="Accuracy (%)"
        )
    handles = plot_accuracy_panels(report, columns, panels, report.format_row_title)
    save_png(figure, format_figure_title(report), handles, path)


@use_figure_style
@rc_context(PDF_STYLE)
def write_accuracy_pdf(report: Report, path: Path) -> None:
    """Write the accuracy curves of `report` to `path` for a paper: no title, flags or paths."""
    columns = list_finished_columns(report)
    panels_per_row = min(PDF_PANELS_PER_ROW, len(columns))
    row_count = math.ceil(len(columns) / panels_per_row)
    figure = Figure(layout="constrained")
    panels = []
    for index, column in enumerate(columns):
        axes = figure.add_subplot(row_count, panels_per_row, index + 1)
        title = column.setting if column.dataset == CUSTOM_DATASET else format_column_title(column)
        axes.set_title(fill(title, PDF_CHARACTERS_PER_LINE // panels_per_row))
        if index % panels_per_row == 0:
            axes.set_ylabel("Accuracy (%)")
        if index >= len(columns) - panels_per_row:  # No panel is below it.
            axes.set_xlabel("Number of classes")
        panels.append(axes)

    handles = plot_accuracy_panels(report, columns, panels, report.format_publication_title)
    labels = [fill(get_legend_label(handle), PDF_CHARACTERS_PER_LINE) for handle in handles]
    figure.legend(handles, labels, loc="outside lower center", title=report.shared_backbone)
    panels_height = row_count * PDF_PANEL_ASPECT * PDF_WIDTH / panels_per_row
    legend_text = "\n".join([report.shared_backbone, *labels]).strip()
    legend_height = PDF_LEGEND_LINE_HEIGHT * len(legend_text.splitlines())
    figure.set_size_inches(PDF_WIDTH, panels_height + PDF_AXIS_LABEL_HEIGHT + legend_height)
    save_figure(figure, path, format="pdf", metadata={"CreationDate": None})


def list_finished_columns(report: Report) -> list[Column]:
    """The columns of `report` in which some row has a record."""
    return [c for c in report.columns if any(report.get_records(row, c) for row in report.rows)]


def plot_accuracy_panels(
    report: Report, columns: list[Column], panels: list[Axes], format_title: Callable[[Row], str]
) -> list[Line2D]:
    """Plot a curve for each row of `report` in `panels`, which has one panel per column.

    Returns:
        The legend's handles, which `format_title` labels. A row has several if its curves have
        different numbers of class orders.
    """
    handles = {}
    for style_index, row in enumerate(report.rows):
        for column, axes in zip(columns, panels, strict=True):
            if cell_records := report.get_records(row, column):
                line = plot_accuracy_curve(axes, cell_records, style_index, row.method.key)
                label_curve(line, format_title(row), [report.compute_cell("final", row, column)])
                handles[row, line.get_label()] = line
    return list(handles.values())


def plot_accuracy_curve(axes: Axes, records: list[Record], style_index: int, key: str) -> Line2D:
    """Plot the mean accuracy per phase of `records`, in a band of one standard deviation.

    `style_index` selects the marker and the line style, and the method's `key` the color.
    """
    class_counts = np.cumsum([len(phase) for phase in records[0].phases])
    accuracies = np.array([record.result["accuracies"] for record in records])  # (orders, phases)
    means = accuracies.mean(axis=0)
    style = make_line_style(style_index)
    style["color"] = get_method_color(key)
    style["markevery"] = math.ceil(len(class_counts) / MAX_MARKERS_PER_CURVE)
    if len(class_counts) == 1:  # Joint training is a single point.
        style |= {"linestyle": "", "markersize": 2 * rcParams["lines.markersize"]}
    if len(records) > 1:
        deviations = accuracies.std(axis=0, ddof=1)
        band = (means - deviations, means + deviations)
        axes.fill_between(
            class_counts, *band, color=style["color"], alpha=BAND_OPACITY, linewidth=0
        )
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=GRID_OPACITY)
    return axes.plot(class_counts, means, **style)[0]


# ---- Figure 4 ------------------------------------------------------------------------------------


@use_figure_style
def write_ablation_png(report: Report, path: Path) -> None:
    """Write Figure 4 to `path`: AIA against the number of example prototypes in `report`."""
    panel_keys = list(product(deduplicate(row.backbone for row in report.rows), report.columns))
    figure, panels = make_png_panels(len(panel_keys), panels_per_row=len(report.columns))
    handles: dict[object, Line2D] = {}
    for axes, (backbone, column) in zip(panels, panel_keys, strict=True):
        plot_ablation_curves(axes, collect_ablation_curves(report, backbone, column))
        axes.set(title=f"{backbone}, {format_column_title(column)}", ylabel="AIA (%)")
        handles |= {line.get_label(): line for line in axes.lines}
    save_png(figure, format_figure_title(report), list(handles.values()), path)


def collect_ablation_curves(report: Report, backbone: str, column: Column) -> AblationCurves:
    """Group the AIA cells of `backbone` and `column` into the curves of one panel."""
    curves: AblationCurves = defaultdict(dict)
    for row in report.rows:
        config = row.method.config
        cell = report.compute_cell("AIA", row, column)
        if row.backbone != backbone or config is None or not cell.values:
            continue
        old_categories = "frozen" if config.freeze_old_categories else "free"
        example_count = config.examples_per_class
        # Without example prototypes nothing is initialized, so that point starts both curves.
        initializations = [config.example_start] if example_count else list(INITIALIZATION_TITLES)
        for initialization in initializations:
            curves[initialization, old_categories][example_count] = cell
    return curves


def plot_ablation_curves(axes: Axes, curves: AblationCurves) -> None:
    """Plot `curves` on `axes`, with the example count on a logarithmic scale."""
    variants = product(["free", "frozen"], INITIALIZATION_TITLES)
    for style_index, (old_categories, initialization) in enumerate(variants):
        if curve := curves.get((initialization, old_categories)):
            example_counts = sorted(curve)
            means = np.array([curve[count].mean for count in example_counts])
            (line,) = axes.plot(np.log1p(example_counts), means, **make_line_style(style_index))
            title = f"{INITIALIZATION_TITLES[initialization]} init, old categories {old_categories}"
            label_curve(line, title, curve.values())
    ticks = sorted({count for curve in curves.values() for count in curve})
    axes.set_xticks(np.log1p(ticks), [str(tick) for tick in ticks])
    axes.set_xlabel("Example prototypes n, at log(n + 1)")
    axes.grid(alpha=GRID_OPACITY)


# ---- Layout, styles and files --------------------------------------------------------------------


def make_png_panels(panel_count: int, panels_per_row: int) -> tuple[Figure, list[Axes]]:
    """Create a figure for `save_png`, with `panel_count` panels in row-major order."""
    panels_per_row = min(panels_per_row, panel_count)
    row_count = math.ceil(panel_count / panels_per_row)
    width = max(PNG_PANEL_WIDTH * panels_per_row, PNG_MIN_WIDTH)
    height = PNG_PANEL_HEIGHT * row_count + PNG_TITLE_AND_LEGEND_HEIGHT
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = [figure.add_subplot(row_count, panels_per_row, i + 1) for i in range(panel_count)]
    return figure, panels


def make_line_style(index: int) -> dict[str, Any]:
    """The keyword arguments of `Axes.plot` for the curve at `index`."""
    return {
        "color": f"C{index}",
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def get_method_color(key: str) -> Any:
    return METHOD_COLORS.get(key, OTHER_COLORS(zlib.crc32(key.encode()) % OTHER_COLORS.N))


def label_curve(line: Line2D, title: str, cells: Iterable[Cell]) -> None:
    """Label `line` as `title`, and flag it if any of the `cells` that it shows lacks an order."""
    partial_cells = [cell for cell in cells if cell.is_partial]
    if partial_cells:
        cell = min(partial_cells, key=lambda cell: len(cell.values))
        title += f" [{len(cell.values)} of {cell.run_count} orders]"
        line.set_markerfacecolor("white")
    line.set_label(title)


def get_legend_label(handle: Artist) -> str:
    """The label of `handle`, with control characters escaped."""
    return escape_control_characters(str(handle.get_label()))


def format_figure_title(report: Report) -> str:
    return " ".join([f"{report.plan.table.title}.", *list_notes(report)])


def save_png(figure: Figure, title: str, handles: Sequence[Artist], path: Path) -> None:
    """Write `figure` to `path`, with `title` above it and the legend of `handles` below it."""
    width = figure.get_figwidth()
    line_length = int(PNG_TITLE_CHARACTERS_PER_INCH * width)
    figure.suptitle(fill(escape_control_characters(title), line_length), fontsize=10)
    labels = [get_legend_label(handle) for handle in handles]
    column_count = int(width // PNG_LEGEND_COLUMN_WIDTH)
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, fontsize=9)
    save_figure(figure, path, format="png", dpi=PNG_DPI)


def save_figure(figure: Figure, path: Path, **savefig_arguments: Any) -> None:
    """Write `figure` to `path` atomically."""
    buffer = io.BytesIO()
    figure.savefig(buffer, **savefig_arguments)
    path.parent.mkdir(parents=True, exist_ok=True)
    ipt.write_atomically(path, buffer.getvalue())
