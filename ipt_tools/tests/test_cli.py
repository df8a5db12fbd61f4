"""The `ipt` command, with a tiny ViT. test_cli_sync.py covers how `learn` tracks the images."""

import csv
import io
import json
import shutil
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import ipt
from ipt_tools import FastBackbone, IPTPlus, cli
from ipt_tools.cli.inference import BatchPredictor
from ipt_tools.tests.helpers import FIXTURES, write_classes
from test_ipt import make_clip

TRAIN = Path("train")
TEST = Path("test")


@pytest.fixture
def model_path(run_cli, new_model_flags):
    """A model of the classes "=cat" and "café" in TRAIN."""
    status, _, _ = run_cli(
        "learn", "m.ipt", write_classes(TRAIN, {"=cat": 0, "café": 1}), *new_model_flags
    )
    assert status == 0
    return Path("m.ipt")


def parse_labels(predict_output):
    return [line.split("\t")[1] for line in predict_output.splitlines()]


# ---- learn, rename and remove ----


@pytest.mark.parametrize(
    ("method", "model_class", "expected_message", "expected_count"),
    [("plus", IPTPlus, "from 3 more images", "7"), ("ipt", ipt.IPT, "3 new images NOT used", "4")],
)
def test_learn_extends_a_model(
    run_cli, new_model_flags, method, model_class, expected_message, expected_count
):
    run_cli(
        "learn",
        "m.ipt",
        write_classes(TRAIN, {"a": 0, "b": 1}),
        *new_model_flags,
        "--method",
        method,
    )
    model_class.load("m.ipt").save("m.ipt")  # The Python API must preserve the manifest.
    write_classes(TRAIN, {"b": 1, "c": 2}, count=3, seed=5)
    lines = sorted(run_cli("learn", "m.ipt", TRAIN)[1].splitlines())
    assert lines[0] == "a  unchanged; no new images"
    assert expected_message in lines[1]
    assert lines[2:] == ["c  learned from 3 images", "m.ipt has 3 classes."]
    status, out, err = run_cli("predict", "m.ipt", write_classes(TEST, {"a": 0, "c": 2}, seed=1))
    assert status == 0
    assert err == ""
    assert parse_labels(out) == [*"aaaacccc"]
    table = ["Class", "Images", "a", "4", "b", expected_count, "c", "3"]
    assert run_cli("info", "m.ipt")[1].split()[-10:] == ["classes", "3", *table]


def test_learn_rename_remove_predict_end_to_end(run_cli, new_model_flags):
    def learn_and_list_changes():
        status, out, err = run_cli("learn", "m.ipt", TRAIN, *new_model_flags)
        assert status == 0
        assert err == ""
        return [" ".join(line.split()) for line in out.splitlines() if "unchanged" not in line]

    write_classes(TRAIN, {"cat": 0, "dog": 1, "owl": 2, "chruch": 3}, count=10)
    assert learn_and_list_changes()[-1] == "m.ipt has 4 classes."
    write_classes(TRAIN, {"hen": 4, "ox": 5}, count=10)
    summary = "m.ipt has 6 classes."
    expected = ["hen learned from 10 images", "ox learned from 10 images", summary]
    assert learn_and_list_changes() == expected
    write_classes(TRAIN, {"cat": 0}, count=3, seed=1)
    shutil.copy("train/cat/0-0.png", "train/cat/copy.png")
    assert learn_and_list_changes() == ["cat learned from 3 more images", summary]
    Path("train/chruch").rename("train/church")
    assert learn_and_list_changes() == ["church renamed from chruch", summary]
    shutil.rmtree("train/owl")
    assert learn_and_list_changes()[-1] == summary
    assert run_cli("remove", "m.ipt", "owl")[1].splitlines()[-1] == "m.ipt has 5 classes."
    assert IPTPlus.load("m.ipt").statistics.counts.tolist() == [13, 10, 10, 10, 10]
    write_classes(TEST, {"church": 3}, seed=2)
    Image.new("RGB", (32, 32), "black").save("test/outlier.png")
    _, out, _ = run_cli("predict", "m.ipt", TEST, "--min-score", 0.5)
    assert parse_labels(out) == ["church"] * 4 + [""]


def test_learn_matches_a_class_name_in_decomposed_unicode(run_cli, model_path):
    Path("train/café").rename(unicodedata.normalize("NFD", "train/café"))
    before = model_path.read_bytes()
    assert "café  unchanged" in run_cli("learn", model_path, TRAIN)[1]
    assert model_path.read_bytes() == before


