"""The arguments of the Python API: the forms that are accepted, and the errors for the others."""

import enum
import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import ipt
from ipt_tools import IPTPlus, embedding_baselines, rivals
from ipt_tools.learner import Learner
from test_ipt import (
    FAST_CONFIG,
    PROMPT_CONFIG,
    assert_models_equal,
    make_embeddings,
    make_images,
    train_model,
)

ONES = np.ones((2, 16))
PIXELS = torch.ones(2, 3, 32, 32)
MODULE = torch.nn.Sequential(torch.nn.Flatten())
LOADER = DataLoader(TensorDataset(PIXELS, torch.tensor([0, 1])))

# ---- Accepted inputs ----


@pytest.mark.parametrize(
    "labels", [np.array([7, -2]), torch.tensor([7, -2]), np.array(["7", "n01"])]
)
def test_predict_returns_python_labels(labels):
    model = ipt.IPT(FAST_CONFIG)
    model.learn(np.eye(2), labels)
    assert repr(model.predict(np.eye(2))) == repr(labels.tolist())


@pytest.mark.parametrize(
    "labels", [np.array([[7], [2]], np.uint8), torch.tensor([[7], [2]]), [[7], [2]]]
)
def test_evaluate_accepts_labels_in_a_column_as_keras_gives_them(labels):
    model = ipt.IPT(FAST_CONFIG)
    data = ipt.Split(np.eye(2), labels)
    assert ipt.evaluate(model, data, data, [ipt.class_order(labels)]).final_accuracy == 100
    assert model.predict(np.eye(2)) == [7, 2]


def test_learn_accepts_filtered_frames_enums_and_large_seeds():
    pandas = pytest.importorskip("pandas")
    label_enum = enum.Enum("Kind", {"A": "a", "B": "b"})
    x, labels = make_embeddings([0, 1, 2])
    frame = pandas.DataFrame(x).assign(label=labels, embedding=list(x)).query("label > 0")
    for inputs in frame[list(range(16))], frame["embedding"]:
        model = ipt.IPT(replace(FAST_CONFIG, seed=2**32))
        model.learn(inputs, frame["label"].map({1: label_enum.A, 2: label_enum.B}))
        assert model.predict(inputs) == ["a"] * 12 + ["b"] * 12
        data = ipt.Split(inputs, frame["label"])
        assert ipt.evaluate(ipt.IPT(FAST_CONFIG), data, data, [[2], [1]]).final_accuracy == 100


class LazyColumn:
    """Like a column of a Hugging Face dataset, it creates a new image on each access."""

    def __init__(self, images):
        self.images = images
        self.access_counts = [0] * len(images)
        self.live_count = 0
        self.max_live_count = 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].copy()
        self.access_counts[index] += 1
        self.live_count += 1
        self.max_live_count = max(self.max_live_count, self.live_count)
        weakref.finalize(image, self.record_release)
        return image

    def record_release(self):
        self.live_count -= 1


@pytest.mark.parametrize("make_model", [lambda backbone: ipt.IPT(FAST_CONFIG, backbone), IPTPlus])
def test_learners_decode_a_lazy_column_once_and_batch_by_batch(tiny_backbone, make_model):
    images, labels = make_images(range(4), count=40)
    column = LazyColumn(images)
    model = make_model(tiny_backbone)
    expected_model = make_model(tiny_backbone)
    model.learn(column, labels)
    expected_model.learn(images, labels)
    assert set(column.access_counts) == {1}
    assert torch.equal(model.scores(column), expected_model.scores(images))
    assert set(column.access_counts) == {2}
    train = ipt.Split(column, labels)
    test = ipt.Split(images, labels)
    ipt.evaluate(make_model(tiny_backbone), train, test, [[3, 1], [0, 2]])
    assert set(column.access_counts) == {3}
    assert column.max_live_count < 3 * ipt.CPU_BATCH_SIZE


def test_config_accepts_an_infinite_gradient_ceiling():
    model = ipt.IPT(ipt.Config(gradient_ceiling=math.inf, epochs=1))
    model.learn(np.eye(2), [0, 1])
    assert model.predict(np.eye(2)) == [0, 1]


# ---- The caller's torch settings ----


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_learn_ignores_the_gradient_mode_and_does_not_modify_its_inputs(mode):
    x, labels = make_embeddings([0, 1, 2])
    with mode():
        model = ipt.IPT(FAST_CONFIG, device="cpu")
        tensor = torch.tensor(x)
        model.learn(tensor, labels)
    assert_models_equal(model, train_model(phases=[[0, 1, 2]]))
    assert np.array_equal(tensor.numpy(), x)


