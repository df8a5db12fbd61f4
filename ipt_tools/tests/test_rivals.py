"""The fine-tuning baselines: offline, on a tiny random ViT."""

import contextlib
import copy
import io
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ipt
from ipt_tools import FastBackbone
from ipt_tools.acceleration import fast_backbone
from ipt_tools.acceleration.vit import run_vit_body
from ipt_tools.rivals import (
    UCIR,
    BiC,
    DyTox,
    FineTuning,
    ICaRL,
    Settings,
    base,
    bic,
    dytox,
    icarl,
    search,
    ucir,
)
from ipt_tools.rivals.exemplars import select_by_herding, to_exemplar
from ipt_tools.rivals.images import RandomCrop, load_source, sample_crops
from ipt_tools.rivals.network import Network
from ipt_tools.rivals.optimization import compute_lr_factor, run_optimizer
from ipt_tools.tests.helpers import copy_backbone_to_meta, write_classes
from test_ipt import make_images, needs_cuda

SETTINGS = Settings(epochs=1, exemplars_per_class=3, batch_size=8, learning_rate=1e-4, fit_steps=4)
REHEARSAL_BASELINES = [ICaRL, UCIR, BiC, DyTox]
LN2 = math.log(2)
LN3 = math.log(3)
for_each_baseline = pytest.mark.parametrize("method", [FineTuning, *REHEARSAL_BASELINES])


def train_baseline(method, backbone, settings=SETTINGS, phases=([0, 1], [2, 3])):
    model = method(backbone, settings)
    for classes in phases:
        model.learn(*make_images(classes))
    return model


def copy_weights(module):
    return copy.deepcopy(module.state_dict())


def find_changed_weights(weights, module):
    """Return the keys of `weights` whose values in `module` are now different."""
    current_weights = module.state_dict()
    return {key for key in weights if not torch.equal(weights[key], current_weights[key])}


def make_pixels(backbone, classes):
    """Return one batch of two images of each of `classes`."""
    images, _ = make_images(classes, 2)
    return next(backbone.batches(images, len(images)))


# ---- Losses, against cases worked by hand ----


@pytest.mark.parametrize(("label", "new_term"), [(0, -math.log(1 / 4)), (1, -math.log(3 / 4))])
def test_icarl_loss_takes_old_targets_from_the_teacher_even_for_an_exemplar(label, new_term):
    logits = torch.tensor([[LN3, LN3]])  # The sigmoids are 3/4.
    teacher_logits = torch.tensor([[0.0]])  # The sigmoid is 1/2.
    old_term = -(math.log(3 / 4) + math.log(1 / 4)) / 2
    loss = icarl.icarl_loss(logits, teacher_logits, torch.tensor([label]))
    assert loss.item() == pytest.approx((old_term + new_term) / 2)


def test_compute_class_mean_normalizes_the_features_and_their_mean():
    mean = icarl.compute_class_mean(torch.tensor([[10.0, 0], [0, 1]]))
    assert mean.tolist() == pytest.approx([0.5**0.5] * 2)


def test_less_forget_loss_grows_with_the_old_class_count():
    x = torch.tensor([[2.0, 0], [3, 4]])
    teacher_x = torch.tensor([[5.0, 0], [1, 0]])  # The cosines are 1 and 0.6.
    assert ucir.less_forget_loss(x, teacher_x, 8, 2).item() == pytest.approx(5 * 2 * 0.2)


def test_margin_ranking_loss_ranks_exemplars_against_the_two_nearest_new_classes():
    cosines = torch.tensor([[0.8, 0.9, 0.2, 0.6, 0.1], [0.9, 0.9, 0.0, 0.9, 0.9]])
    # Against the exemplar's 0.8, the cosine 0.6 violates the margin by 0.3, and 0.2 does not.
    loss = ucir.margin_ranking_loss(cosines, torch.tensor([0, 2]), 2)
    assert loss.item() == pytest.approx(0.3 / 2)
    loss_without_exemplars = ucir.margin_ranking_loss(cosines, torch.tensor([2, 3]), 2)
    assert loss_without_exemplars.item() == 0
    loss_with_one_new_class = ucir.margin_ranking_loss(cosines[1:], torch.tensor([0]), 4)
    assert loss_with_one_new_class.item() == pytest.approx(0.5)


