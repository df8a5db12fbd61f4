"""`ipt learn` keeps a model in sync with images that are moved, edited or deleted."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image

import ipt
from ipt_tools import IPTPlus
from ipt_tools.cli import hashing
from ipt_tools.image_directories import configure_pillow
from ipt_tools.tests.helpers import (
    FIXTURES,
    assert_statistics_close,
    write_classes,
    write_fixture_weights,
)
from test_ipt import make_images

TRAIN = Path("train")
MODEL = Path("m.ipt")
UNCHANGED = "unchanged; no new images"


@pytest.fixture
def run_learn(run_cli, new_model_flags):
    """Runs `ipt learn`, which must succeed. Returns its per-class lines, with single spaces."""

    def run_command(*flags):
        status, out, err = run_cli("learn", MODEL, TRAIN, *(flags or new_model_flags))
        assert err == ""
        assert status == 0
        return [" ".join(line.split()) for line in out.splitlines()[:-1]]

    return run_command


@pytest.fixture
def run_failing_learn(run_cli):
    """Runs `ipt learn`, which must fail and leave the model unchanged. Returns its stderr."""

    def run_command(*flags):
        before = MODEL.read_bytes()
        status, _, err = run_cli("learn", MODEL, TRAIN, *flags)
        assert status == 2
        assert MODEL.read_bytes() == before
        return err

    return run_command


def assert_model_matches_directories(atol=1e-5):
    """Compare MODEL with one that learns TRAIN from scratch."""
    model = IPTPlus.load(MODEL)
    expected = IPTPlus(model.backbone)
    paths = sorted(TRAIN.glob("*/*"))
    expected.learn(paths, [path.parent.name for path in paths])
    assert sorted(model.classes) == expected.classes
    assert_statistics_close(model, expected, atol)


def assert_all_unchanged(lines):
    assert {line.partition(" ")[2] for line in lines} == {UNCHANGED}


def move_image(relative_path, class_name):
    (TRAIN / class_name).mkdir(exist_ok=True)
    (TRAIN / relative_path).rename(TRAIN / class_name / relative_path.replace("/", " "))


def rename_directory(old, new):
    (TRAIN / old).rename(TRAIN / new)


def swap_directories(first, second):
    rename_directory(first, "temporary")
    rename_directory(second, first)
    rename_directory("temporary", second)


@contextmanager
def hide_path(relative_path):
    """Keep a file or directory out of TRAIN for the duration of the block."""
    hidden_path = (TRAIN / relative_path).rename("hidden")
    yield
    hidden_path.rename(TRAIN / relative_path)


def add_near_duplicates():
    for index in range(3):
        frame = Image.open(TRAIN / "cat/0-0.png")
        frame.putpixel((index, 0), (0, 0, 0))
        frame.save(TRAIN / f"cat/frame{index}.png")


def save_with_exif(image, path, orientation=1, caption="a caption"):
    configure_pillow()
    exif = Image.Exif()
    exif.update({ExifTags.Base.ImageDescription: caption, ExifTags.Base.Orientation: orientation})
    image.save(path, exif=exif.tobytes())


def edit_metadata(path, orientation=1):
    save_with_exif(Image.open(path).copy(), path, orientation)


# ---- Moved images ----


@pytest.mark.parametrize(("image_count", "target"), [(5, "dog"), (5, "owl"), (100, "dog")])
def test_sync_moves_an_image_between_classes(run_learn, image_count, target):
    write_classes(TRAIN, {"cat": 0, "dog": 1}, image_count)
    run_learn()
    move_image("cat/0-0.png", target)
    lines = [line for line in run_learn() if line.startswith("cat")]
    assert lines == [f"cat 1 image moved to {target}"]
    assert_model_matches_directories()
    assert_all_unchanged(run_learn())


@pytest.mark.parametrize("moved_path", ["cat/0-0.png", "cat/frame0.png"])
def test_sync_keeps_deleted_images_when_it_moves_another(run_learn, moved_path):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    add_near_duplicates()
    run_learn()
    with hide_path("cat/0-1.png"):
        move_image(moved_path, "dog")
        run_learn()
    assert_model_matches_directories()


def test_sync_moves_an_image_whose_orientation_changed(run_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    edit_metadata(TRAIN / "cat/0-0.png", orientation=6)
    move_image("cat/0-0.png", "dog")
    run_learn()
    assert_model_matches_directories()


def test_sync_rejects_moving_an_edited_image_while_others_are_missing(run_learn, run_failing_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    with hide_path("cat/0-1.png"):
        edit_metadata(TRAIN / "cat/0-0.png", orientation=6)
        run_learn()
        move_image("cat/0-2.png", "dog")  # An unedited image of that class can still move.
        run_learn()
        move_image("cat/0-0.png", "dog")
        assert "0-0.png has changed since it was learned" in run_failing_learn()
    run_learn()
    assert_model_matches_directories()


def test_sync_swaps_the_images_but_not_the_names_of_swapped_directories(run_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    expected_text = IPTPlus.load(MODEL).statistics.text_embeddings
    swap_directories("cat", "dog")
    run_learn()
    assert_model_matches_directories()
    torch.testing.assert_close(IPTPlus.load(MODEL).statistics.text_embeddings, expected_text)


def test_sync_removes_a_class_whose_images_have_all_moved(run_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1, "owl": 2})
    run_learn()
    for index in range(4):
        move_image(f"cat/0-{index}.png", "dog")
    assert "cat removed, since it has no image left" in run_learn()
    assert_model_matches_directories()


@pytest.mark.parametrize(
    "change", [partial(swap_directories, "cat", "dog"), partial(rename_directory, "cat", "owl")]
)
def test_sync_rejects_a_possible_rename_with_most_images_missing(
    run_learn, run_failing_learn, change
):
    write_classes(TRAIN, {"cat": 0, "dog": 1}, count=5)
    run_learn()
    for index in range(3):
        (TRAIN / f"cat/0-{index}.png").unlink()
    change()
    error = run_failing_learn()
    assert "`ipt rename` 'cat'" in error
    assert "loses its 3 missing images" in error


@pytest.mark.parametrize(
    "change", [partial(move_image, "cat/0-0.png", "dog"), partial(swap_directories, "cat", "dog")]
)
def test_sync_rejects_a_move_for_ipt_and_its_remedy_works(
    run_cli, new_model_flags, run_learn, run_failing_learn, change
):
    write_classes(TRAIN, {"cat": 0, "dog": 1, "owl": 2})
    run_learn(*new_model_flags, "--method", "ipt")
    (TRAIN / "cat/0-1.png").unlink()
    change()
    error = run_failing_learn()
    assert "the whole class 'cat', and learn again. That loses its 1 missing image." in error
    assert "the whole class 'dog', and learn again. That loses no image." in error
    run_cli("remove", MODEL, "cat", "dog")
    assert [line.split()[1] for line in run_learn()] == ["learned", "learned", "unchanged;"]


# ---- Metadata ----


def hash_file(path, known_hashes=()):
    return hashing.hash_pixels(path.read_bytes(), known_hashes)


def test_hash_pixels_ignores_jpeg_metadata(tmp_path):
    image, other_image = make_images([0], 2)[0]
    image.save(tmp_path / "plain.jpg")
    image.save(tmp_path / "tagged.jpg", comment="a caption", icc_profile=b"a profile")
    other_image.save(tmp_path / "other.jpg")
    assert hash_file(tmp_path / "plain.jpg") == hash_file(tmp_path / "tagged.jpg")
    assert hash_file(tmp_path / "plain.jpg") != hash_file(tmp_path / "other.jpg")


def test_hash_pixels_ignores_a_heic_thumbnail(tmp_path):
    configure_pillow()
    image = make_images([0], 1)[0][0].resize((640, 640))
    options = {"enc_params": {"preset": "ultrafast"}}
    image.save(tmp_path / "plain.heic", **options)
    image.save(tmp_path / "with thumbnail.heic", thumbnails=[320], **options)
    assert hash_file(tmp_path / "plain.heic") == hash_file(tmp_path / "with thumbnail.heic")


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "avif", "tif", "heic"])
def test_hash_pixels_ignores_the_orientation_tag_but_not_rotated_pixels(tmp_path, extension):
    path = tmp_path / f"image.{extension}"
    image = make_images([0], 1)[0][0].resize((35, 21))
    hashes = set()
    for orientation in range(1, 9):
        save_with_exif(image, path, orientation)
        hashes.add(hash_file(path))
    assert len(hashes) == 1
    for transpose in Image.Transpose:
        save_with_exif(image.transpose(transpose), path)
        assert hash_file(path, hashes) not in hashes


@pytest.mark.parametrize("method", ["plus", "ipt"])
def test_sync_recognizes_images_with_edited_metadata(new_model_flags, run_learn, method):
    write_classes(TRAIN, {"cat": 0, "dgo": 1})
    run_learn(*new_model_flags, "--method", method)
    before = MODEL.read_bytes()
    for path in TRAIN.glob("*/*"):
        edit_metadata(path)
    assert run_learn() == [f"cat {UNCHANGED}", f"dgo {UNCHANGED}"]
    assert MODEL.read_bytes() == before
    rename_directory("dgo", "dog")
    assert run_learn() == ["dog renamed from dgo", f"cat {UNCHANGED}", f"dog {UNCHANGED}"]


@pytest.mark.parametrize("extension", ["tif", "heic"])
def test_sync_recognizes_an_image_with_a_new_orientation_tag(run_learn, extension):
    path = write_classes(TRAIN, {"cat": 0}) / "cat" / f"image.{extension}"
    image = make_images([0], 1, seed=1)[0][0]
    save_with_exif(image, path, orientation=6)
    run_learn()
    save_with_exif(image, path, orientation=3)
    assert_all_unchanged(run_learn())


@pytest.mark.parametrize("extension", ["tif", "heic"])
def test_sync_recognizes_a_hash_that_has_the_orientation_applied(run_learn, monkeypatch, extension):
    path = write_classes(TRAIN, {"cat": 0}) / "cat" / f"image.{extension}"
    image = make_images([0], 1, seed=1)[0][0]
    save_with_exif(image, path, orientation=6)
    with monkeypatch.context() as version_0_4:
        version_0_4.setattr(hashing, "undo_orientation", lambda image, _: image)
        run_learn()
    save_with_exif(image, path, orientation=6, caption="edited")
    assert_all_unchanged(run_learn())


def test_sync_does_not_decode_a_known_file_again(run_learn, monkeypatch):
    write_classes(TRAIN, {"cat": 0})
    run_learn()
    calls = []
    monkeypatch.setattr(hashing, "hash_pixels", lambda *arguments: calls.append(arguments))
    assert_all_unchanged(run_learn())
    assert calls == []


# ---- Deleted images, and the model file ----


def test_sync_keeps_and_reports_deleted_images(run_cli, run_learn, run_failing_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1, "owl": 2})
    run_learn()
    for path in [TRAIN / "cat/0-0.png", *TRAIN.glob("dog/*")]:
        path.unlink()
    shutil.rmtree(TRAIN / "owl")
    cat, dog, owl = [line for line in run_learn() if UNCHANGED not in line]
    assert cat.startswith("cat 1 image missing from its directory")
    assert cat.endswith("`ipt remove` the class, then learn again")
    assert dog.startswith("dog 4 images missing")
    assert owl.startswith("owl 4 images missing")
    assert run_cli("info", MODEL)[1].split()[-6:] == ["cat", "4", "dog", "4", "owl", "4"]
    (TRAIN / "hen").mkdir()
    assert "hen has no images" in run_failing_learn()


def test_sync_accepts_only_known_classes_without_images(
    run_cli, new_model_flags, run_learn, run_failing_learn
):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    before = MODEL.read_bytes()
    for path in TRAIN.glob("*/*"):
        path.unlink()
    assert sum("4 images missing" in line for line in run_learn()) == 2
    assert MODEL.read_bytes() == before
    assert "cat has no " in run_cli("learn", "new.ipt", TRAIN, *new_model_flags)[2]
    (TRAIN / "hen").mkdir()
    assert "hen has no images" in run_failing_learn()
    assert "has no class " in run_cli("learn", MODEL, TRAIN / "hen")[2]


def test_edit_rejects_a_read_only_model_before_loading_a_backbone(
    run_cli, run_learn, run_failing_learn, monkeypatch
):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    MODEL.chmod(0o444)
    write_classes(TRAIN, {"owl": 2})
    assert run_cli("predict", MODEL, TRAIN / "owl")[0] == 0
    monkeypatch.setattr(ipt, "Backbone", None)
    assert "m.ipt is read-only" in run_failing_learn()
    assert "m.ipt is read-only" in run_cli("remove", MODEL, "cat")[2]


def test_edit_deletes_the_temporary_file_of_a_killed_save(run_cli, run_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1, "owl": 2})
    run_learn()
    program = "import ipt, os, sys; os.fsync = os._exit; ipt.write_atomically(sys.argv[1], b'x')"
    subprocess.run([sys.executable, "-c", program, MODEL.resolve()], cwd=Path(ipt.__file__).parent)
    assert len(list(Path().glob(".*.tmp"))) == 1
    assert run_cli("remove", MODEL, "owl")[0] == 0
    assert not list(Path().glob(".*.tmp"))


# ---- Changes through the Python API ----


@contextmanager
def edit_through_api(backbone=None):
    model = IPTPlus.load(MODEL, backbone)
    yield model
    model.save(MODEL)


def test_sync_follows_an_api_rename(run_learn):
    write_classes(TRAIN, {"cat": 0, "dgo": 1})
    run_learn()
    with edit_through_api() as model:
        model.rename("dgo", "dog")
    rename_directory("dgo", "dog")
    assert run_learn() == [f"cat {UNCHANGED}", f"dog {UNCHANGED}"]


def test_sync_relearns_a_class_after_an_api_remove(run_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    with edit_through_api() as model:
        model.remove("dog")
    assert run_learn()[1] == "dog learned from 4 images"
    assert_model_matches_directories()


def test_sync_does_not_treat_api_remove_and_learn_as_merge(run_cli, run_learn, run_failing_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1}, count=6)
    run_learn()
    with edit_through_api() as model:
        model.remove("dog")
        model.learn(make_images([0], 6, seed=3)[0], ["cat"] * 6)
    expected = "'dog', which the Python API has since either removed or merged into 'cat'"
    assert expected in run_failing_learn()
    assert run_cli("remove", MODEL, "dog")[0] == 0
    assert run_learn()[1] == "dog learned from 6 images"
    write_classes(TRAIN, {"cat": 0}, count=6, seed=3)
    assert_model_matches_directories()


def test_sync_never_relearns_the_images_of_an_api_merge(run_cli, run_learn, run_failing_learn):
    write_classes(TRAIN, {"cat": 0, "kitten": 1})
    run_learn()
    with edit_through_api() as model:
        model.rename("kitten", "cat")
    hidden_directory = (TRAIN / "kitten").rename("hidden")
    write_classes(TRAIN, {"owl": 2})
    assert run_learn()[1] == "owl learned from 4 images"
    for path in hidden_directory.iterdir():
        path.rename(TRAIN / "cat" / f"kitten {path.name}")
    assert "If it was merged" in run_failing_learn()
    run_cli("remove", MODEL, "cat")
    run_learn()
    assert_model_matches_directories()


def test_sync_skips_a_class_that_the_api_recreated(run_learn, run_failing_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    with edit_through_api() as model:
        model.remove("cat")
        model.learn(make_images([5], 4)[0], ["cat"] * 4)
    assert run_learn()[0].startswith("cat skipped: created or modified through the Python API")
    move_image("dog/0-0.png", "cat")
    expected = "class 'cat', and learn again. That loses what it learned through the Python API"
    assert expected in run_failing_learn()


def test_sync_rejects_a_move_that_would_lose_images_added_by_the_api(run_learn, run_failing_learn):
    write_classes(TRAIN, {"cat": 0, "dog": 1})
    run_learn()
    with edit_through_api() as model:
        model.learn(make_images([0], 2, seed=3)[0], ["cat"] * 2)
    write_classes(TRAIN, {"cat": 0}, count=1, seed=4)
    assert run_learn()[0] == "cat learned from 1 more image"
    move_image("cat/0-0.png", "dog")
    assert "That loses what it learned through the Python API" in run_failing_learn()


# ---- Models of earlier releases ----


@pytest.fixture
def fixture_flags(run_cli, tmp_path):
    """Unpacks the training images of the command-*.ipt fixtures, and returns their flags."""
    shutil.unpack_archive(FIXTURES / "command-v2.zip")
    return ["--weights", write_fixture_weights(tmp_path), "--device", "cpu"]


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def tolerance(request, monkeypatch):
    """Simulates a CPU with or without bfloat16, whose features differ more from the saved ones."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": request.param})
    return 1e-2 if request.param else 1e-3


