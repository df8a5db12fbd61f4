"""The benchmarks, through their command line, with a tiny ViT."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch

import ipt
from ipt_tools.benchmark import __main__ as benchmark
from ipt_tools.benchmark import learners, plain_steps
from ipt_tools.tests.helpers import write_classes
from test_ipt import make_embeddings, make_images


@pytest.fixture
def run_benchmark(tiny_weights, capsys):
    """A function that runs a benchmark's command line and returns the rows of its table."""

    def run_command(command_line):
        benchmark.main(["--device", "cpu", *command_line.split()])
        return [re.split(r"\s\s+", line) for line in capsys.readouterr().out.splitlines()[2:]]

    return run_command


def test_benchmark_methods_trains_every_method(run_benchmark):
    torch.manual_seed(0)
    rows = run_benchmark("methods --backbone tiny --weights random --images 8")
    final_accuracies = {row[0]: int(row[-1].split()[-1]) for row in rows}
    assert final_accuracies.pop("Fine-tuning") <= 75  # Only it forgets.
    assert list(final_accuracies) == ["IPT", "IPT+", "L2P + IPT", "iCaRL", "UCIR", "BiC", "DyTox"]
    assert min(final_accuracies.values()) > 50


def test_benchmark_training_gives_ratios_to_the_first_baseline(run_benchmark):
    rows = run_benchmark("training --backbone tiny --weights random --steps 1")
    rates = {}
    for method, source, _, rate, ratio, _ in rows:
        baseline_rate = rates.setdefault((method, source), float(rate))
        assert float(ratio) == pytest.approx(float(rate) / baseline_rate, abs=0.02, rel=0.01)
    assert [row[:2] for row in rows if row[2] == "ours"] == [
        ["iCaRL", "in memory"],
        ["iCaRL", "JPEG files"],
        ["L2P", "in memory"],
        ["L2P", "JPEG files"],
    ]


def test_plain_l2p_computes_the_embeddings_of_the_backbone(tiny_backbone):
    plain = plain_steps.PlainL2P(tiny_backbone.vit, tiny_backbone.device)
    pixels = next(tiny_backbone.batches(make_images([0], count=2)[0]))
    prompts = plain.prompts[:2]
    expected = tiny_backbone.features(pixels, prompts, ipt.Config().prompt_offset)
    torch.testing.assert_close(plain.encode_with_prompts(pixels, prompts), expected)


def test_benchmark_prototypes_needs_no_test_split(run_benchmark, tmp_path):
    x, labels = make_embeddings(range(10), count=5)
    np.savez(tmp_path / "train.npz", train=x, train_labels=labels)
    accuracies = [float(row[-1]) for row in run_benchmark(f"prototypes {tmp_path / 'train.npz'}")]
    assert len(accuracies) == 5
    assert min(accuracies) > 90


def test_benchmark_names_matches_open_clip(run_benchmark):
    rows = run_benchmark("names --backbone tiny --weights random --names 40")
    assert float(rows[-1][-1]) > 0.9999


@pytest.mark.parametrize(("platform", "max_rss"), [("linux", 2), ("darwin", 2048)])
def test_read_peak_memory_bytes_uses_the_platform_unit(monkeypatch, platform, max_rss):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrusage", lambda who: SimpleNamespace(ru_maxrss=max_rss))
    monkeypatch.setattr(sys, "platform", platform)
    assert learners.read_peak_memory_bytes() == 2048


@pytest.mark.parametrize(
    ("weights", "activation"), [("quick", "QuickGELU"), ("plain", "GELU"), (None, "QuickGELU")]
)
def test_benchmark_encoding_builds_every_side_with_the_trained_activation(
    run_benchmark, tiny_weights, tmp_path, monkeypatch, weights, activation
):
    """A tag records its activation. A checkpoint does not, and is assumed to use OpenAI's."""
    checkpoint = str(tiny_weights)
    tags = {"quick": {"file": checkpoint, "quick_gelu": True}, "plain": {"file": checkpoint}}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", tags)
    activations = []
    create_model = open_clip.create_model_from_pretrained

    def record_activation(*args, **kwargs):
        model, transform = create_model(*args, **kwargs)
        activations.append(type(model.visual.transformer.resblocks[0].mlp.gelu).__name__)
        return model, transform

    monkeypatch.setattr(open_clip, "create_model_from_pretrained", record_activation)
    directory = write_classes(tmp_path, {"a": 0})
    rows = run_benchmark(f"encoding {directory} --backbone tiny --weights {weights or checkpoint}")
    assert activations == 3 * [activation]
    assert min(float(row[-1]) for row in rows) > 0.999  # The minimum cosine to open_clip's.
