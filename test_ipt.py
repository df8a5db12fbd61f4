"""The losses, splits, metrics and three stages of ipt.py: offline, on a tiny random ViT.

This file needs only ipt.py beside it.
"""

import copy
import json
import math
import pickle
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import ipt

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# ---- Synthetic data and a tiny CLIP ----

# At the default scale of 100, the synthetic classes are so easy that they give no gradient.
FAST_CONFIG = ipt.Config(epochs=3, examples_per_class=3, scale=5)
PROMPT_CONFIG = replace(
    FAST_CONFIG, prompts=True, prompt_epochs=2, pool_size=4, prompts_per_image=2
)


def make_clip(directory, name, seed=0, text=(), **vision):
    """Register a tiny CLIP with open_clip as `name`, and return the path of its random weights.

    `text` and `vision` override the configurations of its two encoders.
    """
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16},
        "text_cfg": {"context_length": 16, "width": 8, "heads": 1, "layers": 1},
    }
    config["vision_cfg"] |= {"layers": 4, **vision}
    config["text_cfg"].update(text)
    config_path = directory / f"{name}.json"
    config_path.write_text(json.dumps(config))
    open_clip.add_model_config(config_path)
    weights_path = directory / f"{name}.pt"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        torch.save(open_clip.create_model(name).state_dict(), weights_path)
    return weights_path


@pytest.fixture(scope="module")
def tiny_backbone(tmp_path_factory):
    """The tiny CLIP on the CPU, in float32. Its embeddings have 16 dimensions, its tokens 32."""
    weights_path = make_clip(tmp_path_factory.mktemp("clip"), "tiny")
    return ipt.Backbone("tiny", weights_path, device="cpu", precision=torch.float32)


def make_embeddings(classes, count=12, seed=0, dim=16):
    """Return `count` embeddings of each class, and labels. A center depends on the class alone."""
    labels = np.repeat(classes, count)
    centers = np.stack([np.random.default_rng(label).normal(size=dim) for label in labels])
    noise = np.random.default_rng([seed, *classes]).normal(size=centers.shape)
    return (centers + 0.4 * noise).astype(np.float32), labels.tolist()


def make_images(classes, count=6, seed=0):
    """Return `count` noisy images of each class, and labels. A color depends on the class alone."""
    labels = np.repeat(classes, count).tolist()
    rng = np.random.default_rng([seed, *classes])
    images = []
    for label in labels:
        color = np.random.default_rng(label).integers(0, 200, 3)
        pixels = color + rng.integers(0, 56, (32, 32, 3))
        images.append(Image.fromarray(pixels.astype(np.uint8)))
    return images, labels


def train_model(config=FAST_CONFIG, phases=([0, 1, 2], [3, 4]), scale=1):
    """Return an IPT that has learned `phases`, from embeddings multiplied by `scale`."""
    model = ipt.IPT(config, device="cpu")
    for classes in phases:
        x, labels = make_embeddings(classes)
        model.learn(x * scale, labels)
    return model