@pytest.mark.parametrize("method", ["plus", "ipt"])
@pytest.mark.parametrize("version", ["v2", "v3", "0.4"])
def test_sync_recognizes_the_images_of_an_older_model(
    run_cli, run_learn, fixture_flags, method, version
):
    shutil.copy(FIXTURES / f"command-{method}-{version}.ipt", MODEL)
    assert run_cli("info", MODEL)[1].split()[-6:] == ["cat", "6", "dog", "6", "owl", "6"]
    _, out, _ = run_cli("evaluate", MODEL, TRAIN, *fixture_flags)
    assert "18/18" in out
    assert "training images: 18 of 18" in out
    assert_all_unchanged(run_learn(*fixture_flags))
    for path in TRAIN.glob("*/*"):
        edit_metadata(path)
    rename_directory("owl", "hen")
    lines = run_learn(*fixture_flags)
    assert lines[0] == "hen renamed from owl"
    assert_all_unchanged(lines[1:])


@pytest.mark.parametrize("version", ["v2", "v3", "0.4"])
def test_sync_moves_an_image_in_an_older_model(run_learn, fixture_flags, tolerance, version):
    shutil.copy(FIXTURES / f"command-plus-{version}.ipt", MODEL)
    move_image("cat/0-0.png", "dog")
    assert "cat 1 image moved to dog" in run_learn(*fixture_flags)
    assert_model_matches_directories(tolerance)