def test_bic_loss_weights_distillation_by_the_fraction_of_old_classes():
    logits = torch.tensor(
        [[2 * LN2, 0, 0]]
    )  # softmax 4/6, 1/6, 1/6; the old two at T = 2: 2/3, 1/3
    teacher_logits = torch.tensor([[0, 2 * LN3]])  # softmax at T = 2: 1/4, 3/4
    distillation = -math.log(2 / 3) / 4 - 3 * math.log(1 / 3) / 4
    loss = bic.bic_loss(logits, teacher_logits, torch.tensor([2]))
    assert loss.item() == pytest.approx(2 / 3 * distillation + math.log(6) / 3)


def test_bias_loss_corrects_only_the_new_logits():
    logits = torch.tensor([[LN3, 4.0]])
    scale = torch.tensor(0.5)
    shift = torch.tensor(-2.0)  # The new class's logit becomes 0.
    loss = bic.bias_loss(logits, torch.tensor([0]), 1, scale, shift)
    assert loss.item() == pytest.approx(-math.log(3 / 4) + 0.05 * 4)


@pytest.mark.parametrize(("label", "divergence"), [(1, math.log(4 / 3)), (2, math.log(4))])
def test_dytox_loss_sums_classification_distillation_and_divergence(label, divergence):
    logits = torch.tensor([[LN3, 0, 0]])  # softmax among the old classes: 3/4, 1/4
    teacher_logits = torch.tensor([[0.0, 0]])
    divergence_logits = torch.tensor([[LN3, -LN3]])  # They predict an old class.
    classification = (math.log(4) + 2 * LN2) / 3
    distillation = (math.log(2 / 3) + LN2) / 2 / 2  # the KL divergence, divided by two old classes
    expected = classification / 3 + 2 / 3 * distillation + 0.1 * divergence
    loss = dytox.dytox_loss(logits, teacher_logits, divergence_logits, torch.tensor([label]))
    assert loss.item() == pytest.approx(expected)


def test_compute_lr_factor_warms_up_then_decays_and_is_never_zero():
    factors = [compute_lr_factor(step, 21) for step in range(21)]
    assert factors[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert factors[2:] == sorted(factors[2:], reverse=True)
    assert 0 < factors[-1] < 0.01
    assert compute_lr_factor(0, 1) == 1


# ---- Exemplars and augmentation ----


def test_select_by_herding_approximates_the_mean_without_repeats():
    angles = torch.tensor([10.0, 60, -50, 20]).deg2rad()  # The mean is at 12 degrees.
    norms = torch.tensor([[1.0], [9], [1], [1]])
    x = norms * torch.stack([angles.cos(), angles.sin()], dim=1)
    # 60 degrees is nearer to the mean than -50 is, but -50 offsets the first two selections.
    assert select_by_herding(x, 3) == [0, 3, 2]
    assert select_by_herding(x, 9) == [0, 3, 2, 1]
    assert select_by_herding(torch.ones(3, 2), 3) == [0, 1, 2]


def test_to_exemplar_downscales_to_the_input_size_and_never_upscales():
    assert to_exemplar(Image.new("RGB", (200, 100)), 32).shape == (32, 64, 3)
    assert to_exemplar(Image.new("L", (8, 9)), 32).shape == (9, 8, 3)


@pytest.mark.parametrize(
    ("method", "float_count"),
    [  # There are 3 classes in 2 phases. An embedding has 16 dimensions, and a token 32.
        (ICaRL, 3 * 17 + 3 * 16),  # heads, means
        (UCIR, 3 * 16 + 1 + 16),  # heads, sigma, center
        (BiC, 3 * 17),
        (DyTox, 3 * 33 + 2 * 3 * 32),  # heads; a token and a layer norm for each phase
    ],
)
def test_exemplar_buffer_keeps_its_budget_and_old_exemplars(tiny_backbone, method, float_count):
    model = train_baseline(method, tiny_backbone, phases=[[0, 1]])
    old_exemplars = model.exemplars.images
    model.learn(*make_images([2], count=2))
    assert model.exemplars.class_indices == (0, 0, 0, 1, 1, 1, 2, 2)
    assert np.array_equal(model.exemplars.images[:6], old_exemplars)
    images, labels = make_images([0, 1])
    labels_by_bytes = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
    assert [labels_by_bytes[image.tobytes()] for image in old_exemplars] == [0, 0, 0, 1, 1, 1]
    assert model.nbytes == 8 * 32 * 32 * 3 + 4 * float_count


def test_fine_tuning_stores_only_its_heads(tiny_backbone):
    assert train_baseline(FineTuning, tiny_backbone).nbytes == 4 * 4 * 17


def test_random_crop_crops_and_flips():
    ramp = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (200, 1)))
    crop = RandomCrop(
        ramp, (20, 30), area=0, aspect=0.5, horizontal_offset=0.999, vertical_offset=0.999, flip=0.9
    )
    pixels = np.array(crop.apply(ramp))
    assert pixels.shape == (20, 30)
    assert pixels[0, [0, -1]].tolist() == pytest.approx(
        [61, 197], abs=1
    )  # Half the area: 141 wide.
    assert np.array_equal(replace(crop, flip=0.1).apply(ramp), pixels[:, ::-1])


