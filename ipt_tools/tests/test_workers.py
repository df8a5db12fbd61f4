"""The worker processes of the experiments: how many there are, and how they terminate."""

import errno
import json
import os
import signal
import subprocess
import sys
import traceback
import weakref
from concurrent.futures import BrokenExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import run_experiments
from ipt_tools import machine
from ipt_tools.embedding_baselines import NearestMean
from ipt_tools.experiments.execution import costs, task
from ipt_tools.experiments.methods import Method
from ipt_tools.processes import ProcessPool
from ipt_tools.tests.helpers import ROOT, read_records

GB = 10**9
STEP = "slurm/job_7/step_0"  # The control group of a SLURM job step.

# ---- The number of workers ----


def test_count_workers_is_bounded_by_cores_memory_and_work(monkeypatch):
    def count_workers(input_gigabytes, seconds=100, requested=None, method=run_experiments.IPT):
        cost = costs.Cost(SimpleNamespace(method=method), seconds, input_bytes=input_gigabytes * GB)
        return costs.count_workers([cost] * 30, requested)

    monkeypatch.setattr(costs, "count_cores", lambda: 16)
    monkeypatch.setattr(costs, "read_memory_limit", lambda: 64 * GB)
    assert count_workers(0.1) == 16
    assert 1 < count_workers(2.6) < 8  # ImageNet's embeddings
    assert count_workers(100) == 1
    assert count_workers(0.1, seconds=0.1) == 1
    assert count_workers(100, requested=4) == 4
    assert count_workers(0.1, requested=4, method=run_experiments.L2P) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs sysconf")
@pytest.mark.parametrize(
    ("cgroups", "limits", "variables", "expected"),
    [
        ("0::/", {"memory.max": GB}, {}, GB),
        ("0::/", {"memory.max": "max"}, {}, 64 * GB),
        (f"0::/{STEP}", {f"{STEP}/memory.max": "max", "slurm/job_7/memory.max": GB}, {}, GB),
        (f"0::/{STEP}", {"slurm/job_8/memory.max": GB}, {}, 64 * GB),  # another job's
        (f"5:cpu:/\n4:memory:/{STEP}", {"memory/slurm/job_7/memory.limit_in_bytes": GB}, {}, GB),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": GB}, {}, GB),  # in a container
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, 64 * GB),  # no limit
        ("", {}, {"SLURM_MEM_PER_NODE": 1024}, 2**30),
        ("", {}, {"SLURM_MEM_PER_CPU": 256, "SLURM_CPUS_ON_NODE": 4}, 2**30),
        ("", {}, {"SLURM_MEM_PER_NODE": 0}, 64 * GB),  # --mem=0 requests all memory.
    ],
)
def test_read_memory_limit_returns_the_lowest_limit(
    tmp_path, monkeypatch, cgroups, limits, variables, expected
):
    (tmp_path / "cgroup").write_text(cgroups)
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(machine, "PROCESS_CGROUPS_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    for name in "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE":
        monkeypatch.setenv(name, str(variables.get(name, 0)))
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 64, "SC_PHYS_PAGES": GB}.get)
    assert machine.read_memory_limit.__wrapped__() == expected


# ---- Failures ----


class UnpicklableImage:
    def __reduce__(self):
        raise OSError("image file is truncated")


def test_process_pool_fails_only_the_call_whose_worker_dies_while_sending():
    with ProcessPool(1) as pool:
        worker_id = pool.submit(os.getpid).result()
        ((_, connection),) = pool.workers.values()

        def kill_worker_then_receive():
            connection.poll(None)  # The reply has begun, and is too large for the pipe.
            os.kill(worker_id, signal.SIGKILL)
            return type(connection).recv(connection)

        connection.recv = kill_worker_then_receive
        with pytest.raises(BrokenExecutor, match="code -9"):
            pool.submit(bytes, 10**7).result(timeout=60)
        assert pool.submit(os.getpid).result() != worker_id
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
        with pytest.raises(OSError, match="truncated"):  # It is not taken for the worker's death.
            pool.submit(id, UnpicklableImage()).result(timeout=60)

        array = np.zeros(10)
        reference = weakref.ref(array)
        assert pool.submit(len, array).result() == 10
        del array
        pool.submit(int).result()
        assert reference() is None  # No queue keeps a task that has been sent.


def test_process_pool_keeps_the_traceback_of_an_exception():
    with ProcessPool(1) as pool, pytest.raises(OSError) as error:
        pool.submit(UnpicklableImage.__reduce__, None).result()
    assert "in __reduce__" in "".join(traceback.format_exception(error.value))


class ExitingLearner(NearestMean):
    def learn(self, inputs, labels):
        sys.exit()


