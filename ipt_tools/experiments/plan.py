"""Planning: the cells of a table that the options select, and a run for each class order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

from ipt import require
from ipt_tools.experiments.data.backbones import BackboneSpec, make_backbone_spec
from ipt_tools.experiments.data.datasets import CUSTOM_DATASET
from ipt_tools.experiments.methods import Method
from ipt_tools.experiments.options import Options
from ipt_tools.experiments.orders import Order, resolve_order
from ipt_tools.experiments.runs import NO_ORDER, DatasetSpec, Run
from ipt_tools.experiments.tables import Column, IncrementProtocol, PaperProtocol, Row, Table
from ipt_tools.experiments.versions import find_source_files, hash_code


@dataclass(frozen=True)
class Plan:
    """The cells of `table` that `options` select, and their runs."""

    table: Table
    options: Options
    cells: dict[tuple[Row, Column], list[Run]]  # One run per class order.
    is_default_selection: bool  # Whether the rows, columns and class orders are the table's own.

    @cached_property
    def runs(self) -> list[Run]:
        """The runs of all cells. A run that serves several cells is listed once."""
        return deduplicate(run for runs in self.cells.values() for run in runs)

    @property
    def orders(self) -> Sequence[Order]:
        """The selected class orders."""
        return self.options.orders or self.table.orders


def deduplicate[T](items: Iterable[T]) -> list[T]:
    """Keep the first occurrence of each of `items`, in order."""
    return list(dict.fromkeys(items))


def make_plan(table: Table, options: Options) -> Plan:
    """Select the cells of `table` that `options` request, and specify their runs.

    Raises:
        ValueError: If a flag names an unknown method, changes no run, or conflicts with another.
    """
    table_columns = [limit_phase_count(column, options.max_phases) for column in table.columns]
    table = replace(table, columns=table_columns)
    rows = select_rows(table, options)
    columns = select_columns(table, options)
    orders = options.orders or table.orders
    is_default_selection = (
        set(rows) == set(table.rows)
        and set(columns) == set(table.columns)
        and set(orders) == set(table.orders)
    )

    # The table's own columns keep their order, and any others follow them.
    columns = [column for column in deduplicate([*table.columns, *columns]) if column in columns]
    factory = RunFactory(replace(options, held_out=True) if table.held_out else options)
    cells = {}
    for row, column in product(map(factory.configure_row, rows), columns):
        cells[row, column] = factory.make_runs(row, column, orders)

    plan = Plan(table, options, cells, is_default_selection)
    reject_unused_flags(plan)
    return plan


# ---- Selecting rows and columns ------------------------------------------------------------------


def select_rows(table: Table, options: Options) -> list[Row]:
    """Select rows by --methods and --backbones, adding any that `table` lacks."""
    methods = find_methods(table, options.methods)
    if methods and options.backbones:
        return [Row(*pair) for pair in product(methods, options.backbones)]
    rows = []
    for method in methods:
        matching_rows = [row for row in table.rows if row.method is method]
        rows += matching_rows or [Row(method, table.rows[0].backbone)]
    for backbone in options.backbones:
        matching_rows = [row for row in table.rows if row.backbone == backbone]
        rows += matching_rows or [Row(row.method, backbone) for row in table.rows]
    return rows or list(table.rows)


def find_methods(table: Table, keys: Sequence[str]) -> list[Method]:
    """Look up each of `keys` in the rows of `table`, and then in its `extra_methods`."""
    for key, count in Counter(method.key for method in deduplicate(table.extra_methods)).items():
        require(count == 1, f"method keys must be unique, got {count} methods with the key {key!r}")
    methods_by_key = {method.key: method for method in table.extra_methods}
    methods_by_key |= {row.method.key: row.method for row in table.rows}
    for key in keys:
        if key not in methods_by_key:
            raise ValueError(f"--methods must be among {', '.join(methods_by_key)}, got {key!r}")
    return [methods_by_key[key] for key in keys]


def select_columns(table: Table, options: Options) -> list[Column]:
    """Select columns by `options`. A dataset that `table` lacks copies its first dataset's."""
    table_datasets = deduplicate(column.dataset for column in table.columns)
    columns = []
    for dataset in options.datasets or table_datasets:
        template_dataset = dataset if dataset in table_datasets else table_datasets[0]
        templates = [column for column in table.columns if column.dataset == template_dataset]
        for column in select_protocols(templates, options):
            columns.append(limit_phase_count(replace(column, dataset=dataset), options.max_phases))
    return columns


def select_protocols(columns: list[Column], options: Options) -> list[Column]:
    """Apply --protocol, --phases and --increment to the `columns` of one dataset."""
    if options.increment:
        increments = IncrementProtocol(options.base or 0, options.increment)
        return [replace(column, protocol=increments) for column in columns]

    protocols = {c: c.protocol for c in columns if isinstance(c.protocol, PaperProtocol)}
    selected_columns = []
    for name in options.protocol or deduplicate(protocol.name for protocol in protocols.values()):
        matching_columns = [column for column in protocols if protocols[column].name == name]
        # A protocol that the table lacks takes the phase counts of the other one.
        for column in matching_columns or protocols:
            for phase_count in options.phases or [protocols[column].phase_count]:
                selected_columns.append(replace(column, protocol=PaperProtocol(name, phase_count)))
    return selected_columns or columns


def limit_phase_count(column: Column, max_phases: int | None) -> Column:
    """Cap the phase count of `column` at `max_phases`, if its protocol is PHI or PNI."""
    protocol = column.protocol
    if max_phases and isinstance(protocol, PaperProtocol) and protocol.phase_count > max_phases:
        return replace(column, protocol=PaperProtocol(protocol.name, max_phases))
    return column