def test_sample_crops_depends_on_the_seed_and_not_on_the_thread_count(tiny_backbone, monkeypatch):
    thread_counts = []

    def create_thread_pool(thread_count):
        thread_counts.append(thread_count)
        return ThreadPoolExecutor(thread_count)

    def augment_images(seed, thread_count):
        monkeypatch.setattr(os, "process_cpu_count", lambda: thread_count)
        crops = sample_crops(make_images([0, 1])[0], (32, 32), np.random.default_rng(seed))
        return torch.cat(list(tiny_backbone.batches(crops, 5, load_source)))

    monkeypatch.setattr(fast_backbone, "ThreadPoolExecutor", create_thread_pool)
    pixels = augment_images(seed=0, thread_count=1)
    assert torch.equal(augment_images(seed=0, thread_count=4), pixels)
    assert thread_counts == [1, 4]
    assert not torch.equal(augment_images(seed=1, thread_count=1), pixels)


# ---- The networks, and what each stage may change ----


def test_network_computes_the_embeddings_of_open_clip(tiny_backbone):
    pixels = make_pixels(tiny_backbone, [0, 1])
    expected = tiny_backbone.clip.encode_image(pixels)
    assert torch.allclose(Network(tiny_backbone)(pixels), expected, atol=1e-5)


def test_network_is_initialized_from_unrounded_weights_in_bfloat16(tiny_backbone, tiny_weights):
    backbone = FastBackbone("tiny", tiny_weights, device="cpu", precision=torch.bfloat16)
    float32_weights = copy_weights(tiny_backbone.clip.visual)
    assert not find_changed_weights(float32_weights, Network(backbone).tower)


def test_task_network_equals_the_last_block_run_once_per_task_token(tiny_backbone):
    network = train_baseline(DyTox, tiny_backbone).network
    tokens, _ = run_vit_body(network.tower, make_pixels(tiny_backbone, [0]))
    block = network.tower.transformer.resblocks[-1]
    for t, task_token in enumerate(network.tokens):
        expected = block(torch.cat([task_token.expand(len(tokens), 1, -1), tokens], dim=1))[:, 0]
        assert torch.allclose(network.pool_tokens(tokens)[:, t], expected, atol=1e-5)


