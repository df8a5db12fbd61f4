"""The frozen-feature baselines, against cases worked by hand and against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import ipt
from ipt_tools.embedding_baselines import (
    L2_PENALTY,
    JointLogistic,
    LinearDiscriminant,
    NearestMean,
    ZeroShot,
)
from test_ipt import make_embeddings

INCREMENTAL_BASELINES = [ZeroShot, NearestMean, LinearDiscriminant]
TEXT = {label: make_embeddings([label], 50)[0].mean(axis=0) for label in range(5)}
SAMPLES_PER_CLASS = 400


def train_baseline(baseline_class, x, labels, text=TEXT):
    model = baseline_class()
    model.learn(x, labels, text=text)
    return model


def make_correlated_classes(seed):
    """Return embeddings and labels of three overlapping classes with one anisotropic covariance."""
    rng = np.random.default_rng(seed)
    labels = np.repeat([0, 1, 2], SAMPLES_PER_CLASS)
    noise = rng.normal(size=(len(labels), 4)) + 4 * rng.normal(size=(len(labels), 1))
    features = 2 * np.eye(4)[labels] + noise
    return normalize(np.c_[features, np.full(len(labels), 20)]), labels


def test_zero_shot_scores_are_cosines_to_the_text_embeddings():
    model = train_baseline(ZeroShot, [[0, 1], [1, 0]], ["a", "b"], {"a": [2, 0], "b": [0, 5]})
    assert model.scores([[3, 4]])[0].tolist() == pytest.approx([0.6, 0.8])
    with pytest.raises(ValueError, match=r"text has no embedding for the labels \['c'\]"):
        model.learn([[1, 1]], ["c"])
    with pytest.raises(ValueError, match="text must have dimension 2, got 3"):
        model.learn([[1, 1]], ["c"], text={"c": [1, 2, 3]})
    assert model.classes == ["a", "b"]


def test_nearest_mean_scores_are_cosines_to_the_means_of_normalized_embeddings():
    model = train_baseline(NearestMean, [[3, 4], [30, -40], [0, 2]], [0, 0, 1])
    assert model.scores([[3, 4]])[0].tolist() == pytest.approx([0.6, 0.8])
    assert model.nbytes == 2 * 2 * 4


def test_linear_discriminant_matches_scikit_learn():
    x, labels = make_correlated_classes(seed=0)
    test_x, _ = make_correlated_classes(seed=1)
    expected = LinearDiscriminantAnalysis().fit(x, labels).predict(test_x)
    predictions = train_baseline(LinearDiscriminant, x, labels).predict(test_x)
    assert np.mean(predictions == expected) > 0.98


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("class_count", [2, 3])
def test_joint_logistic_matches_scikit_learn_on_standardized_features(mode, class_count):
    x, labels = make_correlated_classes(seed=0)
    x = x[: SAMPLES_PER_CLASS * class_count]
    labels = labels[: len(x)]
    centered = x - x.mean(axis=0)
    standardized = centered / centered.std()
    reference = LogisticRegression(alpha=L2_PENALTY).fit(standardized, labels)
    with mode():
        probabilities = train_baseline(JointLogistic, x, labels).scores(x).softmax(dim=1)
    np.testing.assert_allclose(probabilities, reference.predict_proba(standardized), atol=0.01)


def test_joint_logistic_rejects_a_second_phase():
    model = train_baseline(JointLogistic, *make_embeddings([0, 1]))
    with pytest.raises(ValueError, match="one phase"):
        model.learn(*make_embeddings([2]))
    assert model.classes == [0, 1]


@pytest.mark.parametrize("baseline_class", INCREMENTAL_BASELINES)
def test_baseline_in_phases_equals_joint_training(baseline_class):
    x, labels = make_embeddings([0, 1, 2, 3, 4])
    data = ipt.Split(x, labels)
    model = baseline_class()
    result = ipt.evaluate(model, data, data, [[3], [0, 4], [1, 2]], text=TEXT)
    assert result.final_accuracy == 100
    assert result.extra_bytes > 0
    expected = train_baseline(baseline_class, x, labels).scores(x)[:, model.classes]
    torch.testing.assert_close(model.scores(x), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("baseline_class", [*INCREMENTAL_BASELINES, JointLogistic])
@pytest.mark.parametrize("classes", [[0], [0, 1, 2]])
def test_baseline_learns_one_sample_per_class_and_validates_inputs(baseline_class, classes):
    x, labels = make_embeddings(classes, count=1)
    with pytest.raises(ValueError, match="no class yet"):
        baseline_class().scores(x)
    model = train_baseline(baseline_class, x, labels)
    assert model.predict(x) == labels
    assert model.predict([]) == []
    assert model.scores(x).isfinite().all()
    assert model.scores(x).dtype == torch.float32
    with pytest.raises(ValueError, match="must have dimension 16, got 3"):
        model.scores(x[:, :3])
