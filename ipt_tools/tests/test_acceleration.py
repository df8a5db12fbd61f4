"""The fast paths for a GPU, each against the plain path. Most also run on a CPU."""

import contextlib
import copy
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import ipt
from ipt_tools import FastBackbone, rivals
from ipt_tools.acceleration import cuda_backbone, graphs
from ipt_tools.acceleration.cuda_backbone import CudaBackbone, accelerate_backbone
from ipt_tools.acceleration.resize import enlarge_crops
from ipt_tools.experiments.data import embeddings
from ipt_tools.experiments.execution import task
from ipt_tools.image_directories import configure_pillow
from ipt_tools.processes import ProcessPool
from ipt_tools.rivals.images import load_source, sample_crops
from ipt_tools.rivals.network import Network
from test_ipt import PROMPT_CONFIG, make_images, needs_cuda

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
SETTINGS = rivals.Settings(epochs=2, batch_size=8, learning_rate=1e-4, fit_steps=4)
GPU_MEMORY_BYTES = 24e9
ALLOCATOR_BYTES = 23e9  # The CUDA context takes the rest.
MAX_PHASE_COUNT = 51  # PHI with 50 phases, the longest protocol.


def make_noise_images(count, size=(8, 8)):
    arrays = np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)
    return [Image.fromarray(array) for array in arrays]


@pytest.fixture(scope="module")
def pool():
    with ProcessPool(1) as process_pool:
        yield process_pool


@pytest.fixture(params=DEVICES)
def backbones(request, tiny_weights, pool, monkeypatch):
    """A plain and an accelerated backbone in float32. On a CPU, a graph calls its function."""
    plain = FastBackbone("tiny", tiny_weights, device=request.param, precision=torch.float32)
    if request.param == "cpu":
        monkeypatch.setattr(cuda_backbone, "can_compile", lambda device: True)
        monkeypatch.setattr(graphs.gc, "collect", lambda: None)
        monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda f, *_, **__: f)
    return plain, CudaBackbone(plain, pool)


def test_enlarge_crops_is_within_one_level_of_pillow():
    images = make_noise_images(20, (32, 24))
    crops = sample_crops(images, (224, 224), np.random.default_rng(0))
    boxes = torch.tensor([crop.compute_box((24, 32)) for crop in crops])
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()
    expected = np.stack([load_source(replace(crop, flip=1)) for crop in crops])
    errors = np.abs(enlarge_crops(pixels, boxes, 224).permute(0, 2, 3, 1).numpy() - expected)
    assert np.mean(errors > 1) < 1e-5  # A rounding difference in pass 1 can grow in pass 2.
    assert np.mean(errors > 0) < 1e-3


@pytest.mark.parametrize("is_augmented", [False, True])
def test_batches_of_small_images_matches_the_plain_path_without_the_pool(backbones, is_augmented):
    plain, accelerated = backbones
    accelerated.pool = None
    sources = [*make_noise_images(10), np.asarray(make_noise_images(1)[0])]  # One is an exemplar.
    if is_augmented:
        sources = sample_crops(sources, (32, 32), np.random.default_rng(0))
    batches = list(accelerated.batches(sources, 4, load_source))
    expected = next(plain.batches(sources, 11, load_source))
    errors = (torch.cat(batches) - expected).abs() * plain.normalization[1]  # in levels of 0 to 255
    assert [len(batch) for batch in batches] == [4, 4, 3]
    assert errors.max() < 2.5
    assert errors.mean() < 0.01


def test_batches_decodes_other_images_in_the_pool(backbones, tmp_path, monkeypatch):
    plain, accelerated = backbones
    configure_pillow()
    Image.new("RGB", (64, 48), "teal").save(tmp_path / "phone.heic")
    datasets = [
        [tmp_path / "phone.heic", *make_noise_images(10)],
        make_noise_images(3, (8, 12)),
        make_noise_images(3, (48, 48)),
        make_noise_images(2) + make_noise_images(2, (9, 9)),
    ]
    expected = [next(plain.batches(images)) for images in datasets]
    monkeypatch.setattr(ipt, "check_header", None)  # This process can no longer decode.
    for images, pixels in zip(datasets, expected, strict=True):
        assert torch.equal(torch.cat(list(accelerated.batches(images, 4))), pixels)


def test_capture_network_gives_plain_gradients_for_full_and_short_batches(backbones):
    plain, accelerated = backbones
    network = Network(plain)
    forward = accelerated.capture_network(network, batch_size=8)
    parameters = list(network.parameters())
    for image_count in 8, 3, 8, 11:
        pixels = next(plain.batches(make_noise_images(image_count)))
        expected = torch.autograd.grad(network(pixels).square().mean(), parameters)
        gradients = torch.autograd.grad(forward(pixels).square().mean(), parameters)
        torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)
        with torch.no_grad():
            network.tower.proj.mul_(0.9)  # The graph must read the current weights.


def test_features_with_two_forward_passes_before_backward_gives_plain_gradients(backbones):
    gradients = []
    for backbone in backbones:
        first, second = backbone.batches(make_noise_images(16, (32, 32)), 8)
        prompts = torch.linspace(-1, 1, 8 * 10 * 32, device=backbone.device).view(8, 10, 32)
        prompts.requires_grad_()
        product = backbone.features(first, prompts, 4.0) * backbone.features(second, prompts, 4.0)
        gradients.append(torch.autograd.grad(product.sum(), prompts))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", [*rivals.BASELINES, "L2P"])
