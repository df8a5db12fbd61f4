"""IPT+ and its study, on synthetic data."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import ipt
import ipt_tools
from ipt_tools import IPTPlus, IPTPlusClassifier, plus_study
from ipt_tools.embedding_baselines import LinearDiscriminant
from ipt_tools.plus import calibration, classifier, zero_shot
from ipt_tools.plus.features import extract_features
from ipt_tools.plus.model import MIN_PARALLEL_WORK
from ipt_tools.plus.statistics import SufficientStatistics
from ipt_tools.tests.helpers import (
    CENTERS,
    TEST_X,
    TEXT,
    fit_plus,
    fit_plus_in_phases,
    get_correct_mask,
    measure_accuracy,
    sample_classes,
)
from test_ipt import make_clip, make_images, needs_cuda


def assert_same_scores(model, expected_model):
    assert torch.equal(model.scores(TEST_X), expected_model.scores(TEST_X))


# ---- Equations ----


@pytest.mark.parametrize("batches", [[range(7)], [[0, 1, 2], [3], [4, 5, 6]]])
def test_statistics_match_a_worked_example(batches):
    x = torch.tensor([[1.0, 0], [0, 3], [5, 0], [0, 1], [0, 2], [0, 0], [0, 4]])
    labels = [*"ababbbb"]
    statistics = SufficientStatistics.create_empty(2, 0)
    for indices in map(list, batches):
        classes, y = ipt.check_phase([], indices, ipt.select_indices(labels, indices))
        statistics = statistics.add_samples(classes, x[indices], y)
    assert statistics.counts.tolist() == [2, 5]
    assert statistics.degrees_of_freedom == 5
    assert statistics.means.tolist() == [[3, 0], [0, 2]]
    assert statistics.scatter.flatten().tolist() == pytest.approx([8, 0, 0, 10])
    assert statistics.components[0, 0].square().tolist() == pytest.approx([8, 0])
    assert statistics.components[1, 0].square().tolist() == pytest.approx([0, 10])
    assert not statistics.residual_scatter.any()


def test_shared_covariance_matches_a_worked_example():
    # The between-class variance makes the scatter diag(60, 20), with a sample size of 19 + 1.
    # diag(3, 1) has the effective rank 16 / 10, so the ridge is 6 * 1.6 / 20 of the variance 2.
    means = torch.tensor([[1.0, 1], [-1, -1]])
    scatter = torch.tensor([59.0, 19]).diag()
    empirical, shared = classifier.estimate_shared_covariance(scatter, means, 19)
    assert_close(empirical, torch.tensor([3.0, 1]).diag())
    assert_close(shared, torch.tensor([3.96, 1.96]).diag())


def test_shrink_means_matches_a_worked_example():
    # The first mean's squared norm, 16, is below its error, 19. So its prior variance is only 1.
    means = torch.tensor([[4.0, 0], [0, 0]], dtype=torch.float64)
    shrunk = classifier.shrink_means(means, means.new_tensor([19, 1e-9]), prior_variance=1.0)
    assert shrunk.flatten().tolist() == pytest.approx([0.2, 0, 0, 0], abs=1e-6)


@pytest.mark.parametrize("class_count", [3, 8, 30])
def test_shrink_means_equals_the_dense_gaussian_process_posterior(class_count):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(class_count, 8))
    errors = rng.uniform(0.1, 10, class_count)
    scale = np.sqrt(np.outer(errors, errors))
    values, vectors = np.linalg.eigh((means @ means.T - np.diag(errors)) / scale)
    prior = scale * (vectors * values.clip(min=0) @ vectors.T) + 0.5 * np.eye(class_count)
    expected = prior @ np.linalg.solve(prior + np.diag(errors), means)
    actual = classifier.shrink_means(torch.tensor(means), torch.tensor(errors), 0.5)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_low_rank_gaussians_match_dense_log_densities():
    sample = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    means = sample(3, 8)
    factors = sample(3, 2, 8)
    x = sample(5, 8)
    expected = MultivariateNormal(means, torch.eye(8) + factors.mT @ factors).log_prob(x[:, None])
    logits = classifier.LowRankGaussians.from_factors(means, factors).compute_logits(x)
    assert_close(logits.log_softmax(dim=1), expected.log_softmax(dim=1))


def test_calibrator_matches_a_worked_example():
    # Margins of 0, 4 and 12 at the temperature 2 give (1 + margin / 4)^-2: 1, 1/4 and 1/16.
    scores = calibration.Calibrator(temperature=2, tail_power=2)(torch.tensor([[5.0, 1, -7]]))
    assert_close(scores.exp(), torch.tensor([[16.0, 4, 1]]) / 21)


@pytest.mark.parametrize(
    ("counts", "text", "expected_scores", "expected_known"),
    [
        (
            3,
            TEXT,
            [
                [-0.09, -3.654, -3.273, -3.795],
                [-2.777, -0.267, -2.292, -2.644],
                [-2.94, -0.423, -2.959, -1.427],
            ],
            [0.977, 0.382, 0.808],
        ),
        (
            [1, 4, 12, 60],
            None,
            [
                [-0.648, -1.559, -1.594, -2.755],
                [-1.261, -0.721, -1.812, -2.707],
                [-1.057, -0.931, -2.157, -1.946],
            ],
            [0.984, 0.901, 0.449],
        ),
    ],
)
def test_outputs_match_a_snapshot(counts, text, expected_scores, expected_known):
    """The code itself produced these values. If they change, measure the docs' results again."""
    model = fit_plus(*sample_classes(range(4), counts), text)
    scores, known = model.score_open_set(sample_classes([0, 1, 50], 1, seed=1)[0])
    assert_close(scores, torch.tensor(expected_scores), rtol=0, atol=0.002)
    assert_close(known, torch.tensor(expected_known), rtol=0, atol=0.002)