def assert_identical(actual, expected):
    """Assert that two tensors, or collections of them, are exactly equal."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_models_equal(model, expected_model):
    """Assert that two IPTs have the same classes, prototypes and tuner state."""
    assert model.classes == expected_model.classes
    assert_identical(model.bank.categories, expected_model.bank.categories)
    assert_identical(model.bank.examples, expected_model.bank.examples)
    assert_identical(model.state_dict()["tuner"], expected_model.state_dict()["tuner"])


# ---- Equations, against cases worked by hand ----

AXES = torch.tensor([[2.0, 0], [0, 5]])


def test_similarity_is_the_cosine():
    cosines = ipt.similarity(torch.tensor([[3.0, 4]]), AXES)
    assert cosines[0].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("loss", [ipt.sample_classification_loss, ipt.example_classification_loss])
def test_classification_losses_are_cross_entropies_of_scaled_cosines(loss):
    x = torch.tensor([[3.0, 4], [3, 4]])
    y = torch.tensor([0, 1])
    expected = [math.log1p(math.e**2), math.log1p(math.e**-2)]  # The logits are 6 and 8.
    assert loss(x, y, AXES, 10).tolist() == pytest.approx(expected, 1e-5)


def test_similarity_losses_use_the_nearest_or_the_mean_example_of_the_true_class():
    x = torch.tensor([[3.0, 4], [3, 4]])
    y = torch.tensor([0, 1])
    examples = torch.stack([AXES, torch.tensor([[6.0, 8], [-1, 0]])])  # cosines 0.6, 0.8; 1, -0.6
    assert ipt.maximum_similarity_loss(x, y, examples).tolist() == pytest.approx([0.2, 0], abs=1e-6)
    assert ipt.average_similarity_loss(x, y, examples).tolist() == pytest.approx([0.3, 0.8])


def test_maximum_similarity_loss_updates_only_one_of_two_equal_examples():
    examples = torch.tensor([[[1.0, 0], [1, 0]]], requires_grad=True)
    loss = ipt.maximum_similarity_loss(torch.tensor([[0.0, 1]]), torch.tensor([0]), examples)
    loss.backward()
    assert sorted(examples.grad[0].tolist()) == [[0, -1], [0, 0]]


@pytest.mark.parametrize(("similarity", "term_name"), [("max", "MS"), ("average", "AS")])
def test_prototype_losses_classify_samples_among_new_and_examples_among_all(similarity, term_name):
    x = torch.tensor([[3.0, 4], [0, 2]])
    y = torch.tensor([0, 1])
    categories = torch.tensor([[1.0, 0], [0, 1], [-1, 0]])  # one old class, two new
    examples = categories[:, None]
    config = ipt.Config(examples_per_class=1, scale=1, similarity=similarity)
    rng = torch.Generator()
    losses = ipt.prototype_losses(x, y, categories, examples[:1], examples[1:], config, rng)
    outer_class_loss = math.log(1 + math.e**-1 + math.e**-2)
    middle_class_loss = math.log(1 + 2 * math.e**-1)
    expected = {
        "CES": (math.log1p(math.e**-1.4) + math.log1p(math.e)) / 2,
        "CEP": (2 * outer_class_loss + middle_class_loss) / 3,
        term_name: (0.2 + 1) / 2,
    }
    assert {name: float(loss) for name, loss in losses.items()} == pytest.approx(expected)


def test_prototype_losses_estimate_eq7_without_bias():
    rng = torch.Generator().manual_seed(0)
    categories = torch.randn(50, 8, generator=rng)
    examples = torch.randn(50, 4, 8, generator=rng)
    x = categories[:1]
    y = torch.tensor([0])

    def estimate_loss(example_batch):
        config = ipt.Config(example_batch=example_batch, scale=5)
        losses = ipt.prototype_losses(x, y, categories, examples[:49], examples[49:], config, rng)
        return float(losses["CEP"])

    estimates = [estimate_loss(8) for _ in range(300)]
    assert np.std(estimates) > 0.3
    assert np.mean(estimates) == pytest.approx(estimate_loss(None), abs=0.1)


def test_sampled_example_loss_is_weighted_by_the_fraction_of_classes():
    categories = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    examples = torch.tensor([[[-1.0, 0], [0, 1]]])  # of class 2, at cosines 1 and 0 to its category
    config = ipt.Config(examples_per_class=2, scale=1)
    loss = ipt.sampled_example_loss(examples, 2, categories, config, torch.Generator())
    assert float(loss) == pytest.approx((math.log(math.e + 2 + 1 / math.e) - 0.5) / 4)


def test_category_drift_rate_counts_classes_with_precision_below_half():
    # The precisions of classes 0, 1 and 2 are 1/3, 1/2 and 1. Class 3 is never predicted.
    predicted = torch.tensor([0, 0, 0, 1, 1, 2])
    y = torch.tensor([0, 3, 3, 1, 0, 2])
    assert ipt.category_drift_rate(predicted, y, 4) == 25
    # The predicted class has drifted, and not the two classes whose samples it gets.
    assert ipt.category_drift_rate(torch.tensor([0, 0, 0]), torch.tensor([0, 1, 2]), 4) == 25


# ---- Stage 1: initialization ----


def test_initialize_examples_finds_the_clusters():
    x = torch.tensor([[1, 0.1], [1, -0.1], [0.1, 1], [-0.1, 1]])
    examples = ipt.initialize_examples(x, ipt.Config(examples_per_class=2), None)
    assert sorted(examples.round(decimals=5).tolist()) == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(None, [0.5**0.5, 0.5**0.5]), ({"a": [-3, 4], "unused": [1, 1]}, [-0.6, 0.8])],
)
def test_learn_initializes_a_category_from_its_mean_or_text_embedding(text, expected):
    model = ipt.IPT(ipt.Config(epochs=0))
    model.learn([[2.0, 0], [0, 7]], ["a", "a"], text=text)
    assert model.bank.categories[0].tolist() == pytest.approx(expected)


# ---- Stage 2: training the prototypes ----


@pytest.mark.parametrize(("norm", "expected"), [(0.5, 5), (20, 20), (500, 100), (1e-7, 1e-7)])
def test_clip_gradient_bounds_the_norm_but_does_not_magnify_noise(norm, expected):
    parameters = [torch.zeros(1), torch.zeros(1)]
    parameters[0].grad = torch.tensor([0.6 * norm])
    parameters[1].grad = torch.tensor([0.8 * norm])
    ipt.clip_gradient(parameters, 5, 100)
    gradients = [float(parameter.grad) for parameter in parameters]
    assert gradients == pytest.approx([0.6 * expected, 0.8 * expected])


def record_trajectory(monkeypatch, **overrides):
    """Return a prototype at each step, from (10, 0), under losses whose gradient is (0, 20)."""
    positions = []

    def compute_linear_losses(x, y, categories, *_):
        positions.append(categories[0].tolist())
        return {"a": 8 * categories[0, 1], "b": 12 * categories[0, 1]}

    monkeypatch.setattr(ipt, "prototype_losses", compute_linear_losses)
    model = ipt.IPT(ipt.Config(examples_per_class=0, **overrides), device="cpu")
    model.learn([[3.0, 0]], ["a"])
    assert float(model.bank.categories.norm()) == pytest.approx(1)
    return np.array(positions)


def test_train_prototypes_decays_the_learning_rate_as_epochs_5_10_and_15_begin(monkeypatch):
    positions = record_trajectory(monkeypatch, momentum=0, weight_decay=0)
    expected_steps = [0.2] * 4 + [0.02] * 5 + [0.002] * 5 + [0.0002] * 5
    assert -np.diff(positions[:, 1]) == pytest.approx(expected_steps, 1e-3)


def test_train_prototypes_descends_the_summed_losses_with_momentum_and_decay(monkeypatch):
    positions = record_trajectory(monkeypatch)
    assert positions[1] == pytest.approx([10 - 0.01 * 0.0005 * 10, -0.2], 1e-6)
    assert positions[2, 1] == pytest.approx(-0.2 - 0.01 * (0.9 * 20 + 20 - 0.0005 * 0.2), 1e-6)


def test_train_prototypes_steps_along_the_gradient_of_the_three_public_losses():
    """One plain SGD step on all samples and example prototypes, against Eq. (1) written out."""
    config = replace(FAST_CONFIG, epochs=0, example_batch=None, gradient_floor=0, weight_decay=0)
    model = train_model(config, phases=[[0, 1, 2]])
    model.config = replace(config, epochs=1, learning_rate=50.0)  # The step must be measurable.
    embeddings, labels = make_embeddings([3, 4])
    model.learn(embeddings, labels)

    initial_bank = train_model(config, phases=[[0, 1, 2], [3, 4]]).bank
    categories = (config.length * initial_bank.categories).requires_grad_()
    new_examples = (config.length * initial_bank.examples[3:]).requires_grad_()
    examples = torch.cat([initial_bank.examples[:3], new_examples]).flatten(0, 1)
    example_y = torch.arange(5).repeat_interleave(config.examples_per_class)
    x = torch.from_numpy(embeddings)
    y = torch.tensor(labels) - 3
    total_loss = (
        ipt.sample_classification_loss(x, y, categories[3:], config.scale).mean()
        + ipt.example_classification_loss(examples, example_y, categories, config.scale).mean()
        + ipt.maximum_similarity_loss(x, y, new_examples).mean()
    )
    total_loss.backward()

    expected_categories = F.normalize(categories - 50 * categories.grad, dim=-1)
    expected_examples = F.normalize(new_examples - 50 * new_examples.grad, dim=-1)
    torch.testing.assert_close(model.bank.categories, expected_categories)
    torch.testing.assert_close(model.bank.examples[3:], expected_examples)
    assert not torch.allclose(model.bank.categories, initial_bank.categories, atol=1e-3)
    assert not torch.allclose(model.bank.examples, initial_bank.examples, atol=1e-3)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_learn_never_changes_old_examples_and_changes_old_categories_unless_frozen(is_frozen):
    config = replace(FAST_CONFIG, freeze_old_categories=is_frozen)
    before = train_model(config, [[0, 1, 2]]).bank
    after = train_model(config).bank
    assert torch.equal(before.examples, after.examples[:3])
    assert torch.allclose(before.categories, after.categories[:3], atol=1e-6) == is_frozen


@pytest.mark.parametrize(("repeat", "expected_sizes"), [(True, [32, 28]), (False, [5])])
def test_learn_repeats_a_small_phase_to_match_the_old_examples(monkeypatch, repeat, expected_sizes):
    model = train_model(replace(FAST_CONFIG, repeat_small_phases=repeat), phases=[range(20)])
    batch_sizes = []
    original_loss = ipt.maximum_similarity_loss

    def record_batch_size(x, y, examples):
        batch_sizes.append(len(x))
        return original_loss(x, y, examples)

    monkeypatch.setattr(ipt, "maximum_similarity_loss", record_batch_size)
    model.learn(*make_embeddings([20], count=5))
    assert batch_sizes == expected_sizes * FAST_CONFIG.epochs


def test_sample_epoch_indices_repeats_all_samples_equally():
    rng = torch.Generator().manual_seed(0)
    counts = torch.stack([ipt.sample_epoch_indices(10, 25, rng).bincount() for _ in range(200)])
    assert counts.unique().tolist() == [2, 3]
    assert counts.float().mean(dim=0).tolist() == pytest.approx([2.5] * 10, abs=0.15)


# ---- The learner ----


def test_ipt_learns_incrementally():
    x, labels = make_embeddings([0, 1, 2, 3, 4], seed=1)
    model = train_model()
    assert model.predict(x) == labels
    assert model.scores(x).shape == (60, 5)
    assert model.scores(x).dtype == torch.float32
    assert model.predict(x[:0]) == []
    assert [list(epoch) for epoch in model.losses] == [["CES", "CEP", "MS"]] * 3
    assert model.nbytes == 5 * 4 * 16 * 4


def test_learn_depends_on_its_seed_and_leaves_the_global_generators_unchanged():
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()
    model = train_model()
    assert_models_equal(train_model(), model)
    reseeded_model = train_model(replace(FAST_CONFIG, seed=1))
    assert not torch.equal(model.bank.examples, reseeded_model.bank.examples)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)


@pytest.mark.parametrize("scale", [2.0**-100, 1e-3, 37, 2.0**100])
def test_scores_depend_on_neither_the_embedding_scale_nor_the_batch(scale):
    x, _ = make_embeddings([0, 3], seed=1)
    model = train_model(scale=scale)
    unbatched_scores = torch.cat([model.scores(sample[None] * scale) for sample in x])
    torch.testing.assert_close(unbatched_scores, train_model().scores(x), atol=1e-3, rtol=0)


def test_learn_retains_no_training_sample():
    pickle_sizes = []
    for count in 5, 200:
        model = ipt.IPT(FAST_CONFIG)
        model.learn(*make_embeddings([0, 1], count))
        # Pickling writes whole storages, so even a view of the samples would count.
        pickle_sizes.append(len(pickle.dumps(model)))
    assert pickle_sizes[1] == pytest.approx(pickle_sizes[0], abs=32)


@pytest.mark.parametrize(
    "overrides",
    [
        {"examples_per_class": 0},
        {"example_start": "random"},
        {"similarity": "average"},
        {"gradient_floor": 0},
        {"example_batch": 2},
        {"length": 3},
    ],
)
def test_config_ablation_changes_the_model_and_still_learns(overrides):
    x, labels = make_embeddings([0, 1, 2, 3, 4], seed=1)
    model = train_model(replace(FAST_CONFIG, **overrides))
    assert not torch.equal(model.scores(x), train_model().scores(x))
    assert np.mean(np.equal(model.predict(x), labels)) > 0.9


@pytest.mark.parametrize("examples_per_class", [0, 10])
def test_learn_accepts_one_sample_duplicates_and_single_class_phases(examples_per_class):
    model = ipt.IPT(ipt.Config(examples_per_class=examples_per_class))
    x, _ = make_embeddings([0, 1, 2], count=1)
    model.learn(x[:1], ["one"])
    model.learn(x[[1] * 12], ["duplicates"] * 12)
    model.learn(x[[2] * 3] + np.eye(3, 16) / 10, ["few"] * 3)
    assert model.predict(x) == ["one", "duplicates", "few"]


@pytest.mark.parametrize(
    "epoch_count", [PROMPT_CONFIG.epochs, PROMPT_CONFIG.prompt_epochs], ids=["stage2", "stage3"]
)
def test_learn_leaves_the_model_unchanged_when_interrupted(tiny_backbone, epoch_count):
    def raise_interrupt(stage, done, total):
        if (stage, done, total) == ("training", 2, epoch_count):
            raise KeyboardInterrupt

    model = ipt.IPT(PROMPT_CONFIG, tiny_backbone)
    model.learn(*make_images([0, 1]))
    expected = copy.deepcopy(model)
    model.progress = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        model.learn(*make_images([2, 3]))
    assert_models_equal(model, expected)


def test_rename_and_remove_leave_the_other_scores_unchanged():
    model = train_model()
    x, _ = make_embeddings([0, 3], seed=1)
    original_scores = model.scores(x)
    model.rename(3, 30)
    model.remove(1)
    assert model.classes == [0, 2, 30, 4]
    torch.testing.assert_close(model.scores(x), original_scores[:, [0, 2, 3, 4]])
    with pytest.raises(ValueError, match="cannot merge 0 into 2"):
        model.rename(0, 2)
    with pytest.raises(ValueError, match="cannot merge"):
        model.rename(0, [2])
    with pytest.raises(ValueError, match="no class 1"):
        model.rename(1, 7)
    with pytest.raises(TypeError, match="all int or all str"):
        model.rename(0, "a")
    model.learn(*make_embeddings([1]))
    assert model.classes == [0, 2, 30, 4, 1]
    for label in model.classes:
        model.remove(label)
    assert model.bank is None


def test_head_scores_like_the_model_from_a_parent_state_dict_and_exported():
    model = train_model()
    x = torch.tensor(make_embeddings([0, 3], seed=1)[0])
    source = torch.nn.Sequential(torch.nn.Identity(), model.head())
    other_head = train_model(replace(FAST_CONFIG, seed=1)).head()
    network = torch.nn.Sequential(torch.nn.Identity(), other_head)
    network.load_state_dict(source.state_dict())
    dynamic_shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(network, (x[:2],), dynamic_shapes=dynamic_shapes).module()
    torch.testing.assert_close(exported(x), model.scores(x))
    torch.testing.assert_close(network(x.half()), model.scores(x), atol=1e-3, rtol=0)


def test_head_is_a_copy():
    model = train_model()
    model.head().categories.zero_()
    assert_models_equal(model, train_model())


def test_head_rejects_an_untrained_model_and_a_tuner_of_pixels(tiny_backbone):
    with pytest.raises(ValueError, match="learned no class"):
        ipt.IPT().head()
    with pytest.raises(ValueError, match="tuner needs pixels"):
        ipt.IPT(PROMPT_CONFIG, tiny_backbone).head()


# ---- Stage 3: prompts ----


def test_prompt_pool_selects_the_nearest_keys_for_each_image(tiny_backbone):
    pool = ipt.PromptPool(replace(PROMPT_CONFIG, pool_size=3), tiny_backbone)
    pool.keys.data = 2 * torch.eye(3, 16)
    x = F.pad(torch.tensor([[3.0, 4, 0], [0, -1, 0]]), (0, 13))
    pixels = torch.ones(2, 3, 32, 32)
    tuned, loss = pool(tiny_backbone, pixels, x)
    assert loss.tolist() == pytest.approx([0.5 * (0.2 + 0.4), 0.5 * (1 + 1)])
    tokens = torch.stack([pool.prompts[indices].flatten(0, 1) for indices in ([0, 1], [0, 2])])
    expected = tiny_backbone.features(pixels, tokens, PROMPT_CONFIG.prompt_offset)
    torch.testing.assert_close(tuned, expected)


def test_prompt_pool_initializes_keys_once_so_that_all_are_selected(tiny_backbone):
    model = ipt.IPT(PROMPT_CONFIG, tiny_backbone)
    images, labels = make_images(range(4))
    model.learn(images, labels)
    keys = model.tuner.keys.detach().clone()
    selected_indices = ipt.similarity(tiny_backbone.encode(images), keys).topk(2).indices
    assert len(selected_indices.unique()) == 4
    model.learn(*make_images([5, 6]))
    assert not torch.allclose(keys, model.tuner.keys, atol=0.01)
    assert torch.cosine_similarity(keys, model.tuner.keys).min() > 0.99


def test_prompt_pool_rejects_an_encoder_without_a_class_token(tmp_path):
    backbone = ipt.Backbone("pooled", make_clip(tmp_path, "pooled", pool_type="avg"))
    assert backbone.encode(make_images([0])[0]).shape == (6, 16)
    with pytest.raises(ValueError, match="prompts need a plain ViT, but got pooled"):
        ipt.IPT(PROMPT_CONFIG, backbone)
    with pytest.raises(ValueError, match="prompts need a plain ViT"):
        backbone.features(torch.ones(1, 3, 32, 32), torch.ones(1, 2, 32))


@pytest.mark.parametrize("prompts", [None, torch.empty(3, 0, 32)])
def test_features_without_prompts_equal_open_clip(tiny_backbone, prompts):
    pixels = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    expected = tiny_backbone.clip.encode_image(pixels)
    torch.testing.assert_close(tiny_backbone.features(pixels, prompts), expected)


def test_features_ignore_prompts_under_a_large_offset(tiny_backbone):
    rng = torch.Generator().manual_seed(0)
    pixels = torch.randn(2, 3, 32, 32, generator=rng)
    prompts = torch.randn(2, 25, 32, generator=rng)
    unprompted = tiny_backbone.features(pixels)
    torch.testing.assert_close(tiny_backbone.features(pixels, prompts, 30), unprompted)
    assert not torch.allclose(tiny_backbone.features(pixels, prompts, 0), unprompted, atol=0.01)


def test_train_tuner_changes_only_prompts_and_keys_and_lowers_its_loss(tiny_backbone):
    unprompted = ipt.IPT(FAST_CONFIG, tiny_backbone)
    prompted = ipt.IPT(replace(PROMPT_CONFIG, prompt_epochs=8, prompt_offset=0), tiny_backbone)
    initial_weights = copy.deepcopy(tiny_backbone.clip.state_dict())
    initial_pool = copy.deepcopy(prompted.tuner)
    images, labels = make_images([0, 1, 2])
    unprompted.learn(images, labels)
    prompted.learn(images, labels)
    assert_identical(tiny_backbone.clip.state_dict(), initial_weights)
    assert torch.equal(unprompted.bank.categories, prompted.bank.categories)
    assert torch.equal(unprompted.bank.examples, prompted.bank.examples)
    assert not torch.allclose(initial_pool.prompts, prompted.tuner.prompts, atol=1e-3)
    assert not torch.allclose(initial_pool.keys, prompted.tuner.keys, atol=1e-3)
    tuner_losses = prompted.losses[PROMPT_CONFIG.epochs :]
    assert sum(tuner_losses[-1].values()) < sum(tuner_losses[0].values())
    assert not torch.allclose(unprompted.scores(images), prompted.scores(images), atol=1e-3)


def test_scores_with_prompts_depend_on_neither_the_batch_nor_given_embeddings(tiny_backbone):
    model = ipt.IPT(PROMPT_CONFIG, tiny_backbone)
    images, labels = make_images([0, 1, 2])
    embeddings = tiny_backbone.encode(images)
    model.learn(images, labels, embeddings=embeddings)
    unbatched_scores = torch.cat([model.scores([image]) for image in images])
    torch.testing.assert_close(unbatched_scores, model.scores(images, embeddings=embeddings))
    with pytest.raises(ValueError, match="inputs must be images, got embeddings"):
        model.scores(embeddings)


# ---- Stage 3: custom tuners ----


class Adapter(torch.nn.Linear):
    """A residual linear layer on embeddings, with no loss of its own."""

    def forward(self, backbone, pixels, x):
        return x + super().forward(x), x.new_zeros(len(x))


def test_train_tuner_classifies_among_the_new_classes_and_adds_the_tuner_loss(tiny_backbone):
    class AxisSwap(torch.nn.Linear):
        def forward(self, backbone, pixels, x):
            return x.flip(1) + 0 * self.bias, x[:, 0]

    model = ipt.IPT(ipt.Config(epochs=0, prompt_epochs=1, scale=1), tiny_backbone)
    model.tuner = AxisSwap(2, 2)
    images, _ = make_images([0], 2)
    model.learn(images[:1], ["a"], embeddings=[[-1.0, 0]])
    model.learn(images, ["b", "c"], embeddings=AXES)  # Each is swapped onto the other's prototype.
    assert model.losses == [pytest.approx({"PAT": math.log1p(math.e), "tuner": 0.5})]


@pytest.mark.parametrize("config", [FAST_CONFIG, PROMPT_CONFIG])
@pytest.mark.parametrize("learning_rate", [None, 0.05])
def test_custom_tuner_is_updated_in_place_at_its_own_learning_rate(
    tiny_backbone, tmp_path, config, learning_rate
):
    model = ipt.IPT(replace(config, prompt_epochs=1), tiny_backbone)
    tuner = Adapter(16, 16)
    if learning_rate:
        tuner.learning_rate = learning_rate
    weight = tuner.weight
    initial_weight = weight.detach().clone()
    model.tuner = tuner
    model.learn(*make_images([0, 1]))
    assert model.tuner is tuner
    assert not tuner.training
    # Adam's first step changes a weight by the learning rate.
    max_change = (weight - initial_weight).abs().max().item()
    assert max_change == pytest.approx(learning_rate or 0.001, 0.01)
    with pytest.raises(ValueError, match="state_dict"):
        model.save(tmp_path / "model.ipt")


@pytest.mark.parametrize("is_weight_frozen", [False, True])
def test_train_tuner_rejects_a_tuner_that_acts_through_a_permanent_hook(
    tiny_backbone, is_weight_frozen
):
    """The hook calls the user's tuner, so the copy in training gets no gradient."""

    class HookedTuner(torch.nn.Linear):
        def forward(self, backbone, pixels, x):
            return backbone.features(pixels), x.new_zeros(len(x))

    tuner = HookedTuner(32, 32).requires_grad_(not is_weight_frozen)
    tuner.bias.requires_grad_()
    initial_state = copy.deepcopy(tuner.state_dict())
    model = ipt.IPT(FAST_CONFIG, tiny_backbone)
    model.tuner = tuner
    layer = tiny_backbone.vit.ln_post
    hook = layer.register_forward_hook(lambda module, inputs, output: output @ tuner.weight)
    with hook, pytest.raises(ValueError, match=r"no parameter .* gets a gradient.*LoRA recipe"):
        model.learn(*make_images([0, 1]))
    assert model.classes == []
    assert tuner.weight.grad is None
    assert_identical(tuner.state_dict(), initial_state)


