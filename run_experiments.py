"""The tables and figures of Incremental Prototype Tuning, with our results beside the paper's.

python run_experiments.py                      a demo on scikit-learn's digits
python run_experiments.py --table 2            a table; it resumes after an interruption
python run_experiments.py --table 2 --dry-run  its runs and their estimated time
python run_experiments.py --table 2 --report   the table from its records, running nothing
python run_experiments.py --data PATH          the methods on a custom dataset

This file defines the methods, the tables and the pipeline. ipt_tools/experiments has the steps.
"""

import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from ipt import require
from ipt_tools import embedding_baselines, rivals
from ipt_tools.console import print_to_stderr, report_user_error
from ipt_tools.experiments.data.datasets import CUSTOM_DATASET
from ipt_tools.experiments.execution.inputs import Loader
from ipt_tools.experiments.execution.records import (
    find_records,
    find_unverified_records,
    is_dataset_absent,
)
from ipt_tools.experiments.execution.runner import execute_batches
from ipt_tools.experiments.execution.schedule import Schedule, check_order_files, make_schedule
from ipt_tools.experiments.methods import (
    Method,
    make_fine_tuning_method,
    make_joint_method,
    variant,
)
from ipt_tools.experiments.options import Options, parse_options
from ipt_tools.experiments.plan import make_dataset_spec, make_plan
from ipt_tools.experiments.reporting import demo, drift, figures, forecast, text_tables
from ipt_tools.experiments.reporting.output import write_table_files
from ipt_tools.experiments.reporting.paper import B16, B32, COLUMNS, L14
from ipt_tools.experiments.reporting.report import Report
from ipt_tools.experiments.runs import RunState, RunStatus
from ipt_tools.experiments.tables import Column, PaperProtocol, Table, make_columns, make_rows
from ipt_tools.image_directories import configure_pillow
from ipt_tools.plus import IPTPlus

# ---- Methods. `paper` is the key of the paper's row to compare a method with. --------------------

IPT = variant("ipt", "IPT", paper="ipt")
BASELINE = variant("baseline", "Baseline", paper="baseline", examples_per_class=0)
JOINT = make_joint_method(BASELINE, "joint", "Joint training", paper="joint")

L2P = variant("l2p", "L2P", paper="l2p", prompts=True, examples_per_class=0)
L2P_IPT = variant("l2p-ipt", "L2P + IPT", paper="l2p-ipt", prompts=True)
PROMPT_METHODS = [
    L2P,
    L2P_IPT,
    make_joint_method(L2P, "l2p-joint", "L2P, joint", paper="l2p-joint"),
    make_joint_method(L2P_IPT, "l2p-ipt-joint", "L2P + IPT, joint", paper="l2p-joint"),
]

FINE_TUNING = make_fine_tuning_method("Fine-tuning", has_exemplars=False)
REHEARSAL_BASELINES = [
    make_fine_tuning_method(title) for title in rivals.BASELINES if title != FINE_TUNING.title
]

ONE_VECTOR = "1 vector per class"
GAUSSIANS = "up to 21 vectors per class, a matrix"
PLUS = Method("plus", IPTPlus, "IPT+ [ours]", stores=GAUSSIANS, names=True, intermediate=True)

# The frozen-backbone rows that follow the paper's. A line here adds a custom learner to Tables 1
# to 3 and to --data. For example: Method("mine", MyLearner, "My method", {"alpha": 0.5}),
FIXED = [
    PLUS,
]

# Controls and frozen-feature baselines. --methods adds them to any table.
NO_FLOOR = variant("no-floor", "Baseline, no floor", examples_per_class=0, gradient_floor=0)
ZERO_SHOT = Method(
    "zero-shot", embedding_baselines.ZeroShot, "Zero-shot", stores=ONE_VECTOR, names=True
)
MEAN = Method("mean", embedding_baselines.NearestMean, "Nearest class mean", stores=ONE_VECTOR)
LDA = Method(
    "lda",
    embedding_baselines.LinearDiscriminant,
    "Linear discriminant",
    stores=f"{ONE_VECTOR}, a matrix",
)
LOGISTIC = Method(
    "logistic", embedding_baselines.JointLogistic, "Joint logistic", stores=ONE_VECTOR, joint=True
)
PLUS_PLAIN = replace(
    PLUS, key="plus-plain", title="IPT+, plain embedding [ours]", intermediate=False
)
CONTROLS = [
    NO_FLOOR,
    variant("ipt-no-names", "IPT, no names", names=False),
    ZERO_SHOT,
    MEAN,
    LDA,
    LOGISTIC,
    replace(
        LOGISTIC, key="logistic-wide", title="Joint logistic, IPT+'s features", intermediate=True
    ),
    PLUS_PLAIN,
]