def test_classifier_separates_classes_that_differ_only_in_covariance():
    def sample_cross(seed):
        labels = np.repeat([0, 1], 300)
        deviations = np.where(labels[:, None] == np.arange(8), 1, 0.05)
        noise = np.random.default_rng(seed).normal(size=(600, 8))
        return 10 * np.eye(8)[7] + deviations * noise, labels

    linear = LinearDiscriminant()
    linear.learn(*sample_cross(0))
    assert measure_accuracy(linear, *sample_cross(1)) < 0.6
    assert measure_accuracy(fit_plus(*sample_cross(0)), *sample_cross(1)) > 0.75


# ---- Class names ----


def test_detect_valid_names_accepts_a_weak_name_only_among_valid_ones():
    def detect_names(own_projections):
        matrix = torch.ones(20, 20).tril() * 2 - 1  # A mean projects to 1 or -1 on another name.
        matrix.diagonal().copy_(torch.tensor(own_projections))
        projections = zero_shot.Projections(matrix.diagonal(), matrix, torch.arange(20))
        return zero_shot.detect_valid_names(projections, torch.ones(20)).tolist()

    assert detect_names([1] + [3] * 19) == [True] * 20
    assert detect_names([1] + [0] * 14 + [3] * 5) == [False] * 15 + [True] * 5


def test_names_raise_accuracy_if_valid_and_keep_it_if_wrong():
    train = sample_classes(range(20), 3)
    test = sample_classes(range(20), 50, seed=1)
    baseline = measure_accuracy(fit_plus(*train), *test)
    assert measure_accuracy(fit_plus(*train, TEXT), *test) > baseline + 0.15
    for wrong in np.roll(CENTERS[:20], 1, axis=0), CENTERS[80:]:
        assert measure_accuracy(fit_plus(*train, dict(enumerate(wrong))), *test) > baseline - 0.01