def test_train_tuner_rejects_trainable_layers_of_the_backbone_but_accepts_a_copy(tiny_backbone):
    class EncoderTuner(torch.nn.Module):
        def __init__(self, vit):
            super().__init__()
            self.vit = vit
            vit.ln_post.requires_grad_()

        def forward(self, backbone, pixels, x):
            return self.vit(pixels), x.new_zeros(len(x))

    backbone = copy.deepcopy(tiny_backbone)
    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=1), backbone)
    model.tuner = EncoderTuner(backbone.vit)
    with pytest.raises(ValueError, match="would change the backbone"):
        model.learn(*make_images([0, 1]))
    model.tuner = EncoderTuner(copy.deepcopy(backbone.vit))
    model.learn(*make_images([0, 1]))
    assert not torch.equal(model.tuner.vit.ln_post.weight, backbone.vit.ln_post.weight)
    assert_identical(backbone.vit.state_dict(), tiny_backbone.vit.state_dict())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_tuner_dropout_follows_the_seed_and_leaves_the_global_generator_unchanged(device):
    masks = []

    class DropoutAdapter(Adapter):
        def forward(self, backbone, pixels, x):
            masks.append(F.dropout(x.new_ones(64), training=self.training).tolist())
            return super().forward(backbone, pixels, x)

    get_rng_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    for seed in 0, 0, 1:
        model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=1, seed=seed), device=device)
        model.tuner = DropoutAdapter(16, 16)
        torch.rand(1, device=device)
        rng_state = get_rng_state()
        model.learn(*make_embeddings([0, 1]))
        assert torch.equal(get_rng_state(), rng_state)
    assert masks[0] == masks[1] != masks[2]