def test_runner_fails_only_the_run_whose_learner_exits(run_experiment, monkeypatch, capsys):
    monkeypatch.setattr(run_experiments, "FIXED", [Method("exits", ExitingLearner)])
    assert run_experiment("--table 2 --increment 6 --methods exits mean") == 1
    assert "SystemExit" in capsys.readouterr().out
    assert [record["settings"]["learner"] for record in read_records()] == ["NearestMean"]


def test_runner_stops_at_the_first_run_if_the_disk_is_full(run_experiment, monkeypatch, capsys):
    paths = []

    def raise_no_space(path, record):
        paths.append(path)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(task, "write_record", raise_no_space)
    assert run_experiment("--table 2 --increment 6 --methods mean lda") == 2
    assert len(paths) == 1
    assert "results cannot be written: [Errno 28] No space" in capsys.readouterr().err


# ---- A whole command, with two workers ----

# Files in the working directory switch on its delays.
PROGRAM = """
import os, signal, sys, time
from pathlib import Path
import run_experiments
from ipt_tools.embedding_baselines import NearestMean

class FaultyLearner(NearestMean):
    def learn(self, inputs, labels):
        if Path("hang").exists():
            print("hanging", file=sys.stderr, flush=True)
            time.sleep(600)
        if not self.classes and set(labels) == {1, 2, 5}:  # the first phase of seed0 alone
            os.kill(os.getpid(), signal.SIGKILL)
        super().learn(inputs, labels)

if __name__ != "__main__" and Path("slow-start").exists():
    print("starting", file=sys.stderr, flush=True)
    time.sleep(1)

if __name__ == "__main__":
    run_experiments.FIXED.append(run_experiments.Method("faulty", FaultyLearner))
    sys.exit(run_experiments.main())
"""
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")


@pytest.fixture
def start_program(run_experiment):
    """A function that starts `PROGRAM` in its own process group, as a terminal does."""
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(2, 600, 512)).astype("float32")
    labels = np.arange(600) % 6
    np.savez("e.npz", train=train, test=test, train_labels=labels, test_labels=labels)
    Path("program.py").write_text(PROGRAM)
    processes = []

    def reset_signal_handlers():  # The test process may ignore these signals, as under nohup.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def start_process(flags):
        process = subprocess.Popen(
            [sys.executable, "program.py", *flags.split(), "--workers", "2"],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=reset_signal_handlers,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.stdout.close()
        process.wait()


def read_until(process, text):
    """Read the output of `process` through the first line that contains `text`."""
    for line in process.stdout:
        if text in line:
            return
    pytest.fail(f"the process never printed {text!r}")


def build_flags(method, order_count):
    orders = " ".join(f"seed{seed}" for seed in range(order_count))
    return f"--data e.npz --methods {method} --increment 3 --orders {orders}"


def read_losses(results_directory):
    paths = sorted(Path(results_directory).rglob("*.json"))
    return [json.loads(path.read_text())["last_phase_losses"] for path in paths]


@needs_signals
def test_workers_stop_on_sigint_and_one_process_resumes_to_the_same_results(
    run_experiment, start_program
):
    flags = f"{build_flags('ipt', 12)} --set epochs=2"
    process = start_program(flags)
    read_until(process, "2 at a time")
    read_until(process, "final accuracy")
    os.killpg(process.pid, signal.SIGINT)
    output = process.stdout.read()  # This returns once every process that has the pipe has exited.
    assert process.wait() == 130
    assert "Stopped" in output
    assert "Traceback" not in output
    assert "Warning" not in output

    assert run_experiment(f"{flags} --workers 1") == 0
    assert run_experiment(f"{flags} --workers 1 --results uninterrupted") == 0
    assert read_losses("results") == read_losses("uninterrupted")
    assert len(read_losses("results")) == 12


@needs_signals
def test_workers_print_no_traceback_on_sigint_during_startup(start_program):
    Path("slow-start").touch()
    process = start_program(build_flags("mean", 2))
    read_until(process, "starting")
    os.killpg(process.pid, signal.SIGINT)
    output = process.stdout.read()
    assert process.wait() == 130
    assert "Traceback" not in output


@needs_signals
def test_worker_that_dies_fails_only_its_own_run(start_program):
    process = start_program(build_flags("faulty", 6))
    output = process.stdout.read()
    assert process.wait() == 1
    assert "seed0: failed" in output
    assert "[5 of 6; failed]" in output
    assert "failed (runs: 1): its process died" in output
    assert "Traceback" not in output


@needs_signals
def test_workers_exit_after_sighup_and_leave_no_array_on_disk(start_program):
    Path("hang").touch()
    process = start_program(build_flags("faulty", 2))
    read_until(process, "hanging")
    process.send_signal(signal.SIGHUP)  # Only the main process gets it, and cannot notify a worker.
    process.stdout.read()
    assert process.wait() == -signal.SIGHUP
    assert not list(Path().glob("cache/**/*"))
