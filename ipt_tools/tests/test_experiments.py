"""run_experiments.py through its command line, on a tiny ViT: tables, records and captions."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ipt
import run_experiments
from ipt_tools import formatting
from ipt_tools.experiments import versions
from ipt_tools.experiments.data.published_datasets import PUBLISHED_DATASETS
from ipt_tools.experiments.execution import costs, inputs, task
from ipt_tools.experiments.execution.schedule import make_schedule
from ipt_tools.experiments.methods import Method
from ipt_tools.experiments.reporting import paper
from ipt_tools.experiments.reporting.cells import Cell
from ipt_tools.experiments.runs import RunStatus
from ipt_tools.experiments.tables import Column, IncrementProtocol, PaperProtocol, Row
from ipt_tools.tests.helpers import (
    build_plan,
    delete_output_files,
    flip_bit,
    get_legend_labels,
    get_method_key,
    make_cars,
    make_cifar100,
    make_flowers,
    make_imagenet,
    read_cells,
    read_final_cells,
    read_output_file,
    read_phases_csv,
    read_records,
    write_classes,
    write_dataset,
    write_embeddings,
)
from test_ipt import make_clip, make_embeddings, make_images

SUBSET = "--classes 4 --max-phases 2"
ONE_RUN = f"--table methods {SUBSET} --methods ipt"  # Method keys can be appended.
TINY_EMBEDDING_BYTES = 16 * 4


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """A data root with a small copy of each published dataset."""
    root = tmp_path_factory.mktemp("data")
    for make_dataset in make_cifar100, make_cars, make_flowers, make_imagenet:
        make_dataset(root)
    return root


def list_finished_methods():
    return {cell["method"] for cell in read_final_cells() if cell["mean"]}


def read_results_by_method(field):
    return {get_method_key(record): record["result"][field] for record in read_records()}


# ---- Tables and figures ----


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("1", "--epochs 1"),
        ("2", "--epochs 1 --exemplars 2 --set fit_steps=4"),
        ("3", "--epochs 1 --exemplars 2 --set fit_steps=4"),
        ("5", ""),
        ("summary", ""),
        ("methods", "--epochs 1 --exemplars 2 --set fit_steps=4"),
    ],
)
def test_table_runs_every_cell_on_a_subset(run_experiment, name, flags):
    assert run_experiment(f"--table {name} {SUBSET} {flags} --set epochs=1") == 0
    spec = run_experiments.TABLES[name]
    cells = read_final_cells(f"{spec.name}-scaled")
    assert {(c["method"], c["dataset"], c["setting"][:3]) for c in cells if c["mean"]} == {
        (row.method.title, column.dataset, column.protocol.name)
        for row in spec.rows
        for column in spec.columns
    }
    assert all(cell["paper"] == "" for cell in cells)
    assert all("Scaled down" in cell["notes"] for cell in cells)
    suffixes = {path.suffix for path in Path("results").glob("*.*")}
    assert suffixes == {".csv", ".md", ".tex", ".png", ".pdf"}


def test_table_2_prints_both_accuracies_and_its_csv_has_all_metrics(run_experiment, capsys):
    assert run_experiment("--table 2 --methods mean --phases 2") == 0
    output = capsys.readouterr().out
    assert "Average incremental accuracy" in output
    assert "Final accuracy" in output
    assert "drift rate" not in output
    metrics = {cell["metric"] for cell in read_cells() if cell["mean"]}
    assert metrics >= {"AIA", "final", "CDR", "forgetting", "FR-all", "FR-own", "MB"}


def test_table_4_measures_prototype_bytes(run_experiment):
    assert run_experiment("--table 4 --methods 40-examples") == 0
    bytes_per_class = (1 + 40) * TINY_EMBEDDING_BYTES
    sizes = {record["result"]["extra_bytes"] for record in read_records()}
    assert sizes == {bytes_per_class, 6 * bytes_per_class}


def test_decisions_table_ablates_d13(run_experiment):
    write_dataset(Path("flowers/flowers-102"), "abcdef", count=5)
    flags = "--table decisions --datasets flowers --phases 3 --methods ipt d13"
    assert run_experiment(flags, root="flowers") == 0
    configs = [record["settings"]["arguments"]["config"] for record in read_records()]
    assert sorted(config["repeat_small_phases"] for config in configs) == [False, True]


def test_plus_plain_omits_intermediate_features(run_experiment):
    assert run_experiment(f"--table methods {SUBSET} --methods plus plus-plain") == 0
    sizes = read_results_by_method("extra_bytes")
    assert 2 * sizes["plus-plain"] < sizes["plus"]  # They read 16 and 48 features.


def test_phases_csv_gives_devices_and_precision(run_experiment):
    assert run_experiment(f"{ONE_RUN} --precision float32 --device cpu") == 0
    line = read_phases_csv()[0]
    assert line["device"].startswith("cpu")
    assert line["backbone_device"].startswith("cpu")
    assert line["precision"] == "float32"


def test_accuracy_figure_and_phases_csv_match_the_record(run_experiment, saved_figures):
    assert run_experiment(ONE_RUN) == 0
    accuracies = read_records()[0]["result"]["accuracies"]
    (curve,) = saved_figures["png"][0].axes[0].lines
    assert curve.get_xdata().tolist() == [2, 4]
    assert curve.get_ydata().tolist() == accuracies
    assert [float(line["accuracy"]) for line in read_phases_csv()] == accuracies


def test_figure_4_plots_aia_against_example_count(run_experiment, saved_figures):
    methods = "0-kmeans-free 1-random-free"
    assert (
        run_experiment(f"--figure 4 {SUBSET} --protocol PNI --large-batch --methods {methods}") == 0
    )
    expected = [
        float(cell["mean"]) for cell in read_cells("figure4-scaled") if cell["metric"] == "AIA"
    ]
    random_init_curve = saved_figures["png"][0].axes[0].lines[1]
    assert random_init_curve.get_ydata().tolist() == pytest.approx(expected)


def test_figure_1_crosses_out_misclassified_images(run_experiment, saved_figures):
    train_embeddings, _ = make_embeddings(range(4))
    test_embeddings, _ = make_embeddings(range(4), seed=1)
    test_embeddings[:3] = train_embeddings[-1]
    write_embeddings("e.npz", test=test_embeddings)
    assert run_experiment("--figure 1 --data e.npz") == 0
    panels = saved_figures["png"][0].axes
    assert len(panels) == 2
    for panel in panels:
        assert [len(points.get_offsets()) for points in panel.collections] == [45, 3]
        labels = [label.get_text() for label in panel.get_legend().texts]
        counts = [re.search(r"false positives: (\d+)", label)[1] for label in labels]
        assert sorted(counts) == ["0", "0", "0", "3"]


def test_demo_fits_one_screen_and_labels_its_figure_as_its_text(
    run_experiment, saved_figures, capsys
):
    assert run_experiment("--per-class 5 --test-per-class 2 --orders seed1993") == 0
    output = capsys.readouterr().out
    accuracies = read_results_by_method("final_accuracy")
    gain = accuracies["ipt"] - accuracies["mean"]
    assert f"{gain:+.1f} from class means" in " ".join(output.split())
    lines = [line for line in output.splitlines() if not line.startswith("Not the paper's")]
    assert len(lines) <= 24
    labels = get_legend_labels(saved_figures["png"][0])
    assert len(labels) == 6
    assert all(f"\n{label}  " in output for label in labels)


# ---- Cells and the paper's results ----


@pytest.mark.parametrize(
    ("values", "statuses", "paper_value", "expected"),
    [
        ([80, 82, 84], [], 80.5, "82.00 ± 2.00 (80.5, +1.50)"),
        ([80, 80, 80], [], None, "80.00"),
        ([80, 80, 80.001], [], None, "80.00"),
        ([80], [RunStatus.READY], 80.5, "80.00 [1 of 3] (80.5, -0.50)"),
        ([], [RunStatus.FAILED], None, "failed"),
        ([80], [RunStatus.FAILED], None, "80.00 [1 of 3; failed]"),
        ([], [RunStatus.MISSING], 80.5, "not run (80.5)"),
    ],
)
def test_cell_formats_its_values(values, statuses, paper_value, expected):
    assert str(Cell(values, 3, len(values), statuses, paper_value)) == expected


def test_cell_of_finished_runs_without_values_is_not_applicable():
    assert str(Cell([], run_count=3, finished_count=3, statuses=[], paper_value=None)) == "n/a"


def test_paper_result_depends_on_the_table():
    row = Row(run_experiments.IPT, "ViT-B-16")
    column = Column("cifar100", PaperProtocol("PNI", 10))
    assert paper.get_result("table2", "AIA", row, column) == 83.3
    assert paper.get_result("table5", "AIA", row, column) == 82.07


def test_paper_results_each_have_a_row_in_our_table():
    for (table_name, _), values_by_row in paper.RESULTS.items():
        rows = run_experiments.TABLES[table_name.removeprefix("table")].rows
        assert values_by_row.keys() <= {(row.method.paper, row.backbone) for row in rows}


def test_paper_result_is_shown_only_for_the_backbones_dimension(
    run_experiment, monkeypatch, capsys
):
    rng = np.random.default_rng(0)
    np.savez(
        "e.npz",
        train=rng.normal(size=(50_000, 4)),
        train_labels=np.arange(50_000) % 100,
        test=rng.normal(size=(10_000, 4)),
        test_labels=np.arange(10_000) % 100,
        text=rng.normal(size=(100, 4)),
    )
    flags = "--table 4 --methods 0-examples --embeddings cifar100 ViT-B-32 e.npz"
    assert run_experiment(flags) == 0
    output = capsys.readouterr().out
    assert "All rows use e.npz." in output
    assert "dimension 4 are not ViT-B-32's" in output
    assert not any(cell["paper"] for cell in read_cells("table4"))

    monkeypatch.setitem(paper.EMBEDDING_DIMS, "ViT-B-32", 4)
    assert run_experiment(flags) == 0
    assert "0.0003 (0.13, -0.13)" in capsys.readouterr().out  # 1,600 bytes of 605 MB.


@pytest.mark.parametrize(
    ("train_count", "expected"), [(1_281_167, True), (1_281_000, True), (12_811, False)]
)
def test_imagenet_is_full_size_only_with_nearly_all_training_images(train_count, expected):
    dataset = SimpleNamespace(size=(1000, train_count, 50_000))
    assert PUBLISHED_DATASETS["imagenet1000"].is_full_size(dataset) == expected


# ---- Records ----


def test_finished_table_loads_no_model_and_trains_nothing(
    run_experiment, learned_phases, monkeypatch
):
    assert run_experiment(ONE_RUN) == 0
    expected = read_cells()
    monkeypatch.setattr(ipt.Backbone, "__init__", None)
    assert run_experiment(ONE_RUN) == 0
    assert len(learned_phases) == 2
    assert read_cells() == expected
    assert {"settings", "versions", "device", "result"} <= read_records()[0].keys()


def test_record_depends_on_seed_images_precision_and_weights(run_experiment, tmp_path, monkeypatch):
    loaded_paths = []
    load_image = ipt.load_image
    monkeypatch.setattr(
        ipt, "load_image", lambda path, *rest: loaded_paths.append(path) or load_image(path, *rest)
    )
    root = tmp_path / "data"
    write_dataset(root / "cifar100", "abcd")

    def assert_work(flags, record_count, image_count, **arguments):
        loaded_paths.clear()
        assert run_experiment(f"{ONE_RUN} {flags}", root=root, **arguments) == 0
        assert len(read_records()) == record_count
        assert len(loaded_paths) == image_count

    assert_work("--precision float32", record_count=1, image_count=32)
    assert_work("--precision float32 --seed 1", record_count=2, image_count=0)
    images, _ = make_images([9])
    images[0].save(root / "cifar100" / "train" / "a" / "0-0.png")
    assert_work("--precision float32", record_count=3, image_count=1)
    assert_work("--precision bfloat16", record_count=4, image_count=32)
    other_weights = make_clip(tmp_path, "tiny", seed=1)
    assert_work("--precision float32", record_count=5, image_count=32, weights=other_weights)


def test_record_depends_on_the_text_prompt(run_experiment, monkeypatch):
    assert run_experiment(ONE_RUN) == 0
    monkeypatch.setattr(inputs, "build_text_prompt", "a drawing of a {}.".format)
    assert run_experiment(ONE_RUN) == 0
    assert len(read_records()) == 2


def test_record_is_shared_by_protocols_with_the_same_phases(run_experiment, learned_phases):
    flags = "--table 2 --methods ipt --backbones ViT-B-16 --set epochs=1"
    assert run_experiment(f"{flags} --protocol PHI --phases 3") == 0
    assert run_experiment(f"{flags} --base 3 --increment 1") == 0
    assert len(read_records()) == 1
    assert len(learned_phases) == 4
    assert run_experiment(f"{flags} --protocol PHI PNI --phases 1 2") == 0  # PHI 1 is PNI 2.
    assert len(read_records()) == 1 + 3
    assert len(learned_phases) == 4 + 2 + 3 + 1


def test_damaged_record_is_renamed_and_recomputed(run_experiment, learned_phases, capsys):
    assert run_experiment(ONE_RUN) == 0
    path = next(Path("results").rglob("*.json"))
    path.write_text(path.read_text().replace('"final_accuracy": ', '"final_accuracy": 1'))
    assert run_experiment(ONE_RUN) == 0
    assert len(learned_phases) == 4
    assert "computed again" in capsys.readouterr().err
    assert path.with_suffix(".damaged").exists()


def test_method_rejects_a_lambda():
    with pytest.raises(TypeError, match="make of the method 'sweep' must be a top-level"):
        Method("sweep", lambda: ipt.IPT())


def test_method_argument_must_be_serializable(run_experiment, monkeypatch):
    method = Method("mine", ipt.IPT, arguments={"device": torch.device("cpu")})
    monkeypatch.setattr(run_experiments, "FIXED", [method])
    with pytest.raises(TypeError, match="'device' must be a JSON value"):
        run_experiment("--table 2 --methods mine")


def test_learner_files_rejects_a_module_without_source():
    with pytest.raises(ValueError, match="no source file"):
        versions.find_source_files("builtins")


def test_absent_dataset_uses_only_records_of_its_newest_copy(run_experiment, capsys):
    flags = "--table 1 --datasets cars --phases 2 --methods mean"
    write_dataset(Path("older/stanford_cars"), "abcd")
    assert run_experiment(f"{flags} --orders podnet2", root="older") == 0
    assert run_experiment(f"{flags} --orders podnet1") == 0
    delete_output_files()
    assert run_experiment(f"{flags} --orders podnet1 podnet2 --report", root="nowhere") == 0
    assert "could not be verified" in capsys.readouterr().out
    assert {line["order"] for line in read_phases_csv()} == {"seed1993"}
    assert read_final_cells()[0]["state"] == "partly done"


def test_absent_dataset_uses_its_records_only_under_report(run_experiment):
    flags = "--table 1 --datasets cars --phases 2 --methods mean"
    assert run_experiment(flags) == 0
    delete_output_files()
    assert run_experiment(flags, root="nowhere") == 1
    assert not list(Path("results").glob("*.*"))


def test_absent_dataset_uses_only_records_with_the_selected_phases(run_experiment):
    flags = "--table 1 --datasets cars --methods mean"
    assert run_experiment(f"{flags} --phases 3") == 0
    flags += " --report"
    assert run_experiment(f"{flags} --base 3 --increment 1", root="nowhere") == 0
    assert run_experiment(f"{flags} --base 3 --increment 2", root="nowhere") == 1
    assert run_experiment(f"{flags} --phases 3 --orders podnet2", root="nowhere") == 1


def test_record_of_a_subset_does_not_prevent_a_download(run_experiment, capsys):
    assert run_experiment("--table methods --methods mean") == 0
    assert run_experiment("--table methods --methods mean --dry-run", root="nowhere") == 0
    assert "1 ready" in capsys.readouterr().out


def test_broken_dataset_is_not_treated_as_absent(run_experiment):
    assert run_experiment(ONE_RUN) == 0
    write_dataset(Path("broken/cifar100"), "ab", splits=["train"])
    assert run_experiment(ONE_RUN, root="broken") == 1


# ---- Scheduling and execution ----


@pytest.mark.parametrize(
    ("learner_class", "flags"),
    [
        (ipt.IPT, "--methods ipt"),
        (ipt.IPT, "--methods l2p-ipt --epochs 1"),
        (run_experiments.rivals.ICaRL, "--methods icarl --epochs 1 --set fit_steps=4"),
    ],
)
@pytest.mark.parametrize("is_damaged", [False, True])
def test_interrupted_run_resumes_from_its_last_valid_checkpoint(
    run_experiment, monkeypatch, learner_class, flags, is_damaged
):
    monkeypatch.setattr(task, "CHECKPOINT_SECONDS", 0)
    flags = f"--table methods --max-phases 3 {flags}"
    phase_scores = []
    original_scores = learner_class.scores

    def score_and_interrupt(self, test_inputs, **arguments):
        phase_scores.append(original_scores(self, test_inputs, **arguments))
        if len(phase_scores) == 2:
            raise KeyboardInterrupt
        return phase_scores[-1]

    monkeypatch.setattr(learner_class, "scores", score_and_interrupt)
    assert run_experiment(flags) == 130
    if is_damaged:
        flip_bit(next(Path("results").rglob("*.checkpoint")))
    assert run_experiment(flags) == 0
    assert len(phase_scores) == 2 + (3 if is_damaged else 2)
    resumed_scores = phase_scores[-1]
    assert run_experiment(f"{flags} --results uninterrupted") == 0
    assert torch.equal(phase_scores[-1], resumed_scores)
    assert not list(Path("results").rglob("*.checkpoint"))


def test_job_flag_runs_only_its_shard(run_experiment):
    assert run_experiment(f"{ONE_RUN} baseline --orders podnet1 podnet2 --job 2/2") == 0
    assert len(read_records()) == 2
    assert read_cells()[0]["state"] == "left to another job"


def test_job_shards_each_have_runs_of_every_column():
    loader = inputs.Loader(Path("nowhere"), Path("nowhere"))
    states = make_schedule(build_plan("--table 3 --job 4/4"), [], loader).states
    shard = [spec for spec, state in states.items() if state.status is not RunStatus.OTHER_JOB]
    assert len(shard) == 10
    assert len({spec.column for spec in shard}) == 4


def test_concurrent_commands_compute_each_run_once(run_experiment, learned_phases):
    write_embeddings("e.npz")
    flags = "--data e.npz --methods ipt baseline --max-phases 1 --orders seed1"
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run_experiment, [flags, flags])) == [0, 0]
    assert len(learned_phases) == 2 * (2 + 1)


def test_blocked_cells_give_their_reasons_and_the_others_run(run_experiment, tmp_path, capsys):
    write_dataset(tmp_path / "data" / "cifar100", "abcd")
    write_dataset(tmp_path / "data" / "flowers-102", "abcd")
    (tmp_path / "data" / "flowers-102" / "train" / "a" / "empty.png").touch()
    assert run_experiment(f"--table 1 {SUBSET} --methods ipt", root=tmp_path / "data") == 1
    states = {cell["dataset"]: cell["state"] for cell in read_cells("table1-scaled")}
    assert states == {"cifar100": "done", "cars": "missing", "flowers": "failed"}
    output = capsys.readouterr().out
    assert "cars_train" in output
    assert "empty.png" in output


def test_hours_flag_defers_all_but_ipt(run_experiment, capsys):
    assert run_experiment(f"{ONE_RUN} baseline --hours 0") == 1
    assert "use a GPU, or raise --hours" in capsys.readouterr().out
    assert [get_method_key(record) for record in read_records()] == ["ipt"]


def test_schedule_starts_with_ipt_and_interleaves_the_orders_of_image_runs(run_experiment, capsys):
    flags = f"--table 2 {SUBSET} --protocol PNI --epochs 1 --methods l2p ucir mean ipt"
    assert run_experiment(f"{flags} --orders podnet1 podnet2 --set fit_steps=2") == 0
    keys = [line.split(",")[0] for line in capsys.readouterr().err.splitlines() if "final" in line]
    assert keys[:4] == ["ipt", "ipt", "mean", "mean"]
    assert set(keys[4:6]) == {"l2p", "ucir"}
    assert set(keys[6:]) == {"l2p", "ucir"}


def test_dry_run_trains_and_writes_nothing(run_experiment, learned_phases, capsys):
    assert run_experiment(f"{ONE_RUN} --dry-run") == 0
    assert "1 ready" in capsys.readouterr().out
    assert learned_phases == []
    assert not Path("results").exists()


def test_dry_run_lists_rows_in_running_order_and_defers_long_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # With hundreds, some would fit.
    assert run_experiments.main(["--table", "2", "--dry-run", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "runs on cpu" in lines[1]
    rows = [line for line in lines if "(ViT" in line and not line.startswith("Encoding")]
    assert rows[0].startswith("IPT (ViT-B-16)")
    assert "15 ready" in rows[0]
    l2p_row = next(row for row in rows if row.startswith("L2P (ViT-L-14)"))
    assert re.fullmatch(r".* 15 too long +\d+ days +\d+ h", l2p_row)  # On the CPU, then a GPU.
    assert lines[-1].startswith("too long")
    assert "limit of 8 hours" in lines[-1]
    assert len(lines) < 24
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("repeats", "expected"), [(False, 50 + 1), (True, 50 + 16)])
def test_cost_estimate_counts_the_repeated_steps_of_a_small_phase(repeats, expected):
    # After 50 classes of 32 samples, a class of 32 has one step, or 16 for 500 example prototypes.
    config = ipt.Config(epochs=1, repeat_small_phases=repeats)
    assert costs.count_prototype_steps(config, [50, 1], 32) == expected


# ---- Flags ----


def test_set_flag_overrides_unlocked_settings_and_appears_in_the_caption(run_experiment):
    flags = "--table 2 --methods ipt baseline --protocol PNI --phases 2 3"
    assert run_experiment(f"{flags} --set examples_per_class=5") == 0
    cells = read_cells("table2-scaled")
    assert {cell["setting"] for cell in cells} == {"PNI 2", "PNI 3"}
    assert "--set examples_per_class=5" in cells[0]["notes"]
    sizes = read_results_by_method("extra_bytes")
    assert sizes["ipt"] == 6 * (1 + 5) * TINY_EMBEDDING_BYTES
    assert sizes["baseline"] == 6 * TINY_EMBEDDING_BYTES


@pytest.mark.parametrize(
    "flags",
    [
        "--exemplars 5 --methods ipt",
        "--epochs 3 --methods ipt",
        "--large-batch --methods zero-shot",
        "--set pool_size=5 --methods ipt",
        "--set no_such=1 --methods ipt",
        "--use-names --methods ipt",
        "--weights ViT-L-14 openai --methods ipt",
        "--embeddings cars tiny e --methods ipt",
        "--max-phases 9 --methods ipt",
    ],
)
def test_main_rejects_a_flag_that_changes_no_run(run_experiment, capsys, flags):
    assert run_experiment(f"--table methods {flags}") == 2
    assert re.search(f"{flags.split()[0]} .*changes none", capsys.readouterr().err)


@pytest.mark.parametrize(
    "flags",
    ["--table 2 --methods nope", "--data nope", "--table 2 --methods ipt --set epochs=nope"],
)
def test_main_names_an_invalid_value(run_experiment, capsys, flags):
    assert run_experiment(flags) == 2
    assert "nope" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["ipt", "icarl"])
def test_main_reports_a_setting_of_the_wrong_type_in_one_line(run_experiment, capsys, method):
    assert run_experiment(f"--table 2 --methods {method} --set epochs=x") == 2
    out, err = capsys.readouterr()
    assert out == ""
    (line,) = err.splitlines()
    assert line.startswith("error: ")
    assert line.endswith("epochs must be a Python int, got 'x'")


def test_increment_protocol_puts_the_remainder_last():
    classes = list(range(196))
    phases = IncrementProtocol(base=50, increment=10).split_classes(classes)
    assert [label for phase in phases for label in phase] == classes
    assert [len(phase) for phase in phases] == [50, *[10] * 14, 6]
    assert IncrementProtocol(0, 100).split_classes(classes) == [classes[:100], classes[100:]]
    with pytest.raises(ValueError, match="--base must be below the class count 196, got 196"):
        IncrementProtocol(196, 10).split_classes(classes)


def test_base_and_increment_flags_give_the_column_heading(run_experiment):
    write_embeddings("e.npz")
    assert run_experiment("--data e.npz --methods mean --base 1 --increment 2") == 0
    assert [cell["setting"] for cell in read_final_cells()] == ["B1 Inc2"]
    assert [line["classes"] for line in read_phases_csv()] == ["1", "3", "4"]


# ---- Custom datasets and captions ----


def test_data_flag_runs_methods_that_train_on_images(run_experiment, tmp_path):
    directory = write_dataset(tmp_path / "custom", "abc", splits=("train", "val"))
    assert (
        run_experiment(
            f"--data {directory} --methods l2p icarl --epochs 1 --protocol PNI --phases 2"
        )
        == 0
    )
    assert list_finished_methods() == {"L2P", "iCaRL"}


@pytest.mark.parametrize(("flag", "expected"), [("", False), ("--use-names", True)])
def test_data_flag_uses_directory_names_only_on_request(run_experiment, tmp_path, flag, expected):
    directory = write_dataset(tmp_path / "custom", "abc")
    assert run_experiment(f"--data {directory} --methods ipt --increment 3 {flag}") == 0
    (record,) = read_records()
    assert record["settings"]["inputs"]["names"] == expected


def test_held_out_flag_accepts_class_directories_without_splits(run_experiment, tmp_path, capsys):
    directory = write_dataset(tmp_path / "custom", "abc", count=5) / "train"
    assert run_experiment(f"--data {directory} --methods mean") == 2
    assert "--held-out" in capsys.readouterr().err
    assert run_experiment(f"--data {directory} --methods mean --held-out") == 0
    assert {record["data"]["train"] for record in read_records()} == {12}
    assert {record["data"]["test"] for record in read_records()} == {3}


def test_caption_describes_the_held_out_split(run_experiment, tmp_path, capsys):
    patients = {f"{name}/{n}": 5 * index + n for index, name in enumerate("ab") for n in range(5)}
    directory = write_classes(tmp_path / "custom", patients, count=5)
    flags = f"--data {directory} --methods mean"
    assert run_experiment(f"{flags} --held-out") == 2
    assert "pass --group-depth N" in capsys.readouterr().err
    for depth, expected in (0, "a random fifth"), (1, "at directory depth 1, 20% of the images"):
        delete_output_files()
        assert run_experiment(f"{flags} --held-out --group-depth {depth}") == 0
        assert expected in read_cells()[0]["notes"]
        assert f"--group-depth {depth}" in read_cells()[0]["notes"]
    assert run_experiment("--table 2 --methods mean --group-depth 0") == 2
    assert "--group-depth without --held-out" in capsys.readouterr().err


def test_embeddings_with_unmatched_names_get_no_paper_result(run_experiment, monkeypatch):
    """The second file has the samples and labels of the first, and so reuses its record."""
    flowers = replace(PUBLISHED_DATASETS["flowers"], size=(4, 48, 48))
    monkeypatch.setitem(PUBLISHED_DATASETS, "flowers", flowers)
    monkeypatch.setitem(paper.EMBEDDING_DIMS, "ViT-B-32", 16)
    flags = "--table 1 --datasets flowers --methods joint --embeddings flowers ViT-B-32 e.npz"
    for names in flowers.list_class_names()[:4], list("abcd"):
        delete_output_files()
        write_embeddings("e.npz", names=names, text=np.eye(4, 16))
        assert run_experiment(flags) == 0
        cell = read_final_cells()[0]
        has_caveat = "may not be numbered as published" in cell["notes"]
        assert has_caveat == (names[0] == "a") == (not cell["paper"])


def test_caption_counts_duplicate_images_and_untested_classes(run_experiment, tmp_path):
    root = write_dataset(tmp_path / "custom", "abc")
    for copy, original in [("test/a/x", "a/0-0"), ("test/a/y", "a/0-1"), ("train/b/z", "c/0-0")]:
        (root / "train" / f"{original}.png").copy(root / f"{copy}.png")
    for path in (root / "test" / "c").iterdir():
        path.unlink()
    assert (
        run_experiment(f"--data {root} --methods mean --increment 1 --orders seed1 seed2 seed3")
        == 0
    )
    notes = read_cells()[0]["notes"]
    assert "test images that are also training images: 2 of 10." in notes
    assert "images that are in two classes: 1." in notes
    assert "classes without test images: 1." in notes
    assert "nan" not in read_output_file(".md")


def test_joint_method_adds_no_column_or_class_order(run_experiment):
    assert run_experiment("--table 2 --methods mean logistic --protocol PNI --phases 2") == 0
    assert {cell["setting"] for cell in read_cells()} == {"PNI 2"}
    assert "Class orders: podnet1." in read_cells()[0]["notes"]


# ---- Output files ----


def test_output_formats_escape_special_characters():
    assert [formatting.escape_csv(word) for word in ("@a", " -1", "a-b")] == ["'@a", "' -1", "a-b"]
    assert formatting.escape_latex("50% \\x & {y}") == r"50\% \textbackslash{}x \& \{y\}"
    assert formatting.escape_control_characters("a\tb\n\x1b") == r"a\tb\n\x1b"


def test_table_files_are_written_after_each_run(run_experiment, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(run_experiments.IPTPlus, "learn", raise_interrupt)
    assert run_experiment(f"{ONE_RUN} plus") == 130
    assert list_finished_methods() == {"IPT"}


def test_file_name_differs_for_each_setting_and_input_file(run_experiment):
    for directory in "ab":
        Path(directory).mkdir()
        write_embeddings(f"{directory}/e.npz")
    ipt_flags = "--methods ipt --increment 4 --set epochs=1"
    cars_flags = "--table 1 --datasets cars --methods mean --increment 4"
    commands = [
        f"--data a/e.npz {ipt_flags}",
        f"--data a/e.npz {ipt_flags} scale=5",
        f"--data a/e.npz {ipt_flags} --per-class 3",
        f"--data b/e.npz {ipt_flags}",
        f"{cars_flags} --embeddings cars ViT-B-32 a/e.npz",
        f"{cars_flags} --embeddings cars ViT-B-32 b/e.npz",
    ]
    for flags in commands:
        assert run_experiment(flags) == 0
    assert len(list(Path("results").glob("*.md"))) == len(commands)
    assert not Path("results/earlier").exists()


def test_files_of_an_older_release_are_preserved(run_experiment):
    """Its records have other names, and its tables do not list their records."""
    write_embeddings("e.npz")
    flags = "--data e.npz --methods mean"
    assert run_experiment(flags) == 0
    stem = next(Path("results").glob("*.md")).stem
    old_files = {
        Path("results", f"{stem}.md"): "# An old table",
        Path("results", f"{stem}-phases.csv"): "method,accuracy\nIPT,80\n",
        Path("results/records/data", f"{'0' * 32}-{'1' * 32}.json"): '{"size": [4, 48, 48]}',
    }
    for path, contents in old_files.items():
        path.write_text(contents)
    assert run_experiment(flags) == 0
    paths = [*Path("results").glob("earlier/*"), *Path("results").glob("records/data/*.json")]
    assert set(old_files.values()) <= {path.read_text("latin-1") for path in paths}