def test_learn_keeps_the_classes_of_concurrent_commands(run_cli, new_model_flags):
    def learn_class(index):
        directory = write_classes(Path(str(index)), {f"n{index}": index})
        return cli.main(["learn", "m.ipt", str(directory), *new_model_flags])

    with ThreadPoolExecutor() as executor:
        assert list(executor.map(learn_class, range(3))) == [0] * 3
    assert sorted(IPTPlus.load("m.ipt").classes) == ["n0", "n1", "n2"]


def test_unreadable_images_fail_learn_and_are_skipped_by_predict(run_cli, model_path):
    before = model_path.read_bytes()
    directory = write_classes(TRAIN, {"owl": 2}) / "owl"
    (directory / "truncated.png").write_bytes((directory / "0-0.png").read_bytes()[:200])
    (directory / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    status, _, err = run_cli("learn", model_path, TRAIN)
    assert status == 2
    assert "truncated.png" in err
    assert "phone.HEIC" in err
    assert model_path.read_bytes() == before
    status, out, err = run_cli("predict", model_path, "missing.jpg", directory)
    assert status == 1
    assert len(out.splitlines()) == 4
    assert len(err.splitlines()) == 3


@pytest.mark.parametrize(("flag", "value"), [("--method", "ipt"), ("--backbone", "ViT-B-32")])
def test_learn_rejects_another_method_or_backbone(run_cli, model_path, flag, value):
    status, _, err = run_cli("learn", model_path, TRAIN, flag, value)
    assert status == 2
    assert flag in err


@pytest.mark.parametrize(
    ("directories", "is_rejected"),
    [("Train/a Test/a", True), ("train/a test", True), ("train test", True), ("train bus", False)],
)
def test_learn_rejects_split_directories_as_classes(
    run_cli, new_model_flags, directories, is_rejected
):
    root = write_classes(Path("all"), {name: i for i, name in enumerate(directories.split())})
    _, _, err = run_cli("learn", "m.ipt", root, *new_model_flags)
    assert ("splits, not classes" in err) == is_rejected


def test_learn_rejects_nested_classes_before_loading_a_backbone(run_cli, monkeypatch):
    monkeypatch.setattr(ipt, "Backbone", None)
    write_classes(Path("root/images"), {"fish": 0, "dog": 1})
    status, _, err = run_cli("learn", "m.ipt", "root")
    assert status == 2
    assert f"pass {Path('root/images')}" in err


def test_learn_accepts_subdirectories_by_date(run_cli, new_model_flags):
    write_classes(TRAIN, {"cat/2024-05": 0, "cat/2024-06": 1, "dog": 2})
    assert "cat  learned from 8 images" in run_cli("learn", "m.ipt", TRAIN, *new_model_flags)[1]


def test_learn_normalizes_names_for_prompts_but_not_for_labels(
    run_cli, new_model_flags, tiny_backbone
):
    write_classes(TRAIN, {"001.Pink_Primrose": 0, "n01440764": 1})
    run_cli("learn", "m.ipt", TRAIN, *new_model_flags)
    model = IPTPlus.load("m.ipt", tiny_backbone)
    assert model.classes == ["001.Pink_Primrose", "n01440764"]
    expected = tiny_backbone.encode_text(["a photo of a pink primrose.", "a photo of a tench."])
    torch.testing.assert_close(model.statistics.text_embeddings, F.normalize(expected))


def test_learn_does_not_overwrite_another_kind_of_file(run_cli, new_model_flags):
    Path("notes.txt").write_text("text")
    assert run_cli("learn", "notes.txt", write_classes(TRAIN, {"a": 0}), *new_model_flags)[0] == 2
    assert Path("notes.txt").read_text() == "text"


@pytest.mark.parametrize("source", ["train/café/0-0.png", "train/hen/0-0.png"])
def test_learn_rejects_an_image_in_two_classes(run_cli, model_path, source):
    before = model_path.read_bytes()
    write_classes(TRAIN, {"hen": 2, "owl": 3})
    shutil.copy(source, "train/owl/copy.png")
    status, _, err = run_cli("learn", model_path, TRAIN)
    assert status == 2
    assert "copy.png is in two classes" in err
    assert model_path.read_bytes() == before


@pytest.mark.parametrize("method", ["plus", "ipt"])
def test_rename_and_remove_work_for_both_methods(run_cli, new_model_flags, method):
    write_classes(TRAIN, {"a": 0, "b": 1, "c": 2})
    run_cli("learn", "m.ipt", TRAIN, "--method", method, *new_model_flags)
    before = Path("m.ipt").read_bytes()
    status, _, err = run_cli("remove", "m.ipt", "a", "z")
    assert status == 2
    assert "no class 'z'" in err
    assert Path("m.ipt").read_bytes() == before
    assert run_cli("rename", "m.ipt", "c", "d")[0] == 0
    assert run_cli("remove", "m.ipt", "a")[0] == 0
    assert parse_labels(run_cli("predict", "m.ipt", TRAIN / "b", TRAIN / "c")[1]) == [*"bbbbdddd"]
    _, out, err = run_cli("rename", "m.ipt", "d", "b")
    if method == "plus":
        assert "merged with d" in out
    else:
        assert "cannot merge" in err


def test_rename_and_remove_work_on_a_format_1_model_of_embeddings(run_cli):
    shutil.copy(FIXTURES / "plus-v1.ipt", "m.ipt")
    assert run_cli("rename", "m.ipt", 0, 5)[0] == 0
    assert run_cli("remove", "m.ipt", 1)[0] == 0
    assert IPTPlus.load("m.ipt").classes == [5, 2]


# ---- predict and evaluate ----


def test_predict_finds_moved_weights_by_flag(run_cli, tiny_weights):
    shutil.copy(tiny_weights, "old.pt")
    write_classes(TRAIN, {"a": 0})
    run_cli("learn", "m.ipt", TRAIN, "--backbone", "tiny", "--weights", "old.pt")
    Path("old.pt").rename("new.pt")
    assert "old.pt" in run_cli("predict", "m.ipt", TRAIN)[2]
    assert run_cli("predict", "m.ipt", TRAIN, "--weights", "new.pt")[0] == 0


def test_predict_finds_moved_weights_of_another_input_size(run_cli, tiny_weights, tmp_path):
    weights_path = make_clip(tmp_path, "larger", image_size=48)
    paths = sorted(write_classes(TRAIN, {"a": 0, "b": 1}).glob("*/*.png"))
    model = IPTPlus(ipt.Backbone("tiny", weights_path, allow_resize=True))
    model.learn(paths, [path.parent.name for path in paths])
    model.save("m.ipt")
    _, expected_output, _ = run_cli("predict", "m.ipt", TRAIN)
    assert parse_labels(expected_output) == [*"aaaabbbb"]

    weights_path.rename("moved.pt")
    status, out, _ = run_cli("predict", "m.ipt", TRAIN, "--weights", "moved.pt")
    assert status == 0
    assert out == expected_output


def test_predict_writes_json_and_csv(run_cli, model_path):
    path = "train/=cat/0-0.png"
    rows = json.loads(run_cli("predict", model_path, path, "--json", "--top", 5)[1])
    assert [row["file"] for row in rows] == [path, path]
    assert [row["label"] for row in rows] == ["=cat", "café"]
    known = float(IPTPlus.load(model_path).known([path]))
    assert sum(row["score"] for row in rows) == pytest.approx(known, abs=1e-3)
    assert json.loads(run_cli("predict", model_path, "missing.jpg", "--json")[1]) == []
    (row,) = csv.DictReader(io.StringIO(run_cli("predict", model_path, path, "--csv")[1]))
    assert row["label"] == "'=cat"
    assert float(row["score"]) == rows[0]["score"]


def test_predict_reports_an_empty_directory(run_cli, model_path):
    TEST.mkdir()
    status, out, err = run_cli("predict", model_path, TEST, TRAIN)
    assert status == 1
    assert len(out.splitlines()) == 8
    assert err == "error: the directory test has no images\n"


def test_predict_writes_the_same_csv_to_a_windows_pipe_and_a_notebook(
    run_cli, model_path, monkeypatch
):
    run_cli("rename", model_path, "café", "猫")
    argv = ["predict", str(model_path), "train/=cat/0-0.png", "--csv", "--top", "2"]
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n")
    notebook = io.StringIO()
    for stream in pipe, notebook:
        monkeypatch.setattr(sys, "stdout", stream)
        assert cli.main(argv) == 0
    pipe.flush()
    assert pipe.buffer.getvalue().decode() == notebook.getvalue()
    assert "猫" in notebook.getvalue()
    assert "\r\r" not in notebook.getvalue()


def test_predict_reports_gpu_out_of_memory_in_one_line(run_cli, model_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FastBackbone, "batches", raise_out_of_memory)
    status, _, err = run_cli("predict", model_path, TRAIN)
    assert status == 2
    assert err.count("\n") == 1
    assert "out of memory" in err


def test_batch_predictor_consumes_its_input_lazily(model_path):
    paths = iter([Path("train/café/0-0.png")] * 1000)
    next(BatchPredictor(IPTPlus.load(model_path).scores)(paths))
    assert list(paths)


def test_evaluate_matches_classes_by_name(run_cli, model_path):
    write_classes(TEST, {"café": 1}, count=3, seed=1)
    write_classes(TEST, {"café": 0}, count=1, seed=2)
    rows = [line.split() for line in run_cli("evaluate", model_path, TEST)[1].splitlines()]
    assert rows[1] == ["café", "3/4", "75.0%"]
    assert rows[-1] == ["café", "=cat", "1"]
    assert "['owl']" in run_cli("evaluate", model_path, write_classes(TEST, {"owl": 2}))[2]


def test_evaluate_with_unknown_counts_the_images_that_predict_labels(run_cli, model_path):
    write_classes(TEST, {"=cat": 0, "café": 1}, count=3, seed=1)
    unknown = write_classes(Path("other"), {"owl": 2, "fox/young": 3, "similar": 1}, seed=2)
    status, out, _ = run_cli("evaluate", model_path, TEST, "--unknown", unknown)
    assert status == 0
    rows = [line.split() for line in out.partition("--min-score")[2].splitlines()[1:]]
    assert len(rows) == 5
    assert "training images: 8 of 8" in run_cli("evaluate", model_path, TEST, "--unknown", TRAIN)[1]
    assert rows[0][3] not in ("0/12", "12/12")
    for min_score, known_count, _, unknown_count, _ in rows[::2]:
        for directory, count in (TEST, known_count), (unknown, unknown_count):
            predictions = run_cli("predict", model_path, directory, "--min-score", min_score)[1]
            labels = parse_labels(predictions)
            assert count == f"{sum(map(bool, labels))}/{len(labels)}"


@pytest.mark.parametrize(
    ("unknown", "message"),
    [("absent", "not a directory"), ("empty", "has no images"), (".", "both have")],
)
def test_evaluate_rejects_an_invalid_unknown_directory(run_cli, model_path, unknown, message):
    Path("empty").mkdir()
    status, out, err = run_cli("evaluate", model_path, TRAIN, "--unknown", unknown)
    assert (status, out) == (2, "")
    assert message in err


def test_evaluate_with_unknown_rejects_ipt_and_an_unlearned_test_class(run_cli, new_model_flags):
    write_classes(TRAIN, {"a": 0, "b": 1})
    run_cli("learn", "m.ipt", TRAIN, *new_model_flags, "--method", "ipt")
    flags = ["--unknown", write_classes(Path("other"), {"c": 2})]
    assert "needs IPT+" in run_cli("evaluate", "m.ipt", TRAIN, *flags)[2]
    assert "['d']" in run_cli("evaluate", "m.ipt", write_classes(TEST, {"d": 3}), *flags)[2]


def test_predict_asks_for_more_images_than_one(run_cli, new_model_flags):
    run_cli("learn", "m.ipt", write_classes(TRAIN, {"a": 0}, count=1), *new_model_flags)
    status, out, err = run_cli("predict", "m.ipt", TRAIN, "--csv")
    assert (status, out) == (2, "")
    assert "learn more images" in err
    assert run_cli("evaluate", "m.ipt", TRAIN)[0] == 0


def test_evaluate_counts_training_images_and_accepts_an_empty_class(run_cli, model_path):
    write_classes(TEST, {"café": 1}, count=3, seed=1)
    Path("test/=cat").mkdir()
    assert "training images" not in run_cli("evaluate", model_path, TEST)[1]
    shutil.copy("train/café/0-0.png", "test/café")
    Image.open("train/café/0-1.png").save("test/café/other format.bmp")
    status, out, _ = run_cli("evaluate", model_path, TEST)
    assert status == 0
    assert out.endswith("also training images: 2 of 5.\n")


def test_build_parser_does_not_import_torch():
    program = "import sys, ipt_tools.cli as c; c.build_parser(); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], cwd=FIXTURES.parents[2]).returncode == 0