# ---- Specifying runs -----------------------------------------------------------------------------


def make_dataset_spec(
    dataset: str, options: Options, embeddings_path: Path | None = None
) -> DatasetSpec:
    """Specify the samples of `dataset` that `options` select, from `embeddings_path` if given."""
    return DatasetSpec(
        name=dataset,
        path=embeddings_path or (options.data if dataset == CUSTOM_DATASET else None),
        classes=options.classes,
        per_class=options.per_class,
        test_per_class=options.test_per_class,
        held_out=options.held_out,
        group_depth=options.group_depth,
    )


class RunFactory:
    """Applies `options` to the rows of a table, and makes the runs of their cells."""

    def __init__(self, options: Options) -> None:
        self.options = options
        # Methods compare by identity, so all cells of a method must share one configured copy.
        self.configure_method = cache(self._configure_method)
        self.get_backbone_spec = cache(self._make_backbone_spec)  # It may hash a weights file.

    def configure_row(self, row: Row) -> Row:
        """Apply the flags' overrides and --swap-backbone to `row`."""
        backbone = row.backbone
        if backbone and self.options.swap_backbone:
            backbone = self.options.swap_backbone
        return Row(self.configure_method(row.method), backbone)

    def make_runs(self, row: Row, column: Column, orders: Sequence[Order]) -> list[Run]:
        """Specify a run for each of `orders` in one cell. `row` must come from `configure_row`."""
        options = self.options
        method = row.method
        embeddings_path = None
        if not row.backbone:
            embeddings_path = options.data
        elif not method.images:
            embeddings_path = options.embeddings.get((column.dataset, row.backbone))
        spec = make_dataset_spec(column.dataset, options, embeddings_path)
        backbone_spec = None if embeddings_path else self.get_backbone_spec(row.backbone)

        orders = deduplicate(resolve_order(column.dataset, order) for order in orders)
        if method.joint:  # With all classes in one phase, one run serves every protocol and order.
            column = replace(column, protocol=PaperProtocol("PNI", 1))
            if not column.class_count:  # Otherwise the order decides which classes are learned.
                orders = [NO_ORDER]

        source_files = find_source_files(method.make.__module__)
        digest = hash_code(source_files)
        seed = options.seed or 0
        return [
            Run(
                method,
                source_files,
                digest,
                spec,
                backbone_spec,
                options.precision,
                column,
                order,
                seed,
            )
            for order in orders
        ]

    def _configure_method(self, method: Method) -> Method:
        """Apply the flags' overrides to `method`. Raise ValueError if two of them conflict."""
        overrides_by_flag = self.options.get_overrides_by_flag(method)
        if self.options.seed is not None:
            overrides_by_flag = {"--seed": {"seed": self.options.seed}} | overrides_by_flag
        overrides: dict[str, Any] = {}
        flags_by_setting: dict[str, str] = {}
        for flag, flag_overrides in overrides_by_flag.items():
            for name, value in method.filter_overrides(flag_overrides).items():
                if overrides.setdefault(name, value) != value:
                    raise ValueError(
                        f"expected one value for {name} of the method {method.key}, got "
                        f"{overrides[name]} from {flags_by_setting[name]} and {value} from {flag}"
                    )
                flags_by_setting[name] = flag
        try:
            return replace(method.with_overrides(overrides), title=method.title or method.key)
        except TypeError as error:  # The user mistyped a value, which needs no traceback.
            raise ValueError(f"--set: {error}") from error

    def _make_backbone_spec(self, backbone: str) -> BackboneSpec:
        """Specify `backbone` with its --weights, by default OpenAI's, without loading them."""
        options = self.options
        weights = options.weights.get(backbone)
        quick_gelu = options.quick_gelu if weights else None
        return make_backbone_spec(
            backbone,
            weights or "openai",
            quick_gelu,
            options.device,
            options.precision,
            options.accelerate,
        )


def reject_unused_flags(plan: Plan) -> None:
    """Raise ValueError for a flag that changes no run of `plan`, as the caption would list it."""
    options = plan.options
    is_used: dict[str, bool] = {}
    for method in deduplicate(row.method for row, _ in plan.cells):
        for flag, overrides in options.get_overrides_by_flag(method).items():
            is_used[flag] = is_used.get(flag, False) or bool(method.filter_overrides(overrides))

    embedding_inputs = {
        (column.dataset, row.backbone) for row, column in plan.cells if not row.method.images
    }
    for dataset, backbone in options.embeddings:
        is_used[f"--embeddings {dataset} {backbone}"] = (dataset, backbone) in embedding_inputs

    backbone_names = {run.backbone_spec.name for run in plan.runs if run.backbone_spec}
    for backbone in options.weights:
        is_used[f"--weights {backbone}"] = backbone in backbone_names
    if options.swap_backbone:
        is_used["--swap-backbone"] = options.swap_backbone in backbone_names
    if options.quick_gelu is not None:
        is_used["--quick-gelu"] = bool(options.weights)

    if options.max_phases:
        protocols = [column.protocol for _, column in plan.cells]
        phase_counts = [p.phase_count for p in protocols if isinstance(p, PaperProtocol)]
        is_used["--max-phases"] = options.max_phases in phase_counts
    if options.group_depth is not None:
        is_used["--group-depth without --held-out"] = options.held_out or plan.table.held_out
    if options.use_names:
        is_used["--use-names"] = bool(options.data)

    for flag in is_used:
        require(is_used[flag], f"{flag} changes none of the selected runs")