@for_each_baseline
def test_learn_changes_the_network_but_not_backbone_teacher_or_global_seeds(tiny_backbone, method):
    backbone_weights = copy_weights(tiny_backbone.clip)
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()
    model = train_baseline(method, tiny_backbone, phases=[[0, 1]])
    teacher = model.network
    teacher_weights = copy_weights(teacher)
    with torch.no_grad():
        model.learn(*make_images([2, 3]))
    assert not find_changed_weights(backbone_weights, tiny_backbone.clip)
    assert not find_changed_weights(teacher_weights, teacher)
    assert "tower.conv1.weight" in find_changed_weights(teacher_weights, model.network)
    assert not any(parameter.requires_grad for parameter in tiny_backbone.clip.parameters())
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)


@pytest.mark.parametrize(
    ("method", "module", "loss_name"),
    [(ICaRL, icarl, "icarl_loss"), (BiC, bic, "bic_loss"), (DyTox, dytox, "dytox_loss")],
)
def test_learn_distills_the_network_of_the_previous_phase(
    tiny_backbone, monkeypatch, method, module, loss_name
):
    model = train_baseline(method, tiny_backbone, phases=[[0, 1]])
    teacher = model.network
    original_loss = getattr(module, loss_name)
    teacher_pixels = []
    distilled_logits = []

    def record_pixels(network, inputs, output):
        if network is teacher:  # The student is a copy, and so has this hook too.
            teacher_pixels.append(inputs[0])

    def record_logits(logits, teacher_logits, *args):
        distilled_logits.append(teacher_logits)
        return original_loss(logits, teacher_logits, *args)

    teacher.register_forward_hook(record_pixels)
    monkeypatch.setattr(module, loss_name, record_logits)
    model.learn(*make_images([2, 3]))
    expected = teacher.compute_logits(teacher(teacher_pixels[-1]))
    assert torch.allclose(distilled_logits[-1], expected, atol=1e-5)


def record_changed_weights(monkeypatch, model, stage_name):
    """Return a list that gets the keys that each call of the method `stage_name` changes."""
    stage = getattr(model, stage_name)
    changes = []

    def run_stage(*args):
        weights = copy_weights(model.network)
        stage(*args)
        changes.append(find_changed_weights(weights, model.network))

    monkeypatch.setattr(model, stage_name, run_stage)
    return changes


@for_each_baseline
def test_initialize_heads_runs_once_and_changes_only_new_heads(tiny_backbone, monkeypatch, method):
    model = train_baseline(method, tiny_backbone, phases=[[0, 1]])
    changes = record_changed_weights(monkeypatch, model, "initialize_heads")
    model.learn(*make_images([2, 3]))
    (changed_keys,) = changes
    new_heads = ("heads.1.", "heads.2.")  # The second is DyTox's divergence head.
    assert changed_keys
    assert all(key.startswith(new_heads) for key in changed_keys)


def test_icarl_classifies_by_current_means_of_exemplars_and_their_flips(tiny_backbone):
    model = train_baseline(ICaRL, tiny_backbone)
    first_class_exemplars = model.exemplars.images[:3]
    pixels = next(tiny_backbone.batches(first_class_exemplars, 3, load_source))
    mean = icarl.compute_class_mean(model.network(torch.cat([pixels, pixels.flip(-1)])))
    expected = F.normalize(model.network(make_pixels(tiny_backbone, [2])), dim=-1) @ mean
    assert torch.allclose(model.scores(make_images([2], 2)[0])[:, 0], expected, atol=1e-5)


def test_ucir_freezes_old_class_weights_and_trains_sigma(tiny_backbone):
    model = train_baseline(UCIR, tiny_backbone, phases=[[0, 1]])
    weights = copy_weights(model.network)
    model.learn(*make_images([2, 3]))
    changed_keys = find_changed_weights(weights, model.network)
    assert {key for key in changed_keys if not key.startswith("tower.")} == {"sigma"}


