"""A stored result is out of date exactly when the code that produced it computes something else.

A learner's code is hashed. The shared code has two versions, and the known outputs here guard
them. If one of those tests fails after your edit, stored results are no longer what the code would
give: raise that version in ipt_tools/experiments/versions.py, and add its outputs below.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ipt
import run_experiments
from ipt_tools.experiments import versions
from ipt_tools.experiments.data.backbones import load_backbone, make_backbone_spec
from ipt_tools.experiments.data.embeddings import ImageEncoder, embed_texts
from ipt_tools.experiments.methods import Method
from ipt_tools.tests.helpers import get_method_key, read_records

KNOWN_EMBEDDINGS = {
    1: [0.5398, 0.8071, 0.1310, 2.1084, 1.5173, 1.0256],
}
KNOWN_RUNS = {  # A run's inputs come from the encoder, so a key has both versions.
    (1, 1): {
        "trace": [  # of the wide method, phase by phase, and then of the plain one
            *(32, 48, 5.7841, 88, 1.4736, 0.6387, 0.6507),
            *(48, 3.9656, 72, 0.982, 0.6859, 0.6904),
            *(48, 0.761, 12, 0.7953, 0.6863),
            *(0, 16, 1.9199, 88, 0.737),
            *(16, 1.1913, 72, 0.4596),
            *(16, 0.2825, 12, 0.382),
        ],
        "metrics": [46.67, 40, 60, 30, 0, 15, -15],
    },
}


@pytest.fixture(scope="module")
def fixed_weights(tiny_weights, tmp_path_factory):
    """Weights from numpy's legacy generator, whose output no library version changes."""
    rng = np.random.RandomState(0)
    state = torch.load(tiny_weights)
    for key in sorted(state):
        values = 0.2 * rng.standard_normal(state[key].shape)
        is_layer_norm_gain = "ln_" in key and key.endswith("weight")
        state[key] = torch.tensor(values + is_layer_norm_gain, dtype=torch.float32)
    path = tmp_path_factory.mktemp("fixed") / "tiny.pt"
    torch.save(state, path)
    return path


def make_block_image(seed, size=(32, 32), tint=0):
    """Return an image of 4 by 4 blocks of random colors, blended with the color `tint`."""
    rng = np.random.RandomState(seed)
    blocks = 0.6 * rng.randint(256, size=(4, 4, 3)) + 0.4 * np.array(tint)
    return Image.fromarray(blocks.astype("uint8")).resize(size, Image.Resampling.NEAREST)


def project_vectors(vectors):
    """Return one number for each of `vectors` (N, D), which depends on all of its values."""
    vectors = np.asarray(vectors, dtype=float)
    return (vectors @ np.cos(np.arange(vectors.shape[1]))).tolist()


def test_encoder_gives_the_known_outputs_of_its_version(fixed_weights, tmp_path):
    backbone_spec = make_backbone_spec(
        "tiny", str(fixed_weights), None, torch.device("cpu"), "float32"
    )
    translucent_image = make_block_image(3).convert("RGBA")
    translucent_image.putalpha(make_block_image(4).convert("L"))
    images = [
        make_block_image(0, (20, 12)),
        make_block_image(1, (75, 100)),
        make_block_image(2).convert("L"),
        translucent_image,
    ]
    features = ImageEncoder(backbone_spec, images).embed(
        [["a", "b", "c", "d"]], tmp_path, intermediate=True
    )
    text_embeddings = embed_texts(backbone_spec, ["a photo of a cat."], tmp_path)
    backbone = load_backbone(backbone_spec)
    prompts = torch.linspace(-1, 1, 64).view(1, 2, 32)
    tuned = backbone.features(next(backbone.batches(images[:1])), prompts, 1.0)

    outputs = project_vectors(features) + project_vectors(text_embeddings) + project_vectors(tuned)
    print(np.round(outputs, 4).tolist())  # To copy into KNOWN_EMBEDDINGS, for a new version.
    # The tolerance allows for CPUs that round a few resized pixels differently.
    assert outputs == pytest.approx(KNOWN_EMBEDDINGS[versions.ENCODER_VERSION], abs=2e-3)


