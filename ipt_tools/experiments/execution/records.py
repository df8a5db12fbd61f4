"""Records: one JSON file per finished run, named after everything that its result depends on.

    results/records/<dataset>/<digest of the settings and code>-<digest of the data and phases>.json

Other settings, code or data give another name, so a valid record is never replaced or deleted.
The name depends on the classes of each phase, and not on what the protocol or the order is called.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import ipt
from ipt_tools.experiments import versions
from ipt_tools.experiments.data.cache import read_if_valid
from ipt_tools.experiments.data.published_datasets import DatasetNotFoundError
from ipt_tools.experiments.execution.inputs import DatasetMetadata, Loader
from ipt_tools.experiments.plan import Plan
from ipt_tools.experiments.runs import DatasetSpec, Run
from ipt_tools.hashing import hash_value


@dataclass(frozen=True)
class Record:
    """The part of a record file that reports read.

    Attributes:
        name: The file's path within records/.
        result: The fields of `ipt.Result`.
        phases: The new classes of each phase.
        classes: All classes of the data, including any that no phase has.
        metadata: The metadata of the dataset.
        device: The device on which the learner trained.
        backbone_device: The backbone's device, or None if the run read an embeddings file.
        precision: The backbone's dtype, or None if the run read an embeddings file.
        is_verified: Whether the record was matched with data on this machine.
    """

    name: str
    result: dict[str, Any]
    phases: list[list[ipt.Label]]
    classes: list[ipt.Label]
    metadata: DatasetMetadata
    device: str
    backbone_device: str | None
    precision: str | None
    is_verified: bool = True


# ---- File names ----------------------------------------------------------------------------------


def get_record_path(
    results_directory: Path, run: Run, metadata: DatasetMetadata, phases: list[list[ipt.Label]]
) -> Path:
    """The path of the record of `run`, for the dataset of `metadata` split into `phases`."""
    name = f"{hash_value(serialize_run_settings(run))}-{hash_value([metadata.key, phases])}.json"
    return results_directory / "records" / run.data.name / name


def list_candidate_paths(results_directory: Path, run: Run) -> list[Path]:
    """Find the record files that have the settings of `run`, for any data and phases."""
    directory = results_directory / "records" / run.data.name
    return list(directory.glob(f"{hash_value(serialize_run_settings(run))}-*.json"))


def serialize_run_settings(run: Run) -> dict[str, Any]:
    """All that the result of `run` depends on, except samples and phases, as JSON values."""
    method = run.method
    backbone_spec = run.backbone_spec
    arguments = {name: serialize_argument(name, value) for name, value in method.arguments.items()}
    return {
        "learner": method.make.__qualname__,
        "arguments": arguments,
        "code": run.code_digest,
        "version": versions.RUN_VERSION,
        "inputs": {"names": method.names, "images": method.images, "wide": method.intermediate},
        "encoder": [backbone_spec.name, backbone_spec.identity, run.precision]
        if backbone_spec
        else None,
        "features": backbone_spec.features_hash if backbone_spec and method.intermediate else None,
        "data": serialize_dataset_spec(run.data),
        "seed": run.seed,
    }


def serialize_argument(name: str, value: Any) -> Any:
    """Convert the `value` of the learner's argument `name` to JSON values.

    Raises:
        TypeError: If JSON cannot hold `value`, since a change to it would then go undetected.
    """
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:
        raise TypeError(
            f"the argument {name!r} must be a JSON value or a dataclass of them, got {value!r}"
        ) from error


def serialize_dataset_spec(spec: DatasetSpec) -> dict[str, Any]:
    """Convert `spec` to JSON values. Only its path's last part is kept, so the data can move."""
    values = asdict(spec) | {"path": spec.path.name if spec.path else None}
    if spec.group_depth is None:  # Stored records of runs without the flag lack this key.
        del values["group_depth"]
    return values


# ---- Reading and writing -------------------------------------------------------------------------


def write_record(path: Path, contents: dict[str, Any]) -> None:
    """Write `contents` and their checksum to `path`, atomically."""
    contents = json.loads(json.dumps(contents))  # Hash the values as they will be read back.
    text = json.dumps(contents | {"checksum": hash_value(contents)}, indent=1)
    ipt.write_atomically(path, text.encode())


def read_record(path: Path) -> Record | None:
    """Read the record in `path`, or return None if it is absent or damaged.

    A damaged file is renamed.
    """
    return read_if_valid(path, parse_record)


def parse_record(path: Path) -> Record:
    """Parse the record in `path`. Raise ValueError if it is not JSON or fails its checksum."""
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    checksum = contents.pop("checksum", None) if isinstance(contents, dict) else None
    ipt.require(checksum == hash_value(contents), f"{path} is damaged: its checksum differs")
    return Record(
        name=f"{path.parent.name}/{path.name}",
        result=contents["result"],
        phases=contents["phases"],
        classes=contents["classes"],
        metadata=DatasetMetadata.deserialize(contents["data"]),
        device=contents["device"],
        backbone_device=contents["backbone_device"],
        precision=contents["precision"],
    )


# ---- Finding the records of runs -----------------------------------------------------------------


def find_records(runs: Iterable[Run], loader: Loader, results_directory: Path) -> dict[Run, Record]:
    """Find the records of those `runs` that have finished on exactly the data of `loader`."""
    records_by_run = {}
    for run in runs:
        if not list_candidate_paths(results_directory, run):  # This avoids hashing the images.
            continue
        with suppress(OSError, ValueError):  # The caller reports a dataset that cannot be read.
            phases = run.make_phases(loader.list_classes(run.data))
            metadata = loader.get_metadata(run.data)  # Its caveat may be newer than the record's.
            if record := read_record(get_record_path(results_directory, run, metadata, phases)):
                records_by_run[run] = replace(record, metadata=metadata)
    return records_by_run


def find_unverified_records(plan: Plan, loader: Loader) -> dict[Run, Record]:
    """Find the records of `plan` on absent published datasets, as after a copy to a laptop.

    There may be records of several copies of a dataset. Only one copy is used: a full-size one if
    there is any, and among equals the one with the newest record file.
    """
    matches = []
    for run in plan.runs:
        paths = list_candidate_paths(plan.options.results, run)
        if not paths or not is_dataset_absent(run.data, loader):
            continue
        for path in paths:
            record = read_record(path)
            if record and has_matching_phases(run, record):
                priority = (record.metadata.is_full_size, path.stat().st_mtime)
                matches.append((priority, run, record))

    records_by_run = {}
    selected_keys: dict[DatasetSpec, str] = {}
    for _, run, record in sorted(matches, key=lambda match: match[0], reverse=True):
        if selected_keys.setdefault(run.data, record.metadata.key) == record.metadata.key:
            records_by_run[run] = replace(record, is_verified=False)
    return records_by_run


def is_dataset_absent(spec: DatasetSpec, loader: Loader) -> bool:
    """Whether `spec` is a published dataset that is not on this machine.

    A user's path never counts: it may be mistyped, and a record stores only its last part.
    """
    return isinstance(loader.find_error(spec), DatasetNotFoundError)


def has_matching_phases(run: Run, record: Record) -> bool:
    """Whether `run` splits the classes of `record` into the phases of `record`."""
    try:
        return run.make_phases(record.classes) == record.phases
    except ValueError:  # The classes are too few for the protocol, or do not fit the class order.
        return False
