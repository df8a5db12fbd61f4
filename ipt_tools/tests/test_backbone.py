"""Weights, devices, and ipt.py when it is copied alone."""

import contextlib
import copy
import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import httpx2
import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub.utils import WeakFileLock
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensorMode

import ipt
import ipt_tools
from ipt_tools import FastBackbone, rivals
from ipt_tools.acceleration.vit import embed_patches
from ipt_tools.tests.helpers import copy_backbone_to_meta
from test_ipt import (
    FAST_CONFIG,
    PROMPT_CONFIG,
    assert_identical,
    assert_models_equal,
    make_clip,
    make_images,
    needs_cuda,
)

# ---- Model names and tags ----


def write_tiny_config(directory):
    """Write the file that makes `directory` a "local-dir:" model with the tiny architecture."""
    config = {"model_cfg": open_clip.get_model_config("tiny")}
    (directory / "open_clip_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-16", "ViT-L-14", "ViT-B-32-quickgelu"])
def test_resolve_clip_kwargs_selects_quickgelu_for_openai_weights(name):
    assert ipt.resolve_clip_kwargs(name, "openai", None)["force_quick_gelu"]


def test_resolve_clip_kwargs_keeps_the_activation_of_other_weights():
    assert not ipt.resolve_clip_kwargs("ViT-B-32", "laion2b_s34b_b79k", None)["force_quick_gelu"]


def test_resolve_clip_kwargs_accepts_the_spelling_of_openai():
    assert ipt.resolve_clip_kwargs("ViT-B/32", "openai", None)["model_name"] == "ViT-B-32"


def test_backbone_from_a_local_directory_is_saved_and_restored(tiny_weights, tmp_path):
    write_tiny_config(tmp_path)
    shutil.copy(tiny_weights, tmp_path / "open_clip_pytorch_model.bin")
    model = ipt.IPT(FAST_CONFIG, ipt.Backbone(f"local-dir:{tmp_path}"))
    model.learn(*make_images([0, 1]))
    model.save(tmp_path / "model")
    images, labels = make_images([1])
    assert ipt.IPT.load(tmp_path / "model").predict(images) == labels


@pytest.mark.parametrize("name", ["CLAP-HTSAT-tiny", "naflexgenlip_test"])
def test_backbone_rejects_a_model_that_does_not_embed_images_and_text(name):
    with pytest.raises(ValueError, match=f"{name} does not embed both images and text"):
        ipt.Backbone(name)


def test_backbone_advises_embeddings_for_a_model_of_another_library(tmp_path):
    for name in "facebook/dinov2-small", f"local-dir:{tmp_path}":
        with pytest.raises(ValueError, match=f"{name}.*embeddings file"):
            FastBackbone(name)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("ViT-B-33", "openai", "no model"),
        ("ViT-B-32", None, "neither a file nor a tag"),
        ("ViT-B-32", "", "neither a file nor a tag"),
        ("ViT-B-32", "missing.pt", "missing.pt"),
        ("ViT-B-32", __file__, "QuickGELU"),
        ("tiny", __file__, "cannot load.*test_backbone.py"),
    ],
)
def test_backbone_never_falls_back_to_random_or_guessed_weights(
    tiny_weights, name, weights, message
):
    with pytest.raises(ValueError, match=message):
        ipt.Backbone(name, weights)


# ---- Downloads ----

