"""Saved models: atomic writes, integrity checks, backbone checks and older file formats."""

import errno
import hashlib
import io
import os
import pickle
from dataclasses import replace
from pathlib import Path

import open_clip
import pytest
import torch

import ipt
import ipt_tools
from ipt_tools.locks import remove_temporary_files
from ipt_tools.tests.helpers import FIXTURES, write_fixture_weights
from test_ipt import (
    FAST_CONFIG,
    PROMPT_CONFIG,
    assert_models_equal,
    make_clip,
    make_embeddings,
    make_images,
    train_model,
)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.ipt"


@pytest.mark.parametrize("config", [FAST_CONFIG, PROMPT_CONFIG])
def test_load_resumes_like_an_uninterrupted_run(tiny_backbone, model_path, config):
    model = ipt.IPT(config, tiny_backbone)
    model.learn(*make_images([0, 1]))
    model.save(model_path)
    assert model_path.stat().st_size < 10_000
    assert ipt.IPT.load(model_path).backbone.identity == tiny_backbone.identity
    loaded = ipt.IPT.load(model_path, tiny_backbone)
    model.learn(*make_images([2, 3]))
    loaded.learn(*make_images([2, 3]))
    assert_models_equal(model, loaded)


# ---- File integrity ----


def test_load_rejects_truncation_and_flipped_bits(model_path):
    train_model().save(model_path)
    data = model_path.read_bytes()
    for offset in range(0, len(data), 23):
        flipped = data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
        for damaged in data[:offset], flipped:
            model_path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"model\.ipt is damaged"):
                ipt.IPT.load(model_path)


def test_load_rejects_a_newer_format(model_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ipt, "FORMAT", ipt.FORMAT + 1)
        train_model().save(model_path)
    with pytest.raises(ValueError, match=r"model\.ipt has the newer format"):
        ipt.IPT.load(model_path)