def test_train_tuner_rejects_batch_statistics_of_the_backbone(tmp_path):
    weights_path = make_clip(tmp_path, "resnet", layers=[1, 1, 1, 1], width=8, head_width=64)
    model = ipt.IPT(FAST_CONFIG, ipt.Backbone("resnet", weights_path))
    model.tuner = Adapter(16, 16)
    model.tuner.encoder = model.backbone.clip.visual
    with pytest.raises(ValueError, match="would change the backbone"):
        model.learn(*make_images([0, 1]))


def test_train_tuner_rejects_nan_from_its_last_step():
    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=1), device="cpu")
    model.tuner = Adapter(16, 16)
    model.tuner.learning_rate = math.inf
    with pytest.raises(ValueError, match="NaN or infinity"):
        model.learn(*make_embeddings([0, 1]))
    assert model.tuner.weight.isfinite().all()


def test_scores_use_a_new_tuner_without_dropout_and_keep_the_inputs():
    class InPlaceDropout(torch.nn.Dropout):
        def forward(self, backbone, pixels, x):
            return super().forward(x.relu_()), x.new_zeros(len(x))

    model = train_model()
    model.tuner = InPlaceDropout()
    x = F.normalize(torch.tensor(make_embeddings([0, 3])[0]))
    expected = ipt.similarity(x.relu(), model.bank.categories)
    torch.testing.assert_close(model.head()(x), expected)
    torch.testing.assert_close(model.scores(x), expected)
    assert x.min() < 0