def test_names_do_not_affect_classes_without_a_valid_name():
    train = sample_classes(range(20), 3)
    x, labels = sample_classes(range(20), 50, seed=1)
    text = {c: TEXT[c] for c in range(10)} | {c: TEXT[c + 50] for c in range(10, 15)}
    model = fit_plus(*train, text)
    assert set(model.trusted) <= set(range(10))
    before = get_correct_mask(fit_plus(*train), x, labels)
    after = get_correct_mask(model, x, labels)
    assert (before == after)[labels >= 10].all()
    assert after[labels < 10].mean() > before[labels < 10].mean() + 0.05


def test_trusted_excludes_two_swapped_names():
    model = fit_plus(*sample_classes(range(6), 20, noise=1), TEXT | {1: TEXT[4], 4: TEXT[1]})
    assert model.trusted == [0, 2, 3, 5]


def test_trusted_is_the_same_from_a_sample_of_means_in_any_class_order(monkeypatch):
    x, labels = sample_classes(range(100), 5, noise=1)
    text = TEXT | {c: TEXT[(c + 1) % 20] for c in range(20)}
    expected = fit_plus(x, labels, text).trusted
    monkeypatch.setattr(zero_shot, "MAX_SAMPLED_MEANS", 25)
    model = fit_plus(x, labels, text)
    assert model.trusted == expected == list(range(20, 100))
    reordered = fit_plus(x[250:], labels[250:], text)
    reordered.learn(x[:250], labels[:250], text=text)
    assert_close(reordered.scores(TEST_X), model.scores(TEST_X)[:, reordered.classes])


def test_trusted_is_updated_by_later_phases():
    assert IPTPlus().trusted == []
    assert fit_plus_in_phases([[0]]).trusted == []
    assert fit_plus_in_phases([[0], [1], [2]]).trusted == [0, 2]


def test_learn_does_not_encode_labels_as_names(tiny_backbone, monkeypatch):
    monkeypatch.setattr(tiny_backbone, "encode_text", None)
    images, labels = make_images([0, 1])
    model = IPTPlus(tiny_backbone)
    model.learn(images, [["red", "green"][label] for label in labels])
    assert not model.statistics.text_embeddings.any()


# ---- Degenerate and imbalanced data ----


@pytest.mark.parametrize("feature_dim", [2, 16, 100, 256])
@pytest.mark.parametrize(("sample_count", "copy_count"), [(1, 1), (1, 7), (2, 1), (25, 1)])
def test_learn_handles_tiny_classes_and_duplicates(feature_dim, sample_count, copy_count):
    centers = np.pad([[1.0, 0], [0, 1], [-1, 0]], [(0, 0), (0, feature_dim - 2)])
    rng = np.random.default_rng(0)
    model = IPTPlus(device="cpu")
    for label, center in enumerate(centers):
        x = (center + 0.02 * rng.normal(size=(sample_count, feature_dim))).repeat(copy_count, 0)
        model.learn(x, [label] * len(x), text={label: center})
        assert model.scores(centers).isfinite().all()
        assert model.predict(centers[: label + 1]) == list(range(label + 1))


def test_scores_are_equal_for_identical_classes():
    model = fit_plus(np.ones((4, 8)), [0, 0, 1, 1], {0: np.ones(8), 1: np.ones(8)})
    assert_close(model.scores(np.eye(8)).exp(), torch.full((8, 2), 0.5))


def test_late_small_class_has_high_recall_and_keeps_the_accuracy_of_others():
    model = fit_plus(*sample_classes(range(99), 500, noise=1.5))
    x, labels = sample_classes(range(100), 40, seed=1, noise=1.5)
    before = get_correct_mask(model, x, labels)
    model.learn(*sample_classes([99], 5, seed=2, noise=1.5))
    after = get_correct_mask(model, x, labels)
    assert after[labels == 99].mean() > 0.7
    assert after[labels < 99].mean() > before[labels < 99].mean() - 0.01


def test_one_sample_class_keeps_the_accuracy_of_others():
    model = fit_plus(*sample_classes(range(9), 20))
    test = sample_classes(range(9), 50, seed=1)
    before = measure_accuracy(model, *test)
    model.learn(*sample_classes([9], 1, seed=2))
    assert measure_accuracy(model, *test) > before - 0.03