def test_load_does_not_execute_pickled_code(model_path, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    archive = io.BytesIO()
    torch.save(Payload(), archive)
    checksum = hashlib.sha256(archive.getvalue()).digest()
    model_path.write_bytes(ipt.MAGIC + checksum + archive.getvalue())
    with pytest.raises(pickle.UnpicklingError):
        ipt.IPT.load(model_path)
    assert not (tmp_path / "executed").exists()


def test_save_rejects_notes_that_load_could_not_read(model_path, tmp_path):
    model = train_model()
    model.notes["source"] = tmp_path
    with pytest.raises(ValueError, match=r"cannot save.*plain values, got.*Path"):
        model.save(model_path)
    assert not list(tmp_path.iterdir())


def test_save_keeps_the_old_file_on_a_full_disk(model_path, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_model().save(model_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*model\.ipt"):
        train_model(phases=[[7]]).save(model_path)
    assert_models_equal(ipt.IPT.load(model_path, device="cpu"), train_model())
    assert list(tmp_path.iterdir()) == [model_path]


def test_remove_temporary_files_deletes_only_those_of_its_path(tmp_path, monkeypatch):
    def raise_interrupt(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_interrupt)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # A killed process cannot clean up.
        for name in "model[1].ipt", "other.ipt":
            with pytest.raises(KeyboardInterrupt):
                train_model().save(tmp_path / name)
    assert len(list(tmp_path.glob(".*"))) == 2
    remove_temporary_files(tmp_path / "model[1].ipt")
    assert len(list(tmp_path.glob(".*"))) == 1


def test_atomic_write_succeeds_during_a_concurrent_write(tmp_path, monkeypatch):
    def write_concurrently(descriptor):
        monkeypatch.undo()
        ipt.write_atomically(tmp_path / "file", b"fast")

    monkeypatch.setattr(os, "fsync", write_concurrently)
    ipt.write_atomically(tmp_path / "file", b"slow")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"slow"]


# ---- State dicts ----


@pytest.mark.parametrize("count", [0, 5])
def test_load_state_dict_rejects_another_example_prototype_count(count):
    model = train_model()
    state = train_model(replace(FAST_CONFIG, examples_per_class=count)).state_dict()
    with pytest.raises(ValueError, match=f"has {count} example prototypes.*the model has 3"):
        model.load_state_dict(state)
    assert_models_equal(model, train_model())


def test_load_state_dict_requires_a_tuner_in_both_or_neither(tiny_backbone):
    prompted = ipt.IPT(PROMPT_CONFIG, tiny_backbone)
    prompted.learn(*make_images([0]))
    unprompted = ipt.IPT(FAST_CONFIG, tiny_backbone)
    unprompted.learn(*make_images([1]))
    with pytest.raises(ValueError, match="has no tuner"):
        prompted.load_state_dict(unprompted.state_dict())
    with pytest.raises(ValueError, match="has a tuner"):
        unprompted.load_state_dict(prompted.state_dict())
    assert prompted.classes == [0]
    assert unprompted.classes == [1]


# ---- The backbone ----


def test_load_accepts_moved_weights_and_rejects_other_weights(model_path, tmp_path):
    weights_path = make_clip(tmp_path, "custom")
    model = ipt.IPT(FAST_CONFIG, ipt.Backbone("custom", weights_path))
    model.learn(*make_images([0, 1]))
    model.save(model_path)
    moved_path = weights_path.rename(tmp_path / "moved.pt")
    with pytest.raises(ValueError, match=r"model\.ipt needs its backbone.*custom\.pt"):
        ipt.IPT.load(model_path)
    assert_models_equal(ipt.IPT.load(model_path, ipt.Backbone("custom", moved_path)), model)
    make_clip(tmp_path, "custom", seed=1)
    with pytest.raises(ValueError, match=r"model\.ipt was trained on other weights"):
        ipt.IPT.load(model_path)


def test_load_rejects_the_same_weights_at_another_image_size(model_path, tmp_path):
    """The weights of a convolutional encoder do not depend on the image size."""

    def make_backbone(image_size):
        config = {"timm_model_name": "test_convnext", "timm_pool": "", "image_size": image_size}
        return ipt.Backbone("sized", make_clip(tmp_path, "sized", **config))

    ipt.IPT(backbone=make_backbone(32)).save(model_path)
    ipt.IPT.load(model_path, make_backbone([32, 32]))
    with pytest.raises(ValueError, match="other weights or preprocessing"):
        ipt.IPT.load(model_path, make_backbone(64))


def test_load_rejects_other_preprocessing_or_batch_statistics(model_path, tmp_path, monkeypatch):
    weights_path = make_clip(tmp_path, "resnet", layers=[1, 1, 1, 1], width=8, head_width=64)
    ipt.IPT(backbone=ipt.Backbone("resnet", weights_path)).save(model_path)
    ipt.IPT.load(model_path)
    with monkeypatch.context() as patch:
        patch.setattr(open_clip, "get_pretrained_cfg", lambda *_: {"mean": (0.5, 0.5, 0.5)})
        with pytest.raises(ValueError, match="other weights or preprocessing"):
            ipt.IPT.load(model_path)
    state = torch.load(weights_path)
    state["visual.bn1.running_mean"] += 1
    torch.save(state, weights_path)
    with pytest.raises(ValueError, match="other weights or preprocessing"):
        ipt.IPT.load(model_path)


# ---- Files of earlier releases, whose notes hold the outputs that the release computed ----


@pytest.fixture(scope="module", params=[ipt.Backbone, ipt_tools.FastBackbone])
def fixture_backbone(request, tmp_path_factory):
    weights_path = write_fixture_weights(tmp_path_factory.mktemp("old"))
    return request.param("old", weights_path, device="cpu", precision=torch.float32)


def assert_recorded_scores(model, inputs, key="scores", atol=1e-5):
    expected = torch.tensor(model.notes[key])
    torch.testing.assert_close(model.scores(inputs), expected, atol=atol, rtol=0)


def test_load_opens_a_format_1_model():
    model = ipt_tools.load(FIXTURES / "ipt-v1.ipt")
    assert model.predict([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]) == ["cat", "dog", "café"]
    assert model.config.seed == 7
    assert model.bank.examples.shape == (3, 2, 4)
    assert model.notes == {"by": "a test"}
    model.learn([[0, 0, 0, 1]], ["owl"])
    assert model.predict([[0, 0, 0, 1]]) == ["owl"]


def test_load_converts_settings_that_config_rejects():
    """The model was created with freeze_old_categories=1 and rate_drops=(0, 2.0, 2.5)."""
    model = ipt.IPT.load(FIXTURES / "ipt-v3.ipt", device="cpu")
    assert model.config == replace(FAST_CONFIG, freeze_old_categories=True, rate_drops=(2,))
    model.learn(*make_embeddings([3, 4]))
    assert_recorded_scores(
        model, make_embeddings([0, 4], count=2, seed=1)[0], "scores after 3 and 4"
    )


def test_load_reproduces_the_scores_of_format_1_prompts(fixture_backbone, tiny_backbone):
    model = ipt_tools.load(FIXTURES / "prompts-v1.ipt", fixture_backbone)
    assert_recorded_scores(model, make_images([0, 1], seed=1)[0])
    with pytest.raises(ValueError, match="other weights"):
        ipt_tools.load(FIXTURES / "prompts-v1.ipt", tiny_backbone)


@pytest.mark.parametrize(
    "name",
    ["fixed-v1", "fixed-v2", "fixed-v3", "fixed-0.4", "prompts-v2", "prompts-v3", "prompts-0.4"],
)
def test_load_reproduces_the_scores_of_an_older_model_and_resumes(
    fixture_backbone, model_path, name
):
    model = ipt.IPT.load(FIXTURES / f"{name}.ipt", fixture_backbone)
    assert_recorded_scores(model, make_images([0, 1, 2], seed=1)[0])
    assert model.config.repeat_small_phases
    model.learn(*make_images([3]))
    model.save(model_path)
    assert ipt.IPT.load(model_path, fixture_backbone).classes == [0, 1, 2, 3]


@pytest.mark.parametrize(("method", "tolerance"), [("ipt", 1e-5), ("plus", 1e-3)])
def test_load_reproduces_the_scores_of_a_cli_model(fixture_backbone, method, tolerance):
    """The scores of IPT+ were recorded with full counts, since 0.4 reduced these by mistake."""
    model = ipt_tools.load(FIXTURES / f"command-{method}-0.4.ipt", fixture_backbone)
    assert_recorded_scores(model, make_images([0, 1, 2], seed=1)[0], atol=tolerance)


def test_format_1_plus_model_resumes_without_intermediate_features(fixture_backbone, model_path):
    model = ipt_tools.load(FIXTURES / "pictures-v1.ipt", fixture_backbone)
    assert model.predict(make_images([0, 1], seed=1)[0]) == model.notes["predicted"]
    model.learn(*make_images([1, 2], seed=2))
    model.rename(0, 7)
    model.remove(1)
    model.save(model_path)
    model = ipt_tools.load(model_path, fixture_backbone)
    assert model.statistics.means.shape == (2, 16)
    assert model.predict(make_images([0, 2], seed=1)[0]) == [7] * 6 + [2] * 6