def test_save_rejects_a_prompt_pool_that_load_would_rebuild_differently(tiny_backbone, tmp_path):
    model = ipt.IPT(PROMPT_CONFIG, tiny_backbone)
    model.config = replace(PROMPT_CONFIG, epochs=1)
    model.save(tmp_path / "model.ipt")
    for tuner in None, ipt.PromptPool(replace(PROMPT_CONFIG, prompt_offset=0), tiny_backbone):
        model.tuner = tuner
        with pytest.raises(ValueError, match="state_dict"):
            model.save(tmp_path / "model.ipt")


def test_state_dict_is_a_snapshot_and_a_mismatched_state_changes_nothing():
    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=1), device="cpu")
    model.tuner = Adapter(16, 16)
    states = []
    scores = []
    x, _ = make_embeddings([0, 2], seed=1)
    for classes in [0, 1], [2, 3]:
        model.learn(*make_embeddings(classes))
        states.append(model.state_dict())
        scores.append(model.scores(x))
    for state, expected in zip(states, scores, strict=True):
        model.load_state_dict(state)
        assert_identical(model.scores(x), expected)

    states[0]["tuner"]["bias"] = torch.zeros(3)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(states[0])
    assert_identical(model.scores(x), scores[1])


def test_head_that_was_taken_in_inference_mode_can_be_trained_through():
    with torch.inference_mode():
        model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=1), device="cpu")
        model.tuner = Adapter(16, 16)
        model.learn(*make_embeddings([0, 1]))
        head = model.head()
    x = torch.ones(2, 16, requires_grad=True)
    head(x).sum().backward()
    assert x.grad.any()
    assert head.tuner.weight.grad.any()


