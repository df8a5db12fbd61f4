"""The command-line flags of run_experiments.py, parsed into one frozen `Options`."""

import argparse
import ast
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import ipt
from ipt_tools.console import parse_nonnegative_int, parse_positive_int
from ipt_tools.experiments.data.published_datasets import PUBLISHED_DATASETS
from ipt_tools.experiments.methods import Method
from ipt_tools.experiments.orders import PODNET, Order, read_order_file

LARGE_BATCH: dict[str, Any] = {"batch_size": 256, "example_batch": 128, "learning_rate": 0.04}

# Groups of flags, by their field in `Options`. Captions and file names are built from them.
# These select the rows, columns and class orders.
SELECTION_FLAGS = (
    "methods",
    "backbones",
    "datasets",
    "protocol",
    "phases",
    "base",
    "increment",
    "orders",
)
# With any of these, the experiment is not the paper's, and a table omits the paper's results.
NONSTANDARD_FLAGS = (
    "classes",
    "per_class",
    "test_per_class",
    "max_phases",
    "epochs",
    "exemplars",
    "large_batch",
    "held_out",
    "group_depth",
    "swap_backbone",
    "weights",
    "set",
)
# These can change the results too, but the experiment is still the paper's.
RUN_OPTION_FLAGS = ("embeddings", "precision", "quick_gelu", "use_names", "seed")

# Keyword arguments of `add_argument`. In both, a repeated flag adds to the earlier values.
LIST_FLAG: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
REPEATABLE_FLAG: dict[str, Any] = {"action": "append", "default": []}


@dataclass(frozen=True)
class Options:
    """The value of each flag, in the field of its name. `build_parser` documents the flags."""

    table: str | None
    figure: str | None
    data: Path | None
    use_names: bool
    dry_run: bool
    report: bool

    datasets: Sequence[str]
    methods: Sequence[str]
    backbones: Sequence[str]
    protocol: Sequence[str]
    phases: Sequence[int]
    base: int | None
    increment: int | None
    orders: Sequence[Order]

    set: dict[str, Any]
    classes: int | None
    per_class: int | None
    test_per_class: int | None
    max_phases: int | None
    epochs: int | None
    exemplars: int | None
    large_batch: bool
    held_out: bool
    group_depth: int | None
    swap_backbone: str | None
    weights: dict[str, str]  # A pretrained tag or a file, by backbone.

    data_root: Path
    cache: Path
    results: Path
    job: tuple[int, int]  # This job's number, from 1, and the job count.
    hours: float | None
    workers: int | None
    device: torch.device
    precision: str | None
    accelerate: bool
    seed: int | None
    embeddings: dict[tuple[str, str], Path]  # By dataset and backbone.
    quick_gelu: bool | None

    def get_overrides_by_flag(self, method: Method) -> dict[str, dict[str, Any]]:
        """The settings that each given flag, other than --seed, requests of `method`.

        A flag that does not apply to this kind of method maps to an empty dict.
        """
        overrides: dict[str, dict[str, Any]] = {}
        if self.epochs:
            name = "prompt_epochs" if method.config else "epochs"
            overrides["--epochs"] = {name: self.epochs} if method.images else {}
        if self.exemplars:
            overrides["--exemplars"] = {"exemplars_per_class": self.exemplars}
        if self.large_batch:
            overrides["--large-batch"] = LARGE_BATCH if method.config and not method.images else {}
        for name, value in self.set.items():
            overrides[f"--set {name}"] = {name: value}
        return overrides

    def format_flags(self, field_names: Iterable[str]) -> list[str]:
        """Spell the flags among `field_names` that were given, as on the command line."""
        flags = []
        for name in field_names:
            flag = "--" + name.replace("_", "-")
            value = getattr(self, name)
            if name == "set":
                flags += [f"{flag} {field}={setting}" for field, setting in value.items()]
            elif name == "weights":
                flags += [f"{flag} {backbone} {weights}" for backbone, weights in value.items()]
            elif name == "embeddings":
                flags += [f"{flag} {' '.join(key)} {path}" for key, path in value.items()]
            elif name == "quick_gelu" and value is False:
                flags.append("--no-quick-gelu")
            elif value is True:
                flags.append(flag)
            elif value and isinstance(value, list):
                flags.append(" ".join([flag, *map(str, value)]))
            elif value or (name == "group_depth" and value == 0):
                flags.append(f"{flag} {value}")
        return flags


