"""The names of a table's files. Each selection and each setting has its own."""

import re

from ipt_tools.experiments.options import NONSTANDARD_FLAGS, RUN_OPTION_FLAGS, SELECTION_FLAGS
from ipt_tools.experiments.plan import Plan
from ipt_tools.experiments.reporting.report import Report
from ipt_tools.hashing import hash_value

MAX_FLAGS_LENGTH = 60  # Flags are truncated to this many characters. The digest covers them all.
DIGEST_LENGTH = 6


def build_report_stem(report: Report) -> str:
    """The name that the files of `report` share, without a suffix."""
    is_full_size = all(metadata.is_full_size for _, metadata in report.dataset_metadata)
    return build_file_stem(report.plan, is_full_size)


def build_file_stem(plan: Plan, is_full_size: bool) -> str:
    """Join the table name of `plan` and its flags. `is_full_size` describes its datasets.

    Examples: table2, table2-seed1, table2-methods-ipt-<digest> and table2-scaled-epochs-1-<digest>.
    """
    options = plan.options
    parts = [plan.table.name]
    if options.format_flags(NONSTANDARD_FLAGS) or not is_full_size:
        parts.append("scaled")

    field_names = [name for name in NONSTANDARD_FLAGS + RUN_OPTION_FLAGS if name != "seed"]
    if not plan.is_default_selection:
        field_names += SELECTION_FLAGS
    flags = options.format_flags(field_names)
    if options.data:
        flags.insert(0, str(options.data.resolve()))
    if flags:
        flags_without_directories = [re.sub(r"\S*[/\\]", "", flag) for flag in flags]
        words = re.findall(r"[A-Za-z0-9_]+", " ".join(flags_without_directories))
        parts.append("-".join(words)[:MAX_FLAGS_LENGTH].rstrip("-"))
        parts.append(hash_value(flags)[:DIGEST_LENGTH])
    if options.seed:
        parts.append(f"seed{options.seed}")
    return "-".join(part for part in parts if part)
