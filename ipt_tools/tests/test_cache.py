"""The embedding cache of the experiments, and when images are encoded again."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import ipt
from ipt_tools.experiments import versions
from ipt_tools.experiments.data import cache, embeddings
from ipt_tools.experiments.data.backbones import load_backbone
from ipt_tools.hashing import hash_file
from ipt_tools.plus import features
from ipt_tools.tests.helpers import flip_bit, read_records, write_dataset

ONE_PHASE = "--table 2 --increment 6"


@pytest.fixture
def batches_of_two(monkeypatch):
    """Make commands encode two images at a time. A backbone reads that size when it is loaded."""
    monkeypatch.setattr(ipt, "CPU_BATCH_SIZE", 2)
    monkeypatch.setattr(ipt, "GPU_BATCH_SIZE", 2)
    load_backbone.cache_clear()
    yield
    load_backbone.cache_clear()


def test_encoding_starts_before_all_files_are_hashed_and_resumes_after_an_interrupt(
    run_experiment, batches_of_two, tmp_path, monkeypatch, capsys
):
    hashed_paths = []
    hashed_counts = []  # For each encoded batch, the number of files hashed before it.

    def record_path(path):
        hashed_paths.append(path)
        return hash_file(path)

    def interrupt_fourth_batch(backbone, pixels):
        hashed_counts.append(len(hashed_paths))
        if len(hashed_counts) == 4:
            raise KeyboardInterrupt
        return features.extract_features(backbone, pixels)

    monkeypatch.setattr(cache, "HASH_CHUNK_SIZE", 4)
    monkeypatch.setattr(cache, "hash_file", record_path)
    monkeypatch.setattr(embeddings, "SHARD_SECONDS", 0)
    monkeypatch.setattr(embeddings, "extract_features", interrupt_fourth_batch)
    flags = f"--data {write_dataset(tmp_path / 'custom', 'abcd')} --methods mean"
    assert run_experiment(flags) == 130
    assert hashed_counts[0] <= 8  # of the 32 files
    assert run_experiment(flags) == 0
    assert len(hashed_counts) == 16 + 1
    assert len(hashed_paths) == 32

    flip_bit(next(Path("cache").glob("*-*/data/*/*.shard")))
    assert run_experiment(f"{flags} lda") == 0
    assert ".shard is damaged" in capsys.readouterr().err
    assert len(hashed_counts) == 16 + 2


@pytest.fixture
def edit_features(tmp_path, monkeypatch):
    """A function that makes later commands use plus/features.py with `old` replaced by `new`."""
    source = Path(features.__file__).read_text("utf-8")

    def clear_code_caches():
        versions.find_source_files.cache_clear()
        versions.hash_code.cache_clear()

    def replace_source(old, new):
        assert old in source
        edited_path = tmp_path / "features.py"
        edited_path.write_text(source.replace(old, new), "utf-8")
        namespace = {"__name__": features.__name__}
        exec(edited_path.read_text("utf-8"), namespace)
        monkeypatch.setattr(features, "__file__", str(edited_path))
        monkeypatch.setattr(embeddings, "extract_features", namespace["extract_features"])
        clear_code_caches()

    yield replace_source
    clear_code_caches()


def test_features_edit_reruns_only_the_methods_that_read_intermediate_features(
    run_experiment, edit_features, monkeypatch
):
    run_inputs = []
    iterate_phases = ipt.iterate_phases

    def record_inputs(model, train, *args, **kwargs):
        run_inputs.append(train.inputs)
        return iterate_phases(model, train, *args, **kwargs)

    monkeypatch.setattr(ipt, "iterate_phases", record_inputs)
    flags = f"{ONE_PHASE} --backbones ViT-B-16 --methods plus logistic-wide ipt"
    assert run_experiment(flags) == 0
    original_inputs = max(run_inputs, key=np.size)

    run_inputs.clear()
    edit_features("MARGIN = ", "# A comment.\nMARGIN = ")
    assert run_experiment(flags) == 0
    assert run_inputs == []

    edit_features("MARGIN = ", "MARGIN = 0 * ")
    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "load_backbone", None)  # The final embeddings are still cached.
        assert run_experiment(f"{ONE_PHASE} --methods lda --results other") == 0

    run_inputs.clear()
    assert run_experiment(flags) == 0
    assert len(run_inputs) == 2
    assert len(read_records()) == 3 + 2
    for inputs in run_inputs:
        np.testing.assert_array_equal(inputs[:, :16], original_inputs[:, :16])
        assert np.abs(inputs[:, 16:] - original_inputs[:, 16:]).max() > 0.01


def test_features_edit_that_changes_the_final_embedding_is_rejected(
    run_experiment, edit_features, capsys
):
    edit_features("pixels, block_hook", "-pixels, block_hook")
    assert run_experiment(f"{ONE_PHASE} --methods mean") == 1
    assert "must begin with the embedding" in capsys.readouterr().out
    assert not list(Path("cache").rglob("*.shard"))


def test_cache_on_a_full_disk_gives_a_one_line_error(run_experiment, monkeypatch, capsys):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_no_space)
    assert run_experiment(f"{ONE_PHASE} --methods mean") == 1
    out, err = capsys.readouterr()
    assert "No space left on device: 'cache" in out.splitlines()[-1]
    assert "Traceback" not in out + err


def test_cache_is_read_without_a_lock_if_it_is_complete(run_experiment, monkeypatch):
    def raise_lock_error(path, activity):
        raise OSError(f"cannot lock {path}")

    assert run_experiment(f"{ONE_PHASE} --methods mean") == 0
    monkeypatch.setattr(embeddings, "hold_lock", raise_lock_error)
    assert run_experiment(f"{ONE_PHASE} --methods lda") == 0
    assert run_experiment(f"{ONE_PHASE} --methods lda --cache empty --results other") == 1