def test_ucir_imprints_class_means_at_the_norm_of_the_old_weights(tiny_backbone, monkeypatch):
    model = train_baseline(UCIR, tiny_backbone, phases=[[0, 1]])
    for stage_name in "initialize_heads", "fine_tune":
        monkeypatch.setattr(UCIR, stage_name, lambda *args, **options: None)
    images, labels = make_images([2, 3])
    model.learn(images, labels)
    last_class_x = model.map_images(model.network, images[6:])
    old_weights, new_weights = model.network.heads.parameters()
    expected = old_weights.norm(dim=1).mean() * icarl.compute_class_mean(last_class_x)
    assert torch.allclose(new_weights[1], expected, atol=1e-5)


def test_ucir_fine_tunes_on_the_sum_of_its_three_losses(tiny_backbone, monkeypatch):
    model = train_baseline(UCIR, tiny_backbone, phases=[[0, 1, 2]])
    calls = []

    def record_call(phase, loss, *, use_teacher):
        calls.append((loss, use_teacher))

    monkeypatch.setattr(model, "fine_tune", record_call)
    model.learn(*make_images([3, 4]))
    ((compute_loss, use_teacher),) = calls
    assert use_teacher

    rng = torch.Generator().manual_seed(0)
    x = torch.randn(5, 16, generator=rng, requires_grad=True)
    teacher_x = torch.randn(5, 16, generator=rng)
    y = torch.arange(5)
    cosines = ipt.similarity(x, torch.cat(list(model.network.heads.parameters())))
    terms = [
        F.cross_entropy(model.network.sigma * cosines, y),
        ucir.less_forget_loss(x, teacher_x, old_count=3, new_count=2),
        ucir.margin_ranking_loss(cosines, y, old_count=3),
    ]
    assert min(terms) > 0.1  # So a missing term or a wrong sign changes the sum.
    expected = sum(terms)
    loss = compute_loss(x, teacher_x, y)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


def test_ucir_reuses_the_imprinting_features_without_changing_the_result(tiny_backbone):
    image_counts = []

    class CountingUCIR(UCIR):
        def map_images(self, function, images):
            image_counts.append(len(images))
            return super().map_images(function, images)

    class ReencodingUCIR(UCIR):
        def initialize_heads(self, phase, loss, new_x):
            super().initialize_heads(phase, loss)

    model = train_baseline(CountingUCIR, tiny_backbone, phases=[[0, 1], [2]])
    # Each phase encodes the new images, the exemplars, and after training the new images again.
    assert image_counts == [12, 0, 12, 6, 6, 6]
    expected_model = train_baseline(ReencodingUCIR, tiny_backbone, phases=[[0, 1], [2]])
    images, _ = make_images([0, 1, 2], seed=1)
    expected = expected_model.scores(images)
    torch.testing.assert_close(model.scores(images), expected, atol=1e-3, rtol=0)


def test_split_validation_is_balanced_and_leaves_each_class_a_training_image():
    y = torch.tensor([0] * 4 + [1] * 30 + [2] * 2 + [3])
    phase = base.Phase(list(range(37)), y, 1, 3, None, np.random.default_rng(0))
    training, validation, _ = bic.split_validation(phase, 2)
    assert validation.y.bincount().tolist() == [2, 2, 1, 1]
    assert training.y.bincount().tolist() == [2, 28, 1, 1]
    assert set(training.images) & set(validation.images) == {36}
    assert torch.equal(y[training.images], training.y)


def test_bic_never_trains_on_a_validation_image(tiny_backbone, monkeypatch):
    model = BiC(tiny_backbone, SETTINGS)
    images_by_stage = {"initialize_heads": set(), "fine_tune": set(), "correct_bias": set()}

    def record_images(stage_name, phase, *args, **options):
        images_by_stage[stage_name].update(np.asarray(image).tobytes() for image in phase.images)
        getattr(BiC, stage_name)(model, phase, *args, **options)

    for stage_name in images_by_stage:
        monkeypatch.setattr(model, stage_name, partial(record_images, stage_name))
    for classes in [0, 1], [2, 3], [4, 5]:
        model.learn(*make_images(classes))
    assert len(images_by_stage["fine_tune"]) == 30
    assert len(images_by_stage["correct_bias"]) == 6
    training_images = images_by_stage["initialize_heads"] | images_by_stage["fine_tune"]
    assert training_images.isdisjoint(images_by_stage["correct_bias"])


