"""The `ipt` command, which docs/command.md describes. This module parses its arguments.

inference       `predict`, `evaluate` and `info`, which only read a model
edit            `learn`, `rename` and `remove`, which change one atomically, under a lock
sync, diff      `learn`: compare the class directories with the model, and apply the difference
tracked_model   keeps a model and its manifest consistent
manifest        the hashes of each class's training images, stored in the model's notes
hashing         computes those hashes
loading         opens or creates the model that the arguments name
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ipt_tools.console import parse_positive_int, report_user_error

# These are lazy, since importing torch takes seconds and `--help` does not need it.
lazy from ipt_tools.cli.edit import run_learn, run_remove, run_rename
lazy from ipt_tools.cli.inference import run_evaluate, run_info, run_predict
lazy from ipt_tools.image_directories import configure_pillow

DESCRIPTION = "Learn image classes incrementally on a frozen CLIP, and classify new images."
SUBCOMMAND_HELP = {
    "learn": "create a model from class directories, or update it to match them",
    "rename": "rename a class; if NEW exists, IPT+ merges the two",
    "remove": "remove classes",
    "predict": "print the file, label and score of each image",
    "evaluate": "print the accuracy on class directories, and the most frequent confusions",
    "info": "describe a model",
}
EXIT_INTERRUPTED = 130  # A shell reports this status after SIGINT.
EXIT_BROKEN_PIPE = 141  # A shell reports this status after SIGPIPE.


def parse_probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ipt", description=DESCRIPTION)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in SUBCOMMAND_HELP.items():
        add = subparsers.add_parser(name, help=summary, description=summary).add_argument
        add("model", type=Path, metavar="MODEL", help="the model file")
        if name in ("learn", "evaluate"):
            add("directory", type=Path, metavar="DIRECTORY", help="with one subdirectory per class")
        if name != "info":
            add("--weights", metavar="TAG_OR_FILE", help="a new model's weights, or their new path")
            add("--device", help="default: cuda if available, else cpu")
    parsers = subparsers.choices
    add = parsers["learn"].add_argument
    add("--method", choices=["plus", "ipt"], help="IPT+ (the default) or the paper's IPT")
    add("--backbone", metavar="NAME", help="an open_clip model (default: ViT-B-16)")
    add("--quick-gelu", action=argparse.BooleanOptionalAction, help="needed by OpenAI weight files")
    parsers["rename"].add_argument("old", metavar="OLD")
    parsers["rename"].add_argument("new", metavar="NEW")
    parsers["remove"].add_argument("classes", nargs="+", metavar="CLASS")
    parsers["evaluate"].add_argument(
        "--unknown",
        type=Path,
        metavar="DIRECTORY",
        help="images of no known class: report how many IPT+ accepts at each --min-score",
    )
    add = parsers["predict"].add_argument
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, or directories of images")
    add(
        "--top",
        type=parse_positive_int,
        default=1,
        metavar="K",
        help="the number of labels per image",
    )
    add("--min-score", type=parse_probability, default=0, metavar="P", help="omit labels below P")
    output_format = parsers["predict"].add_mutually_exclusive_group()
    output_format.add_argument("--csv", action="store_true", help="write CSV")
    output_format.add_argument("--json", action="store_true", help="write a JSON array")
    return parser


def run_subcommand(args: argparse.Namespace) -> int:
    """Run `args.command`, and return its exit status."""
    configure_pillow()
    handlers = {
        "learn": run_learn,
        "rename": run_rename,
        "remove": run_remove,
        "predict": run_predict,
        "evaluate": run_evaluate,
        "info": run_info,
    }
    return handlers[args.command](args) or 0


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A notebook's stdout cannot be reconfigured.
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
        if getattr(args, "csv", False):  # The csv module writes its own line endings.
            sys.stdout.reconfigure(newline="")
    try:
        return run_subcommand(args)
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        return report_user_error(error)