def parse_options(
    arguments: Sequence[str] | None, usage: str, tables: Sequence[str], figures: Sequence[str]
) -> Options:
    """Parse and validate a command line.

    Args:
        arguments: The command line, or None for `sys.argv`.
        usage: The text at the top of --help.
        tables: The valid values of --table.
        figures: The valid values of --figure.

    Raises:
        SystemExit: With argparse's status 2, if a flag is invalid or conflicts with another.
        ValueError: If --device cannot be used.
    """
    parser = build_parser(usage, tables, figures)
    flags = parser.parse_args(arguments)
    embeddings = [((dataset, backbone), Path(path)) for dataset, backbone, path in flags.embeddings]
    try:
        check_flag_combinations(flags)
        flags.set = build_mapping("--set", flags.set)
        flags.weights = build_mapping("--weights", flags.weights)
        flags.embeddings = build_mapping("--embeddings", embeddings)
    except ValueError as error:
        parser.error(str(error))
    # A report computes nothing, so the device that its runs used need not exist here.
    flags.device = ipt.resolve_device("cpu" if flags.report else flags.device)
    return Options(**vars(flags))


def check_flag_combinations(flags: argparse.Namespace) -> None:
    """Raise ValueError if two of the parsed `flags` conflict."""
    if flags.data and (flags.table or flags.figure not in (None, "1")):
        raise ValueError("--data cannot be combined with --table, or with a --figure other than 1")
    if flags.data and flags.datasets:
        raise ValueError("--data cannot be combined with --datasets")
    if flags.data and flags.data.is_file() and flags.backbones:
        raise ValueError(f"--backbones needs images, but --data {flags.data} holds embeddings")
    if flags.base is not None and not flags.increment:
        raise ValueError("--base requires --increment")
    if flags.increment and (flags.protocol or flags.phases):
        raise ValueError("--increment cannot be combined with --protocol or --phases")
    if flags.max_phases and max(flags.phases, default=0) > flags.max_phases:
        raise ValueError(f"--phases {max(flags.phases)} exceeds --max-phases {flags.max_phases}")
    if flags.report and flags.figure == "1":
        raise ValueError("--report cannot draw --figure 1, whose predictions are in no record")


def build_mapping[Key, Value](flag: str, pairs: Iterable[tuple[Key, Value]]) -> dict[Key, Value]:
    """Collect the `pairs` of `flag` in a dict. Raise ValueError if a key has two values."""
    mapping: dict[Key, Value] = {}
    for key, value in pairs:
        previous = mapping.setdefault(key, value)
        if previous != value:
            raise ValueError(f"{flag}: expected one value for {key}, got {previous} and {value}")
    return mapping


# ---- The parser ----------------------------------------------------------------------------------


class StoreOnce(argparse.Action):
    """Store a flag's value, and reject a second, different value, which would replace it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        previous = getattr(namespace, self.dest)
        if previous is not self.default and previous != values:
            raise argparse.ArgumentError(self, f"expected one value, got {previous} and {values}")
        setattr(namespace, self.dest, values)


def build_parser(
    usage: str, tables: Sequence[str], figures: Sequence[str]
) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=usage, formatter_class=formatter)
    parser.register("action", None, StoreOnce)  # The default action.

    add = parser.add_mutually_exclusive_group().add_argument
    add("--table", choices=tables, help="the table to run (default: a demo)")
    add("--figure", choices=figures, help="the paper's figure to draw")
    add = parser.add_argument
    add("--data", type=Path, help="a directory with train/ and test/, or an embeddings file")
    add("--use-names", action="store_true", help="use the directory names of --data as class names")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--report", action="store_true", help="write the table from its records, and run nothing")
    add("--dry-run", action="store_true", help="list each row's status and estimated time")

    add_selection_flags(parser)
    add_nonstandard_flags(parser)
    add_execution_flags(parser)
    return parser


def add_selection_flags(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the flags that select rows, columns and class orders."""
    add = parser.add_argument_group("selection, which may go beyond the table").add_argument
    add(
        "--datasets",
        choices=list(PUBLISHED_DATASETS),
        metavar="NAME",
        help=", ".join(PUBLISHED_DATASETS),
        **LIST_FLAG,
    )
    add("--methods", metavar="KEY", help="such as ipt baseline", **LIST_FLAG)
    add("--backbones", metavar="NAME", help="such as ViT-B-16", **LIST_FLAG)
    add("--protocol", choices=["PHI", "PNI"], help="PHI learns half the classes first", **LIST_FLAG)
    add(
        "--phases",
        type=parse_positive_int,
        metavar="N",
        help="not counting PHI's first",
        **LIST_FLAG,
    )
    add("--base", type=parse_nonnegative_int, metavar="N", help="base classes (default: 0)")
    add(
        "--increment",
        type=parse_positive_int,
        metavar="N",
        help="classes per phase, instead of --phases",
    )
    add(
        "--orders",
        type=parse_order,
        metavar="ORDER",
        help="podnet1 to podnet3, seedN (seed1993 is iCaRL's), or a file with one label per line",
        **LIST_FLAG,
    )


