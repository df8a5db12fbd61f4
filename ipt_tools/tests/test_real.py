"""Real weights and real images."""

import subprocess
import sys

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import ipt
from ipt_tools import FastBackbone, IPTPlus
from ipt_tools.embedding_baselines import NearestMean
from ipt_tools.experiments.data.custom_datasets import load_custom_dataset


@pytest.fixture(scope="module")
def b32_backbone():
    return ipt.Backbone("ViT-B-32")


@pytest.fixture(scope="module")
def sample_images():
    """scikit-learn's two images: a pagoda and a flower."""
    return [Image.fromarray(array) for array in load_sample_images().images]


def unpack_cifar100(real_data, directory, flags):
    script = real_data / "unpack_cifar100.py"
    subprocess.run([sys.executable, script, directory, *flags.split()], check=True)


@pytest.fixture(scope="module")
def cifar_embeddings(real_data, tmp_path_factory):
    """The ViT-B/32 embeddings of CIFAR-100."""
    directory = tmp_path_factory.mktemp("embeddings")
    unpack_cifar100(real_data, directory, "--layout embeddings")
    return load_custom_dataset(directory / "ViT-B-32.npz")


@pytest.fixture(scope="module")
def cifar_images(real_data, tmp_path_factory):
    """Images of the first 20 classes of CIFAR-100."""
    directory = tmp_path_factory.mktemp("images")
    unpack_cifar100(real_data, directory, "--layout folders --classes 20 --per-class 50")
    return load_custom_dataset(directory)


# ---- The backbone ----


@pytest.mark.download
def test_backbone_equals_the_quickgelu_model_of_open_clip(b32_backbone, sample_images):
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    pixels = torch.stack([transform(image) for image in sample_images])
    with torch.no_grad():
        expected = model.eval().encode_image(pixels)
    assert torch.cosine_similarity(b32_backbone.encode(sample_images), expected).min() > 0.9995
    float32_backbone = ipt.Backbone("ViT-B-32", device="cpu", precision=torch.float32)
    torch.testing.assert_close(float32_backbone.features(pixels), expected, atol=1e-4, rtol=0)
    text_embeddings = b32_backbone.encode_text(["a photo of a pagoda.", "a photo of a flower."])
    assert ipt.similarity(expected, text_embeddings).argmax(dim=1).tolist() == [0, 1]


@pytest.mark.download
def test_unlearn_subtracts_images_that_the_other_backbone_class_encoded(
    b32_backbone, sample_images, tmp_path
):
    fast_backbone = FastBackbone("ViT-B-32")
    images = [image.rotate(angle) for image in sample_images for angle in (0, 90, 180)]
    embeddings = [backbone.encode(sample_images) for backbone in (b32_backbone, fast_backbone)]
    assert torch.cosine_similarity(*embeddings).min() > 0.999

    model = IPTPlus(fast_backbone)
    model.learn(images[1:], [0, 0, 1, 1, 1])
    expected = model.statistics
    model.learn(images[:1], [0])
    model.save(tmp_path / "model.ipt")
    model = IPTPlus.load(tmp_path / "model.ipt", b32_backbone)
    model.unlearn(images[:1], 0)
    assert torch.cosine_similarity(model.statistics.means, expected.means).min() > 0.999
    traces = [statistics.scatter.trace() for statistics in (model.statistics, expected)]
    torch.testing.assert_close(*traces, rtol=0.02, atol=0)


@pytest.mark.download
def test_encode_matches_independent_embeddings(b32_backbone, cifar_embeddings, cifar_images):
    expected = torch.tensor(cifar_embeddings.test.inputs[:16])
    embeddings = b32_backbone.encode(cifar_images.test.inputs[:16])
    assert torch.cosine_similarity(embeddings, expected).min() > 0.997