class TracingLearner:
    """A nearest class mean. `trace` summarizes its inputs, and what ipt.py computes from them."""

    trace = []  # noqa: RUF012

    def __init__(self, inner=0):
        self.classes = []
        self.means = []
        self.trace.append(inner)

    def learn(self, inputs, labels, text=None):
        indices = np.arange(len(labels))
        self.trace.append(inputs.shape[1])
        self.trace.append(np.dot(project_vectors(inputs), indices) / 10)
        self.trace.append(np.dot(labels, indices))
        new_classes, y = ipt.check_phase(self.classes, inputs, labels)
        x = ipt.embed_inputs(inputs)
        self.classes += new_classes
        self.means += [x[y == k].mean(dim=0) for k in range(len(new_classes))]
        self.trace.extend(project_vectors(self.means[-1][None]))
        if text:
            self.trace.extend(project_vectors(ipt.select_text_embeddings(text, new_classes, 16)))

    def scores(self, inputs):
        return -torch.cdist(ipt.normalize_embeddings(inputs, "inputs"), torch.stack(self.means))


def test_run_gives_the_known_outputs_of_its_version(fixed_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(5 * 10):
        label = index % 5
        directory = Path("data/cifar100", "train" if index < 25 else "test", "abcde"[label])
        directory.mkdir(parents=True, exist_ok=True)
        tint = np.random.RandomState(label).randint(64, size=3)  # Faint, so the classes overlap.
        make_block_image(index, tint=tint).save(directory / f"{index:02}.png")
    methods = [
        Method("plain", TracingLearner),
        Method("wide", TracingLearner, names=True, intermediate=True),
    ]
    monkeypatch.setattr(run_experiments, "FIXED", methods)
    monkeypatch.setattr(TracingLearner, "trace", [])
    flags = (
        "--table 2 --methods plain wide --protocol PHI --phases 2 --orders podnet1 --per-class 4 "
        "--device cpu --precision float32 --workers 1 --swap-backbone tiny --weights tiny"
    )
    assert run_experiments.main([*flags.split(), str(fixed_weights)]) == 0

    (result,) = [record["result"] for record in read_records() if get_method_key(record) == "plain"]
    metrics = [value for value in result.values() if isinstance(value, float)]
    trace = [round(float(value), 4) for value in TracingLearner.trace]
    # To copy into KNOWN_RUNS, for a new version.
    print("trace:", trace, "metrics:", np.round(metrics, 2).tolist())
    expected = KNOWN_RUNS[versions.ENCODER_VERSION, versions.RUN_VERSION]
    assert trace == pytest.approx(expected["trace"], abs=5e-3)
    assert metrics == pytest.approx(expected["metrics"], abs=0.01)


@pytest.mark.parametrize(
    ("old", "new", "changes_hash"),
    [
        ("return 1 - ", "return 2 - ", True),  # a loss
        ("n_init=1", "n_init=2", True),  # k-means
        ("# ---- 2 Equations", "# ---- 2 The equations", False),  # a comment
        ("An ablation changes one field.", "An ablation changes a field.", False),  # a docstring
        ("cannot read the image", "cannot decode the image", False),  # shared code
    ],
)
def test_hash_code_of_ipt_changes_only_with_an_edit_to_the_method(
    tmp_path, monkeypatch, old, new, changes_hash
):
    original_hash = versions.hash_code(versions.find_source_files("ipt"))
    source = Path(ipt.__file__).read_text("utf-8")
    assert old in source
    edited_path = tmp_path / "ipt.py"
    edited_path.write_text(source.replace(old, new), "utf-8")
    monkeypatch.setattr(versions, "IPT_FILE", edited_path)
    assert (versions.hash_code((edited_path,)) != original_hash) == changes_hash


def test_find_source_files_returns_only_the_files_that_a_module_imports():
    def find_file_names(module):
        return {path.name for path in versions.find_source_files(module)}

    assert find_file_names("ipt") == {"ipt.py"}
    # An edit to any of these files would invalidate the cached features.
    assert find_file_names("ipt_tools.plus.features") == {"features.py"}
    for module in "embedding_baselines", "plus.model", "rivals.icarl":
        assert "learner.py" in find_file_names(f"ipt_tools.{module}")
    bic_file_names = find_file_names("ipt_tools.rivals.bic")
    assert {"bic.py", "base.py"} <= bic_file_names
    assert bic_file_names.isdisjoint({"ipt.py", "dytox.py", "image_directories.py"})
    assert "ipt.py" in find_file_names(__name__)  # A custom learner may use any part of it.