def test_sync_detects_an_api_merge_in_a_format_2_model(run_learn, run_failing_learn, fixture_flags):
    shutil.copy(FIXTURES / "command-plus-v2.ipt", MODEL)
    with edit_through_api(ipt.Backbone("old", "old.pt")) as model:
        model.rename("owl", "cat")
    assert "was learned as 'owl'" in run_failing_learn(*fixture_flags)
    with hide_path("owl"):
        assert_all_unchanged(run_learn(*fixture_flags))  # This saves the manifest in format 3.
    assert "was learned as 'owl'" in run_failing_learn(*fixture_flags)


def test_sync_moves_a_collapsed_near_duplicate_only_if_no_image_is_missing(
    run_cli, run_learn, run_failing_learn, fixture_flags, tolerance
):
    """The release that wrote this model counted near-duplicates as one sample."""
    shutil.copy(FIXTURES / "command-burst-v3.ipt", MODEL)
    add_near_duplicates()
    assert_all_unchanged(run_learn(*fixture_flags))
    assert run_cli("info", MODEL)[1].split()[-6:-4] == ["cat", "6"]
    move_image("cat/frame0.png", "dog")
    with hide_path("cat/0-1.png"):
        assert "counted some images of 'cat' as one" in run_failing_learn(*fixture_flags)
    run_learn(*fixture_flags)
    assert_model_matches_directories(tolerance)
