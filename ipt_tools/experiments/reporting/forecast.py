"""The remaining runs and their estimated time as text: for --dry-run, and before running."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ipt_tools.experiments.execution.costs import (
    Cost,
    estimate_encoding_seconds,
    estimate_training_seconds,
    estimate_wall_seconds,
)
from ipt_tools.experiments.execution.schedule import Schedule
from ipt_tools.experiments.options import Options
from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.report import Report, format_dataset_title
from ipt_tools.experiments.runs import Run
from ipt_tools.formatting import escape_control_characters, format_table
from ipt_tools.machine import describe_device

SECONDS_PER_UNIT = {"days": 86_400, "h": 3600, "min": 60}


def format_dry_run(report: Report, schedule: Schedule) -> str:
    """Tabulate the estimated times of `schedule`: the encoding, then each row of `report`."""
    options = report.plan.options
    device_types = [options.device.type, "cuda"]
    all_costs = list(schedule.costs.values())
    ready_costs = [schedule.costs[run] for run in schedule.ready]
    grid = [["", "Runs", "This machine", "With one GPU"]]
    grid += iter_encoding_estimates(all_costs, device_types)
    grid += iter_training_estimates(report, schedule, device_types)
    for heading, costs in ("Total of the ready runs", ready_costs), ("Total of all", all_costs):
        seconds = [estimate_wall_seconds(costs, options.workers, device) for device in device_types]
        grid.append([heading, "", *map(format_duration, seconds)])
    table_title = escape_control_characters(report.plan.table.title)
    if report.shared_source:
        table_title += f", {escape_control_characters(report.shared_source)}"
    title = f"{table_title}. Estimates may be off by a factor of 3."
    return "\n".join([title, describe_hardware(options, schedule), format_table(grid)])


def format_start_message(options: Options, schedule: Schedule) -> str:
    """State the number of ready runs in `schedule`, their estimated time and their hardware."""
    costs = [schedule.costs[run] for run in schedule.ready]
    duration = format_duration(
        max(estimate_wall_seconds(costs, options.workers, options.device.type), 1)
    )
    return (
        f"Runs to do: {len(costs)}, in roughly {duration}.\n{describe_hardware(options, schedule)}"
    )


def iter_encoding_estimates(costs: Sequence[Cost], device_types: list[str]) -> Iterator[list[str]]:
    """Yield a line per dataset and backbone in `costs`, with a time for each of `device_types`."""
    estimates = [estimate_encoding_seconds(costs, device) for device in device_types]
    for dataset, backbone in estimates[0]:
        durations = [format_duration(seconds[dataset, backbone]) for seconds in estimates]
        yield [f"Encoding {format_dataset_title(dataset)} ({backbone})", "", *durations]


def iter_training_estimates(
    report: Report, schedule: Schedule, device_types: list[str]
) -> Iterator[list[str]]:
    """Yield a line per row of `report` in running order, with a time for each of `device_types`."""
    plan = report.plan
    rows_by_run = {run: row for (row, _), runs in plan.cells.items() for run in runs}
    sorted_runs = [*schedule.ready, *schedule.states, *plan.runs]  # Finished runs come last.
    for row in deduplicate(rows_by_run[run] for run in sorted_runs):
        runs = [run for run in plan.runs if rows_by_run[run] == row]
        costs = [schedule.costs[run] for run in runs if run in schedule.costs]
        seconds = [
            estimate_training_seconds(costs, plan.options.workers, device)
            for device in device_types
        ]
        status_counts = format_status_counts(runs, schedule)
        yield [report.format_row_title(row), status_counts, *map(format_duration, seconds)]


def format_status_counts(runs: list[Run], schedule: Schedule) -> str:
    """Count `runs` by their status in `schedule`, as in "12 ready, 3 done"."""
    states = schedule.states
    counts = Counter(states[run].status.value if run in states else "done" for run in runs)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def describe_hardware(options: Options, schedule: Schedule) -> str:
    """Name the backbone's device, and the number of workers for the runs on embeddings."""
    text = f"The backbone runs on {describe_device(options.device)}."
    worker_counts = [
        batch.worker_count for batch in schedule.batches if not batch.runs[0].method.images
    ]
    if worker_counts:
        text += f" Runs on embeddings use the CPU, {max(worker_counts)} at a time."
    return text


def format_duration(seconds: float) -> str:
    """Express `seconds` in the largest unit of which it has at least two. Zero gives ""."""
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s" if seconds else ""
