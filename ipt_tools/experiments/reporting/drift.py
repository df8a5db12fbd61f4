"""The paper's Figure 1: a t-SNE projection of the test images, colored by their predicted class.

Records hold no individual predictions, so its short runs are computed each time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
lazy from sklearn.manifold import TSNE

import ipt
from ipt_tools.experiments.data.cache import Array
from ipt_tools.experiments.execution.inputs import Loader
from ipt_tools.experiments.plan import Plan, limit_phase_count
from ipt_tools.experiments.reporting.captions import list_flag_notes
from ipt_tools.experiments.reporting.figures import save_png, use_figure_style
from ipt_tools.experiments.reporting.file_names import build_file_stem
from ipt_tools.experiments.reporting.report import format_dataset_title
from ipt_tools.formatting import escape_control_characters

# Panel sizes are in inches.
PANEL_WIDTH = 6.5
PANEL_HEIGHT = 7.2
MAX_PERPLEXITY = 30  # scikit-learn's default. It must stay well below the number of points.


@dataclass(frozen=True)
class Projection:
    """The N test images of the C learned classes, which every panel shows."""

    embeddings: ipt.Inputs  # (N, D)
    class_indices: Array  # (N,): the true classes, as indices into `IPT.classes`.
    points: Array  # (N, 2): the t-SNE coordinates.
    class_names: list[str]  # (C,)
    class_phases: list[int]  # (C,): the phase in which each class is learned, from 1.


def check_single_setting(plan: Plan) -> None:
    """Raise ValueError unless all runs of `plan` can share one projection of the test images."""
    combinations = {(run.column, run.order, run.backbone_spec, run.data) for run in plan.runs}
    if len(combinations) > 1:
        raise ValueError(
            "--figure 1 expects one dataset, protocol, backbone and class order, "
            f"got {len(combinations)} combinations"
        )


@use_figure_style
def write_drift_png(plan: Plan, loader: Loader) -> Path:
    """Train each run of `plan`, plot a panel for it, and return the path of the figure."""
    runs = plan.runs
    inputs = loader.load_inputs(runs)
    dataset = loader.get_dataset(runs[0].data)
    column = limit_phase_count(runs[0].column, max_phases=len(dataset.classes))
    phases = replace(runs[0], column=column).make_phases(dataset.classes)
    projection = project_images(inputs.test, phases, dataset.names or {})

    figure = Figure(figsize=(PANEL_WIDTH * len(runs), PANEL_HEIGHT), layout="constrained")
    for number, run in enumerate(runs, start=1):
        model = ipt.IPT(run.method.config, device="cpu")
        result = ipt.evaluate(model, inputs.train, inputs.test, phases)
        predictions = model.scores(projection.embeddings).argmax(dim=1).numpy()
        axes = figure.add_subplot(1, len(runs), number)
        axes.set_title(f"{run.method.title}: {result.final_accuracy:.1f}% accuracy")
        handles = plot_predictions(axes, projection, predictions)

    _, train_labels, _ = inputs.train.select_classes(label for phase in phases for label in phase)
    sentences = [
        f"{plan.table.title}.",
        f"{format_dataset_title(column.dataset)}, {len(phases)} phases, no class names;",
        f"{len(train_labels)} training and {len(projection.points)} test images.",
    ]
    if dataset.held_out:
        sentences.append(f"Held out: {dataset.held_out}.")
    sentences += [*list_flag_notes(plan.options), dataset.caveat.capitalize()]
    stem = build_file_stem(plan, loader.get_metadata(runs[0].data).is_full_size)
    path = plan.options.results / f"{stem}.png"
    save_png(figure, " ".join(sentences), handles, path)
    return path


def project_images(
    test: ipt.Split, phases: list[list[ipt.Label]], names: Mapping[ipt.Label, str]
) -> Projection:
    """Project the `test` samples of the classes in `phases` to two dimensions with t-SNE."""
    classes = [label for phase in phases for label in sorted(phase)]
    embeddings, labels, _ = test.select_classes(classes)
    tsne = TSNE(metric="cosine", perplexity=min(MAX_PERPLEXITY, len(labels) / 3), random_state=0)
    return Projection(
        embeddings=embeddings,
        class_indices=np.array([classes.index(label) for label in labels]),
        points=tsne.fit_transform(embeddings),
        class_names=[escape_control_characters(names.get(label, str(label))) for label in classes],
        class_phases=[number for number, phase in enumerate(phases, start=1) for _ in phase],
    )


def plot_predictions(axes: Axes, projection: Projection, predictions: Array) -> list[Artist]:
    """Plot the correct `predictions`, class indices (N,), as dots and the others as crosses.

    Returns:
        The legend handles of the dots and the crosses.
    """
    points = projection.points
    is_correct = predictions == projection.class_indices
    colors = np.array([f"C{index}" for index in predictions])
    x, y = points[is_correct].T
    dots = axes.scatter(x, y, s=10, c=colors[is_correct], alpha=0.3, linewidths=0)
    dots.set_label("Correct")
    x, y = points[~is_correct].T
    crosses = axes.scatter(x, y, s=24, c=colors[~is_correct], marker="x")
    crosses.set_label("Misclassified, in the color of the predicted class")

    for index, name in enumerate(projection.class_names):
        class_points = points[projection.class_indices == index]
        if len(class_points):
            x, y = np.median(class_points, axis=0)
            axes.text(x, y, name, size=9, ha="center")
        false_positives = np.sum(~is_correct & (predictions == index))
        phase = projection.class_phases[index]
        label = f"Phase {phase}: {name} (false positives: {false_positives})"
        axes.plot([], [], "x", color=f"C{index}", markeredgewidth=2, label=label)

    # The figure's legend explains the dots and crosses, and the panel's lists the classes.
    axes.legend(
        handles=axes.lines,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=2,
        frameon=False,
        fontsize=9,
    )
    axes.set(xticks=[], yticks=[])
    return [dots, crosses]
