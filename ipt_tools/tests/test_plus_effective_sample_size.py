"""The effective sample size: near-duplicates, and independent samples that resemble them."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs
from sklearn.model_selection import train_test_split

from ipt_tools.plus import classifier
from ipt_tools.plus.effective_sample_size import (
    apply_effective_sample_size,
    estimate_effective_sample_size,
)
from ipt_tools.tests.helpers import (
    HIGH_DIM_CENTERS,
    concatenate_samples,
    fit_plus,
    measure_acceptance,
    measure_accuracy,
    sample_classes,
)

TRIAL_COUNT = 10
EMBEDDING_DIM = 512  # Of the real embeddings, which are stored with intermediate features.

# Features of fewer dimensions always count in full.
sample_embeddings = partial(sample_classes, centers=HIGH_DIM_CENTERS)


def make_near_duplicates(x, labels, count, noise=0.1):
    """Return `count` noisy copies of each sample in `x`, and their labels."""
    x = np.repeat(x, count, axis=0)
    return x + noise * np.random.default_rng(0).normal(size=x.shape), np.repeat(labels, count)


def estimate_sizes(x, labels):
    return estimate_effective_sample_size(fit_plus(x, labels).statistics).tolist()


def disable_effective_sample_size(monkeypatch):
    monkeypatch.setattr(classifier, "apply_effective_sample_size", lambda statistics: statistics)


def measure_mean_accuracy(trials):
    """Return the mean test accuracy of `trials`, each the arguments of a fit and of a test."""
    return np.mean([measure_accuracy(fit_plus(*train), *test) for train, test in trials])


# ---- Near-duplicates ----


@pytest.mark.parametrize("noise", [0.7, 2])
def test_estimate_follows_the_distinct_images_and_not_their_repeats(noise):
    previous_sizes = [1, 1, 1]
    for image_count in 2, 4, 8:
        images = sample_embeddings(range(3), image_count, noise=noise)
        sizes = estimate_sizes(*make_near_duplicates(*images, 5, noise=0.01))
        with_more_repeats = estimate_sizes(*make_near_duplicates(*images, 50, noise=0.01))
        assert with_more_repeats == pytest.approx(sizes, rel=0.01)
        assert np.greater(sizes, previous_sizes).all()
        assert max(sizes) < 2 * image_count
        previous_sizes = sizes


def test_estimate_is_one_for_exact_copies():
    copies = make_near_duplicates(*sample_embeddings(range(3), 1), 30, noise=0)
    assert estimate_sizes(*copies) == pytest.approx([1, 1, 1])


def test_estimate_reduces_only_the_class_with_near_duplicates():
    duplicates = make_near_duplicates(*sample_embeddings([0], 3, noise=0.5), 10, noise=0.01)
    sizes = estimate_sizes(*concatenate_samples(duplicates, sample_embeddings([1], 30, noise=0.5)))
    assert sizes[0] < 4
    assert sizes[1] == 30


def test_apply_effective_sample_size_keeps_class_means_and_variances():
    original = fit_plus(*make_near_duplicates(*sample_embeddings(range(3), 4), 20)).statistics
    reduced = apply_effective_sample_size(original)
    assert reduced.counts.max() < 10
    assert original.residual_traces.min() > 0
    traces = original.components.square().sum(dim=(1, 2)) + original.residual_traces
    expected_trace = (traces / original.counts * reduced.counts).sum()
    assert reduced.scatter.trace() == pytest.approx(float(expected_trace), rel=1e-5)
    assert torch.equal(reduced.means, original.means)


@pytest.mark.parametrize("order", ["together", "duplicates first", "duplicates last", "one by one"])
def test_near_duplicates_keep_counts_and_inlier_recall(order):
    independent = sample_embeddings(range(4), 3, seed=1, noise=1)
    duplicates = make_near_duplicates(*sample_embeddings(range(4), 1, noise=1), 40)
    x, labels = duplicates
    first_batch, *later_batches = {
        "together": [concatenate_samples(duplicates, independent)],
        "duplicates first": [duplicates, independent],
        "duplicates last": [independent, duplicates],
        "one by one": [independent, *((x[i::40], labels[i::40]) for i in range(40))],
    }[order]
    model = fit_plus(*first_batch)
    for batch in later_batches:
        model.learn(*batch)
    assert model.statistics.counts.tolist() == [43] * 4
    assert measure_acceptance(model, sample_embeddings(range(4), 50, seed=2, noise=1)[0]) > 0.8


# ---- Independent samples that resemble near-duplicates ----


@pytest.mark.parametrize("class_count", [1, 2, 5])
@pytest.mark.parametrize("noise", [0.01, 0.3, 3])
@pytest.mark.parametrize("sample_count", [2, 5, 100])
def test_estimate_counts_independent_samples_in_full(class_count, noise, sample_count):
    x, labels = sample_embeddings(range(class_count), sample_count, noise=noise)
    assert estimate_sizes(x, labels) == [sample_count] * class_count


def test_estimate_counts_low_dimensional_features_in_full():
    x, labels = make_near_duplicates(*sample_embeddings(range(2), 2), 10, noise=0)
    assert max(estimate_sizes(x, labels)) < 3
    assert estimate_sizes(x[:, :255], labels) == [20, 20]


def test_estimate_counts_a_single_class_in_full():
    assert estimate_sizes(*make_near_duplicates(*sample_embeddings([0], 2), 10)) == [20]


@pytest.mark.parametrize("call_count", [1, 2])
@pytest.mark.parametrize("copy_count", [1, 30])
def test_known_asks_for_more_than_one_distinct_image(copy_count, call_count):
    x, labels = make_near_duplicates(*sample_embeddings([0], 1), copy_count, noise=0)
    model = fit_plus(x, labels)
    for _ in range(call_count - 1):
        model.learn(x, labels)
    with pytest.raises(ValueError, match="learn more images"):
        model.known(x)
    assert model.predict(x[:1]) == [0]
    assert model.scores(x[:1]).tolist() == [[0]]

    for label in 0, 1:  # Another image suffices, of this class or of another.
        extended = fit_plus(*concatenate_samples((x, labels), sample_embeddings([label], 1, 1)))
        assert extended.known(x[:1]) > 0.5


def test_single_tight_class_rejects_outliers():
    model = fit_plus(*sample_embeddings([50], 10, noise=0.3))
    assert measure_acceptance(model, sample_embeddings(range(8), 3, seed=1)[0]) == 0


def test_two_digit_classes_reject_the_other_digits():
    x, labels = load_digits(return_X_y=True)
    model = fit_plus(x[labels < 2][::2], labels[labels < 2][::2])
    assert measure_acceptance(model, x[labels < 2][1::2]) > 0.8
    assert measure_acceptance(model, x[labels >= 2]) < 0.1


@pytest.mark.parametrize("dim", [64, 512])
def test_gaussian_blobs_reject_points_twice_as_far_out(dim):
    x, labels, centers = make_blobs(1000, dim, centers=5, random_state=0, return_centers=True)
    model = fit_plus(x[:500], labels[:500])
    assert measure_acceptance(model, x[500:]) > 0.95
    assert measure_acceptance(model, 2 * x[500:] - centers[labels[500:]]) < 0.03


@pytest.mark.parametrize("outlier_count", [0, 1])
def test_fixed_camera_classes_are_separated_and_reject_other_scenes(outlier_count):
    def sample_frames(seed):
        x, labels = sample_embeddings([0, 1, 2], 25, seed, noise=1)
        return HIGH_DIM_CENTERS[99] + 0.01 * x, labels

    model = fit_plus(*concatenate_samples(sample_frames(0), sample_embeddings([0], outlier_count)))
    assert measure_accuracy(model, *sample_frames(1)) > 0.9
    assert measure_acceptance(model, sample_embeddings(range(1, 9), 3, seed=1)[0]) == 0


def test_spectra_with_a_low_rank_background_keep_their_accuracy():
    def sample_spectra(seed):
        """A weak peak determines the class, and one spectrum in seven has a strong slope."""
        rng = np.random.default_rng(seed)
        labels = np.repeat(range(5), 70)
        positions = np.linspace(0, 1, 200)
        peaks = np.exp(-(((positions - 0.2 - 0.15 * labels[:, None]) / 0.02) ** 2))
        slopes = (rng.random((350, 1)) < 1 / 7) * rng.uniform(2, 8, (350, 1))
        return 1 + 0.1 * peaks + slopes * positions + 0.02 * rng.normal(size=peaks.shape), labels

    trials = [(sample_spectra(i), sample_spectra(TRIAL_COUNT + i)) for i in range(TRIAL_COUNT)]
    assert measure_mean_accuracy(trials) >= 0.95


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_digits])
def test_tabular_data_scores_as_with_full_counts(load_dataset, monkeypatch):
    x, test_x, labels, _ = train_test_split(*load_dataset(return_X_y=True), random_state=0)
    actual = fit_plus(x, labels).scores(test_x)
    disable_effective_sample_size(monkeypatch)
    torch.testing.assert_close(actual, fit_plus(x, labels).scores(test_x), rtol=0, atol=1e-4)


# ---- Real embeddings ----


def load_real_classes(path):
    """Return the training, test and text embeddings of the first 100 classes in the file `path`."""
    arrays = dict(np.load(path))

    def dequantize(split, label):
        x = arrays[split][arrays[f"{split}_labels"] == label] * arrays["step"] + arrays["low"]
        return x[:, :EMBEDDING_DIM]

    return [
        {"train": dequantize("train", c), "test": dequantize("test", c), "text": arrays["text"][c]}
        for c in range(100)
    ]


@pytest.fixture(scope="module")
def cifar_classes(real_data):
    return load_real_classes(real_data / "embeddings" / "cifar100_held_out_b16.npz")


@pytest.fixture(scope="module")
def mixed_classes(real_data):
    paths = [
        real_data / "embeddings" / f"{n}.npz" for n in ("flowers", "cars", "cifar100_held_out")
    ]
    return [embeddings for path in paths for embeddings in load_real_classes(path)]


def sample_split(classes, labels, split, count, rng):
    """Return up to `count` random samples from the `split` of each of `labels`, and labels."""
    samples = {label: rng.permutation(classes[label][split])[:count] for label in labels}
    return concatenate_samples(*((x, [label] * len(x)) for label, x in samples.items()))


def sample_trials(classes, images_per_class):
    """Return trials for `measure_mean_accuracy`, on ten of `classes` with their names."""
    trials = []
    for seed in range(TRIAL_COUNT):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(len(classes))[:10].tolist()
        train = sample_split(classes, labels, "train", images_per_class, rng)
        text = {label: classes[label]["text"] for label in labels}
        trials.append(((*train, text), sample_split(classes, labels, "test", None, rng)))
    return trials


@pytest.mark.parametrize("seed", range(20))
def test_acceptance_on_independent_images_is_as_with_full_counts(mixed_classes, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    images_per_class = rng.choice([2, 3, 5, 10, 20, 100])
    known, unknown = np.split(rng.permutation(len(mixed_classes)), [rng.choice([1, 2, 2, 3, 5])])
    train = sample_split(mixed_classes, known, "train", images_per_class, rng)
    inliers, _ = sample_split(mixed_classes, known, "test", None, rng)
    outliers, _ = sample_split(mixed_classes, unknown, "test", 2, rng)

    def measure_rates():
        model = fit_plus(*train)
        return [measure_acceptance(model, inliers), measure_acceptance(model, outliers)]

    actual = measure_rates()
    disable_effective_sample_size(monkeypatch)
    assert actual == pytest.approx(measure_rates(), abs=0.03)


@pytest.mark.parametrize("images_per_class", [3, 20])
def test_accuracy_on_independent_images_is_as_with_full_counts(
    cifar_classes, images_per_class, monkeypatch
):
    trials = sample_trials(cifar_classes, images_per_class)
    actual = measure_mean_accuracy(trials)
    disable_effective_sample_size(monkeypatch)
    assert actual >= measure_mean_accuracy(trials) - 0.002


def test_near_duplicates_do_not_lower_accuracy(cifar_classes):
    trials = sample_trials(cifar_classes, 2)
    duplicated = [
        ((*make_near_duplicates(x, labels, 50, noise=0.1 * x.std()), text), test)
        for (x, labels, text), test in trials
    ]
    assert measure_mean_accuracy(duplicated) >= measure_mean_accuracy(trials) - 0.01