# Table 4's variants need no epochs, since training does not change a tensor's size.
MEMORY_VARIANTS = [
    variant(
        f"{count}-examples",
        f"Example prototypes: {count}",
        paper=f"{count}-examples",
        examples_per_class=count,
        epochs=0,
    )
    for count in (0, 1, 5, 10, 40)
]
# Each of these reverts one of the numbered decisions in docs/method.md.
DECISION_ABLATIONS = [
    variant("d1", "D1 scale 1", scale=1.0),
    variant("d2-no-names", "D2 IPT, no names", names=False),
    variant("d3", "D3 prototype norm 1", length=1.0),
    variant("d4", "D4 no gradient floor", gradient_floor=0.0),
    variant("d5", "D5 old categories frozen", freeze_old_categories=True),
    variant("d13", "D13 small phases not repeated", repeat_small_phases=False),
]
# Figure 4's variants. Without example prototypes, the two initializations are the same.
EXAMPLE_ABLATIONS = [
    variant(
        f"{count}-{initialization}-{old_categories}",
        f"{count} example prototypes, {initialization}, {old_categories}",
        examples_per_class=count,
        example_start=initialization,
        freeze_old_categories=old_categories == "frozen",
    )
    for old_categories, initialization, count in product(
        ["free", "frozen"], ["kmeans", "random"], [0, 1, 5, 10, 20]
    )
    if count or initialization == "kmeans"
]

# ---- Tables --------------------------------------------------------------------------------------

COMPARISON_ROWS = [
    *make_rows(B16, *REHEARSAL_BASELINES, L2P),
    *make_rows(L14, L2P),
    *make_rows(B16, IPT),
    *make_rows(L14, IPT),
    # The paper's rows end here. A row that is listed twice is shown once.
    *make_rows(B16, PLUS),
    *make_rows(L14, PLUS),
    *make_rows(B16, *FIXED),
]
COMPARISON_METRICS = ("AIA", "final", "FR-all", "FR-own")  # The paper reports one FR of two (D10).

TABLES = {
    "1": Table(
        name="table1",
        title="Table 1: against the baselines",
        rows=[
            *make_rows(B32, BASELINE, IPT, JOINT),
            *make_rows(B16, *PROMPT_METHODS),
            *make_rows(B32, *FIXED),
        ],
        columns=COLUMNS["table1"],
        metrics=("AIA", "final", "CDR"),
    ),
    "2": Table(
        name="table2",
        title="Table 2: against other methods",
        rows=COMPARISON_ROWS,
        columns=COLUMNS["table2"],
        metrics=COMPARISON_METRICS,
    ),
    "3": Table(
        name="table3",
        title="Table 3: on ImageNet",
        rows=COMPARISON_ROWS,
        columns=COLUMNS["table3"],
        metrics=COMPARISON_METRICS,
        orders=["podnet1"],
    ),
    "4": Table(
        name="table4",
        title="Table 4: extra memory",
        rows=make_rows(B32, *MEMORY_VARIANTS),
        columns=COLUMNS["table4"],
        metrics=("share", "MB"),
        orders=["podnet1"],
    ),
    "5": Table(
        name="table5",
        title="Table 5: MSL against ASL",
        rows=make_rows(
            B16, IPT, variant("asl", "IPT with ASL for MSL", paper="asl", similarity="average")
        ),
        columns=COLUMNS["table5"],
    ),
    "summary": Table(
        name="summary",
        title="Summary of the frozen-backbone methods",
        rows=make_rows(B32, BASELINE, LDA, IPT, PLUS_PLAIN, PLUS, ZERO_SHOT),
        columns=[
            *make_columns("cifar100", "PHI", 5, 25),
            *make_columns("flowers", "PHI", 3, 17),
            *make_columns("cars", "PHI", 7, 49),
        ],
        paper_table="table1",
    ),
    "methods": Table(
        name="methods",
        title="Every method on one backbone",
        rows=make_rows(
            B32, ZERO_SHOT, FINE_TUNING, *REHEARSAL_BASELINES, L2P, L2P_IPT, BASELINE, IPT, PLUS
        ),
        columns=make_columns("cifar100", "PNI", 5),
        metrics=("AIA", "final", "forgetting", "FR-all", "MB"),
        orders=["podnet1"],
    ),
    "decisions": Table(
        name="decisions",
        title="Ablation of our decisions",
        rows=make_rows(B32, IPT, *DECISION_ABLATIONS),
        columns=make_columns("cifar100", "PHI", 10),
        orders=["seed1993"],
        held_out=True,
    ),
}
FIGURES = {
    "1": Table(
        name="figure1",
        title="Figure 1: semantic drift",
        rows=make_rows(
            B32,
            variant("0-examples", "No example prototype", names=False, examples_per_class=0),
            variant("1-examples", "One example prototype", names=False, examples_per_class=1),
        ),
        columns=[Column("cifar10", PaperProtocol("PNI", 5), class_count=10)],
        orders=["podnet1"],
    ),
    "4": Table(
        name="figure4",
        title="Figure 4: the number of example prototypes",
        rows=make_rows(B32, *EXAMPLE_ABLATIONS) + make_rows(B16, *EXAMPLE_ABLATIONS),
        columns=make_columns("cifar100", "PHI", 10, 50) + make_columns("cifar100", "PNI", 10, 50),
    ),
}
DEMO = Table(
    name="demo",
    title="Demo: handwritten digits",
    rows=make_rows(
        B32,
        replace(MEAN, title="Class means, untrained"),
        replace(BASELINE, title="No example prototypes", names=False),
        replace(NO_FLOOR, title="No example prototypes and no floor", names=False),
        replace(IPT, names=False),
        replace(JOINT, names=False),
        replace(PLUS, names=False),
    ),
    columns=make_columns("digits", "PNI", 5),
    orders=["seed1993"],
)


