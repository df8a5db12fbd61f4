"""Executing a schedule's batches. A run that fails does not stop the others.

Runs on embeddings are small and independent, and a GPU does not speed them up. They go to a pool of
processes, with one CPU thread each. Runs on images use the backbone's device, one at a time.
"""

import traceback
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from ipt_tools.console import format_user_error
from ipt_tools.experiments.execution.inputs import Loader
from ipt_tools.experiments.execution.records import get_record_path, read_record
from ipt_tools.experiments.execution.schedule import Batch
from ipt_tools.experiments.execution.task import ResultsWriteError, Task, execute_task
from ipt_tools.experiments.runs import Run, RunState, RunStatus
from ipt_tools.locks import hold_lock, remove_temporary_files
from ipt_tools.processes import ProcessPool

# Another command with the same results directory holds the run's lock.
LOCKED = RunState(RunStatus.OTHER_JOB)
WORKER_DIED = RunState(
    RunStatus.FAILED, "its process died, perhaps out of memory: try fewer --workers"
)
DECODER_DIED = RunState(RunStatus.FAILED, "an image decoding process died, perhaps out of memory")

# A run that has ended, and its state if it has no record.
type Outcome = tuple[Run, RunState | None]


def execute_batches(
    batches: list[Batch], loader: Loader, results_directory: Path
) -> Generator[Outcome]:
    """Execute the runs of `batches`, and yield each one's outcome as it ends.

    Raises:
        ResultsWriteError: If a result cannot be written to `results_directory`.
    """
    deferred_batches = []
    for batch in batches:
        locked_runs = []
        for run, state in execute_batch(batch, loader, results_directory, wait=False):
            if state == LOCKED:
                locked_runs.append(run)
            else:
                yield run, state
        if locked_runs:
            deferred_batches.append(replace(batch, runs=locked_runs))
    for batch in deferred_batches:  # The other job will finish these, or die and leave them.
        yield from execute_batch(batch, loader, results_directory, wait=True)


def execute_batch(
    batch: Batch, loader: Loader, results_directory: Path, wait: bool
) -> Iterator[Outcome]:
    """Execute `batch`. Without `wait`, a run that another job has locked yields `LOCKED`."""
    try:
        tasks = make_tasks(batch.runs, loader, results_directory)
    except Exception as error:
        failure = describe_failure(error, is_built_in=True)
        yield from ((run, failure) for run in batch.runs)
        return

    if batch.worker_count == 1:  # In this process, a debugger can reach the learner.
        for task in tasks:
            yield task.run, try_execute_task(task, wait)
        return
    with ProcessPool(batch.worker_count) as pool:
        runs_by_future = {pool.submit(try_execute_task, task, wait): task.run for task in tasks}
        for future in as_completed(runs_by_future):
            try:
                state = future.result()
            except BrokenExecutor:
                state = WORKER_DIED
            except ResultsWriteError:
                raise
            except Exception:  # The task could not be pickled.
                state = RunState(RunStatus.FAILED, traceback.format_exc())
            yield runs_by_future[future], state


def make_tasks(runs: list[Run], loader: Loader, results_directory: Path) -> list[Task]:
    """Bundle each of one batch's `runs` with its inputs, encoding any uncached images."""
    inputs = loader.load_inputs(runs)
    metadata = loader.get_metadata(runs[0].data)
    classes = loader.list_classes(runs[0].data)
    tasks = []
    for run in runs:
        phases = run.make_phases(classes)
        path = get_record_path(results_directory, run, metadata, phases)
        tasks.append(Task(run, inputs.select_for(run.method), metadata, classes, phases, path))
    return tasks


def try_execute_task(task: Task, wait: bool) -> RunState | None:
    """Execute `task` under its lock, unless it already has a record.

    Returns:
        None if it now has a record. Otherwise its failure, or `LOCKED` if another job holds the
        lock and `wait` is false.
    """
    try:
        task.record_path.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(task.record_path.with_suffix(".lock"), f"running {task.run}", wait):
            if read_record(task.record_path) is None:
                remove_temporary_files(task.checkpoint_path)
                execute_task(task)
    except Timeout:
        return LOCKED
    except ResultsWriteError:
        raise
    except (Exception, SystemExit) as error:  # A learner may call sys.exit().
        return describe_failure(error, task.run.method.is_built_in)
    return None


def describe_failure(error: BaseException, is_built_in: bool) -> RunState:
    """Convert `error` to a failed state. For a custom learner, it has the whole traceback."""
    if is_built_in and isinstance(error, BrokenExecutor):
        return DECODER_DIED
    message = format_user_error(error) if is_built_in else ""
    return RunState(RunStatus.FAILED, message or "".join(traceback.format_exception(error)))