def add_nonstandard_flags(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the flags of `NONSTANDARD_FLAGS`."""
    add = parser.add_argument_group("non-standard settings, listed in the caption").add_argument
    add(
        "--set",
        type=parse_assignment,
        metavar="NAME=VALUE",
        help="a field of Config or Settings, or an argument of a custom learner",
        **LIST_FLAG,
    )
    add(
        "--classes",
        type=parse_positive_int,
        metavar="N",
        help="use a fixed random subset of the classes",
    )
    add("--per-class", type=parse_positive_int, metavar="N", help="training images per class")
    add("--test-per-class", type=parse_positive_int, metavar="N", help="test images per class")
    add(
        "--max-phases",
        type=parse_positive_int,
        metavar="N",
        help="limit the phase count of every column",
    )
    add(
        "--epochs",
        type=parse_positive_int,
        metavar="N",
        help="epochs of prompt tuning or fine-tuning",
    )
    add(
        "--exemplars",
        type=parse_positive_int,
        metavar="N",
        help="per class, for the rehearsal baselines",
    )
    add("--large-batch", action="store_true", help="faster prototype training, for sweeps")
    add("--held-out", action="store_true", help="test on about a fifth of the training data")
    add(
        "--group-depth",
        type=parse_nonnegative_int,
        metavar="N",
        help="hold out whole groups, named by the first N directories below a class; 0 for none",
    )
    add("--swap-backbone", metavar="NAME", help="run every row on this open_clip model")
    add(
        "--weights",
        nargs=2,
        metavar=("BACKBONE", "TAG_OR_FILE"),
        help="load these weights instead of OpenAI's",
        **REPEATABLE_FLAG,
    )


def add_execution_flags(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the flags for directories, hardware and inputs."""
    group = parser.add_argument_group("execution")
    add = group.add_argument
    add("--data-root", type=Path, default=Path("data"), metavar="DIR", help="default: data")
    add("--cache", type=Path, default=Path("cache"), metavar="DIR", help="default: cache")
    add("--results", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    add("--job", type=parse_job_shard, default=(1, 1), metavar="I/N", help="run shard I of N")
    add("--hours", type=float, help="defer runs past this total (default: 8 on a CPU, else none)")
    add(
        "--workers",
        type=parse_positive_int,
        metavar="N",
        help="processes for runs on embeddings (default: one per core, as memory allows)",
    )
    add("--device", help="the backbone's device (default: cuda if available, else cpu)")
    add("--precision", choices=["float32", "bfloat16"], help="default: bfloat16 where it is fast")
    add("--accelerate", action="store_true", help="experimental fast paths for a CUDA GPU")
    add("--seed", type=parse_nonnegative_int, help="the training seed (default: 0)")
    add(
        "--embeddings",
        nargs=3,
        metavar=("DATASET", "BACKBONE", "FILE"),
        help="read this .npz file instead of encoding the images",
        **REPEATABLE_FLAG,
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--quick-gelu", action="store_true", default=None, help="a --weights file uses QuickGELU")
    add("--no-quick-gelu", action="store_false", default=None, dest="quick_gelu", help="or GELU")


# ---- Argument types ------------------------------------------------------------------------------


def parse_order(text: str) -> Order:
    """The class order that `text` names, or that the file at the path `text` lists."""
    if text in PODNET:
        return text
    if match := re.fullmatch(r"seed(\d{1,9})", text):
        return f"seed{int(match[1])}"  # seed07 and seed7 are one order.
    try:
        return read_order_file(Path(text))
    except OSError as error:
        expected = "expected podnet1 to podnet3, seedN or a readable file"
        raise argparse.ArgumentTypeError(f"{expected}, got {text!r}: {error}") from error
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse_job_shard(text: str) -> tuple[int, int]:
    """Parse the job number and the job count from a `text` such as "2/4"."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with 1 <= I <= N, got {text!r}")
    return int(match[1]), int(match[2])


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `text`, "NAME=VALUE", where VALUE is a Python literal or a string."""
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        literal = ast.literal_eval(value)
    except SyntaxError, ValueError:  # An unquoted string, as in example_start=random.
        return name, value
    try:
        json.dumps(literal)  # A record must be able to hold it.
    except TypeError as error:
        raise argparse.ArgumentTypeError(f"expected a JSON type for {name}, got {value}") from error
    return name, literal