@pytest.mark.parametrize(
    ("make_model", "make_data"),
    [
        (lambda backbone: ipt.IPT(PROMPT_CONFIG, backbone), make_images),
        (IPTPlus, make_images),
        (lambda _: embedding_baselines.JointLogistic(device="cpu"), make_embeddings),
        (lambda _: embedding_baselines.LinearDiscriminant(device="cpu"), make_embeddings),
        (
            lambda backbone: rivals.UCIR(backbone, rivals.Settings(epochs=1, fit_steps=4)),
            make_images,
        ),
    ],
)
def test_learners_ignore_the_autocast_of_the_caller(tiny_backbone, make_model, make_data):
    inputs, labels = make_data([0, 1, 2])
    scores = []
    for enabled in False, True:
        model = make_model(tiny_backbone)
        with torch.autocast("cpu", enabled=enabled):
            model.learn(inputs, labels)
            scores.append(model.scores(inputs))
    assert torch.equal(*scores)


@pytest.mark.parametrize(("class_count", "expected_thread_count"), [(100, 1), (1000, 3)])
def test_learn_uses_one_thread_for_small_steps_and_restores_the_count(
    class_count, expected_thread_count
):
    thread_counts = []

    def record_and_interrupt(*_):
        thread_counts.append(torch.get_num_threads())
        raise KeyboardInterrupt

    config = ipt.Config(example_start="random", examples_per_class=1)
    model = ipt.IPT(config, progress=record_and_interrupt)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.learn(1 + np.eye(class_count, 512), range(class_count))
        assert thread_counts == [expected_thread_count]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original_thread_count)


# ---- Invalid settings ----


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        (ipt.Config, "epochs", 2.5),
        (ipt.Config, "epochs", "3"),
        (ipt.Config, "epochs", True),
        (ipt.Config, "seed", np.int64(1)),
        (ipt.Config, "example_batch", 2.5),
        (ipt.Config, "rate_drops", [5]),
        (ipt.Config, "rate_drops", ("a",)),
        (ipt.Config, "rate_drops", (5, 7.5)),
        (ipt.Config, "prompts", 7),
        (ipt.Config, "prompts", "no"),
        (ipt.Config, "repeat_small_phases", "no"),
        (rivals.Settings, "batch_size", 2.0),
        (rivals.Settings, "learning_rate", "0.1"),
    ],
)
def test_settings_raise_type_error_for_a_wrong_type(settings_class, name, value):
    with pytest.raises(TypeError, match=f"{name} must be .*, got ") as error:
        settings_class(**{name: value})
    invalid_value = value[-1] if isinstance(value, tuple) else value
    assert str(error.value).endswith(repr(invalid_value))


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        (ipt.Config, "epochs", -1),
        (ipt.Config, "batch_size", 0),
        (ipt.Config, "scale", math.nan),
        (ipt.Config, "scale", math.inf),
        (ipt.Config, "similarity", "mean"),
        (ipt.Config, "gradient_floor", 200),
        (ipt.Config, "prompts_per_image", 11),
        (rivals.Settings, "epochs", 0),
        (rivals.Settings, "learning_rate", 0),
        (rivals.Settings, "seed", -1),
    ],
)
def test_settings_raise_value_error_that_shows_an_invalid_value(settings_class, name, value):
    with pytest.raises(ValueError, match=rf"^{name} (\({value!r}\) must|must .*, got {value!r}$)"):
        settings_class(**{name: value})


def test_ipt_rejects_a_model_name_as_config():
    with pytest.raises(TypeError, match=r"config must be .*, got str.*backbone=Backbone\("):
        ipt.IPT("ViT-B-32")


@pytest.mark.parametrize("learner_class", [ipt.IPT, IPTPlus, rivals.ICaRL])
def test_learners_reject_a_model_name_as_backbone(learner_class):
    with pytest.raises(TypeError, match="backbone must be a Backbone or None, got str"):
        learner_class(backbone="ViT-B-32")


# ---- Invalid data ----


@pytest.mark.parametrize(
    ("inputs", "labels", "text", "error_type", "message"),
    [
        ([], [], None, ValueError, "empty"),
        (ONES, [4, 9], None, ValueError, r"learned before: \[4\]"),
        (ONES, [9], None, ValueError, "2 inputs but 1 labels"),
        (ONES[:, :5], [8, 9], None, ValueError, "must have dimension 16, got 5"),
        ([[1, 2], [1]], [8, 9], None, ValueError, "finite numbers"),
        (ONES[0, :2], [8, 9], None, ValueError, r"\(n, d\)"),
        (ONES * [[1], [np.nan]], [8, 9], None, ValueError, "NaN"),
        (ONES * [[np.inf], [1]], [8, 9], None, ValueError, "infinity"),
        (ONES * [[1], [0]], [8, 9], None, ValueError, r"zeros at indices \[1\]"),
        (ONES * [[1], [-1]], [9, 9], None, ValueError, "class means.*zeros"),
        (ONES, [9, 9], {9: ONES[0]}, ValueError, "every phase or in none"),
        (["a.jpg"], [9], None, ValueError, "no backbone"),
        (ONES, [8.0, 9.0], None, TypeError, r"labels must be .*, got \['float'\]"),
        (ONES, np.eye(2, dtype=int), None, TypeError, r"labels must be .*, got \['list'\]"),
        (ONES, [True, False], None, TypeError, r"labels must be .*, got \['bool'\]"),
        (ONES, [8, "9"], None, TypeError, r"labels must be .*, got \['int', 'str'\]"),
        (ONES, ["8", "9"], None, TypeError, r"labels must be .*, got \['int', 'str'\]"),
        ("a.jpg", [9], None, TypeError, "expected a list.*, got str"),
    ],
)
def test_learn_rejects_an_invalid_phase_and_changes_nothing(
    inputs, labels, text, error_type, message
):
    model = train_model()
    with pytest.raises(error_type, match=message):
        model.learn(inputs, labels, text=text)
    assert_models_equal(model, train_model())


