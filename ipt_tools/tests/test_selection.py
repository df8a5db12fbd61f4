"""A table holds exactly what its flags select, and --report writes it from the records."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.colors import to_hex

import ipt
import run_experiments
from ipt_tools.experiments.data.published_datasets import PUBLISHED_DATASETS
from ipt_tools.experiments.plan import deduplicate
from ipt_tools.experiments.reporting.figures import get_method_color
from ipt_tools.experiments.reporting.file_names import build_file_stem
from ipt_tools.experiments.reporting.report import Report
from ipt_tools.tests.helpers import (
    build_plan,
    delete_output_files,
    get_legend_labels,
    parse_flags,
    read_final_cells,
    read_phases_csv,
    read_records,
    write_dataset,
    write_embeddings,
)

CUSTOM = "--data e.npz --increment 2"
CIFAR = "--table 2 --increment 3 --methods mean"


@pytest.fixture(autouse=True)
def embeddings_file(run_experiment):
    write_embeddings("e.npz")


def read_table_files():
    """Return the text of each Markdown, LaTeX and CSV file in results/, by file name."""
    paths = [path for path in Path("results").glob("*.*") if path.suffix in (".md", ".tex", ".csv")]
    return {path.name: path.read_text("utf-8") for path in paths}


def list_selected_rows(flags):
    rows = deduplicate(row for row, _ in build_plan(flags).cells)
    return [f"{row.method.key} {row.backbone.removeprefix('ViT-')}" for row in rows]


# ---- Rows, columns and class orders ----


@pytest.mark.parametrize("name", ["2", "3"])
def test_comparison_table_has_the_papers_rows_and_then_ipt_plus(name):
    baseline_rows = ["icarl B-16", "ucir B-16", "bic B-16", "dytox B-16", "l2p B-16", "l2p L-14"]
    ipt_rows = ["ipt B-16", "ipt L-14", "plus B-16", "plus L-14"]
    assert list_selected_rows(f"--table {name}") == baseline_rows + ipt_rows


def test_table_1_has_the_papers_rows_and_then_ipt_plus():
    keys = [row.split()[0] for row in list_selected_rows("--table 1")]
    assert " ".join(keys) == "baseline ipt joint l2p l2p-ipt l2p-joint l2p-ipt-joint plus"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--table 2 --methods ipt lda", ["ipt B-16", "ipt L-14", "lda B-16"]),
        ("--table 2 --methods ipt --backbones ViT-B-32", ["ipt B-32"]),
        ("--table 2 --backbones ViT-L-14", ["l2p L-14", "ipt L-14", "plus L-14"]),
        ("--table 5 --backbones ViT-B-32", ["ipt B-32", "asl B-32"]),
        ("--table 2 --methods lda plus bic", ["lda B-16", "plus B-16", "plus L-14", "bic B-16"]),
        ("--table 1 --methods icarl", ["icarl B-32"]),
        # The baselines reject this setting, but none is selected.
        ("--table 2 --methods ipt --set epochs=0", ["ipt B-16", "ipt L-14"]),
    ],
)
def test_make_plan_selects_rows_within_and_beyond_the_table(flags, expected):
    assert list_selected_rows(flags) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--table 2 --protocol PHI", ["cifar100 PHI 5", "cifar100 PHI 10"]),
        ("--table 2 --phases 20", ["cifar100 PHI 20", "cifar100 PNI 20"]),
        ("--table 2 --datasets cars --protocol PHI", ["cars PHI 5", "cars PHI 10"]),
        ("--table 1 --datasets flowers --protocol PNI", ["flowers PNI 3", "flowers PNI 17"]),
        ("--table decisions --datasets flowers --phases 17", ["flowers PHI 17"]),
        ("--table 1 --datasets cars --base 16 --increment 20", ["cars B16 Inc20"]),
        ("--table 2 --increment 10", ["cifar100 B0 Inc10"]),
    ],
)
def test_make_plan_selects_columns_within_and_beyond_the_table(flags, expected):
    columns = deduplicate(column for _, column in build_plan(f"{flags} --methods ipt").cells)
    assert [f"{column.dataset} {column.setting}" for column in columns] == expected


def test_table_shows_a_shared_record_only_in_the_selected_column(run_experiment):
    assert (
        run_experiment("--data e.npz --methods mean --base 2 --increment 1") == 0
    )  # This equals PHI 2.
    assert [cell["setting"] for cell in read_final_cells()] == ["B2 Inc1"]


def test_table_omits_rows_columns_and_orders_of_earlier_commands(run_experiment, saved_figures):
    assert run_experiment("--data e.npz --methods mean lda --orders podnet1 podnet2 podnet3") == 0
    delete_output_files()
    assert run_experiment("--data e.npz --methods mean --protocol PNI --orders podnet2") == 0
    (cell,) = read_final_cells()
    assert cell["method"] == "Nearest class mean"
    assert cell["setting"] == "PNI 4"
    assert cell["runs"] == "1"
    assert cell["state"] == "done"
    assert {row["order"] for row in read_phases_csv()} == {"seed1994"}
    assert not any("discriminant" in text for text in read_table_files().values())
    assert get_legend_labels(saved_figures["png"][-1]) == ["Nearest class mean"]


def test_table_reuses_records_of_narrower_commands(run_experiment, monkeypatch):
    assert run_experiment(f"{CUSTOM} --methods mean") == 0
    assert run_experiment(f"{CUSTOM} --methods lda") == 0
    delete_output_files()
    monkeypatch.setattr(ipt, "iterate_phases", None)
    assert run_experiment(f"{CUSTOM} --methods mean lda") == 0
    assert [cell["state"] for cell in read_final_cells()] == ["done", "done"]


def test_file_name_differs_for_each_selection(run_experiment):
    selections = [
        "--methods mean lda",
        "--methods mean",
        "--methods lda",
        "--methods mean --protocol PNI",
        "--methods mean --orders podnet2",
    ]
    for selection in selections:
        assert run_experiment(f"--data e.npz {selection}") == 0
    assert len(list(Path("results").glob("*.md"))) == len(selections)
    assert not Path("results/earlier").exists()


@pytest.mark.parametrize(
    ("flags", "is_default_name"),
    [
        ("", True),
        ("--datasets cifar100 --protocol PNI PHI --orders podnet3 podnet2 podnet1", True),
        ("--job 1/2 --workers 3 --report", True),
        ("--methods ipt", False),
        ("--backbones ViT-B-16", False),
        ("--protocol PHI", False),
        ("--orders podnet1", False),
    ],
)
def test_file_name_is_the_tables_own_only_for_the_whole_table(flags, is_default_name):
    name = build_file_stem(build_plan(f"--table 2 {flags}"), is_full_size=True)
    assert (name == "table2") == is_default_name


def test_make_plan_rejects_two_methods_with_one_key(monkeypatch):
    monkeypatch.setattr(run_experiments, "FIXED", [run_experiments.MEAN])
    assert build_plan("--table 2 --methods mean").cells

    monkeypatch.setattr(run_experiments, "FIXED", [replace(run_experiments.MEAN, key="lda")])
    with pytest.raises(ValueError, match="2 methods with the key 'lda'"):
        build_plan("--table 2 --methods lda")


@pytest.mark.parametrize(
    ("second_order", "run_count"),
    [("3\r\n0\r\n2\r\n1", "1"), ("0\n3\n2\n1\n", "2")],
)
def test_order_files_with_equal_content_count_once(run_experiment, second_order, run_count):
    Path("a.txt").write_text("3\n0\n2\n1\n")
    Path("b.txt").write_text(second_order, newline="")
    assert run_experiment(f"{CUSTOM} --methods mean --orders a.txt b.txt") == 0
    assert read_final_cells()[0]["runs"] == run_count
    assert read_final_cells()[0]["state"] == "done"


def test_order_file_that_repeats_a_named_order_counts_once(run_experiment):
    Path("a.txt").write_text("\n".join(map(str, ipt.class_order(range(4), seed=7))))
    assert run_experiment(f"{CUSTOM} --methods mean --orders a.txt seed7 seed07") == 0
    assert read_final_cells()[0]["runs"] == "1"
    assert read_final_cells()[0]["state"] == "done"
    assert read_final_cells()[0]["notes"].endswith("Class orders: seed7.")


def test_seeds_that_shuffle_alike_by_chance_count_separately(run_experiment):
    assert run_experiment(f"{CUSTOM} --methods mean --classes 2 --orders seed1 seed2 seed3") == 0
    assert len(read_records()) < 3
    assert read_final_cells()[0]["runs"] == "3"


def test_summary_table_shows_table_1_numbers_of_the_paper():
    report = Report(build_plan("--table summary"), records={}, states={})
    paper_values = {
        row.method.key: [
            report.compute_cell("AIA", row, column).paper_value for column in report.columns
        ]
        for row in report.rows
    }
    assert list(paper_values) == ["baseline", "lda", "ipt", "plus-plain", "plus", "zero-shot"]
    assert paper_values["baseline"] == [78.05, 68.37, 93.69, 88.29, 72.97, 60.64]
    assert paper_values["ipt"] == [80.54, 79.22, 93.74, 94.42, 80.81, 80.01]
    assert paper_values["lda"] == [None] * 6


@pytest.mark.parametrize("flags", [CIFAR, f"{CUSTOM} --methods mean --orders order.txt"])
def test_table_files_hold_no_absolute_path_that_was_not_typed(run_experiment, tiny_weights, flags):
    Path("order.txt").write_text("3\n0\n2\n1\n")
    shutil.copy(tiny_weights, "weights.pt")
    assert run_experiment(flags, weights="weights.pt") == 0
    for text in read_table_files().values():
        assert Path.cwd().parent.name not in text


# ---- Figures ----


def test_accuracy_figure_flags_only_the_curve_that_lacks_orders(run_experiment, saved_figures):
    assert run_experiment(f"{CUSTOM} --methods mean --orders seed1") == 0
    assert run_experiment(f"{CUSTOM} --methods lda --orders seed1 seed2 seed3") == 0
    assert (
        run_experiment(f"{CUSTOM} --methods mean lda logistic --orders seed1 seed2 seed3 --report")
        == 0
    )
    figure = saved_figures["png"][-1]
    assert get_legend_labels(figure) == [
        "Nearest class mean [1 of 3 orders]",
        "Linear discriminant",
    ]
    is_hollow = [line.get_markerfacecolor() == "white" for line in figure.axes[0].lines]
    assert is_hollow == [True, False]


def test_accuracy_figure_lists_both_methods_that_share_a_title(
    run_experiment, monkeypatch, saved_figures
):
    monkeypatch.setattr(run_experiments, "FIXED", [replace(run_experiments.MEAN, key="twin")])
    assert run_experiment(f"{CUSTOM} --methods twin mean") == 0
    assert get_legend_labels(saved_figures["png"][-1]) == ["Nearest class mean"] * 2


def test_method_has_one_color_in_every_figure(run_experiment, saved_figures):
    colors = []
    for methods in "mean lda plus", "plus mean", "lda":
        assert run_experiment(f"{CUSTOM} --methods {methods}") == 0
        lines = saved_figures["pdf"][-1].axes[0].lines
        colors += zip(methods.split(), [line.get_color() for line in lines], strict=True)
    assert len(set(colors)) == len({color for _, color in colors}) == 3


@pytest.mark.parametrize("name", ["1", "2", "5", "summary", "methods", "decisions"])
def test_methods_of_a_built_in_table_have_different_colors(name):
    keys = {row.method.key for row in run_experiments.TABLES[name].rows}
    assert len({to_hex(get_method_color(key)) for key in keys}) == len(keys)


def test_shared_backbone_is_named_once(run_experiment, saved_figures):
    assert run_experiment(f"{CIFAR} lda") == 0
    files = {Path(name).suffix: text for name, text in read_table_files().items()}
    assert "(tiny)" not in files[".md"] + files[".tex"]
    assert "All rows use tiny." in files[".md"]
    assert "Backbone: tiny." in files[".tex"].partition("caption")[2]
    figure = saved_figures["pdf"][-1]
    assert figure.legends[0].get_title().get_text() == "tiny"
    assert get_legend_labels(figure) == ["Nearest class mean", "Linear discriminant"]


def test_each_row_names_its_backbone_if_they_differ():
    report = Report(build_plan("--table 2 --methods ipt"), records={}, states={})
    for format_title in report.format_row_title, report.format_publication_title:
        assert list(map(format_title, report.rows)) == ["IPT (ViT-B-16)", "IPT (ViT-L-14)"]


def test_figure_4_flags_a_curve_that_lacks_orders(run_experiment, saved_figures):
    flags = "--figure 4 --increment 6 --set epochs=1 --methods 1-kmeans-free"
    assert run_experiment(f"{flags} --orders seed1 seed2") == 0
    assert run_experiment(f"{flags} 1-random-free --orders seed1") == 0
    assert run_experiment(f"{flags} 1-random-free --orders seed1 seed2 --report") == 0
    assert get_legend_labels(saved_figures["png"][-1]) == [
        "k-means init, old categories free",
        "random init, old categories free [1 of 2 orders]",
    ]


def test_figure_4_drops_no_method_that_is_not_an_ablation(run_experiment, saved_figures):
    assert (
        run_experiment("--figure 4 --increment 6 --set epochs=1 --methods 0-kmeans-free no-floor")
        == 0
    )
    assert get_legend_labels(saved_figures["png"][-1])[1].startswith("Baseline, no floor")


@pytest.mark.parametrize(
    ("flags", "exit_status"),
    [
        ("--datasets cars", 0),
        ("--datasets cars flowers", 2),
        ("--phases 2 5", 2),
        ("--orders seed1 seed2", 2),
    ],
)
def test_figure_1_rejects_several_settings(run_experiment, flags, exit_status):
    assert run_experiment(f"--figure 1 --dry-run {flags}") == exit_status


# ---- Repeated and conflicting flags ----


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set x=1 x=8", "--set: expected one value for x, got 1 and 8"),
        ("--set x=1 --set x=8", "--set: expected one value for x, got 1 and 8"),
        ("--weights B a --weights B b", "--weights: expected one value for B, got a and b"),
        ("--embeddings cars B a --embeddings cars B b", "got a and b"),
        ("--seed 0 --seed 2", "--seed: expected one value, got 0 and 2"),
        ("--table 1 --table 2", "--table: expected one value, got 1 and 2"),
        ("--results results --results b", "--results: expected one value, got results and b"),
        ("--quick-gelu --no-quick-gelu", "not allowed with argument --quick-gelu"),
        ("--phases 2 5 --max-phases 3", "--phases 5 exceeds --max-phases 3"),
        ("--set x={1,2}", "expected a JSON type for x, got {1,2}"),
        ("--base 50", "--base requires --increment"),
        ("--increment 5 --phases 2", "--increment cannot be combined with"),
        ("--data x --table 2", "--data cannot be combined with --table"),
        ("--job 3/2", "--job: expected I/N with 1 <= I <= N, got '3/2'"),
        ("--report --dry-run", "not allowed with argument --report"),
        ("--report --figure 1", "--report cannot draw --figure 1"),
    ],
)
def test_parse_options_rejects_invalid_or_conflicting_values(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        parse_flags(flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "field", "expected"),
    [
        ("--set x=1 y=8 --set x=1", "set", {"x": 1, "y": 8}),
        ("--weights A a --weights B b --weights A a", "weights", {"A": "a", "B": "b"}),
        ("--methods ipt --methods lda mean", "methods", ["ipt", "lda", "mean"]),
        ("--orders seed1 --orders seed2", "orders", ["seed1", "seed2"]),
        ("--seed 2 --seed 2", "seed", 2),
        ("--phases 3 --max-phases 3", "phases", [3]),
        ("--quick-gelu", "quick_gelu", True),
        ("--no-quick-gelu", "quick_gelu", False),
        ("", "quick_gelu", None),
    ],
)
def test_parse_options_keeps_all_compatible_values(flags, field, expected):
    assert getattr(parse_flags(flags), field) == expected


@pytest.mark.parametrize(
    ("flags", "conflicting_value", "equal_value"),
    [
        ("--methods l2p --epochs 3 --set prompt_epochs", 5, 3),
        ("--methods icarl --exemplars 2 --set exemplars_per_class", 5, 2),
        ("--methods ipt --large-batch --set batch_size", 64, 256),
        ("--methods ipt --seed 1 --set seed", 2, 1),
    ],
)
def test_make_plan_rejects_two_values_for_one_setting(flags, conflicting_value, equal_value):
    assert build_plan(f"--table 2 {flags}={equal_value}").cells
    with pytest.raises(ValueError, match=f"got {equal_value} from .* and {conflicting_value} from"):
        build_plan(f"--table 2 {flags}={conflicting_value}")


def test_make_plan_accepts_epochs_flag_beside_prototype_epochs():
    config = build_plan("--table 2 --methods l2p --epochs 3 --set epochs=5").runs[0].method.config
    assert config.prompt_epochs == 3
    assert config.epochs == 5


# ---- --report ----


def test_report_rewrites_identical_files_and_runs_nothing(run_experiment, monkeypatch):
    assert run_experiment(CIFAR) == 0
    expected = read_table_files()
    delete_output_files()
    monkeypatch.setattr(ipt.Backbone, "__init__", None)
    monkeypatch.setattr(ipt, "iterate_phases", None)
    assert run_experiment(f"{CIFAR} --report") == 0
    assert read_table_files() == expected
    assert list(Path("results").glob("*.png"))


def test_report_shows_cells_without_records_as_not_run(run_experiment, capsys):
    assert run_experiment(f"{CUSTOM} --methods mean") == 0
    delete_output_files()
    assert run_experiment(f"{CUSTOM} --methods mean lda --report") == 0
    assert [cell["state"] for cell in read_final_cells()] == ["done", "not run"]
    assert "1 of 2 runs have no record" in capsys.readouterr().out
    assert len(read_records()) == 1


def test_report_without_records_fails_and_writes_nothing(run_experiment, capsys):
    assert run_experiment(f"{CIFAR} --report", root="nowhere") == 1
    assert "1 of 1 runs have no record" in capsys.readouterr().out
    assert os.listdir() == ["e.npz"]


@pytest.mark.parametrize("flags", [CIFAR, f"{CIFAR} --per-class 2"])
def test_report_reads_copied_records_without_dataset_or_gpu(run_experiment, monkeypatch, flags):
    assert run_experiment(flags) == 0
    expected = read_phases_csv()

    shutil.copytree("results/records", "laptop/results/records", copy_function=shutil.copy)
    monkeypatch.chdir("laptop")
    missing_gpu = f"cuda:{torch.cuda.device_count()}"
    assert run_experiment(f"{flags} --device {missing_gpu} --report", root="nowhere") == 0
    assert read_phases_csv() == expected
    assert "could not be verified" in read_final_cells()[0]["notes"]
    assert os.listdir() == ["results"]


def test_report_prefers_a_full_size_copy_to_a_newer_subset(run_experiment, monkeypatch):
    monkeypatch.setitem(
        PUBLISHED_DATASETS, "cifar100", replace(PUBLISHED_DATASETS["cifar100"], size=(6, 24, 24))
    )
    write_dataset(Path("subset/cifar100"), "abcd")
    assert run_experiment(CIFAR) == 0
    assert run_experiment(CIFAR, root="subset") == 0
    delete_output_files()
    assert run_experiment(f"{CIFAR} --report", root="nowhere") == 0
    assert read_phases_csv()[-1]["classes"] == "6"


@pytest.mark.parametrize("report_flag", ["", "--report"])
@pytest.mark.parametrize(
    ("flags", "exit_status"),
    [("--increment 2 --methods mean --data", 2), (f"{CIFAR} --embeddings cifar100 ViT-B-16", 1)],
)
def test_absent_file_never_gets_the_records_of_another_with_its_name(
    run_experiment, capsys, flags, exit_status, report_flag
):
    assert run_experiment(f"{flags} e.npz") == 0
    delete_output_files()
    capsys.readouterr()
    assert run_experiment(f"{flags} mistyped/e.npz {report_flag}") == exit_status
    assert "no file or directory mistyped" in "".join(capsys.readouterr())
    assert read_table_files() == {}


def test_report_ignores_records_of_changed_or_broken_data(run_experiment, capsys):
    assert run_experiment(CIFAR) == 0
    write_dataset(Path("changed/cifar100"), "abcdef")
    assert run_experiment(f"{CIFAR} --report", root="changed") == 1
    write_dataset(Path("broken/cifar100"), "abcdef", splits=["train"])
    assert run_experiment(f"{CIFAR} --report", root="broken") == 1
    assert "broken/cifar100" in Path(capsys.readouterr().out.splitlines()[-1]).as_posix()