@pytest.mark.download
@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-16"])
def test_prompt_pool_changes_the_embedding_little_before_training(
    b32_backbone, sample_images, name
):
    backbone = b32_backbone if name == "ViT-B-32" else ipt.Backbone(name)
    small_images = [image.resize((32, 32)) for image in sample_images]
    (pixels,) = backbone.batches(sample_images + small_images)
    with torch.no_grad():
        x = backbone.features(pixels)
        pool = ipt.IPT(ipt.Config(prompts=True), backbone).tuner
        pool.initialize_keys(x)  # The cosine to a key of zeros is undefined.
        tuned, key_loss = pool(backbone, pixels, x)
    assert key_loss.isfinite().all()
    assert 0.97 < torch.cosine_similarity(tuned, x).mean() < 0.99999


# ---- Accuracy ----


def assert_ipt_matches_nearest_mean(train, test):
    phases = ipt.split_classes(ipt.class_order(train.labels), "PNI", 5)
    ipt_result = ipt.evaluate(ipt.IPT(), train, test, phases)
    nearest_mean_result = ipt.evaluate(NearestMean(), train, test, phases)
    assert ipt_result.final_accuracy >= nearest_mean_result.final_accuracy


@pytest.mark.parametrize("images_per_class", [5, 20])
def test_ipt_without_text_matches_nearest_mean_on_clip(cifar_embeddings, images_per_class):
    dataset = cifar_embeddings.subsample(None, images_per_class, None, held_out=True)
    assert_ipt_matches_nearest_mean(dataset.train, dataset.test)


@pytest.mark.download
def test_ipt_without_text_matches_nearest_mean_on_a_resnet(cifar_images):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    network.to(memory_format=torch.channels_last)  # This layout is faster on a CPU.
    transform = timm.data.create_transform(64, crop_pct=1)

    @torch.no_grad()
    def embed_split(split):
        pixels = torch.stack([transform(ipt.load_image(path)) for path in split.inputs])
        return ipt.Split(torch.cat([network(batch) for batch in pixels.split(50)]), split.labels)

    assert_ipt_matches_nearest_mean(embed_split(cifar_images.train), embed_split(cifar_images.test))


def test_ipt_recalls_a_late_class_of_five_samples_as_joint_training_does(cifar_embeddings):
    dataset = cifar_embeddings.subsample(None, 50, None, held_out=True)
    old_x, old_labels, _ = dataset.train.select_classes(range(99))
    new_x, new_labels, _ = dataset.train.select_classes([99])
    incremental_model = ipt.IPT()
    incremental_model.learn(old_x, old_labels)
    incremental_model.learn(new_x[:5], new_labels[:5])
    joint_model = ipt.IPT()
    joint_model.learn(np.concatenate([old_x, new_x[:5]]), old_labels + new_labels[:5])

    y = np.array(dataset.test.labels)
    is_new = y == 99
    incremental_correct = incremental_model.predict(dataset.test.inputs) == y
    joint_correct = joint_model.predict(dataset.test.inputs) == y
    assert joint_correct[is_new].mean() > 0.1
    assert incremental_correct[is_new].mean() > joint_correct[is_new].mean() - 0.1
    assert incremental_correct[~is_new].mean() > joint_correct[~is_new].mean() - 0.02


# ---- Image files ----


def test_load_image_gives_the_same_pixels_for_every_exif_orientation(real_data):
    paths = (real_data / "odd_images" / "exif").glob("*.jpg")
    images = np.stack([ipt.load_image(path) for path in paths]).astype(float)
    assert len(images) == 8
    # The images differ a little, since each shows the number of its orientation.
    assert np.abs(images - images[0]).mean(axis=(1, 2, 3)).max() < 5


def test_load_image_reads_pngs_of_every_bit_depth_and_color_type(real_data):
    paths = (real_data / "odd_images" / "png").glob("*.png")
    images = {path.stem: np.asarray(ipt.load_image(path)) for path in paths}
    assert len(np.unique(images["basn0g16"])) > 200  # It is rescaled, and not clipped.
    transparent_names = [name for name in images if name.startswith("tb") or name[5] == "a"]
    assert len(transparent_names) == 10
    for name in transparent_names:
        assert images[name][0, 0].tolist() == [255, 255, 255], name