@pytest.mark.parametrize(
    ("text", "error_type", "message"),
    [
        (None, ValueError, "every phase or in none"),
        ({}, ValueError, r"no embedding for the labels \[1\]"),
        ({1: [1, 2]}, ValueError, "text must have dimension 16, got 2"),
        ([ONES[0]], TypeError, "text must map labels to text embeddings, got list"),
    ],
)
def test_learn_requires_text_for_every_class_after_a_phase_with_text(text, error_type, message):
    model = ipt.IPT(FAST_CONFIG)
    model.learn(ONES, [0, 0], text={0: ONES[0]})
    with pytest.raises(error_type, match=message):
        model.learn(ONES, [1, 1], text=text)


def test_predict_rejects_an_untrained_model():
    with pytest.raises(ValueError, match="learned no class"):
        ipt.IPT().predict(ONES)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("learner_class", [ipt.IPT, IPTPlus])
def test_learners_with_a_backbone_reject_unsigned_integers(tiny_backbone, learner_class, dtype):
    """Such an array may be a gray image. Without a backbone, it can only be embeddings."""
    array = 1 + 9 * np.eye(16, dtype=dtype)
    labels = list(range(16))
    embedding_model = learner_class()
    embedding_model.learn(array, labels)
    assert embedding_model.predict(array) == labels

    model = learner_class(backbone=tiny_backbone)
    with pytest.raises(ValueError, match="gray image"):
        model.learn(array, labels)
    model.learn(*make_images([0, 1]))
    for inputs in array, torch.from_numpy(array):
        with pytest.raises(ValueError, match="gray image"):
            model.predict(inputs)
    assert len(model.predict(array.astype(float))) == 16


@pytest.mark.parametrize(
    ("inputs", "error_type", "message"),
    [
        (np.ones((2, 32, 32, 3), dtype=np.uint8), ValueError, "paths or PIL images"),
        (PIXELS, ValueError, "paths or PIL images"),
        ([b"\x89PNG", b"\x89PNG"], ValueError, "paths or PIL images"),
        (DataLoader([1, 2]), TypeError, "expected a list"),
    ],
)
def test_learn_rejects_unsupported_inputs_in_one_line(tiny_backbone, inputs, error_type, message):
    with pytest.raises(error_type, match=message) as error:
        ipt.IPT(backbone=tiny_backbone).learn(inputs, [0, 1])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("invalid_call", "error_type"),
    [
        (lambda _: ipt.IPT(MODULE), TypeError),
        (lambda _: ipt.IPT(backbone=MODULE), TypeError),
        (lambda _: ipt.Backbone(MODULE), TypeError),
        (lambda _: ipt.IPT().learn(LOADER, None), TypeError),
        (lambda _: ipt.IPT().learn(LOADER.dataset, [0, 1]), TypeError),
        (lambda _: train_model().predict(LOADER), TypeError),
        (lambda _: ipt.IPT().learn(PIXELS, [0, 1]), ValueError),
        (lambda backbone: ipt.IPT(backbone=backbone).learn(list(PIXELS), [0, 1]), ValueError),
        (lambda backbone: backbone.encode(PIXELS), ValueError),
        (lambda _: IPTPlus().learn(PIXELS.numpy(), [0, 1]), ValueError),
    ],
)
def test_errors_for_a_module_a_loader_or_pixels_advise_encoding_first(
    tiny_backbone, invalid_call, error_type
):
    with pytest.raises(error_type, match="encode first and pass embeddings"):
        invalid_call(tiny_backbone)


def test_evaluate_rejects_nan_scores_in_their_phase_but_accepts_infinite_ones():
    class MaskedIPT(ipt.IPT):
        def __init__(self, fill_value):
            super().__init__(FAST_CONFIG)
            self.fill_value = fill_value

        def scores(self, inputs):
            scores = super().scores(inputs)
            return scores.where(scores > 0.9, self.fill_value if len(self.classes) > 1 else 0)

    data = ipt.Split(np.eye(3), [0, 1, 2])
    phases = [[0], [1], [2]]
    assert ipt.evaluate(MaskedIPT(-math.inf), data, data, phases).final_accuracy == 100
    with pytest.raises(ValueError, match="after phase 2 hold NaN"):
        ipt.evaluate(MaskedIPT(math.nan), data, data, phases)


def test_learner_subclass_may_define_scores_itself():
    class ConstantLearner(Learner):
        classes = ("a", "b")

        def scores(self, inputs):
            return torch.tensor([[0.0, 1.0]]).expand(len(inputs), -1)

    assert ConstantLearner().predict(ONES) == ["b", "b"]