def test_correct_bias_removes_a_bias_with_only_a_scale_and_a_shift(tiny_backbone):
    model = train_baseline(BiC, tiny_backbone, replace(SETTINGS, fit_steps=100))
    images, labels = make_images([0, 1, 2, 3], seed=1)
    y = torch.tensor(labels)
    head = model.network.heads[-1]
    with torch.no_grad():
        head.weight *= 2
        head.bias.mul_(2).add_(6)
    biased_weights = copy_weights(model.network)
    biased_scores = model.scores(images)

    model.correct_bias(base.Phase(images, y, 2, 2, None, np.random.default_rng(0)))
    assert find_changed_weights(biased_weights, model.network) == {"heads.1.weight", "heads.1.bias"}
    scores = model.scores(images)
    assert F.cross_entropy(scores, y) < F.cross_entropy(biased_scores, y) / 2
    new_class_scores = torch.stack([biased_scores[:, 2:].flatten(), scores[:, 2:].flatten()])
    assert new_class_scores.corrcoef()[0, 1].item() == pytest.approx(1, abs=1e-5)


def test_dytox_stages_change_only_their_own_parameters(tiny_backbone, monkeypatch):
    model = train_baseline(DyTox, tiny_backbone, phases=[[0, 1]])
    main_changes = record_changed_weights(monkeypatch, model, "train_new_task")
    balanced_changes = record_changed_weights(monkeypatch, model, "fine_tune_balanced")
    model.learn(*make_images([2, 3]))
    (main_keys,) = main_changes
    (balanced_keys,) = balanced_changes
    last_block = "tower.transformer.resblocks.3."
    common_keys = {"tokens.1", "heads.1.1.weight", last_block + "mlp.c_fc.weight"}
    assert main_keys >= common_keys | {"tower.conv1.weight"}
    assert not any(key.startswith(("tokens.0", "heads.0")) for key in main_keys)
    assert balanced_keys >= common_keys | {"tokens.0", "heads.0.1.weight"}
    assert all(key.startswith(("tokens.", "heads.", last_block)) for key in balanced_keys)
    assert len(model.network.heads) == 2  # The divergence head has been dropped.


@pytest.mark.parametrize(("fit_steps", "expected_rates"), [(1, [1e-4]), (2, [1e-3, 1e-4])])
def test_fine_tune_balanced_lowers_the_learning_rate_and_fits_heads_only_if_short(
    tiny_backbone, monkeypatch, fit_steps, expected_rates
):
    # The 12 exemplars make one batch, so the balanced stage has one step.
    settings = replace(SETTINGS, batch_size=12, fit_steps=fit_steps)
    model = train_baseline(DyTox, tiny_backbone, settings, [[0, 1]])
    old_head_rates = []

    def record_learning_rate(groups, *args):
        groups = [(list(parameters), learning_rate) for parameters, learning_rate in groups]
        old_weight = model.network.heads[0][1].weight
        for parameters, learning_rate in groups:
            is_in_group = any(parameter is old_weight for parameter in parameters)
            if is_in_group and old_weight.requires_grad:
                old_head_rates.append(learning_rate)
        run_optimizer(groups, *args)

    monkeypatch.setattr(base, "run_optimizer", record_learning_rate)
    model.learn(*make_images([2, 3]))
    assert old_head_rates == pytest.approx(expected_rates)


# ---- The interface ----


def test_rehearsal_baselines_forget_less_than_fine_tuning(tiny_backbone):
    classes = list(range(6))
    train = ipt.Split(*make_images(classes, 8))
    test = ipt.Split(*make_images(classes, seed=1))
    phases = ipt.split_classes(classes, "PNI", 3)

    def measure_final_accuracy(method):
        epochs = 4 if method is DyTox else 1  # Its balanced stage needs a few steps.
        settings = replace(
            SETTINGS, epochs=epochs, exemplars_per_class=5, batch_size=16, fit_steps=100
        )
        return ipt.evaluate(method(tiny_backbone, settings), train, test, phases).final_accuracy

    assert measure_final_accuracy(FineTuning) <= 50
    for method in REHEARSAL_BASELINES:
        assert measure_final_accuracy(method) >= 80, method