def test_custom_tuner_under_its_own_autocast_uses_its_current_weights(tiny_backbone):
    outputs = set()

    class AutocastAdapter(torch.nn.Linear):
        def forward(self, backbone, pixels, x):
            with torch.autocast(x.device.type, torch.bfloat16):
                outputs.add(tuple(super().forward(x.new_ones(16)).tolist()))
                return x + super().forward(x), x.new_zeros(len(x))

    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=3), tiny_backbone)
    model.tuner = AutocastAdapter(16, 16)
    model.learn(*make_images([0, 1]))
    assert len(outputs) >= 3


def test_custom_tuner_without_a_backbone_trains_on_embeddings_alone():
    calls = []

    class RecordingAdapter(Adapter):
        def forward(self, backbone, pixels, x):
            calls.append((backbone, pixels, len(x)))
            return super().forward(backbone, pixels, x)

    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=2), device="cpu")
    model.tuner = RecordingAdapter(16, 16)
    initial_tuner = copy.deepcopy(model.tuner)
    x, labels = make_embeddings([0, 1, 2])
    model.learn(x, labels)
    assert calls == [(None, None, 32), (None, None, 4)] * 2
    assert not torch.equal(model.tuner.weight, initial_tuner.weight)
    tuned, _ = model.tuner(None, None, F.normalize(torch.from_numpy(x)))
    torch.testing.assert_close(model.scores(x), ipt.similarity(tuned, model.bank.categories))