def test_minority_class_keeps_its_recall_against_a_similar_majority():
    def sample_pair(minority_count, majority_count, seed):
        x, labels = sample_classes([0, 0], [minority_count, majority_count], seed, noise=1)
        labels[minority_count:] = 1
        return x + 0.4 * labels[:, None] * CENTERS[1], labels

    test = sample_pair(200, 200, seed=99)
    models = [fit_plus(*sample_pair(3, 500, seed)) for seed in range(5)]
    is_correct = np.array([get_correct_mask(model, *test) for model in models])
    assert is_correct[:, :200].mean() > 0.6
    assert is_correct.mean() > 0.7


# ---- Open-set recognition ----


@pytest.mark.parametrize("class_count", [1, 2, 10])
def test_known_separates_inliers_from_outliers(class_count):
    model = fit_plus(*sample_classes(range(class_count), 30, noise=0.3))
    x, labels = sample_classes(range(30), 20, seed=1, noise=0.3)
    known = model.known(x).numpy()
    is_inlier = labels < class_count
    assert roc_auc_score(is_inlier, known) > 0.99
    assert np.mean(known[is_inlier] > 0.5) > 0.9
    assert np.mean(known[~is_inlier] < 0.5) > 0.9
    assert_close(model.scores(x).exp().sum(dim=1), torch.ones(len(x)))


# ---- Cost ----


class OperationRecorder(torch.overrides.TorchFunctionMode):
    """Records the size of each tensor that torch returns, and the thread counts of products."""

    def __init__(self):
        super().__init__()
        self.sizes = []
        self.thread_counts = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.sizes.append(result.numel())
        if "matmul" in func.__name__:
            self.thread_counts.add(torch.get_num_threads())
        return result


def test_classifier_allocations_grow_linearly_with_the_class_count(monkeypatch):
    monkeypatch.setattr(zero_shot, "MAX_SAMPLED_MEANS", 50)
    totals = []
    for class_count in 200, 800:
        centers = np.random.default_rng(0).normal(size=(class_count, 16))
        x, labels = sample_classes(range(class_count), 2, noise=0.1, centers=centers)
        model = fit_plus(x[1:], labels[1:], dict(enumerate(centers)))
        with OperationRecorder() as recorder:
            assert len(model.trusted) == class_count
        totals.append(sum(recorder.sizes))
    assert totals[1] < 4.1 * totals[0]


