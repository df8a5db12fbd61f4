"""Which of a plan's runs can start, in what order, and how many at once."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby, product

from ipt import require
from ipt_tools.experiments.data.published_datasets import (
    PUBLISHED_DATASETS,
    DatasetNotDownloadedError,
)
from ipt_tools.experiments.execution.costs import (
    Cost,
    count_workers,
    estimate_cost,
    estimate_wall_seconds,
    get_batch_key,
)
from ipt_tools.experiments.execution.inputs import Loader
from ipt_tools.experiments.orders import OrderFile, sort_classes
from ipt_tools.experiments.plan import Plan, deduplicate
from ipt_tools.experiments.runs import Run, RunState, RunStatus

DEFAULT_CPU_HOURS = 8  # Without a GPU or --hours, runs past this total are deferred.
SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Batch:
    """Runs that have the same inputs, and how many of them execute at once."""

    runs: list[Run]
    worker_count: int


@dataclass(frozen=True)
class Schedule:
    """The selected runs that have no record yet."""

    states: dict[Run, RunState]  # The runs in `costs` come first, in execution order.
    costs: dict[Run, Cost]  # For each run of this job that has its inputs, even if deferred.
    batches: list[Batch]  # They hold the runs that will start.

    @property
    def ready(self) -> list[Run]:
        return [run for batch in self.batches for run in batch.runs]


def check_order_files(plan: Plan, loader: Loader) -> None:
    """Raise ValueError, before any work, if a class order file of `plan` does not fit the data."""
    order_files = [order for order in plan.orders if isinstance(order, OrderFile)]
    for order_file, spec in product(order_files, deduplicate(run.data for run in plan.runs)):
        if loader.find_error(spec) is None:
            sort_classes(loader.list_classes(spec), order_file, not spec.classes)


def make_schedule(plan: Plan, finished_runs: Collection[Run], loader: Loader) -> Schedule:
    """Validate, order and batch the runs of `plan` that are not among `finished_runs`."""
    options = plan.options
    job_number, job_count = options.job
    skipped_states = {}
    costs = {}
    for index, run in enumerate(plan.runs):
        if run in finished_runs:
            continue
        # Round-robin, shifted by one every `job_count` runs, so that no job gets a whole column.
        if (index + index // job_count) % job_count != job_number - 1:
            skipped_states[run] = RunState(RunStatus.OTHER_JOB)
            continue
        try:
            costs[run] = check_and_estimate(run, loader)
        except (OSError, ValueError) as error:
            skipped_states[run] = RunState(RunStatus.MISSING, str(error))

    states = apply_time_limit(sort_runs(costs, plan), costs, plan)
    ready_runs = [run for run, state in states.items() if state.status is RunStatus.READY]
    batches = []
    for _, group in groupby(ready_runs, get_batch_key):
        runs = list(group)
        batches.append(Batch(runs, count_workers([costs[run] for run in runs], options.workers)))
    return Schedule(states | skipped_states, costs, batches)


def check_and_estimate(run: Run, loader: Loader) -> Cost:
    """Estimate the cost of `run`. Raise OSError or ValueError if it lacks an input."""
    try:
        dataset = loader.get_dataset(run.data)
    except DatasetNotDownloadedError:  # The runner will download it.
        published_count, train_count, test_count = PUBLISHED_DATASETS[run.data.name].size
        class_count = min(published_count, run.data.classes or published_count)
        train_count = class_count * (run.data.per_class or train_count // published_count)
        test_count = class_count * (run.data.test_per_class or test_count // published_count)
        classes: list[int | str] = list(range(class_count))
    else:
        has_names = dataset.text or dataset.names
        require(has_names or not run.method.names, "this method needs class names: add `text`")
        require(run.backbone_spec or not run.method.images, "this method needs images")
        classes = loader.list_classes(run.data)
        train_count = len(dataset.train.labels)
        test_count = len(dataset.test.labels)
    size = (len(classes), train_count, test_count)
    return estimate_cost(run, run.make_phases(classes), size, loader.cache_root)


def sort_runs(costs: dict[Run, Cost], plan: Plan) -> list[Run]:
    """Sort the runs of `costs` into execution order.

    Runs on embeddings come first, batch by batch, with the paper's IPT ahead. Within a batch the
    longest start first, so that the workers end together. Runs on images follow, shortest first,
    and each cell gets one class order before any gets two.
    """
    seconds = {run: cost.estimate_seconds(plan.options.device.type) for run, cost in costs.items()}
    embedding_runs = [run for run in costs if not run.method.images]
    batch_keys = deduplicate(get_batch_key(run) for run in sorted(embedding_runs, key=is_not_ipt))
    embedding_runs.sort(
        key=lambda run: (batch_keys.index(get_batch_key(run)), is_not_ipt(run), -seconds[run])
    )

    first_order_runs = {runs[0] for runs in plan.cells.values()}
    image_runs = [run for run in costs if run.method.images]
    image_runs.sort(key=lambda run: (run not in first_order_runs, seconds[run]))
    return embedding_runs + image_runs


def is_not_ipt(run: Run) -> bool:
    return run.method.key != "ipt"


def apply_time_limit(runs: list[Run], costs: dict[Run, Cost], plan: Plan) -> dict[Run, RunState]:
    """Mark `runs` as ready, or as too long if past --hours. The first IPT row is always ready."""
    options = plan.options
    hours = options.hours
    if hours is None:
        hours = DEFAULT_CPU_HOURS if options.device.type == "cpu" else math.inf
    ipt_rows = [row for row, _ in plan.cells if row.method.key == "ipt"]
    exempt_runs = set()
    for (row, _), cell_runs in plan.cells.items():
        if row in ipt_rows[:1]:
            exempt_runs.update(cell_runs)

    states = {}
    accepted: list[Cost] = []
    for run in runs:
        seconds = estimate_wall_seconds(
            [*accepted, costs[run]], options.workers, options.device.type
        )
        if run in exempt_runs or seconds <= SECONDS_PER_HOUR * hours:
            accepted.append(costs[run])
            states[run] = RunState(RunStatus.READY)
        else:
            reason = f"past the limit of {hours:g} hours: use a GPU, or raise --hours"
            states[run] = RunState(RunStatus.TOO_LONG, reason)
    return states