def test_head_includes_a_copy_of_a_tuner_that_has_no_backbone():
    model = ipt.IPT(replace(FAST_CONFIG, prompt_epochs=1), device="cpu")
    model.tuner = Adapter(16, 16)
    model.learn(*make_embeddings([0, 1, 2]))
    x = torch.tensor(make_embeddings([0, 1, 2], seed=1)[0])
    expected = model.scores(x)
    head = model.head()
    torch.testing.assert_close(head(x), expected)
    assert not torch.allclose(ipt.similarity(x, model.bank.categories), expected, atol=1e-3)
    torch.nn.init.zeros_(head.tuner.weight)
    assert_identical(model.scores(x), expected)


def test_custom_tuner_with_a_backbone_rejects_embeddings_alone(tiny_backbone):
    model = ipt.IPT(FAST_CONFIG, tiny_backbone)
    model.tuner = Adapter(16, 16)
    with pytest.raises(ValueError, match="inputs must be images, got embeddings"):
        model.learn(*make_embeddings([0, 1]))
    assert model.classes == []


def test_ipt_rejects_prompts_without_a_backbone():
    with pytest.raises(ValueError, match="prompts needs a backbone"):
        ipt.IPT(PROMPT_CONFIG)


# ---- Protocols and metrics ----


def test_class_order_defaults_to_the_order_of_icarl():
    assert ipt.class_order(range(100))[:8] == [68, 56, 78, 8, 23, 84, 90, 65]
    assert ipt.class_order("cab", seed=1) == ipt.class_order("abca", seed=1)