def test_accelerated_backbone_trains_like_the_plain_one(backbones, name):
    scores = []
    for backbone in backbones:
        if name == "L2P":
            model = ipt.IPT(replace(PROMPT_CONFIG, batch_size=8, prompt_rate=0.01), backbone)
        else:
            model = rivals.BASELINES[name](backbone, SETTINGS)
        model.learn(*make_images([0, 1]))
        model.learn(*make_images([2, 3]))
        scores.append(model.scores(make_images([0, 1, 2, 3], seed=1)[0]))
    torch.testing.assert_close(*scores, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compile_blocks_traces_one_graph_for_all_blocks_and_restores_them(
    tiny_backbone, monkeypatch
):
    traced_graphs = []
    compile_function = torch.compile

    def record_graph(graph, example_inputs):
        traced_graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic: compile_function(f, backend=record_graph)
    )
    backbone = copy.deepcopy(tiny_backbone)
    pixels = next(tiny_backbone.batches(make_noise_images(2)))
    with graphs.compile_blocks(backbone.vit):
        torch.testing.assert_close(backbone.features(pixels), tiny_backbone.features(pixels))
    backbone.features(pixels[:1])
    assert len(traced_graphs) == 1


def test_accelerated_backbone_without_a_compiler_warns_once_and_runs_eagerly(
    tiny_backbone, monkeypatch, capsys
):
    def raise_compiler_error(function):
        raise RuntimeError("Failed to find C compiler.\nSet CC.")

    monkeypatch.setattr(torch, "compile", raise_compiler_error)
    graphs.can_compile.cache_clear()
    accelerated = CudaBackbone(tiny_backbone, None)
    network = Network(tiny_backbone)
    assert accelerated.capture_network(network, 8) is network
    assert accelerated.capture_function(abs, 8) is abs
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("runs eagerly: Failed to find C compiler. Set CC.")
    graphs.can_compile.cache_clear()


def test_accelerate_backbone_leaves_a_cpu_backbone_unchanged(tiny_backbone):
    with accelerate_backbone(tiny_backbone) as backbone:
        assert backbone is tiny_backbone


@pytest.fixture
def limit_gpu_memory():
    """Reset the peak memory statistics, and make the allocator behave as on a 24 GB GPU.

    Without the limit, a larger GPU would keep cached blocks that a smaller one frees. With it,
    training that does not fit raises OutOfMemoryError.
    """
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _, total_bytes = torch.cuda.mem_get_info()
    if total_bytes < ALLOCATOR_BYTES:
        pytest.skip("needs a GPU with 24 GB")
    torch.cuda.set_per_process_memory_fraction(ALLOCATOR_BYTES / total_bytes)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def add_untrained_phase(model, exemplar):
    """Give the DyTox `model` the task token, the head and the exemplars of two more classes."""
    old_count = len(model.classes)
    model.network.add_classes(2)
    model.phases.append([old_count, old_count + 1])
    for _ in range(2):
        model.exemplars = model.exemplars.with_class([exemplar], max(exemplar.size))


@needs_cuda
@pytest.mark.download
@pytest.mark.parametrize("name", ["L2P", "DyTox"])
def test_accelerated_training_of_vit_l_14_fits_in_24_gb(limit_gpu_memory, name):
    """At the default batch size. DyTox, the largest baseline, ends with 51 task tokens."""
    images = make_noise_images(
        140, (32, 32)
    )  # They fill a batch of encoding, and four of training.

    def learn_two_classes(model):
        old_count = len(model.classes)
        model.learn(images, [old_count + index % 2 for index in range(len(images))])
        assert model.scores(images).isfinite().all()

    with accelerate_backbone(FastBackbone("ViT-L-14", device="cuda")) as backbone:
        if name == "L2P":
            model = ipt.IPT(ipt.Config(prompts=True, prompt_epochs=1, epochs=1), backbone)
        else:
            settings = rivals.Settings(epochs=1, fit_steps=2, exemplars_per_class=1)
            model = rivals.DyTox(backbone, settings)
        learn_two_classes(model)
        while name == "DyTox" and len(model.phases) < MAX_PHASE_COUNT - 2:
            add_untrained_phase(model, images[0])
        # Two phases, so that the last one begins with whatever memory its predecessor still holds.
        learn_two_classes(model)
        learn_two_classes(model)

    if name == "DyTox":
        assert len(model.network.tokens) == MAX_PHASE_COUNT
    assert torch.cuda.max_memory_reserved() < GPU_MEMORY_BYTES


@pytest.mark.parametrize(("flag", "call_count"), [("", 0), ("--accelerate", 2)])
def test_accelerate_flag_controls_encoding_and_training(
    run_experiment, monkeypatch, flag, call_count
):
    calls = []

    def record_call(backbone):
        calls.append(backbone)
        return contextlib.nullcontext(backbone)

    monkeypatch.setattr(embeddings, "MIN_IMAGES_TO_ACCELERATE", 0)
    monkeypatch.setattr(embeddings, "accelerate_backbone", record_call)
    monkeypatch.setattr(task, "accelerate_backbone", record_call)
    assert run_experiment(f"--table methods --increment 6 --methods l2p --epochs 1 {flag}") == 0
    assert len(calls) == call_count


@needs_cuda
def test_features_in_bfloat16_gives_plain_prompt_gradients(tiny_weights, pool):
    """Only bfloat16 selects cuDNN's attention kernel."""
    plain = FastBackbone("tiny", tiny_weights, device="cuda", precision=torch.bfloat16)
    pixels = next(plain.batches(make_noise_images(8, (32, 32))))
    gradients = []
    for backbone in plain, CudaBackbone(plain, pool):
        prompts = torch.linspace(-1, 1, 8 * 10 * 32, device="cuda").view(8, 10, 32).requires_grad_()
        loss = backbone.features(pixels, prompts, 1.0).square().sum()
        gradients.append(torch.autograd.grad(loss, prompts)[0].flatten())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