@for_each_baseline
def test_load_state_dict_resumes_like_an_uninterrupted_run(tiny_backbone, method):
    uninterrupted = train_baseline(method, tiny_backbone)
    file = io.BytesIO()
    torch.save(uninterrupted.state_dict(), file)
    resumed = method(tiny_backbone, SETTINGS)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    images, _ = make_images([0, 2, 4], seed=1)
    assert torch.equal(resumed.scores(images), uninterrupted.scores(images))
    for model in uninterrupted, resumed:
        model.learn(*make_images([4, 5]))
    assert torch.equal(resumed.scores(images), uninterrupted.scores(images))
    assert resumed.classes == uninterrupted.classes
    assert resumed.nbytes == uninterrupted.nbytes


@for_each_baseline
def test_learn_in_bfloat16_uses_the_current_weights_in_each_step(tiny_weights, method):
    backbone = FastBackbone("tiny", tiny_weights, device="cpu", precision=torch.bfloat16)
    model = method(backbone, replace(SETTINGS, learning_rate=1e-2))
    matches = []

    def compare_output(layer, inputs, output):
        # Autocast never caches the cast of a detached tensor.
        expected = F.linear(inputs[0], layer.weight.detach(), layer.bias.detach())
        matches.append(torch.equal(output, expected))

    initial_layer = model.network.tower.transformer.resblocks[0].mlp.c_fc
    initial_layer.register_forward_hook(compare_output)
    model.learn(*make_images([0, 1]))
    trained_layer = model.network.tower.transformer.resblocks[0].mlp.c_fc
    assert find_changed_weights(copy_weights(initial_layer), trained_layer)
    assert len(matches) > 2
    assert all(matches)


@for_each_baseline
def test_learn_accepts_phases_of_one_image_in_bfloat16(tiny_weights, tmp_path, method):
    backbone = FastBackbone("tiny", tiny_weights, device="cpu", precision=torch.bfloat16)
    model = method(backbone, replace(SETTINGS, exemplars_per_class=1))
    labels = ["c", "a", "b"]
    images, _ = make_images([0, 1, 2], 1)
    paths = [tmp_path / f"{label}.png" for label in labels]
    for image, path, label in zip(images, paths, labels, strict=True):
        image.resize((50, 20)).save(path)
        model.learn([path], [label])
    scores = model.scores(paths)
    assert model.classes == labels
    assert scores.shape == (3, 3)
    assert scores.isfinite().all()
    assert scores.dtype == torch.float32
    assert {parameter.dtype for parameter in model.network.parameters()} == {torch.float32}
    assert model.predict(paths) == [labels[index] for index in scores.argmax(dim=1)]
    assert model.predict([]) == []


@for_each_baseline
def test_learn_leaves_the_model_unchanged_when_interrupted(tiny_backbone, method):
    uninterrupted = train_baseline(method, tiny_backbone, phases=[[0, 1]])
    model = copy.copy(uninterrupted)
    model.phases = list(uninterrupted.phases)
    progress_calls = []
    uninterrupted.progress = lambda *arguments: progress_calls.append(arguments)
    uninterrupted.learn(*make_images([2, 3]))
    assert {stage for stage, _, _ in progress_calls} == {"encoding", "training"}
    _, last_done, last_total = progress_calls[-1]
    assert last_done == last_total

    def interrupt_last_call(*_):
        progress_calls.pop()
        if not progress_calls:
            raise KeyboardInterrupt

    model.progress = interrupt_last_call
    with pytest.raises(KeyboardInterrupt):
        model.learn(*make_images([2, 3]))
    assert model.classes == [0, 1]
    model.progress = None
    model.learn(*make_images([2, 3]))
    assert not find_changed_weights(copy_weights(uninterrupted.network), model.network)
    assert model.nbytes == uninterrupted.nbytes


