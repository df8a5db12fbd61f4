"""IPT+ on real images. With `-s`, it prints the open-set recognition results of docs/plus.md.

An image is *accepted* if `ipt predict --min-score 0.5` gives it a label. TPR is the percentage of
known-class images accepted, and FPR that of other images. Each is a mean over IPT_TEST_DRAWS random
trials, which sample the classes and their training images.
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

import ipt
from ipt_tools import FastBackbone, IPTPlus, cli
from ipt_tools.class_names import build_text_prompt
from ipt_tools.hashing import hash_array
from ipt_tools.plus.features import extract_features, get_intermediate_dim
from ipt_tools.tests.helpers import measure_acceptance, measure_accuracy

pytestmark = pytest.mark.download
TRIAL_COUNT = int(os.environ.get("IPT_TEST_DRAWS", 10))
# Only this many classes get near-duplicates, which are slow to encode.
DUPLICATED_CLASS_COUNT = min(TRIAL_COUNT // 2, 10)


@dataclass
class Features:
    """Each tensor is (classes, images per class, D)."""

    train: torch.Tensor  # 10 classes of 20
    test: torch.Tensor  # 10 classes of 10
    frames: torch.Tensor  # 39 near-duplicates of each class's first training image
    augmented: torch.Tensor  # 9 augmented copies of each of its first four
    day: torch.Tensor  # 3 classes of 30, from a simulated fixed camera
    night: torch.Tensor  # 3 classes of 15
    text: dict
    intermediate_dim: int


def crop_randomly(image, fraction, rng):
    left, top = rng.uniform(0, 1 - fraction, 2)
    box = np.array([left, top, left + fraction, top + fraction]) * (image.size * 2)
    return image.crop(box.tolist())


def make_video_frame(image, rng):
    return ImageEnhance.Contrast(crop_randomly(image, 0.975, rng)).enhance(rng.uniform(0.95, 1.05))


def augment_image(image, rng):
    image = crop_randomly(image, rng.uniform(0.7, 1), rng)
    if rng.random() < 0.5:
        image = ImageOps.mirror(image)
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2))


def make_camera_frame(background, brightness, subject, rng):
    """Return `background` with noise, and a small patch of `subject` that determines the class."""
    frame = ImageOps.fit(background, (224, 224))
    frame.paste(ImageOps.fit(subject, (48, 48)), tuple(rng.integers(85, 92, 2).tolist()))
    pixels = brightness * np.asarray(frame) + rng.normal(0, 3, (224, 224, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def extract_cached_features():
    """A memoized `extract_features`, so that this module encodes each image only once."""
    features_by_key = {}

    def extract_or_look_up(backbone, pixels):
        backbone_key = (backbone.identity["sha256"], backbone.precision)
        keys = [(backbone_key, hash_array(image)) for image in pixels.cpu().numpy()]
        if any(key not in features_by_key for key in keys):
            features_by_key.update(zip(keys, extract_features(backbone, pixels), strict=True))
        return torch.stack([features_by_key[key] for key in keys])

    return extract_or_look_up


@pytest.fixture(scope="module")
def features(real_data, extract_cached_features):
    backbone = FastBackbone("ViT-B-32", precision=torch.float32)
    rng = np.random.default_rng(0)

    def encode_images(images, class_count):
        batches = map(partial(extract_cached_features, backbone), backbone.batches(images))
        return ipt.concatenate_batches(batches, len(images), None).unflatten(0, (class_count, -1))

    def make_variants(transform, paths, count):
        return [transform(image, rng) for image in map(ipt.load_image, paths) for _ in range(count)]

    def encode_camera_frames(brightness, count):
        transform = partial(make_camera_frame, ipt.load_image(paths[90]), brightness)
        return encode_images(make_variants(transform, paths[5:65:20], count), 3)

    paths = sorted(real_data.glob("photos/train/*/*"))
    first_paths = paths[::20]
    class_count = DUPLICATED_CLASS_COUNT
    first_four_paths = [path for c in range(class_count) for path in paths[20 * c : 20 * c + 4]]
    frames = make_variants(make_video_frame, first_paths[:class_count], 39)
    text = backbone.encode_text([build_text_prompt(path.parent.name) for path in first_paths])
    return Features(
        train=encode_images(paths, 10),
        test=encode_images(sorted(real_data.glob("photos/test/*/*")), 10),
        frames=encode_images(frames, class_count),
        augmented=encode_images(make_variants(augment_image, first_four_paths, 9), class_count),
        day=encode_camera_frames(1.0, 30),
        night=encode_camera_frames(0.3, 15),
        text=dict(enumerate(text)),
        intermediate_dim=get_intermediate_dim(backbone),
    )


def run_trial(features, samples_by_label, inliers, outliers):
    """Return the TPR and the FPR of a model of `samples_by_label`."""
    model = IPTPlus(inner=features.intermediate_dim, device="cpu")
    labels = [label for label, x in samples_by_label.items() for _ in x]
    model.learn(torch.cat(list(samples_by_label.values())), labels, text=features.text)
    return [100 * measure_acceptance(model, x.flatten(0, -2)) for x in (inliers, outliers)]


def report_rates(case, trial_rates):
    """Print and return the mean TPR and FPR of `trial_rates`."""
    tpr, fpr = np.mean(trial_rates, axis=0)
    print(f"\n{case}: TPR {tpr:.0f}%, FPR {fpr:.0f}%", end="")
    return tpr, fpr


def measure_rates(case, features, class_count, select_samples, candidate_count=10):
    """Return the mean TPR and FPR for `class_count` of the first `candidate_count` classes.

    `select_samples` takes a label and a permutation of its training images, and returns features.
    """
    trial_rates = []
    for seed in range(TRIAL_COUNT):
        rng = np.random.default_rng([class_count, seed])
        known = rng.permutation(candidate_count)[:class_count].tolist()
        unknown = [label for label in range(10) if label not in known]
        train = {label: select_samples(label, rng.permutation(20)) for label in known}
        trial_rates.append(run_trial(features, train, features.test[known], features.test[unknown]))
    return report_rates(f"{case}, classes: {class_count}", trial_rates)


# ---- Independent images ----


def measure_independent_rates(features, class_count, image_count):
    def select_samples(label, order):
        return features.train[label, order[:image_count]]

    return measure_rates(f"{image_count} images", features, class_count, select_samples)


@pytest.mark.parametrize("image_count", [3, 5, 10])
def test_rates_with_few_independent_images(features, image_count):
    rates = [measure_independent_rates(features, count, image_count) for count in (2, 4, 7)]
    tpr, fpr = np.mean(rates, axis=0)
    assert tpr >= 90
    assert fpr <= 15


@pytest.mark.parametrize("image_count", [2, 5, 20])
def test_rates_with_one_class(features, image_count):
    tpr, fpr = measure_independent_rates(features, 1, image_count)
    assert tpr >= 80
    assert fpr <= 25


# ---- Near-duplicates ----


@pytest.mark.parametrize(("frame_count", "class_count", "min_tpr"), [(40, 4, 85), (10, 4, 80)])
def test_rates_with_video_frames_among_four_images(features, frame_count, class_count, min_tpr):
    def select_samples(label, order):
        independent = features.train[label, [0, *order[order != 0][:3]]]
        return torch.cat([independent, features.frames[label, : frame_count - 1]])

    case = f"4 images, one as {frame_count} frames"
    tpr, fpr = measure_rates(case, features, class_count, select_samples, DUPLICATED_CLASS_COUNT)
    assert tpr >= min_tpr
    assert fpr <= 30


def test_rates_with_four_images_learned_twice(features):
    def select_samples(label, order):
        return features.train[label, order[:4]].repeat(2, 1)

    tpr, fpr = measure_rates("4 images, twice", features, 4, select_samples)
    assert tpr >= 80
    assert fpr <= 30


def test_single_class_of_mostly_video_frames_rejects_other_classes(features):
    def select_samples(label, order):
        return torch.cat([features.train[label, order[:3]], features.frames[label, :10]])

    case = "4 images, one as 10 frames"
    _, fpr = measure_rates(case, features, 1, select_samples, DUPLICATED_CLASS_COUNT)
    assert fpr <= 5


def test_single_class_of_handwritten_sevens_rejects_most_other_digits():
    digits = load_digits()
    images = [Image.fromarray((pixels * 255 / 16).astype(np.uint8)) for pixels in digits.images]
    sevens = [images[index] for index in np.flatnonzero(digits.target == 7)]
    others = [images[index] for index in np.flatnonzero(digits.target != 7)[:18]]
    model = IPTPlus(FastBackbone("ViT-B-32", precision=torch.float32))
    model.learn(sevens[:60], [7] * 60)
    tpr = 100 * measure_acceptance(model, sevens[60:70])
    fpr = 100 * measure_acceptance(model, others)
    report_rates("60 handwritten sevens", [(tpr, fpr)])
    assert tpr >= 70
    assert fpr <= 50


@pytest.mark.parametrize(("frame_count", "min_tpr"), [(10, 25), (20, 88), (39, 88)])
def test_rates_with_only_video_frames(features, frame_count, min_tpr):
    def select_samples(label, _):
        return features.frames[label, :frame_count]

    case = f"{frame_count} frames"
    tpr, fpr = measure_rates(case, features, 4, select_samples, DUPLICATED_CLASS_COUNT)
    assert tpr >= min_tpr
    assert fpr <= 30


def test_accuracy_on_classes_of_ten_frames_without_names(features):
    labels = np.repeat(range(DUPLICATED_CLASS_COUNT), 10)
    model = IPTPlus(inner=features.intermediate_dim, device="cpu")
    model.learn(features.frames[:, :10].flatten(0, 1), labels)
    test_x = features.test[:DUPLICATED_CLASS_COUNT].flatten(0, 1)
    assert measure_accuracy(model, test_x, labels) >= 0.75


def test_rates_with_augmented_copies(features):
    def select_samples(label, _):
        return torch.cat([features.train[label, :4], features.augmented[label]])

    case = "4 images, each with 9 augmented copies"
    tpr, fpr = measure_rates(case, features, 4, select_samples, DUPLICATED_CLASS_COUNT)
    assert tpr >= 88
    assert fpr <= 30


@pytest.mark.parametrize(
    ("class_count", "day_count", "night_count", "unrelated_count", "min_tpr"),
    [(3, 25, 0, 0, 97), (3, 13, 12, 0, 97), (3, 25, 0, 1, 90), (2, 25, 0, 1, 90)],
)
def test_rates_with_a_fixed_camera(
    features, class_count, day_count, night_count, unrelated_count, min_tpr
):
    trial_rates = []
    for seed in range(TRIAL_COUNT):
        rng = np.random.default_rng(seed)
        train = {}
        inliers = []
        for label in rng.permutation(3)[:class_count].tolist():
            day = features.day[label, rng.permutation(30)]
            night = features.night[label, rng.permutation(15)]
            unrelated = features.train.flatten(0, 1)[rng.integers(200, size=unrelated_count)]
            train[label] = torch.cat([day[:day_count], night[:night_count], unrelated])
            inliers.append(day[day_count:])
            if night_count:
                inliers.append(night[night_count:])
        trial_rates.append(run_trial(features, train, torch.cat(inliers), features.test))
    case = f"{day_count} day frames, {night_count} night frames, {unrelated_count} unrelated"
    tpr, fpr = report_rates(f"{case}, classes: {class_count}", trial_rates)
    assert tpr >= min_tpr
    assert fpr <= 5


# ---- The `ipt` command ----


def test_cli_learns_six_real_classes_and_then_four(
    real_data, extract_cached_features, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("ipt_tools.plus.model.extract_features", extract_cached_features)
    model_path = str(tmp_path / "model.ipt")
    train_directory = tmp_path / "train"
    train_directory.mkdir()
    class_directories = sorted((real_data / "photos" / "train").iterdir())
    for phase in class_directories[:6], class_directories[6:]:
        for directory in phase:
            (train_directory / directory.name).symlink_to(directory.resolve())
        assert cli.main(["learn", model_path, str(train_directory), "--backbone", "ViT-B-32"]) == 0
    capsys.readouterr()
    assert cli.main(["predict", model_path, str(real_data / "photos" / "test")]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert sum(Path(path).parent.name == label for path, label, _ in rows) >= 95
