"""The fixtures that several test modules share. Their helpers are in ipt_tools/tests/helpers.py."""

import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

import ipt
import run_experiments
from ipt_tools import FastBackbone, cli
from ipt_tools.tests.helpers import make_cifar100, skip_checksums
from test_ipt import make_clip

ORIGINAL_SAVEFIG = Figure.savefig
SLOWEST_MODULE = "test_plus_photos.py"


def pytest_collection_modifyitems(items):
    """Start the slowest module first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name != SLOWEST_MODULE)


@pytest.fixture(scope="session")
def real_data():
    """The directory named by IPT_TEST_DATA, with photos/, odd_images/ and unpack_cifar100.py."""
    directory = os.environ.get("IPT_TEST_DATA")
    if not directory:
        pytest.skip("needs real data: set IPT_TEST_DATA")
    return Path(directory)


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """The path of the random weights of a tiny CLIP, which open_clip then knows as "tiny"."""
    return make_clip(tmp_path_factory.mktemp("clip"), "tiny")


@pytest.fixture(scope="session")
def tiny_backbone(tiny_weights):
    """The tiny CLIP on the CPU, in float32. Its embeddings have 16 dimensions, its tokens 32."""
    return FastBackbone("tiny", tiny_weights, device="cpu", precision=torch.float32)


@pytest.fixture(scope="session", params=[ipt.Backbone, FastBackbone])
def any_backbone(request, tiny_weights):
    """As `tiny_backbone`, once of each class."""
    return request.param("tiny", tiny_weights, device="cpu", precision=torch.float32)


# ---- The `ipt` command ----


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs `ipt` in a temporary directory. It returns status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def call_main(*arguments):
        status = cli.main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return status, output.out, output.err

    return call_main


@pytest.fixture
def new_model_flags(tiny_weights):
    """The flags with which `ipt learn` creates a model on the tiny CLIP."""
    return ["--backbone", "tiny", "--weights", str(tiny_weights)]


# ---- run_experiments.py ----


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """A data root with a CIFAR-100 of 6 classes."""
    root = tmp_path_factory.mktemp("data")
    make_cifar100(root)
    return root


@pytest.fixture
def run_experiment(tmp_path, monkeypatch, data_root, tiny_weights):
    """A function that runs a command line in a temporary directory, and returns its exit status.

    The command uses the tiny backbone unless it reads an .npz file, and one class order unless it
    has --orders.
    """
    monkeypatch.chdir(tmp_path)
    skip_checksums(monkeypatch)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # Rendering is slow.

    def call_main(flags, weights=tiny_weights, root=data_root):
        arguments = flags.split()
        if ".npz" not in flags:
            arguments += ["--swap-backbone", "tiny", "--weights", "tiny", str(weights)]
            arguments += ["--data-root", str(root)]
        if "--orders" not in flags:
            arguments += ["--orders", "podnet1"]
        return run_experiments.main(arguments)

    return call_main


@pytest.fixture
def saved_figures(run_experiment, monkeypatch):
    """The figures that commands save, in a list for each file format."""
    figures = defaultdict(list)

    def record_figure(figure, buffer, format, **arguments):
        figures[format].append(figure)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures


@pytest.fixture
def rendering(run_experiment, monkeypatch):
    """Make commands render their figures, which are otherwise empty files."""
    monkeypatch.setattr(Figure, "savefig", ORIGINAL_SAVEFIG)


@pytest.fixture
def learned_phases(monkeypatch):
    """The set of labels of each phase that any IPT has learned."""
    label_sets = []
    original_learn = ipt.IPT.learn

    def learn_and_log(self, inputs, labels, *, text=None, embeddings=None):
        original_learn(self, inputs, labels, text=text, embeddings=embeddings)
        label_sets.append(set(labels))

    monkeypatch.setattr(ipt.IPT, "learn", learn_and_log)
    return label_sets
