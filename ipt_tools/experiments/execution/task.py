"""One run: `ipt.evaluate` on a new learner, with seeds, checkpoints and a record."""

import platform
import random
import time
from annotationlib import Format
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import ipt
from ipt_tools.acceleration.cuda_backbone import accelerate_backbone
from ipt_tools.experiments.data.backbones import load_backbone
from ipt_tools.experiments.data.cache import read_if_valid
from ipt_tools.experiments.execution.inputs import DatasetMetadata, Inputs
from ipt_tools.experiments.execution.records import serialize_run_settings, write_record
from ipt_tools.experiments.runs import Run
from ipt_tools.experiments.versions import hash_code
from ipt_tools.learner import Learner
from ipt_tools.machine import describe_device

LIBRARIES = ["torch", "torchvision", "open_clip_torch", "numpy", "scikit-learn", "Pillow"]
CHECKPOINT_SECONDS = 60  # Between two checkpoints of a run on embeddings. Most end sooner.


class ResultsWriteError(OSError):
    """A record or a checkpoint cannot be written. Every later run would be lost too."""


@dataclass(frozen=True)
class Task:
    """A run, with all that a process needs to execute it."""

    run: Run
    inputs: Inputs
    metadata: DatasetMetadata
    classes: list[ipt.Label]  # All of the dataset's.
    phases: list[list[ipt.Label]]
    record_path: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.record_path.with_suffix(".checkpoint")


def execute_task(task: Task) -> None:
    """Train and test the learner of `task`, from its checkpoint if any, and write the record."""
    run = task.run
    if hash_code(run.code) != run.code_digest:  # A worker imports the code when it starts.
        raise ValueError("the learner's code was edited after this command began: run it again")
    is_bar_hidden = None if run.method.images else True  # None shows it only on a terminal.
    with (
        acquire_resources(run) as backbone,
        tqdm(total=len(task.phases), desc=str(run), leave=False, disable=is_bar_hidden) as bar,
    ):
        seed_generators(run.seed, phase_index=0)
        model = make_learner(task, backbone, bar)
        phase_records, seconds = evaluate_with_checkpoints(model, task, bar)
        record = build_record(task, model, phase_records, seconds)
    with translate_write_errors():
        write_record(task.record_path, record)
    task.checkpoint_path.unlink(missing_ok=True)


def evaluate_with_checkpoints(
    model: Any, task: Task, bar: Any
) -> tuple[list[ipt.PhaseRecord], float]:
    """Run the remaining phases of `task`. Give all phases' records, and all attempts' seconds."""
    records: list[ipt.PhaseRecord] = []
    start_time = time.monotonic()
    if checkpoint := read_if_valid(task.checkpoint_path, ipt.read_model_file):
        state = checkpoint["state"]
        model.load_state_dict(state["model"])
        records = [ipt.PhaseRecord(**fields) for fields in state["tested"]]
        start_time -= state["seconds"]
        seed_generators(task.run.seed, len(records))
        bar.update(len(records))

    inputs = task.inputs
    last_save_time = time.monotonic()
    for record in ipt.iterate_phases(
        model, inputs.train, inputs.test, task.phases, inputs.text, start=len(records)
    ):
        records.append(record)
        bar.update()
        is_last_phase = len(records) == len(task.phases)
        if not is_last_phase and should_save(task.run, model, time.monotonic() - last_save_time):
            state = {
                "model": model.state_dict(),
                "tested": list(map(asdict, records)),
                "seconds": time.monotonic() - start_time,
            }
            with translate_write_errors():
                ipt.write_model(task.checkpoint_path, "run", state)
            last_save_time = time.monotonic()
        seed_generators(task.run.seed, len(records))
    return records, time.monotonic() - start_time


def build_record(
    task: Task, model: Any, phase_records: list[ipt.PhaseRecord], seconds: float
) -> dict[str, Any]:
    run = task.run
    result = ipt.compute_metrics(phase_records, getattr(model, "nbytes", None))
    has_losses = run.method.config or isinstance(model, ipt.IPT)
    return {
        "run": str(run),
        "result": asdict(result),
        "phases": task.phases,
        "classes": task.classes,
        "data": task.metadata.serialize(),
        "settings": serialize_run_settings(run),
        "seconds": round(seconds, 1),
        "device": describe_device(get_learner_device(run)),
        "backbone_device": describe_device(run.backbone_spec.device) if run.backbone_spec else None,
        "precision": str(run.backbone_spec.precision) if run.backbone_spec else None,
        "versions": read_library_versions(),
        "last_phase_losses": model.losses if has_losses else None,
    }


@contextmanager
def acquire_resources(run: Run) -> Iterator[ipt.Backbone | None]:
    """Yield the backbone of a `run` on images. For a run on embeddings, limit it to one thread."""
    if not run.method.images or run.backbone_spec is None:
        # Sums round differently on other thread counts, and results must not depend on that.
        with ipt.limit_threads(1), threadpool_limits(1):
            yield None
    elif run.backbone_spec.accelerate and run.method.is_built_in:
        # Never for a custom learner: it may modify its backbone, which a graph would not follow.
        with accelerate_backbone(load_backbone(run.backbone_spec)) as backbone:
            yield backbone
    else:
        yield load_backbone(run.backbone_spec)


@contextmanager
def translate_write_errors() -> Iterator[None]:
    """Raise an `OSError` of the block as a `ResultsWriteError`, which stops the command."""
    try:
        yield
    except OSError as error:
        raise ResultsWriteError(f"stopped, since results cannot be written: {error}") from error


def seed_generators(seed: int, phase_index: int) -> None:
    """Seed Python, numpy and torch for one phase, so a resumed run equals an uninterrupted one."""
    (phase_seed,) = np.random.SeedSequence([seed, phase_index]).generate_state(1).tolist()
    random.seed(phase_seed)
    np.random.seed(phase_seed)
    torch.manual_seed(phase_seed)


def should_save(run: Run, model: Any, unsaved_seconds: float) -> bool:
    """Whether to checkpoint `model` now.

    On embeddings only built-in learners are saved, since another's `state_dict` may be partial.
    """
    if not hasattr(model, "state_dict"):
        return False
    return run.method.images or (run.method.is_built_in and unsaved_seconds >= CHECKPOINT_SECONDS)


def read_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # A fork, such as Pillow-SIMD, has another name.
            versions[name] = version(name)
    return versions


def make_learner(task: Task, backbone: ipt.Backbone | None, bar: Any) -> Any:
    """Construct the learner of `task`, which reports its progress on `bar` if it can."""

    def show_progress(stage: str, done: int, total: int) -> None:
        bar.set_postfix_str(f"{stage} {done}/{total}")

    method = task.run.method
    kwargs: dict[str, Any] = {}
    if backbone is not None:
        kwargs["backbone"] = backbone
    if method.intermediate and task.run.backbone_spec:
        kwargs["inner"] = task.inputs.intermediate_dim
    factory: Any = method.make
    if method.config or (isinstance(factory, type) and issubclass(factory, ipt.IPT | Learner)):
        # The annotations stay unevaluated, since they may name what was never imported.
        factory_signature = signature(factory, annotation_format=Format.STRING)
        with suppress(TypeError):  # A custom subclass need not take these two.
            factory_signature.bind_partial(device=None, progress=None)
            kwargs |= {"device": get_learner_device(task.run), "progress": show_progress}
    return factory(**kwargs | dict(method.arguments))


def get_learner_device(run: Run) -> torch.device:
    """The device on which `run` trains: the backbone's for images, else the CPU."""
    if run.backbone_spec and run.method.images:
        return run.backbone_spec.device
    return torch.device("cpu")
