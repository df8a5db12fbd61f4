"""Every Python example in the docs runs. The README's runs with nothing but a copy of ipt.py."""

import ast
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import ipt
from ipt_tools.tests.helpers import ROOT
from test_ipt import FAST_CONFIG, assert_identical, make_embeddings, make_images

PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES_BY_PAGE = {
    path.name: examples
    for path in PAGE_PATHS
    if (examples := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.download
@pytest.mark.parametrize("page", EXAMPLES_BY_PAGE)
def test_docs_examples_run(tmp_path, page):
    for label, name in enumerate(["cat", "dog", "owl"]):
        directory = tmp_path / "photos" / name
        directory.mkdir(parents=True)
        images, _ = make_images([label], count=2)
        for index, image in enumerate(images):
            image.save(directory / f"{index}.jpg")
    shutil.copy(tmp_path / "photos" / "owl" / "1.jpg", tmp_path / "new.jpg")
    shutil.copy(ROOT / "ipt.py", tmp_path)
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES_BY_PAGE[page]), "utf-8")

    is_readme = page == "README.md"
    environment = os.environ | {"PYTHONPATH": "" if is_readme else str(ROOT)}
    process = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    if is_readme:
        assert process.stdout.split() == [b"['owl']"]


def load_definition(page, name):
    """Execute the imports and definitions of the examples on `page`, and return that of `name`."""
    tree = ast.parse("\n".join(EXAMPLES_BY_PAGE[page]))
    definition_types = ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef
    tree.body = [node for node in tree.body if isinstance(node, definition_types)]
    namespace = {}
    exec(compile(tree, page, "exec"), namespace)
    return namespace[name]


def test_lora_recipe_trains_every_matrix_and_leaves_the_backbone_untuned(any_backbone):
    untuned = ipt.IPT(FAST_CONFIG, any_backbone)
    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=4), any_backbone)
    model.tuner = load_definition("method.md", "LoRA")(any_backbone)
    initial_state = model.state_dict()["tuner"]
    images, _ = make_images([0, 1, 2, 3], seed=1)
    embeddings = any_backbone.encode(images)
    for classes in [0, 1], [2, 3]:
        model.learn(*make_images(classes))
        untuned.learn(*make_images(classes))

    assert len(initial_state) == 4 * 3 * 2  # Two matrices for three layers in each block.
    for key, value in model.tuner.state_dict().items():
        assert not torch.equal(value, initial_state[key])
    assert model.losses[-1]["PAT"] < model.losses[FAST_CONFIG.epochs]["PAT"]
    assert not torch.allclose(model.scores(images), untuned.scores(images), atol=1e-3)
    assert_identical(any_backbone.encode(images), embeddings)
    assert_identical(model.bank.categories, untuned.bank.categories)


@pytest.mark.parametrize("order_seed", [0, 1993])
def test_own_training_loop_matches_learn_given_its_random_numbers(order_seed):
    learn_phase = load_definition("usage.md", "learn_phase")
    config = ipt.Config(epochs=6, examples_per_class=3, scale=5)
    expected = ipt.IPT(config, device="cpu")
    model = ipt.IPT(replace(config, epochs=0), device="cpu")
    for classes in ipt.split_classes(ipt.class_order(range(12), order_seed), "PHI", 3):
        x, labels = make_embeddings(classes, count=5)
        rng = expected._make_phase(x, labels, None, None).rng
        learn_phase(model, torch.from_numpy(x), labels, config, rng)
        expected.learn(x, labels)
    assert model.classes == expected.classes
    torch.testing.assert_close(model.bank.categories, expected.bank.categories)
    torch.testing.assert_close(model.bank.examples, expected.bank.examples)