def test_predict_rejects_an_untrained_baseline(tiny_backbone):
    with pytest.raises(ValueError, match="no class yet"):
        FineTuning(tiny_backbone, SETTINGS).predict(make_images([0])[0])


@pytest.mark.parametrize("embeddings", [torch.ones(2, 16), np.ones((2, 16))])
def test_learn_rejects_embeddings(tiny_backbone, embeddings):
    with pytest.raises(ValueError, match="PIL images, got embeddings"):
        FineTuning(tiny_backbone, SETTINGS).learn(embeddings, [0, 1])


def test_learn_reports_divergence(tiny_backbone):
    with pytest.raises(ValueError, match="lower the learning rate"):
        train_baseline(FineTuning, tiny_backbone, replace(SETTINGS, learning_rate=1e30))


def test_search_prints_the_best_learning_rate(new_model_flags, tmp_path, capsys):
    write_classes(tmp_path, {"a": 0, "b": 1, "c": 2}, count=10)
    arguments = [str(tmp_path), *new_model_flags]
    # The first and the last learning rate destroy the encoder.
    flags = "--methods FineTuning --classes 3 --phases 1 --images 3 --held-out 2 --rates 10 1e-6 20"
    search.main([*arguments, *flags.split()])
    _, *rows, last_line = capsys.readouterr().out.splitlines()
    first, second, third = (float(row.split()[2]) for row in rows)
    assert second > max(first, third)
    assert last_line == "FineTuning: the best rate is 1e-06"
    with pytest.raises(SystemExit):
        search.main([*arguments, "--phases", "4"])
    assert "cannot fill" in capsys.readouterr().err


# ---- Devices ----


class SimulatedGPU(TorchDispatchMode):
    """Makes meta tensors reject mixed devices as CUDA does, and return dummy values when read."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        aten = torch.ops.aten
        kwargs = kwargs or {}
        if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            return True
        is_gpu_indexing = function is aten.index.Tensor and args[0].is_meta
        if not (is_gpu_indexing or function is aten.copy_.default):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
            devices = {tensor.device.type for tensor in tensors if tensor.ndim or tensor.is_meta}
            assert len(devices) < 2, f"{function} mixes devices"
        return function(*args, **kwargs)


@pytest.fixture
def meta_backbone(tiny_backbone, monkeypatch):
    """The tiny backbone on a `SimulatedGPU`, which has no autocast and no fused optimizer."""
    adamw = torch.optim.AdamW
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.optim, "AdamW", lambda groups, fused: adamw(groups))
    backbone = copy_backbone_to_meta(tiny_backbone)
    with SimulatedGPU():
        yield backbone


@for_each_baseline
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_learn_mixes_no_devices_before_or_after_resuming(meta_backbone, method):
    settings = replace(SETTINGS, batch_size=32, fit_steps=1)
    state = train_baseline(method, meta_backbone, settings, phases=[[0, 1]]).state_dict()
    # A checkpoint is read onto the CPU, whatever device wrote it.
    state["network"] = {key: tensor.cpu() for key, tensor in state["network"].items()}
    model = method(meta_backbone, settings)
    model.load_state_dict(state)
    model.learn(*make_images([2, 3]))
    assert all(tensor.is_meta for tensor in model.network.state_dict().values())
    assert model.scores(make_images([0])[0]).device.type == "cpu"


@needs_cuda
@for_each_baseline
def test_learn_on_cuda_gives_a_model_that_a_cpu_restores(tiny_backbone, tiny_weights, method):
    backbone = FastBackbone("tiny", tiny_weights, device="cuda")
    model = train_baseline(method, backbone, replace(SETTINGS, fit_steps=100))
    images, labels = make_images([2, 3], seed=1)
    assert np.mean(np.equal(model.predict(images), labels)) > 0.8
    cpu_model = method(tiny_backbone, SETTINGS)
    cpu_model.load_state_dict(model.state_dict())
    assert cpu_model.predict(images) == model.predict(images)