def list_methods() -> list[Method]:
    """The methods that --methods can add to a table."""
    frozen_backbone_methods = [BASELINE, IPT, JOINT, *FIXED, *CONTROLS]
    return [*frozen_backbone_methods, *PROMPT_METHODS, FINE_TUNING, *REHEARSAL_BASELINES]


def select_table(options: Options, loader: Loader) -> Table:
    """Select the table that `options` request, or else the demo. `loader` reads any --data."""
    if options.data:
        return make_custom_table(options, loader)
    table = DEMO
    if options.table:
        table = TABLES[options.table]
    if options.figure:
        table = FIGURES[options.figure]
    return replace(table, extra_methods=list_methods())


def make_custom_table(options: Options, loader: Loader) -> Table:
    """Build the table of --data. Its default rows are the methods that read only embeddings."""
    dataset = loader.get_dataset(make_dataset_spec(CUSTOM_DATASET, options))
    class_count = len(dataset.classes)
    is_embeddings_file = dataset.names is None
    require(class_count > 1, f"--data {options.data} must have at least 2 classes, got 1")

    methods = list_methods()
    has_names = bool(dataset.text) if is_embeddings_file else options.use_names
    if not has_names:  # Zero-shot is then undefined, and ipt-no-names is the same as IPT.
        methods = [method for method in methods if method.key not in ("zero-shot", "ipt-no-names")]
        methods = [replace(method, names=False) for method in methods]

    default_methods = [method for method in methods if not method.images]
    if is_embeddings_file:  # Without intermediate-layer features, these two repeat other rows.
        redundant_keys = ("logistic-wide", "plus-plain")
        default_methods = [method for method in default_methods if method.key not in redundant_keys]
    return Table(
        name="data",
        title=f"Your data: {options.data}",
        rows=make_rows("" if is_embeddings_file else B32, *default_methods),
        columns=[
            *make_columns(CUSTOM_DATASET, "PHI", min(5, class_count - class_count // 2)),
            *make_columns(CUSTOM_DATASET, "PNI", min(10, class_count)),
        ],
        metrics=("AIA", "final", "CDR"),
        extra_methods=methods,
    )


# ---- The pipeline --------------------------------------------------------------------------------


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv`, and return the exit status."""
    try:
        options = parse_options(arguments, __doc__, list(TABLES), list(FIGURES))
        configure_pillow()
        loader = Loader(options.data_root, options.cache)
        if options.figure == "1":
            run_figure_1(options, loader)
            return 0
        return run_table(select_table(options, loader), options, loader)
    except KeyboardInterrupt:
        print_to_stderr("\nStopped. Run the same command again to resume.")
        return 130
    except Exception as error:
        return report_user_error(error)


def run_table(table: Table, options: Options, loader: Loader) -> int:
    """Plan the runs of `table`, execute those without a record, and report the results.

    The exit status is 1 if a run failed or could not start, except under --dry-run.
    """
    plan = make_plan(table, options)
    check_order_files(plan, loader)
    records = find_records(plan.runs, loader, options.results)
    if options.report:
        records |= find_unverified_records(plan, loader)
        return report_stored_results(Report(plan, records, states={}), loader)

    schedule = make_schedule(plan, records, loader)
    report = Report(plan, records, schedule.states)
    if options.dry_run:
        print(forecast.format_dry_run(report, schedule))
    else:
        report = execute_schedule(schedule, report, loader)
        write_results(report)
    print_blocked_reasons(report)
    return 1 if report.has_blocked_runs and not options.dry_run else 0


def execute_schedule(schedule: Schedule, report: Report, loader: Loader) -> Report:
    """Execute the ready runs of `schedule`, and return `report` with their outcomes."""
    options = report.plan.options
    logs_progress = report.plan.table.name != DEMO.name  # The demo's output fits one screen.
    if logs_progress and schedule.batches:
        print_to_stderr(forecast.format_start_message(options, schedule))
    with closing(execute_batches(schedule.batches, loader, options.results)) as outcomes:
        for run, failed_state in outcomes:
            # Another job may have finished runs too, so all unfinished runs are looked up.
            records = find_records(report.unfinished_runs, loader, options.results)
            report = report.with_updates(records, {run: failed_state} if failed_state else {})
            with suppress(OSError):  # A CSV file that is open in Excel must not stop the runs.
                write_table_files(report)
            if logs_progress:
                print_to_stderr(text_tables.format_run_outcome(report, run))
    return report


def report_stored_results(report: Report, loader: Loader) -> int:
    """Write and print `report` without running anything.

    The exit status is 1 if no run has a record, or if `loader` cannot read the dataset of an
    unfinished run. A published dataset that is only absent from this machine is no error.
    """
    states = {}
    for run in report.unfinished_runs:
        error = loader.find_error(run.data)
        if error and not is_dataset_absent(run.data, loader):
            states[run] = RunState(RunStatus.MISSING, str(error))
    report = report.with_updates({}, states)
    write_results(report)
    if report.unfinished_runs:
        print(
            f"\n{len(report.unfinished_runs)} of {len(report.plan.runs)} runs have no record in "
            f"{report.plan.options.results} for these flags, code and data. "
            "Omit --report to run them."
        )
    print_blocked_reasons(report)
    return 1 if report.has_blocked_runs or not report.shown_records else 0


def write_results(report: Report) -> None:
    """Write the tables and figures of `report` if it has any result, and print it."""
    if not report.shown_records:
        if report.has_failed_runs:
            print(text_tables.format_terminal_report(report))
        return
    base_path = write_table_files(report)
    png_path = Path(f"{base_path}.png")
    pdf_path = Path(f"{base_path}.pdf")

    if report.plan.table.name == DEMO.name and demo.is_complete(report):
        demo.write_demo_png(report, png_path)
        figures.write_accuracy_pdf(report, pdf_path)
        print(demo.format_demo_output(report, png_path))
        return

    # Figure 4's axes have no position for a method that is not one of its variants.
    ablation_keys = {method.key for method in EXAMPLE_ABLATIONS}
    if all(row.method.key in ablation_keys for row in report.rows):
        figures.write_ablation_png(report, png_path)
    else:
        figures.write_accuracy_png(report, png_path)
        figures.write_accuracy_pdf(report, pdf_path)
    print(f"{text_tables.format_terminal_report(report)}\n\nWritten to {base_path}.*")


def print_blocked_reasons(report: Report) -> None:
    """Print why runs of `report` failed or could not start, if any did."""
    if reasons := text_tables.format_blocked_reasons(report):
        print(f"\n{reasons}")


def run_figure_1(options: Options, loader: Loader) -> None:
    """Train the models of Figure 1 as `options` specify, and draw it. It stores no record."""
    table = FIGURES["1"]
    if options.data:
        backbone = "" if options.data.is_file() else B32
        rows = [row._replace(backbone=backbone) for row in table.rows]
        table = replace(
            table, rows=rows, columns=[replace(table.columns[0], dataset=CUSTOM_DATASET)]
        )
    plan = make_plan(table, options)
    drift.check_single_setting(plan)
    check_order_files(plan, loader)
    if options.dry_run:
        print(f"Figure 1: two short runs on {plan.runs[0].data.name}, once it is encoded")
    else:
        print(f"Written to {drift.write_drift_png(plan, loader)}")


if __name__ == "__main__":
    sys.exit(main())
