"""The output of the demo: one screen of text that interprets its results, and a figure."""

import math
from pathlib import Path
from textwrap import fill

from ipt_tools.experiments.reporting import figures
from ipt_tools.experiments.reporting.captions import list_flag_notes
from ipt_tools.experiments.reporting.report import Report
from ipt_tools.formatting import format_table

LINE_LENGTH = 100
INTRODUCTION = """A frozen CLIP maps each image to an embedding, which is classified by its nearest
category prototype. A phase trains only on its own classes, so its prototypes can drift onto those
of other phases. IPT stores a few more vectors per class, the example prototypes, as a substitute
for the old images. It also scales small gradients up to a minimum norm, the gradient floor."""
NEXT_STEPS = """\
Next:  python run_experiments.py --table 2 --dry-run  the paper's main table and its cost
       python run_experiments.py --data DIRECTORY     the same on your train/ and test/"""


def is_complete(report: Report) -> bool:
    """Whether `report` has exactly the demo's cells, with one finished run in each."""
    table = report.plan.table
    finished_keys = [run.method.key for run in report.shown_records]
    has_demo_rows = finished_keys == [row.method.key for row in table.rows]
    return has_demo_rows and report.columns == list(table.columns) and not report.unfinished_runs


def format_demo_output(report: Report, figure_path: Path) -> str:
    """The demo's text for a complete `report`, whose figure is at `figure_path`."""
    phases = max((record.phases for record in report.shown_records.values()), key=len)
    grid = [["Digits added", *(" ".join(map(str, sorted(phase))) for phase in phases)]]
    final_accuracies = {}
    for run, record in report.shown_records.items():
        accuracies = [f"{accuracy:.1f}" for accuracy in record.result["accuracies"]]
        padding = [""] * (len(phases) - len(accuracies))  # Joint training has only the last one.
        grid.append([run.method.title, *padding, *accuracies])
        final_accuracies[run.method.key] = record.result["final_accuracy"]

    _, metadata = report.dataset_metadata[0]
    paragraphs = [
        fill(INTRODUCTION, LINE_LENGTH),
        "\n".join([*list_heading_lines(report), format_table(grid)]),
        fill(summarize_results(final_accuracies, metadata.test_count), LINE_LENGTH),
        f"Figure: {figure_path}\n{NEXT_STEPS}",
    ]
    return "\n\n".join(paragraphs)


def list_heading_lines(report: Report) -> list[str]:
    """The heading of the demo's table and figure, then the notes on the flags of `report`."""
    _, metadata = report.dataset_metadata[0]
    size = f"{metadata.train_count} training and {metadata.test_count} test images"
    return [
        f"Accuracy on the digits seen so far, % ({size})",
        *list_flag_notes(report.plan.options),
    ]


def summarize_results(final_accuracies: dict[str, float], test_count: int) -> str:
    """Interpret `final_accuracies` (percent, by method key) on `test_count` test images."""
    ipt_accuracy = final_accuracies["ipt"]
    floor_effect = final_accuracies["baseline"] - final_accuracies["no-floor"]
    gain_over_no_floor = ipt_accuracy - final_accuracies["no-floor"]
    gain_over_means = ipt_accuracy - final_accuracies["mean"]
    plus_gain = final_accuracies["plus"] - ipt_accuracy
    # Two standard errors of the difference between two accuracies near IPT's.
    sampling_error = 2 * math.sqrt(2 * ipt_accuracy * (100 - ipt_accuracy) / test_count)
    return (
        "Without example prototypes, the floor alone changes final accuracy by "
        f"{floor_effect:+.1f} points, so compare IPT with the rows that lack it. IPT ends "
        f"{gain_over_no_floor:+.1f} from no example prototypes and no floor, and "
        f"{gain_over_means:+.1f} from class means; sampling error alone gives differences of up "
        f"to {sampling_error:.0f}. Joint training is no upper bound, only one phase without "
        "example prototypes. IPT+ fits a Gaussian per class, and also reads the backbone's "
        f"intermediate layers. It ends {plus_gain:+.1f} from IPT."
    )


@figures.use_figure_style
def write_demo_png(report: Report, path: Path) -> None:
    """Write the accuracy curves of a complete `report` to `path`, labeled as in the demo's text."""
    figure, (axes,) = figures.make_png_panels(1, panels_per_row=1)
    for style_index, (run, record) in enumerate(report.shown_records.items()):
        line = figures.plot_accuracy_curve(axes, [record], style_index, run.method.key)
        line.set_label(run.method.title)
    axes.set(xlabel="Digits seen so far", ylabel="Accuracy (%)")
    figures.save_png(figure, " ".join(list_heading_lines(report)), list(axes.lines), path)