HUB_RESPONSES = {
    "absent": (401, {"X-Error-Code": "RepoNotFound"}),
    "foreign": (404, {"X-Error-Code": "EntryNotFound"}),
    "mirrored": (404, {}),
    "gated": (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."}),
}


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Give huggingface_hub's client a transport whose response depends on a repository's owner."""

    def handle_request(request):
        owner = request.url.path.split("/")[1]
        if owner == "offline":
            raise httpx2.ConnectError("Network is unreachable")
        if owner not in HUB_RESPONSES:
            raise httpx2.ProxyError("407 Proxy Authentication Required")
        status, headers = HUB_RESPONSES[owner]
        return httpx2.Response(status, headers=headers)

    client = httpx2.Client(transport=httpx2.MockTransport(handle_request))
    monkeypatch.setattr(huggingface_hub.utils._http, "get_session", lambda: client)
    monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf-hub:absent/clip", "repository does not exist"),
        ("hf-hub:foreign/clip", "no open_clip_config.json.*embeddings file"),
        ("hf-hub:mirrored/clip", "no open_clip_config.json"),
        ("hf-hub:gated/clip", "is gated.*Access is restricted"),
        ("hf-hub:offline/clip", "Network is unreachable"),
        ("hf-hub:proxied/clip", "ProxyError: 407"),
        ("ViT-B-32", "ProxyError: 407"),
    ],
)
def test_backbone_reports_the_cause_of_a_failed_download_in_one_line(mock_hub, caplog, name, cause):
    with pytest.raises(ValueError, match=rf"^cannot load[^\n]*{name}[^\n]*{cause}[^\n]*$"):
        FastBackbone(name)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_backbone_does_not_report_an_error_that_the_caller_is_handling(mock_hub):
    try:
        raise KeyError("the caller's")
    except KeyError:
        with pytest.raises(ValueError, match="ProxyError"):
            FastBackbone("hf-hub:proxied/clip")


def test_backbone_logs_the_lock_that_a_download_waits_for(tmp_path, monkeypatch, caplog):
    lock_path = tmp_path / "stale.lock"

    def wait_for_lock(name):
        with WeakFileLock(lock_path, timeout=0.5):
            pass

    monkeypatch.setattr(huggingface_hub.constants, "FILELOCK_LOG_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(open_clip, "get_model_config", wait_for_lock)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    with WeakFileLock(lock_path), pytest.raises(ValueError):
        FastBackbone("hf-hub:some/clip")
    assert f"waiting to acquire lock on {lock_path}" in caplog.text
    assert logging.getLogger(WeakFileLock.__module__).level == logging.NOTSET


# ---- Checkpoints ----


def test_backbone_reports_a_numpy_scalar_in_a_checkpoint_in_one_line(tiny_weights, tmp_path):
    checkpoint = {"state_dict": torch.load(tiny_weights), "accuracy": np.float64(0.5)}
    torch.save(checkpoint, tmp_path / "best.pt")
    with pytest.raises(ValueError, match=r"best\.pt: [^\n]*Cause: [^\n]*GLOBAL numpy[^\n]*$"):
        FastBackbone("tiny", tmp_path / "best.pt")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "model.", "model._orig_mod."])
def test_backbone_reports_a_key_prefix_in_one_line(tiny_weights, tmp_path, prefix):
    state = {prefix + key: value for key, value in torch.load(tiny_weights).items()}
    torch.save(state, tmp_path / "wrapped.pt")
    with pytest.raises(ValueError, match=rf"wrapped\.pt: [^\n]*unexpected key is '{prefix}[^\n]*$"):
        FastBackbone("tiny", tmp_path / "wrapped.pt")


@pytest.mark.parametrize("file_name", ["open_clip_model.safetensors", "open_clip_model.bin"])
def test_backbone_reports_the_size_of_a_git_lfs_pointer(tiny_weights, tmp_path, file_name):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 605143316\n"
    (tmp_path / file_name).write_text(pointer)
    write_tiny_config(tmp_path)
    message = f"{file_name} has {len(pointer)} bytes. Expected an open_clip state dict"
    with pytest.raises(ValueError, match=message):
        FastBackbone("tiny", tmp_path / file_name)
    with pytest.raises(ValueError, match=message):
        FastBackbone(f"local-dir:{tmp_path}")


def test_backbone_names_the_keys_of_a_transformers_checkpoint(tiny_weights, tmp_path):
    key = "vision_model.embeddings.class_embedding"
    torch.save({"logit_scale": torch.ones(()), key: torch.ones(32)}, tmp_path / "model.bin")
    message = (
        f"first missing key is 'positional_embedding', and the first unexpected key is '{key}'"
    )
    with pytest.raises(ValueError, match=f"{message}$"):
        FastBackbone("tiny", tmp_path / "model.bin")


@pytest.mark.filterwarnings("ignore")
def test_backbone_rejects_a_torchscript_file_with_advice(tiny_weights, tmp_path):
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:
        for name in "version", "constants.pkl", "data.pkl":  # torch detects the format by these.
            archive.writestr(f"script/{name}", "3")
    with pytest.raises(ValueError, match=r"script\.pt.*the tag 'openai'.*TorchScript"):
        FastBackbone("tiny", tmp_path / "script.pt")


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ({"image_size": 48}, r"\[6, 6\] tokens, but tiny takes \[4, 4\]"),
        ({"text": {"context_length": 20}}, r"\[20\] tokens, but tiny takes \[16\]"),
    ],
)
def test_backbone_rejects_a_checkpoint_of_another_input_size(
    tiny_weights, tmp_path, overrides, sizes
):
    checkpoint = make_clip(tmp_path, "larger", **overrides)
    with pytest.raises(
        ValueError, match=rf"larger\.pt have position embeddings for {sizes}.*local-dir"
    ):
        ipt.Backbone("tiny", checkpoint)
    assert ipt.Backbone("larger", checkpoint).encode(make_images([0])[0]).shape == (6, 16)


def test_load_opens_a_model_that_was_saved_on_resized_weights(tiny_weights, tmp_path):
    checkpoint = make_clip(tmp_path, "larger", image_size=48)
    images, labels = make_images([0, 1])
    model = ipt.IPT(FAST_CONFIG, ipt.Backbone("tiny", checkpoint, allow_resize=True))
    model.learn(images, labels)
    model.save(tmp_path / "model.ipt")
    assert torch.equal(ipt.IPT.load(tmp_path / "model.ipt").scores(images), model.scores(images))


# ---- Encoding ----


@pytest.mark.parametrize(
    ("text_config", "expected_length"),
    [
        ({}, 6),
        ({"no_causal_mask": True}, 16),
        ({"pool_type": "last"}, 16),
        ({"proj_bias": True}, 16),
    ],
)
def test_encode_text_drops_padding_only_if_that_changes_nothing(
    tmp_path, text_config, expected_length
):
    weights = make_clip(tmp_path, "custom-text", text=text_config)
    backbone = FastBackbone("custom-text", weights, device="cpu")
    texts = ["a cat", "a large grey owl", ""]
    expected = backbone.clip.encode_text(open_clip.get_tokenizer("custom-text")(texts))
    lengths = []
    backbone.clip.transformer.register_forward_hook(
        lambda module, inputs, output: lengths.append(output.shape[1])
    )
    torch.testing.assert_close(backbone.encode_text(texts), expected)
    assert lengths == [expected_length]


def test_encode_text_reports_a_tokenizer_that_needs_transformers(tiny_backbone, monkeypatch):
    monkeypatch.setattr(open_clip, "get_tokenizer", lambda name: __import__("no_such_package"))
    with pytest.raises(ImportError, match="pip install transformers"):
        tiny_backbone.encode_text(["a"])


@pytest.mark.parametrize("image_size", [(32, 32), (35, 50)])
def test_embed_patches_equals_the_convolution(tiny_backbone, image_size):
    pixels = torch.randn(2, 3, *image_size, generator=torch.Generator().manual_seed(0))
    convolution = tiny_backbone.vit.conv1
    expected = convolution(pixels).flatten(2).mT
    torch.testing.assert_close(embed_patches(convolution, pixels), expected)


def test_encode_matches_open_clip_for_paths_images_and_bfloat16(
    tiny_backbone, tiny_weights, tmp_path
):
    images, _ = make_images(range(7), count=5)  # more than two batches
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    clip, transform = open_clip.create_model_from_pretrained("tiny", str(tiny_weights))
    expected = clip.encode_image(torch.stack([transform(image) for image in images])).detach()
    torch.testing.assert_close(tiny_backbone.encode(paths), expected)
    torch.testing.assert_close(tiny_backbone.encode(np.array(paths, dtype=str)), expected)
    bfloat16_backbone = ipt.Backbone("tiny", tiny_weights, precision=torch.bfloat16)
    assert torch.cosine_similarity(bfloat16_backbone.encode(images), expected).min() > 0.998
    assert bfloat16_backbone.identity == tiny_backbone.identity
    assert tiny_backbone.encode_text(["a", "b"]).shape == (2, 16)


@pytest.mark.parametrize("resize_mode", ["shortest", "squash", "longest"])
def test_batches_matches_open_clip_at_any_image_shape(tiny_weights, monkeypatch, resize_mode):
    monkeypatch.setattr(open_clip, "get_pretrained_cfg", lambda *_: {"resize_mode": resize_mode})
    backbone = FastBackbone("tiny", tiny_weights, device="cpu")
    _, transform = open_clip.create_model_from_pretrained(
        "tiny", str(tiny_weights), image_resize_mode=resize_mode
    )
    rng = np.random.default_rng(0)
    shapes = [(5, 5), (5, 5), (32, 32), (33, 47), (33, 47), (90, 17), (301, 400), (301, 400)]
    arrays = [rng.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    images = [Image.fromarray(array) for array in arrays]
    (pixels,) = backbone.batches(images)
    expected = torch.stack([transform(image) for image in images])
    errors = (pixels - expected).abs() * backbone.normalization[1]  # in levels of 0 to 255
    assert errors.max() < 2.5
    assert errors.mean() < 0.01


def test_batches_decodes_at_most_two_batches_ahead(any_backbone, monkeypatch):
    decoded_images = []
    load_image = ipt.load_image

    def record_image(image, *arguments):
        decoded_images.append(image)
        return load_image(image, *arguments)

    monkeypatch.setattr(ipt, "load_image", record_image)
    batches = any_backbone.batches(make_images([0], count=40)[0], 4)
    next(batches)
    batches.close()
    assert 4 <= len(decoded_images) <= 12


@pytest.mark.parametrize("name", ["IPT", "L2P + IPT", "IPT+", "UCIR"])
@pytest.mark.parametrize("backbone_class", [ipt.Backbone, FastBackbone])
def test_learners_ignore_a_default_dtype_of_float64(tiny_weights, tmp_path, name, backbone_class):
    def train_and_score():
        backbone = backbone_class("tiny", tiny_weights)
        models = {
            "IPT": ipt.IPT(FAST_CONFIG, backbone),
            "L2P + IPT": ipt.IPT(PROMPT_CONFIG, backbone),
            "IPT+": ipt_tools.IPTPlus(backbone),
            "UCIR": rivals.UCIR(backbone, rivals.Settings(epochs=1, fit_steps=2)),
        }
        model = models[name]
        model.learn(*make_images([0, 1]))
        if name != "UCIR":
            model.save(tmp_path / "model.ipt")
            model = ipt_tools.load(tmp_path / "model.ipt")
        model.learn(*make_images([2]))
        images, _ = make_images([0, 1, 2], seed=1)
        return backbone.encode(images), backbone.encode_text(["a"]), model.scores(images)

    expected = train_and_score()
    torch.set_default_dtype(torch.float64)
    try:
        outputs = train_and_score()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(outputs, expected)


# ---- The two backbone classes ----


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_backbone_classes_agree_on_images_prompts_and_text(tiny_weights, precision):
    images = [image.resize((45, 70)) for image in make_images([0, 1])[0]]
    outputs = []
    identities = []
    for backbone_class in ipt.Backbone, FastBackbone:
        backbone = backbone_class("tiny", tiny_weights, device="cpu", precision=precision)
        prompts = torch.linspace(-1, 1, 12 * 3 * 32).view(12, 3, 32)
        tuned = backbone.features(next(backbone.batches(images)), prompts, 1.0)
        outputs.append([backbone.encode(images), tuned, backbone.encode_text(["a cat", "a"])])
        identities.append(backbone.identity)
    assert identities[0] == identities[1]
    for thin_output, fast_output in zip(*outputs, strict=True):
        assert torch.cosine_similarity(thin_output, fast_output).min() > 0.9995


@pytest.mark.parametrize("name", ["IPT+", "iCaRL"])
def test_learner_scores_alike_on_both_backbone_classes(tiny_weights, name):
    scores = []
    for backbone_class in ipt.Backbone, FastBackbone:
        backbone = backbone_class("tiny", tiny_weights, device="cpu", precision=torch.float32)
        model = ipt_tools.IPTPlus(backbone)
        if name == "iCaRL":
            model = rivals.ICaRL(backbone, rivals.Settings(epochs=1, fit_steps=2))
        model.learn(*make_images([0, 1]))
        scores.append(model.scores(make_images([0, 1], seed=1)[0]))
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_class", [ipt.IPT, ipt_tools.IPTPlus])
def test_tools_load_a_fast_backbone_and_ipt_a_thin_one(any_backbone, tmp_path, model_class):
    path = tmp_path / "model.ipt"
    model_class(backbone=any_backbone).save(path)
    assert type(ipt_tools.load(path).backbone) is FastBackbone
    expected_class = ipt.Backbone if model_class is ipt.IPT else FastBackbone
    assert type(model_class.load(path).backbone) is expected_class


# ---- Devices ----


def test_resolve_precision_checks_the_capability_of_the_given_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7 + gpu.index, 0))
    assert ipt.resolve_precision(None, torch.device("cuda", 0)) == torch.float32
    assert ipt.resolve_precision(None, torch.device("cuda", 1)) == torch.bfloat16


def test_resolve_device_names_an_unknown_device():
    with pytest.raises(ValueError, match="'gpu'"):
        ipt.IPT(device="gpu")


def test_resolve_device_rejects_a_gpu_without_kernels_in_one_line(monkeypatch):
    class UnsupportedGPU(torch.overrides.TorchFunctionMode):
        """It allocates memory, but runs no kernel."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.empty:
                return func(*args)
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    message = r"'cuda'.*no kernel image is available$"
    with UnsupportedGPU(), pytest.raises(ValueError, match=message):
        ipt.resolve_device(None)


@pytest.mark.parametrize("similarity", ["max", "average"])
def test_training_step_has_no_cpu_tensor_and_no_host_sync(tiny_backbone, monkeypatch, similarity):
    """Fake tensors cannot mix devices, and have no values for the host to read."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # not on meta
    config = replace(PROMPT_CONFIG, similarity=similarity)
    pool = ipt.PromptPool(config, tiny_backbone).to("meta")
    backbone = copy_backbone_to_meta(tiny_backbone)
    # Meta tensors have no values either, so `batches` would fail if it read one.
    (pixels,) = backbone.batches(make_images([0], 4)[0])
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.ones(4, 16, device="meta")
        y = torch.zeros(4, dtype=torch.long, device="meta")
        categories = torch.ones(5, 16, device="meta", requires_grad=True)
        examples = torch.ones(5, 3, 16, device="meta", requires_grad=True)
        losses = ipt.prototype_losses(x, y, categories, examples[:2], examples[2:], config, None)
        tuned, key_loss = pool(backbone, pixels, x)
        total_loss = sum(losses.values()) + tuned.sum() + key_loss.sum()
        categories.grad, examples.grad = torch.autograd.grad(total_loss, [categories, examples])
        ipt.clip_gradient([categories, examples], 5, 100)
        assert categories.grad.is_meta
        assert examples.grad.is_meta
        with pytest.raises(RuntimeError, match="device"):
            ipt.similarity(torch.ones(4, 16), categories)


def test_learn_creates_no_tensor_on_the_default_device(tiny_backbone, monkeypatch):
    """The default device is meta and the model's the CPU, in the roles of the CPU and a GPU."""

    def train_two_phases():
        model = ipt.IPT(PROMPT_CONFIG, tiny_backbone)
        model.learn(*make_images([0, 1]))
        model.learn(*make_images([2]))
        return model

    def with_meta_as_default(function):
        def call_function(*arguments):
            with torch.device("meta"):
                return function(*arguments)

        return call_function

    expected = train_two_phases()
    for name in "initialize_prototypes", "train_prototypes", "train_tuner":
        monkeypatch.setattr(ipt, name, with_meta_as_default(getattr(ipt, name)))
    assert_models_equal(train_two_phases(), expected)


def test_batches_copies_synchronously_to_a_device_other_than_cuda(tiny_backbone, monkeypatch):
    """An asynchronous copy could read pixels after they are freed."""
    non_blocking_flags = []
    original_to = torch.Tensor.to

    def record_copy(tensor, *arguments, non_blocking=False, **options):
        if torch.device("mps") in arguments:
            non_blocking_flags.append(non_blocking)
            return tensor
        return original_to(tensor, *arguments, **options)

    backbone = copy.copy(tiny_backbone)
    backbone.device = torch.device("mps")
    monkeypatch.setattr(torch.Tensor, "to", record_copy)
    list(backbone.batches(make_images([0])[0], 3))
    assert non_blocking_flags == [False, False]


@needs_cuda
@pytest.mark.parametrize("backbone_class", [ipt.Backbone, FastBackbone])
def test_batches_copies_correct_pixels_to_a_busy_gpu(tiny_backbone, tiny_weights, backbone_class):
    images, _ = make_images(range(8), count=8)
    backbone = backbone_class("tiny", tiny_weights, device="cuda")
    torch.cuda._sleep(10**9)  # The copies queue behind this kernel, while the host continues.
    pixels = torch.cat(list(backbone.batches(images, 4)))
    torch.testing.assert_close(pixels.cpu(), next(tiny_backbone.batches(images, 64)))


@needs_cuda
@pytest.mark.parametrize("config", [FAST_CONFIG, PROMPT_CONFIG])
def test_load_opens_a_cuda_model_on_a_cpu(tiny_backbone, tiny_weights, tmp_path, config):
    model = ipt.IPT(config, ipt.Backbone("tiny", tiny_weights, device="cuda"))
    model.learn(*make_images([0, 1]))
    model.learn(*make_images([2]))
    model.save(tmp_path / "model.ipt")
    loaded = ipt.IPT.load(tmp_path / "model.ipt", tiny_backbone)
    images, _ = make_images([0, 1, 2], seed=1)
    assert model.bank.categories.is_cuda
    torch.testing.assert_close(loaded.scores(images), model.scores(images), atol=0.05, rtol=0)


# ---- A copy of ipt.py ----


def test_ipt_copy_works_alone_and_silently_without_open_clip_or_pillow(tmp_path):
    shutil.copy(ipt.__file__, tmp_path)
    program = """if True:
        import sys
        sys.modules.update(open_clip=None, PIL=None, huggingface_hub=None)  # Importing one fails.
        import ipt
        assert "sklearn" not in sys.modules
        model = ipt.IPT()
        model.learn([[1, 0], [0, 1]], ["a", "b"])
        assert model.predict([[1, 9]]) == ["b"]
        model.save("model.ipt")
        assert ipt.IPT.load("model.ipt").classes == ["a", "b"]
        assert "ipt_tools" not in sys.modules
    """
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert process.stderr == b""
    assert process.stdout == b""
    assert process.returncode == 0


def test_test_ipt_passes_beside_ipt_alone(tmp_path):
    for name in "ipt.py", "test_ipt.py":
        shutil.copy(Path(ipt.__file__).with_name(name), tmp_path)
    command = [sys.executable, "-E", "-m", "pytest", "-k", "tuner or features"]
    environment = os.environ | {"PYTEST_ADDOPTS": ""}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("config", [FAST_CONFIG, PROMPT_CONFIG], ids=["plain", "prompts"])
def test_ipt_copy_accepts_the_original_backbone_class(tiny_backbone, tmp_path, monkeypatch, config):
    path = shutil.copy(ipt.__file__, tmp_path / "my_ipt.py")
    spec = importlib.util.spec_from_file_location("my_ipt", path)
    my_ipt = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "my_ipt", my_ipt)
    spec.loader.exec_module(my_ipt)
    assert not isinstance(tiny_backbone, my_ipt.Backbone)

    model = my_ipt.IPT(my_ipt.Config(**vars(config)), tiny_backbone)
    expected_model = ipt.IPT(config, tiny_backbone)
    images, labels = make_images([0, 1])
    model.learn(images, labels)
    expected_model.learn(images, labels)
    assert_models_equal(model, expected_model)
    assert_identical(model.scores(images), expected_model.scores(images))
