"""IPT+ under incremental updates: repeats, batches, merges, removals and older file formats."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ipt
from ipt_tools import IPTPlus
from ipt_tools.tests.helpers import (
    CENTERS,
    FIXTURES,
    TEST_X,
    TEXT,
    assert_statistics_close,
    concatenate_samples,
    fit_plus,
    fit_plus_in_phases,
    measure_acceptance,
    sample_classes,
)
from test_ipt import make_embeddings


def measure_agreement(model, other_model):
    """Return the fraction of new samples for which the two models predict the same label."""
    x, _ = sample_classes(model.classes, 100, seed=1)
    return np.mean(np.equal(model.predict(x), other_model.predict(x)))


# ---- Batches, merges and removals ----


def test_learn_counts_repeated_samples_and_unlearn_subtracts_them():
    x, labels = sample_classes(range(3), 5)
    model = fit_plus(x, labels)
    model.learn(x[[0, 0]], [0, 0])
    assert model.statistics.counts.tolist() == [7, 5, 5]
    model.unlearn(x[[0, 0]], 0)
    assert_statistics_close(model, fit_plus(x, labels))


def test_learn_in_batches_matches_one_call():
    x, labels = sample_classes(range(8), 60)
    model = IPTPlus()
    for offset in range(10):
        model.learn(x[offset::10], labels[offset::10], text=TEXT)
    expected = fit_plus(x, labels, TEXT)
    assert_statistics_close(model, expected)
    assert measure_agreement(model, expected) > 0.99


def test_rename_changes_only_the_label_or_merges_into_a_known_class():
    x, labels = sample_classes(range(4), 12)
    model = fit_plus(x, labels)
    model.rename(0, 9)
    assert model.classes == [9, 1, 2, 3]
    assert torch.equal(model.scores(TEST_X), fit_plus(x, labels).scores(TEST_X))
    model.rename(9, 2)
    assert_statistics_close(model, fit_plus(x, np.where(labels == 0, 2, labels)))


@pytest.mark.parametrize(("size", "other_size"), [(1, 30), (4, 30), (20, 30), (20, 1), (100, 20)])
def test_remove_is_exact_if_the_class_or_all_others_are_small(size, other_size):
    x, labels = sample_classes(range(4), [other_size] * 3 + [size])
    model = IPTPlus()
    expected = IPTPlus()
    for offset in range(3):
        batch_x = x[offset::3]
        batch_labels = labels[offset::3]
        model.learn(batch_x, batch_labels, text=TEXT)
        expected.learn(batch_x[batch_labels < 3], batch_labels[batch_labels < 3], text=TEXT)
    model.remove(3)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_remove_is_nearly_exact_among_large_classes():
    model = fit_plus(*sample_classes(range(8), 60))
    model.remove(7)
    expected = fit_plus(*sample_classes(range(7), 60))
    assert measure_agreement(model, expected) > 0.98
    assert_statistics_close(model, expected, atol=4e-4, trace_only=True)
    for label in range(7):
        model.remove(label)
    assert model.classes == []
    assert model.nbytes == 0


@pytest.mark.parametrize(("size", "tolerance"), [(10, 1e-5), (40, 0.05)])
def test_remove_and_learn_cycles_do_not_accumulate_error(size, tolerance):
    x, labels = sample_classes(range(3), size, noise=1)
    model = fit_plus(x, labels)
    test_x, _ = sample_classes(range(3), 100, seed=1, noise=1)
    expected = model.known(test_x)
    for _ in range(10):
        model.remove(0)
        model.learn(x[:size], labels[:size])
    assert_close(model.known(test_x), expected, rtol=0, atol=tolerance)


def test_remove_can_leave_a_single_sample_in_few_dimensions():
    x = np.random.default_rng(0).normal(size=(101, 8))
    model = fit_plus(x, [0] * 100 + [1])
    model.remove(0)
    assert model.predict(x[:2]) == [1, 1]
    model.learn(x[:1], [1])
    assert_close(model.known(x), fit_plus(x[[100, 0]], [1, 1]).known(x))


@pytest.mark.parametrize(("size", "removed_count"), [(2, 1), (10, 3), (20, 19), (10, 10), (200, 5)])
def test_unlearn_matches_retraining(size, removed_count):
    x, labels = sample_classes(range(3), size)
    model = fit_plus(x, labels)
    model.unlearn(x[:removed_count], 0)
    assert_statistics_close(model, fit_plus(x[removed_count:], labels[removed_count:]))


def test_unlearn_after_removing_a_large_class_does_not_inflate_the_scatter():
    x, labels = sample_classes(range(2), [60, 500])
    x[:60, 32:] = CENTERS[0, 32:]  # Only the removed class varies in these dimensions.
    model = fit_plus(x, labels)
    model.remove(1)
    model.unlearn(x[:55], 0)
    expected = fit_plus(x[55:60], labels[55:60]).statistics.scatter.trace()
    assert model.statistics.scatter.trace() == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "arguments", "error_type", "message"),
    [
        ("remove", [7], ValueError, "no class 7"),
        ("rename", [7, 8], ValueError, "no class 7"),
        ("rename", [0, "a"], TypeError, "all int or all str"),
        ("unlearn", [TEST_X, 0], ValueError, "24 inputs, but the class 0 has only 6"),
    ],
)
def test_updates_reject_invalid_arguments_atomically(method, arguments, error_type, message):
    model = fit_plus_in_phases()
    with pytest.raises(error_type, match=message):
        getattr(model, method)(*arguments)
    assert torch.equal(model.scores(TEST_X), fit_plus_in_phases().scores(TEST_X))


@pytest.mark.parametrize("feature_dim", [1, 2, 8, 40])
@pytest.mark.parametrize("seed", range(5))
def test_updates_in_random_order_match_retraining(feature_dim, seed, tmp_path):
    rng = np.random.default_rng([feature_dim, seed])
    model = IPTPlus(device="cpu")
    samples_by_label = {}  # The expected contents of each class.
    is_exact = True  # Until a removal rescales the residual scatter.
    for _ in range(30):
        label, new_label = rng.integers(4, size=2).tolist()
        action = rng.choice(["learn", "learn", "unlearn", "unlearn", "remove", "rename", "save"])
        if action == "learn" or label not in samples_by_label:
            noise = rng.normal(size=(rng.choice([1, 2, 5, 21, 100]), feature_dim))
            x = rng.normal(size=feature_dim) + rng.choice([0, 1e-4, 1e-2, 1]) * noise
            model.learn(x, [label] * len(x), text={label: rng.normal(size=feature_dim)})
            samples_by_label.setdefault(label, []).extend(x)
        elif action == "unlearn":
            x = rng.permutation(samples_by_label.pop(label))
            removed_count = rng.integers(len(x)) + 1
            model.unlearn(x[:removed_count], label)
            if removed_count < len(x):
                samples_by_label[label] = list(x[removed_count:])
        elif action == "remove":
            if model.statistics.residual_traces[model.classes.index(label)] > 1e-5:
                is_exact = False
            model.remove(label)
            del samples_by_label[label]
        elif action == "rename":
            model.rename(label, new_label)
            x = samples_by_label.pop(label)
            samples_by_label.setdefault(new_label, []).extend(x)
        else:
            model.save(tmp_path / "model")
            model = IPTPlus.load(tmp_path / "model", device="cpu")

        assert sorted(model.classes) == sorted(samples_by_label)
        if samples_by_label:
            classes = [(x, [label] * len(x)) for label, x in samples_by_label.items()]
            expected = fit_plus(*concatenate_samples(*classes))
            assert_statistics_close(model, expected, atol=1e-2, trace_only=not is_exact)
            test_x = rng.normal(size=(5, feature_dim))
            assert_close(model.scores(test_x).exp().sum(dim=1), torch.ones(5))
            if len(expected.classes) > 1 or expected.statistics.has_variance:
                known = model.known(test_x)
                assert ((known >= 0) & (known <= 1)).all()


# ---- Files of earlier releases ----


def read_saved_statistics(name):
    return ipt.read_model_file(FIXTURES / name)["state"]["memory"]


@pytest.mark.parametrize("name", ["plus-v1.ipt", "plus-v2.ipt"])
def test_load_migrates_formats_1_and_2_without_loss(name):
    saved = read_saved_statistics(name)
    statistics = IPTPlus.load(FIXTURES / name).statistics
    assert statistics.classes == saved["classes"]
    assert torch.equal(statistics.counts, saved["counts"])
    assert torch.equal(statistics.means, saved["means"])
    assert torch.equal(statistics.components, saved["directions"])
    assert torch.equal(statistics.text_embeddings, saved["names"])
    assert_close(statistics.scatter.float(), saved["scatter"])


@pytest.mark.parametrize("name", ["plus-v3.ipt", "plus-0.4.ipt"])
def test_state_dict_reproduces_a_format_3_file(name):
    state = IPTPlus.load(FIXTURES / name).state_dict()
    assert_close(state["memory"], read_saved_statistics(name), rtol=0, atol=0)


def test_load_reproduces_the_outputs_of_version_0_4():
    model = IPTPlus.load(FIXTURES / "plus-0.4.ipt")
    scores, known = model.score_open_set(model.notes["inputs"])
    assert_close(scores, torch.tensor(model.notes["scores"]), atol=1e-4, rtol=0)
    assert_close(known, torch.tensor(model.notes["known"]), atol=1e-4, rtol=0)
    assert model.trusted == model.notes["trusted"]


def test_format_1_model_predicts_and_learns():
    model = IPTPlus.load(FIXTURES / "plus-v1.ipt")
    assert model.classes == [0, 1, 2]
    assert model.trusted == [0, 2]
    model.learn(*make_embeddings([3]))
    x, labels = make_embeddings([0, 1, 2, 3], seed=1)
    assert model.predict(x) == labels


@pytest.mark.parametrize("name", ["plus-v2.ipt", "plus-v3.ipt"])
def test_older_model_supports_learn_unlearn_and_remove(name):
    """Its classes have 1, 5, 12 and 30 samples. In v3, one of the 12 is 10 near-duplicates."""
    model = IPTPlus.load(FIXTURES / name)
    x, labels = make_embeddings([0, 1, 2, 3], 2, seed=1, dim=64)
    assert model.predict(x) == np.argmax(model.notes["scores"], axis=1).tolist() == labels
    repeated_x, repeated_labels = make_embeddings([1], 5, dim=64)
    model.learn(repeated_x, repeated_labels)
    model.unlearn(repeated_x[:1], 1)
    model.remove(2)
    assert model.statistics.counts.tolist() == [1, 9, 30]
    assert measure_acceptance(model, make_embeddings([1, 3], 20, seed=1, dim=64)[0]) > 0.9


def test_load_rescales_inflated_format_2_scatter():
    """Its class 0 was removed and learned again ten times, which tripled the scatter."""
    model = IPTPlus.load(FIXTURES / "plus-worn-v2.ipt")
    expected = fit_plus(*make_embeddings([0, 1, 2], 10, dim=64)).statistics
    assert model.statistics.degrees_of_freedom == expected.degrees_of_freedom
    assert 0.9 < model.statistics.scatter.trace() / expected.scatter.trace() < 1.1
    assert measure_acceptance(model, make_embeddings([0, 1, 2], 20, seed=1, dim=64)[0]) > 0.9
