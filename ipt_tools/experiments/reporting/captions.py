"""The notes that accompany a table or a figure: on its data, its flags and its class orders."""

from ipt_tools.experiments.data.datasets import CUSTOM_DATASET
from ipt_tools.experiments.execution.inputs import DatasetMetadata
from ipt_tools.experiments.options import NONSTANDARD_FLAGS, RUN_OPTION_FLAGS, Options
from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.report import (
    Report,
    format_dataset_title,
    has_dimension_mismatch,
)
from ipt_tools.experiments.runs import NO_ORDER
from ipt_tools.rivals import Settings


def list_table_notes(report: Report) -> list[str]:
    """The notes of `list_notes`, and those that explain the notation of the cells."""
    notes = list_notes(report)
    cells = [report.compute_cell("FR-all", row, column) for row, column in report.plan.cells]
    if any(cell.run_count > 1 for cell in cells):
        notes.append(
            "Mean ± standard deviation over the orders; [1 of 3] counts the finished ones."
        )
    if any(cell.paper_value is not None for cell in cells):
        notes.append("The paper has one forgetting rate, which is shown beside both of ours.")
    return notes


def list_notes(report: Report) -> list[str]:
    """The sentences that state the conditions of the results in `report`."""
    notes = [f"All rows use {report.shared_source}."] if report.shared_source else []
    for dataset, metadata in report.dataset_metadata:
        notes += list_dataset_notes(dataset, format_dataset_title(dataset), metadata)
    notes += list_flag_notes(report.plan.options)
    for row, column in report.plan.cells:
        for record in report.get_records(row, column):
            if has_dimension_mismatch(row, record):
                notes.append(
                    f"Embeddings of dimension {record.metadata.embedding_dim} are not "
                    f"{row.backbone}'s, so their rows are not compared with the paper."
                )

    shown_records = report.shown_records.values()
    if not all(record.is_verified for record in shown_records):
        notes.append("Some records could not be verified, since their dataset is absent.")
    if len({record.precision for record in shown_records} - {None}) > 1:
        notes.append("Some runs used bfloat16 and others float32, depending on their hardware.")
    if any(isinstance(row.method.arguments.get("settings"), Settings) for row in report.rows):
        notes.append("The fine-tuning baselines have our hyperparameters: the paper gives none.")
    if orders := sorted({str(run.order) for run in report.shown_records if run.order != NO_ORDER}):
        notes.append(f"Class orders: {', '.join(orders)}.")
    return deduplicate(notes)


def list_dataset_notes(dataset: str, title: str, metadata: DatasetMetadata) -> list[str]:
    """One sentence for each irregularity in `metadata`. `title` names `dataset` in them."""
    samples = "images" if metadata.embedding_dim is None else "embeddings"
    notes = []
    if not metadata.is_full_size:
        notes.append(
            f"Scaled down: {title} has {metadata.class_count} classes, "
            f"{metadata.train_count} training and {metadata.test_count} test {samples}."
        )
    if metadata.held_out:
        notes.append(f"{title} is tested on held-out training {samples}: {metadata.held_out}.")
    if metadata.caveat:
        notes.append(f"{title} is not the paper's copy: {metadata.caveat}.")
    if metadata.untested:
        notes.append(f"{title}, learned classes without test {samples}: {metadata.untested}.")
    if metadata.test_in_train:
        counts = f"{metadata.test_in_train} of {metadata.test_count}"
        notes.append(f"{title}, test {samples} that are also training {samples}: {counts}.")
    if metadata.in_two_classes and dataset == CUSTOM_DATASET:
        notes.append(f"{title}, {samples} that are in two classes: {metadata.in_two_classes}.")
    return notes


def list_flag_notes(options: Options) -> list[str]:
    """The sentences that list the flags of `options` that can change a result."""
    notes = []
    if flags := options.format_flags(NONSTANDARD_FLAGS):
        notes.append(f"Not the paper's setting: {', '.join(flags)}.")
    if flags := options.format_flags(RUN_OPTION_FLAGS):
        notes.append(f"Run with {', '.join(flags)}.")
    return notes