@pytest.mark.parametrize(("threshold", "expected_count"), [(MIN_PARALLEL_WORK, 1), (0, 2)])
def test_thread_count_is_one_only_for_small_steps(threshold, expected_count, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr("ipt_tools.plus.model.MIN_PARALLEL_WORK", threshold)
    with OperationRecorder() as recorder:
        model = fit_plus_in_phases()
        model.unlearn(TEST_X[:1], 0)
        model.rename(1, 2)
        model.predict(TEST_X)
    assert recorder.thread_counts == {expected_count}
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("sample_count", [5, 500])
def test_nbytes_is_21_vectors_per_class_and_one_matrix(sample_count, tmp_path):
    model = fit_plus(*sample_classes(range(3), sample_count))
    assert model.nbytes == 3 * (21 * 64 * 4 + 8 + 4) + 64 * 64 * 4
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < model.nbytes + 4000


# ---- Intermediate features ----


def fit_with_and_without_intermediate_features(backbone, images, labels):
    models = [IPTPlus(backbone), IPTPlus(backbone, inner=0)]
    for model in models:
        model.learn(images, labels)
    return models


def test_extract_features_matches_a_forward_hook(tiny_backbone):
    pixels = next(tiny_backbone.batches(make_images([0, 1], 2)[0]))
    outputs = []
    block = tiny_backbone.vit.transformer.resblocks[2]
    with block.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        embedding = tiny_backbone.clip.encode_image(pixels)
    pooled = outputs[0][:, [6, 7, 10, 11]].mean(dim=1)  # The central 2x2 of 4x4 patches.
    intermediate = pooled - pooled.mean(dim=1, keepdim=True)
    expected = torch.cat([F.normalize(embedding), F.normalize(intermediate)], dim=1)
    assert_close(extract_features(tiny_backbone, pixels), expected)


def test_intermediate_model_scores_final_embeddings_but_learns_only_from_images(tiny_backbone):
    images, labels = make_images([0, 1, 2], 4)
    model, final_only = fit_with_and_without_intermediate_features(tiny_backbone, images, labels)
    assert model.statistics.feature_dim == 48
    assert final_only.statistics.feature_dim == 16
    x = tiny_backbone.encode(images)
    assert_close(model.scores(x), final_only.scores(x), rtol=0, atol=0.01)
    with pytest.raises(ValueError, match="cannot learn from final embeddings"):
        model.learn(x, labels)
    model.learn(images[:1], [3], embeddings=x[:1])
    assert model.classes == [0, 1, 2, 3]


def test_drop_intermediate_features_keeps_the_residual_traces_consistent():
    model = IPTPlus(inner=24)
    model.learn(*sample_classes(range(2), 50))
    statistics = model.statistics.drop_intermediate_features()
    assert_close(statistics.residual_traces.sum(), statistics.residual_scatter.trace())


def test_intermediate_features_are_ignored_with_one_image_per_class(tiny_backbone):
    model, final_only = fit_with_and_without_intermediate_features(
        tiny_backbone, *make_images(range(5), 1)
    )
    images, _ = make_images(range(5), seed=1)
    assert_close(model.scores(images), final_only.scores(images), rtol=0, atol=1e-3)


def test_learn_uses_the_final_embedding_of_an_unsupported_encoder(tmp_path):
    model = IPTPlus(ipt.Backbone("pooled", make_clip(tmp_path, "pooled", pool_type="avg")))
    model.learn(*make_images([0, 1]))
    assert model.predict(make_images([1], seed=1)[0]) == [1] * 6
    assert model.statistics.means.shape == (2, 16)


# ---- scikit-learn ----

EXPECTED_FAILURES = {
    "check_estimators_dtypes": "its integer data has a zero vector, which cannot be normalized",
}


@parametrize_with_checks([IPTPlusClassifier()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_estimator_passes_the_scikit_learn_checks(estimator, check):
    check(estimator)


def test_estimator_works_in_a_pipeline_and_accepts_new_classes():
    x, indices = sample_classes(range(3), 20, noise=1)
    labels = np.array(["c", "a", "b"])[indices]
    estimator = IPTPlusClassifier()
    assert cross_val_score(make_pipeline(StandardScaler(), estimator), x, labels).mean() > 0.95
    estimator.partial_fit(x[:30], labels[:30]).partial_fit(x[30:], labels[30:])
    assert estimator.classes_.tolist() == [*"abc"]
    assert (estimator.predict(x) == labels).all()


def test_partial_fit_fixes_the_declared_classes():
    x, labels = sample_classes([3, 1], 10, noise=1)
    estimator = IPTPlusClassifier().partial_fit(x, labels, classes=[3, 2, 1])
    assert estimator.classes_.tolist() == [1, 2, 3]
    probabilities = estimator.predict_proba(x)
    assert probabilities.shape == (20, 3)
    assert not probabilities[:, 1].any()
    assert (estimator.predict(x) == labels).all()
    with pytest.raises(ValueError, match=r"\[4\] are not in classes"):
        estimator.partial_fit(x[:1], [4])
    with pytest.raises(ValueError, match="differs from an earlier call"):
        estimator.partial_fit(x[:1], [3], classes=[1, 3])
    assert estimator.fit(x[:1], [4]).classes_.tolist() == [4]


def test_estimator_learns_one_class_at_a_time_in_one_vs_rest():
    ensemble = OneVsRestClassifier(IPTPlusClassifier())
    for label in range(3):
        ensemble.partial_fit(*sample_classes([label], 20, seed=label, noise=1), classes=[0, 1, 2])
        assert ensemble.predict_proba(TEST_X).shape == (24, 3)
    assert ensemble.score(*sample_classes(range(3), 20, seed=9, noise=1)) > 0.95


# ---- Invariants and input validation ----


def test_learn_is_deterministic_and_leaves_the_global_generators_unchanged():
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()
    assert_same_scores(fit_plus_in_phases(), fit_plus_in_phases())
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()


def test_scores_do_not_depend_on_the_phases():
    joint = fit_plus_in_phases([[0, 1, 2, 3, 4]])
    model = fit_plus_in_phases([[3], [4, 0], [2], [1]])
    assert model.classes == [3, 0, 4, 2, 1]
    assert_close(model.scores(TEST_X), joint.scores(TEST_X)[:, model.classes])


def test_scores_do_not_depend_on_input_scale_or_batch():
    x, labels = sample_classes(range(4), 100)
    expected = fit_plus(x, labels, TEXT).scores(x)
    model = fit_plus(x * 1e20, labels, dict(enumerate(CENTERS * 1e-9)))
    assert_close(model.scores(x * 1e-20), expected, rtol=0, atol=1e-4)
    assert_close(model.scores(x[300:301]), expected[300:301], rtol=0, atol=1e-4)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_model_works_inside_and_after_a_grad_mode(grad_mode):
    with grad_mode():
        model = fit_plus_in_phases()
        assert_same_scores(model, fit_plus_in_phases())
    scores = model.scores(torch.tensor(TEST_X, requires_grad=True))
    assert scores.dtype == torch.float32
    assert not scores.requires_grad
    fit_plus_in_phases([[5]], model)
    assert_same_scores(model, fit_plus_in_phases([[0, 1, 2], [3, 4], [5]]))


@pytest.mark.parametrize(
    ("x", "labels", "options", "error_type", "message"),
    [
        (TEST_X[:2], [5], {}, ValueError, "2 inputs but 1 labels"),
        (TEST_X[:0], [], {}, ValueError, "empty"),
        (TEST_X[:1], ["five"], {}, TypeError, "all int or all str"),
        (TEST_X[:1, :9], [5], {}, ValueError, "dimension 64, got 9"),
        (TEST_X[:1] * np.nan, [5], {}, ValueError, "NaN"),
        (["a.jpg"], [5], {}, ValueError, "no backbone"),
        (
            TEST_X[:1],
            [5],
            {"text": {5: np.ones(9)}},
            ValueError,
            "text must have dimension 64, got 9",
        ),
        (TEST_X[:1], [5], {"text": {5: np.zeros(64)}}, ValueError, "all zeros"),
        (TEST_X[:1], [5], {"text": [np.ones(64)]}, TypeError, "map labels"),
        (["a.jpg"], [5], {"embeddings": TEST_X[:2]}, ValueError, "1 inputs but 2 embeddings"),
    ],
)
def test_learn_rejects_invalid_input_atomically(x, labels, options, error_type, message):
    model = fit_plus_in_phases()
    with pytest.raises(error_type, match=message):
        model.learn(x, labels, **options)
    assert_same_scores(model, fit_plus_in_phases())


def test_predict_rejects_a_grayscale_array_only_with_a_backbone(tiny_backbone):
    array = np.random.default_rng(0).integers(1, 256, (16, 16), dtype=np.uint8)
    model = IPTPlus(tiny_backbone)
    model.learn(*make_images([0, 1]))
    with pytest.raises(ValueError, match="unsigned integers"):
        model.predict(array)
    assert len(fit_plus(array, [0, 1] * 8).predict(array)) == 16


def test_learn_is_atomic_under_an_interrupt():
    def interrupt_second_class(description, done, total):
        if done == 2:
            raise KeyboardInterrupt

    model = fit_plus_in_phases()
    model.progress = interrupt_second_class
    with pytest.raises(KeyboardInterrupt):
        fit_plus_in_phases([[5, 6, 7]], model)
    assert_same_scores(model, fit_plus_in_phases())


def test_constructor_rejects_a_config():
    with pytest.raises(TypeError, match="Backbone"):
        IPTPlus(ipt.Config())


def test_new_model_is_empty_and_cannot_predict():
    model = IPTPlus()
    assert model.classes == []
    assert model.nbytes == 0
    with pytest.raises(ValueError, match="no class yet"):
        model.predict(TEST_X)


def test_predict_accepts_empty_input():
    model = fit_plus_in_phases()
    assert model.scores([]).shape == (0, 5)
    assert model.predict([]) == []


def test_classifier_keeps_all_tensors_on_its_device():
    fitted = classifier.Classifier(fit_plus_in_phases().statistics, torch.device("meta"))
    assert all(value.is_meta for value in vars(fitted).values() if torch.is_tensor(value))
    assert fitted(torch.empty(2, 64, device="meta"))[0].shape == (2, 5)


@needs_cuda
def test_scores_on_cuda_match_the_cpu():
    scores = fit_plus_in_phases(model=IPTPlus(device="cuda")).scores(torch.tensor(TEST_X).cuda())
    assert_close(scores, fit_plus_in_phases().scores(TEST_X), rtol=0, atol=1e-3)


# ---- Saved models ----


@pytest.mark.parametrize("first_phases", [[], [[0, 1, 2]]])
def test_load_resumes_like_an_uninterrupted_run(first_phases, tmp_path):
    fit_plus_in_phases(first_phases).save(tmp_path / "model")
    resumed = fit_plus_in_phases([[3, 4]], IPTPlus.load(tmp_path / "model", device="cpu"))
    assert_same_scores(resumed, fit_plus_in_phases([*first_phases, [3, 4]]))


def test_load_checks_or_detects_the_model_class(tmp_path):
    ipt.IPT().save(tmp_path / "ipt")
    fit_plus_in_phases().save(tmp_path / "plus")
    with pytest.raises(ValueError, match="holds an IPT model"):
        IPTPlus.load(tmp_path / "ipt")
    with pytest.raises(ValueError, match=r"holds an IPT\+ model"):
        ipt.IPT.load(tmp_path / "plus")
    assert type(ipt_tools.load(tmp_path / "ipt")) is ipt.IPT
    assert type(ipt_tools.load(tmp_path / "plus")) is IPTPlus


def test_learn_from_images_equals_their_embeddings_and_load_restores_the_backbone(
    tiny_backbone, tmp_path
):
    images, labels = make_images([0, 1, 2])
    test_images, test_labels = make_images([0, 1, 2], seed=1)
    model = IPTPlus(tiny_backbone, inner=0)
    model.learn(images, labels)
    cached = IPTPlus(device="cpu")
    cached.learn(images, labels, embeddings=tiny_backbone.encode(images))
    expected = cached.scores(test_images, embeddings=tiny_backbone.encode(test_images))
    assert torch.equal(model.scores(test_images), expected)
    model.save(tmp_path / "model")
    assert IPTPlus.load(tmp_path / "model").predict(test_images) == test_labels


# ---- The study ----


def test_study_prints_results_for_a_file_without_a_test_split(tmp_path, capsys):
    x, y = sample_classes(range(12), 40)
    np.savez(tmp_path / "e.npz", text=CENTERS[:12], train=x, train_labels=y)
    plus_study.main([str(tmp_path / "e.npz"), "--held-out", "--pair", "0", "1"])
    rows = [line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    results = {case: float(value) for case, value in rows}
    baseline = results["2 images per class, no names"]
    assert results["2 images per class, real names"] > baseline + 10
    assert results["20 images per class, no names"] > baseline + 10
    joint = results["All images, at once"]
    assert results["All images, in 10 batches"] == pytest.approx(joint, abs=1)


def test_study_reports_a_missing_file(tmp_path, capsys):
    with pytest.raises(SystemExit):
        plus_study.main([str(tmp_path / "missing.npz")])
    assert "missing.npz" in capsys.readouterr().err