@pytest.mark.parametrize(
    ("class_count", "protocol", "phase_count", "expected_sizes"),
    [
        (100, "PHI", 5, [50] + [10] * 5),
        (102, "PHI", 17, [51] + [3] * 17),
        (9, "PHI", 2, [4, 3, 2]),
        (10, "PNI", 3, [4, 3, 3]),
        (1, "PNI", 1, [1]),
    ],
)
def test_split_classes_preserves_the_order(class_count, protocol, phase_count, expected_sizes):
    order = ipt.class_order(range(class_count))
    phases = ipt.split_classes(order, protocol, phase_count)
    assert [len(phase) for phase in phases] == expected_sizes
    assert [label for phase in phases for label in phase] == order


@pytest.mark.parametrize(
    ("protocol", "phase_count"), [("PHI", 3), ("PNI", 5), ("PNI", 0), ("phi", 1)]
)
def test_split_classes_rejects_an_impossible_split(protocol, phase_count):
    with pytest.raises(ValueError, match=protocol):
        ipt.split_classes([0, 1, 2, 3], protocol, phase_count)


class IdentityLearner:
    """A learner whose inputs are its scores for the classes a, b and c."""

    def __init__(self):
        self.classes = []
        self.phase_labels = []

    def learn(self, inputs, labels):
        self.classes += sorted(set(labels), reverse=True)
        self.phase_labels.append(labels)

    def scores(self, inputs):
        return inputs[:, ["abc".index(label) for label in self.classes]]


# Among a and b, only the third sample is misclassified. Among all, the first and fourth are too.
SCORED_SAMPLES = ipt.Split(
    np.array([[2, 1, 3], [2, 1, 0], [2, 1, 0], [1, 2, 3], [0, 0, 1]]), [*"aabbc"]
)


def test_evaluate_matches_a_run_worked_by_hand():
    model = IdentityLearner()
    result = ipt.evaluate(model, SCORED_SAMPLES, SCORED_SAMPLES, [["a", "b"], ["c"]])
    assert model.phase_labels == [[*"aabb"], ["c"]]
    assert result.accuracies == (75, 40)
    assert result.average_accuracy == 57.5
    assert result.final_accuracy == 40
    assert result.forgetting_among_all == 50
    assert result.forgetting_among_own == 0
    assert result.drift_rate == pytest.approx(100 / 3)


def test_iterate_phases_resumes_at_start_with_the_same_records():
    data = SCORED_SAMPLES
    phases = [["a"], ["b"], ["c"]]
    expected_records = list(ipt.iterate_phases(IdentityLearner(), data, data, phases))

    model = IdentityLearner()
    records = [next(ipt.iterate_phases(model, data, data, phases))]
    assert model.phase_labels == [["a", "a"]]
    records += ipt.iterate_phases(model, data, data, phases, start=1)
    assert model.phase_labels == [["a", "a"], ["b", "b"], ["c"]]
    assert_identical(list(map(vars, records)), list(map(vars, expected_records)))
    assert list(ipt.iterate_phases(model, data, data, phases, start=3)) == []


def test_compute_metrics_matches_a_matrix_worked_by_hand():
    def make_record(*predictions):
        """Return a record with one class per phase, and four `predictions` for each class."""
        y = torch.arange(len(predictions)).repeat_interleave(4)
        predicted = torch.tensor(predictions).flatten()
        return ipt.PhaseRecord(y, y, predicted, torch.zeros_like(y), len(predictions))

    records = [
        make_record([0, 0, 0, 1]),
        make_record([0, 0, 0, 0], [1, 1, 1, 1]),
        make_record([0, 2, 2, 2], [1, 1, 1, 2], [2, 2, 2, 2]),
    ]
    result = ipt.compute_metrics(records, None)
    assert result.accuracy_matrix == ((75,), (100, 100), (25, 75, 100))
    assert result.average_forgetting == (75 + 25) / 2  # from each phase's best accuracy
    assert result.backward_transfer == (-50 - 25) / 2  # from each phase's first accuracy
    assert result.forgetting_among_all == 50
    assert result.forgetting_among_own == 0


def test_evaluate_learns_and_predicts_a_class_without_test_samples():
    train = ipt.Split(np.eye(3), [*"abc"])
    test = ipt.Split(np.array([[0, 2, 1], [0, 1, 2], [2, 1, 0], [0, 1, 0]]), [*"bbbb"])
    result = ipt.evaluate(IdentityLearner(), train, test, [["a"], ["b"], ["c"]])
    assert result.accuracies == pytest.approx((math.nan, 75, 50), nan_ok=True)
    assert result.average_accuracy == 62.5
    assert result.average_forgetting == 25
    assert math.isnan(result.forgetting_among_all)
    assert result.drift_rate == pytest.approx(200 / 3)
    with pytest.raises(ValueError, match="no test sample"):
        ipt.evaluate(IdentityLearner(), train, test, [["a"], ["c"]])


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([["a"], ["a"]], "only one phase"),
        ([["a"], []], "none empty"),
        ([["a"], ["z"]], r"no training sample has the labels \['z'\]"),
    ],
)
def test_evaluate_rejects_invalid_phases_before_training(phases, message):
    model = IdentityLearner()
    data = ipt.Split(np.eye(3), [*"abc"])
    with pytest.raises(ValueError, match=message):
        ipt.evaluate(model, data, data, phases)
    assert model.phase_labels == []
