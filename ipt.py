"""Incremental Prototype Tuning for Class Incremental Learning (arXiv 2204.03410), in one file.

Exemplar-free class-incremental learning on a frozen encoder. Each class has a *category prototype*,
and an image is predicted as the class of the nearest one. A phase sees only its own classes, so its
prototypes can move into the regions of other classes: the paper's *semantic drift*. To prevent it,
each class also has a few *example prototypes*, which replace its images in later phases. This is
not the authors' code. It needs Python 3.15, torch, numpy and scikit-learn; for images, open_clip.

    model = IPT(Config(seed=0), backbone=Backbone("ViT-B-16"))  # or IPT(), for embeddings
    model.learn(["cat1.jpg", "cat2.jpg", "dog1.jpg"], ["cat", "cat", "dog"])
    model.learn(["owl1.jpg", "owl2.jpg"], ["owl", "owl"])
    model.predict(["new.jpg"])
    model.bank.categories, model.bank.examples  # (C, D) and (C, E, D), in the order of classes
    model.losses[-1]  # the last epoch's loss terms by name, such as "CES", "CEP" and "MS"
    model.head()  # a plain nn.Module, from embeddings (B, D) to scores (B, C)

The paper is parts 1 to 6: Config, Equations, Prototypes, Prompts, IPT and Evaluation. Start at
`IPT.learn`. Parts 7 to 11 only support it: Backbone, Images, Files, Inputs and Runtime. "Section"
and "Eq." refer to the paper. D1 to D14 are our decisions where it is silent or inconsistent: each
stands beside the code that it governs. `__all__` lists the supported names.

Shapes  N samples, B in a batch, D embedding dimension, W token width, C classes seen, K of them
        new, E example prototypes per class (the paper's N_e).
Names   `x` is a sample's L2-normalized embedding, the paper's Phi(x, theta). `y` is its class
        index, which in training counts from the phase's first new class. `categories` are the
        paper's c_i, and `examples` its e_i^j. `text` holds text embeddings of class names. A
        `tuner` is a parameter-efficient tuning module, the paper's gamma, such as L2P's prompts.
Losses  CES  cross-entropy of the samples, among the new category prototypes
        CEP  cross-entropy of the example prototypes, among all category prototypes
        MS   maximum similarity of a sample to its class's example prototypes (AS: the average)
        PAT  parameter-additional-tuning loss, which trains the tuner
"""

import copy
import hashlib
import io
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from itertools import batched, repeat
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import DataLoader, Dataset

# These are slow to import, and embeddings need neither open_clip nor Pillow.
lazy import open_clip
lazy from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
lazy from PIL.Image import Image as PILImage
lazy from sklearn.cluster import KMeans
lazy from sklearn.utils import check_array
lazy from threadpoolctl import threadpool_limits

__all__ = [
    "IPT",
    "Backbone",
    "Config",
    "Head",
    "PromptPool",
    "PrototypeBank",
    "Result",
    "Split",
    "Tuner",
    "average_similarity_loss",
    "category_drift_rate",
    "class_order",
    "clip_gradient",
    "compute_epoch_size",
    "evaluate",
    "example_classification_loss",
    "load_image",
    "maximum_similarity_loss",
    "prototype_losses",
    "sample_classification_loss",
    "sample_epoch_indices",
    "similarity",
    "split_classes",
]

# A pandas frame or column is accepted wherever an array is.
type Array = Tensor | NDArray[Any]
type File = str | os.PathLike[str]
type Images = Sequence[File | PILImage]
type Embeddings = Array | Sequence[Array | Sequence[float]]  # (N, D), at any scale
type Inputs = Images | Embeddings
type Label = int | str
type Labels = Array | Sequence[Label]
type Text = Mapping[Any, Array | Sequence[float]]  # from a label to its name's text embedding
type Progress = Callable[[str, int, int], None]  # stage name, completed steps, total steps
type Device = str | torch.device | None

# ---- 1 Config ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Config:
    """The hyperparameters. An ablation changes one field.

    Each field names its source: a section of the paper, one of our decisions, or L2P.
    """

    # The prototypes
    examples_per_class: int = 10  # paper 4.2: E. With 0, this is the paper's baseline
    example_start: Literal["kmeans", "random"] = "kmeans"  # paper 3.5: their initialization
    similarity: Literal["max", "average"] = "max"  # paper Eq. (6); ablated by Eq. (10)
    freeze_old_categories: bool = False  # paper 3.6 (D5); ablated in 4.3

    # Stage 2, which trains them
    epochs: int = 20  # paper 4.1
    batch_size: int = 32  # paper 4.1
    learning_rate: float = 0.01  # paper 4.1
    rate_drops: tuple[int, ...] = (5, 10, 15)  # paper 4.1 (D9): epochs that begin with a decay
    momentum: float = 0.9  # paper 4.1
    weight_decay: float = 0.0005  # paper 4.1
    gradient_floor: float = 5.0  # paper 4.1 (D4): the minimum gradient norm; 0 turns it off
    gradient_ceiling: float = 100.0  # paper 4.1 (D4): the maximum gradient norm
    scale: float = 100.0  # ours (D1): the logit scale, which multiplies cosines before a softmax
    length: float = 10.0  # ours (D3): the L2 norm of each prototype when training begins
    example_batch: int | None = 32  # ours (D7): old examples per step, and as many new; None is all

    # Stage 3, which trains prompts
    prompts: bool = False  # paper 3.3: whether the model has L2P as its tuner
    prompt_epochs: int = 10  # paper 4.1
    prompt_rate: float = 0.1  # ours (D14): the learning rate
    prompt_offset: float = 4.0  # ours (D14): subtracted from each attention logit to a prompt
    pool_size: int = 10  # L2P: the number of prompts
    prompt_length: int = 5  # L2P: the tokens per prompt
    prompts_per_image: int = 5  # L2P
    key_weight: float = 0.5  # ours: the key loss's weight. L2P's own code has used 0.1 and 1

    seed: int = 0  # ours: it seeds training; `class_order` takes a separate seed
    repeat_small_phases: bool = True  # ours (D13): in stage 2

    def __post_init__(self) -> None:
        check_config(self)


# ---- 2 Equations ---------------------------------------------------------------------------------


def similarity(vectors: Tensor, prototypes: Tensor) -> Tensor:
    """Eq. (3): how alike `vectors` (B, D) and `prototypes` (C, D) are, as cosines (B, C).

    Section 4.1 chooses the cosine. Leading dimensions are batch dimensions, as in `torch.matmul`.
    """
    products = vectors @ prototypes.mT  # (B, C)
    vector_norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)  # (B, 1)
    prototype_norms = torch.linalg.vector_norm(prototypes, dim=-1, keepdim=True)  # (C, 1)
    cosines: Tensor = products / (vector_norms * prototype_norms.mT)
    return cosines


def sample_classification_loss(x: Tensor, y: Tensor, categories: Tensor, scale: float) -> Tensor:
    """L_CES (B,): each sample `x` must be classified as `y` among the new `categories` (K, D).

    This is the cross-entropy of Eqs. (4) and (5). As printed, Eq. (5) lacks its minus sign.
    """
    # D1: The paper gives no temperature, and a softmax of bare cosines is nearly uniform. So they
    # are scaled, by 100 as in CLIP.
    logits = scale * similarity(x, categories)  # (B, K)
    return F.cross_entropy(logits, y, reduction="none")


def compute_own_class_cosines(x: Tensor, y: Tensor, examples: Tensor) -> Tensor:
    """The cosines (B, E) between each sample `x` and the `examples` (K, E, D) of its class `y`."""
    # index_select equals examples[y], but its gradient is deterministic on a CPU.
    own_examples = examples.index_select(0, y)  # (B, E, D)
    cosines = similarity(own_examples, x.unsqueeze(1))  # (B, E, 1); this operand order is faster
    return cosines.squeeze(2)


def maximum_similarity_loss(x: Tensor, y: Tensor, examples: Tensor) -> Tensor:
    """L_MS (B,): each sample `x` attracts the nearest of the `examples` of its class `y`.

    This is Eq. (6). It spreads a class's example prototypes over the class, as k-means would.
    """
    cosines = compute_own_class_cosines(x, y, examples)  # (B, E)
    # On a tie, `max` updates one prototype. `amax` would update all, and repeats (D8) stay equal.
    return 1 - cosines.max(dim=1).values


def average_similarity_loss(x: Tensor, y: Tensor, examples: Tensor) -> Tensor:
    """L_AS (B,): each sample `x` attracts all `examples` of its class `y`. Eq. (10) ablates (6)."""
    cosines = compute_own_class_cosines(x, y, examples)  # (B, E)
    return 1 - cosines.mean(dim=1)


def example_classification_loss(
    examples: Tensor, y: Tensor, categories: Tensor, scale: float
) -> Tensor:
    """L_CEP (B,): each of `examples` (B, D) must be classified as `y` among all `categories`.

    This is Eqs. (7) and (8). Only this loss sets old classes against new ones, so only it can stop
    semantic drift.
    """
    logits = scale * similarity(examples, categories)  # (B, C)
    return F.cross_entropy(logits, y, reduction="none")


def sampled_example_loss(
    examples: Tensor, first_class: int, categories: Tensor, config: Config, rng: torch.Generator
) -> Tensor:
    """What a group of G classes adds to the mean of Eq. (7), estimated without bias.

    `examples` (G, E, D) belong to the rows of `categories` (C, D) from `first_class` on.
    """
    group_size = len(examples)
    group = torch.arange(first_class, first_class + group_size, device=examples.device)
    candidates = examples.flatten(0, 1)  # (G * E, D)
    y = group.repeat_interleave(config.examples_per_class)  # the class of each candidate

    # D7: All of Eq. (7) would cost C^2 per step, so a step takes a random sample of its terms.
    permutation = torch.randperm(len(candidates), generator=rng, device=examples.device)
    indices = permutation[: config.example_batch]
    sampled_examples = candidates.index_select(0, indices)
    losses = example_classification_loss(sampled_examples, y[indices], categories, config.scale)

    class_fraction = group_size / len(categories)
    return class_fraction * losses.mean()


def prototype_losses(
    x: Tensor,
    y: Tensor,
    categories: Tensor,
    old_examples: Tensor,
    new_examples: Tensor,
    config: Config,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """Eq. (1): the terms L_CES, L_CEP and L_MS by name, whose sum trains the prototypes.

    `categories` (C, D) has the old classes and then the new, but `y` = 0 is the first new class.
    `old_examples` is (C - K, E, D), and `new_examples` is (K, E, D).
    """
    old_count = len(old_examples)
    new_categories = categories[old_count:]
    # D6: Each term is a mean, so that none grows with the batch size or the number of classes.
    losses = {"CES": sample_classification_loss(x, y, new_categories, config.scale).mean()}
    if config.examples_per_class == 0:  # The paper's baseline has no other term.
        return losses

    # Old and new are sampled separately, so that every step has new classes, however few they are.
    losses["CEP"] = x.new_zeros(())
    if old_count > 0:
        losses["CEP"] += sampled_example_loss(old_examples, 0, categories, config, rng)
    losses["CEP"] += sampled_example_loss(new_examples, old_count, categories, config, rng)

    if config.similarity == "max":
        losses["MS"] = maximum_similarity_loss(x, y, new_examples).mean()
    else:
        losses["AS"] = average_similarity_loss(x, y, new_examples).mean()
    return losses


# ---- 3 Prototypes --------------------------------------------------------------------------------

LEARNING_RATE_DECAY = 0.1  # Section 4.1: the factor at each of `Config.rate_drops`.
NOISE_NORM = 1e-5  # A smaller gradient is rounding error, which clipping must not magnify.
SEED_MODULUS = 2**32  # scikit-learn accepts only smaller seeds.


@dataclass(frozen=True, eq=False)
class PrototypeBank:
    """All that a model stores of its classes. A phase makes a new bank, and never edits one."""

    classes: tuple[Label, ...]  # the C labels, in the order of the tensors below
    categories: Tensor  # (C, D), L2-normalized
    examples: Tensor  # (C, E, D), L2-normalized
    from_names: bool  # whether `categories` were initialized from text or from class means (D2)


@dataclass(frozen=True, eq=False)
class Phase:
    """The training data of one phase, the paper's D_t. It is discarded when the phase ends."""

    classes: list[Label]  # the K new labels
    x: Tensor  # (N, D), L2-normalized
    y: Tensor  # (N,), from 0 to K - 1
    text: Tensor | None  # (K, D), L2-normalized: the text embeddings of the new classes' names
    rng: torch.Generator  # for all random sampling in the phase's training


def initialize_prototypes(
    previous: PrototypeBank | None, phase: Phase, config: Config
) -> PrototypeBank:
    """Stage 1 (section 3.3): extend the `previous` bank with untrained prototypes for `phase`."""
    means = []
    examples = []
    for k in range(len(phase.classes)):
        samples = phase.x[phase.y == k]
        means.append(samples.mean(dim=0))
        examples.append(initialize_examples(samples, config, phase.rng))

    # D2: Category prototypes start as text embeddings if those are given, else as class means.
    # The two are never mixed, since an image lies far nearer to any mean than to any text.
    categories = normalize_embeddings(means, "class means") if phase.text is None else phase.text
    from_names = phase.text is not None
    new = PrototypeBank(tuple(phase.classes), categories, torch.stack(examples), from_names)
    if previous is None:
        return new
    return PrototypeBank(
        classes=previous.classes + new.classes,
        categories=torch.cat([previous.categories, new.categories]),
        examples=torch.cat([previous.examples, new.examples]),
        from_names=from_names,
    )


def initialize_examples(samples: Tensor, config: Config, rng: torch.Generator) -> Tensor:
    """Section 3.5: a class's example prototypes (E, D) start as cluster centers of `samples`."""
    shape = (config.examples_per_class, samples.shape[1])
    if config.examples_per_class == 0:
        return samples.new_empty(shape)
    if config.example_start == "random":
        return F.normalize(samples.new_empty(shape).normal_(generator=rng))
    return compute_kmeans_centers(samples, config.examples_per_class, config.seed)


def compute_kmeans_centers(samples: Tensor, count: int, seed: int) -> Tensor:
    """Cluster `samples` (N, D) into L2-normalized centers (count, D)."""
    cluster_count = min(count, len(samples))
    kmeans = KMeans(cluster_count, n_init=1, random_state=seed % SEED_MODULUS)
    # k-means is reproducible only on one thread. It warns of duplicate samples, which do no harm.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        kmeans.fit(samples.cpu().numpy())
    centers = F.normalize(samples.new_tensor(kmeans.cluster_centers_))
    # D8: With fewer samples than `count`, the centers repeat. That keeps Eq. (7) balanced.
    return centers.repeat(math.ceil(count / cluster_count), 1)[:count]


def train_prototypes(
    bank: PrototypeBank, phase: Phase, config: Config, log: LossLog
) -> PrototypeBank:
    """Stage 2 (section 3.3): minimize Eq. (1) on `phase`, with the optimizer of section 4.1."""
    old_count = len(bank.classes) - len(phase.classes)
    # D3: Prototypes are stored L2-normalized, and train from the norm `config.length`. A cosine
    # ignores the norm, but SGD does not: the same step turns a short vector further.
    old_categories = nn.Parameter(config.length * bank.categories[:old_count])
    new_categories = nn.Parameter(config.length * bank.categories[old_count:])
    new_examples = nn.Parameter(config.length * bank.examples[old_count:])
    # D5: Old category prototypes train, as in section 3.6, though section 3.3 reads as if they did
    # not. Old example prototypes are frozen.
    old_categories.requires_grad_(not config.freeze_old_categories)
    old_examples = bank.examples[:old_count]

    parameters = [old_categories, new_categories, new_examples]
    sgd = SGD(parameters, config.learning_rate, config.momentum, weight_decay=config.weight_decay)
    # D9: The schedule restarts in each phase, and counts epochs from 1. MultiStepLR counts from 0.
    milestones = [epoch - 1 for epoch in config.rate_drops]
    scheduler = MultiStepLR(sgd, milestones, gamma=LEARNING_RATE_DECAY)
    epoch_size = compute_epoch_size(len(phase.x), old_count, config)

    for epoch in range(1, config.epochs + 1):
        indices = sample_epoch_indices(len(phase.x), epoch_size, phase.rng)
        for batch in indices.split(config.batch_size):
            x = phase.x[batch]
            y = phase.y[batch]
            categories = torch.cat([old_categories, new_categories])
            losses = prototype_losses(
                x, y, categories, old_examples, new_examples, config, phase.rng
            )
            total_loss = torch.stack(list(losses.values())).sum()  # Eq. (1)
            total_loss.backward()
            clip_gradient(parameters, config.gradient_floor, config.gradient_ceiling)
            sgd.step()
            sgd.zero_grad()
            log.add_step(losses)
        scheduler.step()
        log.end_epoch(epoch, config.epochs)

    categories = torch.cat([old_categories, new_categories])
    categories = normalize_embeddings(categories, "trained prototypes")
    examples = torch.cat([old_examples, F.normalize(new_examples.detach(), dim=-1)])
    return replace(bank, categories=categories, examples=examples)


def compute_epoch_size(sample_count: int, old_class_count: int, config: Config) -> int:
    """The number of samples in an epoch of stage 2: `sample_count`, or more if that is low."""
    if not config.repeat_small_phases:
        return sample_count
    # D13: A small phase repeats its samples, or it would have too few steps to move the old
    # prototypes. By default a step has as many old example prototypes as samples, so this size
    # uses each of those about once per epoch. The baseline has none, and never repeats a sample.
    return max(sample_count, old_class_count * config.examples_per_class)


def sample_epoch_indices(sample_count: int, epoch_size: int, rng: torch.Generator) -> Tensor:
    """Shuffle the indices below `sample_count`, as often as it takes to fill `epoch_size`."""
    permutations = []
    for _ in range(math.ceil(epoch_size / sample_count)):
        permutations.append(torch.randperm(sample_count, generator=rng, device=rng.device))
    return torch.cat(permutations)[:epoch_size]


def clip_gradient(parameters: Sequence[Tensor], min_norm: float, max_norm: float) -> None:
    """Section 4.1: rescale the gradients of `parameters` to a joint norm in the given range."""
    # D4: The paper clips the gradient "in the range of 5 to 100 to accelerate training". Only a
    # lower bound can accelerate it, so we read both as bounds on the norm.
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    factor = norm.clamp(min_norm, max_norm) / norm
    factor = torch.where(norm > NOISE_NORM, factor, 1.0)  # An `if` would synchronize with a GPU.
    for gradient in gradients:
        gradient.mul_(factor)


# ---- 4 Prompts -----------------------------------------------------------------------------------

KEY_NORM = 50  # Adam's steps have a fixed size, so a long key turns slowly.
DEFAULT_TUNER_LEARNING_RATE = 0.001  # Adam's default
TUNER_HINT = (
    "Stage 3 trains a copy of the tuner, and the backbone must stay untuned. So a tuner must own "
    "its layers, and attach any hooks only during forward: see the LoRA recipe in docs/method.md"
)


class Tuner(Protocol):
    """The additional parameters, gamma (section 3.3): any `nn.Module` with this call signature.

    It may also have a `learning_rate`, and an `initialize_keys(x)` to call before each phase. All
    that it learns must be in its `state_dict`.
    """

    def __call__(self, backbone: Any, pixels: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the tuned embeddings Phi(x, theta, gamma) (B, D), and the tuner's own loss (B,).

        `x` has the untuned embeddings of `pixels`. Without a `backbone`, `pixels` is None too.
        """

    def __getattr__(self, name: str) -> Any:
        """Stands for the attributes of `nn.Module`, such as `parameters`."""


class PromptPool(nn.Module):
    """L2P, Learning to Prompt (section 3.2): the `Tuner` that the paper uses.

    A prompt is a few learned tokens, which join an image's tokens in the frozen backbone. Each
    prompt has a key, and an image selects the prompts whose keys are nearest its embedding. The
    paper gives no settings for L2P, so those marked D14, here and in `train_tuner`, are ours.
    """

    def __init__(self, config: Config, backbone: Backbone) -> None:
        super().__init__()
        require(backbone.vit, f"prompts need a plain ViT, but got {backbone.identity['name']}")
        token_width, embedding_dim = backbone.vit.proj.shape
        rng = torch.Generator().manual_seed(config.seed % SEED_MODULUS)
        shape = (config.pool_size, config.prompt_length, token_width)
        prompts = torch.empty(shape, dtype=torch.float32).uniform_(-1, 1, generator=rng)
        self.prompts = nn.Parameter(prompts)
        self.keys = nn.Parameter(prompts.new_zeros(config.pool_size, embedding_dim))
        self.config = config
        self.learning_rate = config.prompt_rate

    @torch.no_grad()
    def initialize_keys(self, x: Tensor) -> None:
        """Set the keys from the embeddings `x` (N, D), unless an earlier call has set them."""
        # D14: The keys start at k-means centers. CLIP's embeddings lie in a narrow cone, so among
        # random keys, every image would select the same few.
        if not self.keys.any():
            centers = compute_kmeans_centers(x, self.config.pool_size, self.config.seed)
            self.keys.copy_(KEY_NORM * centers)

    def forward(self, backbone: Backbone, pixels: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `pixels` with the prompts that `x` selects, and give the key loss (B,) too."""
        # Each image selects P prompts.
        cosines, indices = similarity(x, self.keys).topk(self.config.prompts_per_image)  # (B, P)
        prompts = self.prompts.index_select(0, indices.flatten())  # (B * P, prompt_length, W)
        tokens = prompts.view(len(x), -1, prompts.shape[-1])  # (B, P * prompt_length, W)
        # D14: Attention logits to prompts are lowered by an offset. Untrained prompts then change
        # little in the embeddings, on which the prototypes have just been trained.
        tuned = backbone.features(pixels, tokens, self.config.prompt_offset)
        # The selection has no gradient, so the keys learn from this loss alone: each selected key
        # moves towards the image that selected it.
        key_loss = self.config.key_weight * (1 - cosines).sum(dim=1)
        return tuned, key_loss


def train_tuner(
    previous: Tuner,
    backbone: Backbone | None,
    inputs: Inputs,
    bank: PrototypeBank,
    phase: Phase,
    config: Config,
    log: LossLog,
) -> Tuner:
    """Stage 3 (section 3.3): minimize Eq. (2) over a copy of the `previous` tuner.

    The prototypes of `bank` are frozen, so of Eq. (2)'s four terms only L_PAT has a gradient. L_PAT
    (section 3.4) is the sum of "PAT", which is Eq. (5) on the tuned embeddings, and "tuner", the
    tuner's own loss. `inputs` are the images of `phase`, and are read only with a `backbone`.
    """
    check_tuner_spares_backbone(previous, backbone)
    tuner = copy.deepcopy(previous)
    tuner.to(phase.x.device).train()
    if hasattr(tuner, "initialize_keys"):
        tuner.initialize_keys(phase.x)
    # D14: The paper names only SGD, which hardly moves prompts. Like L2P, we use Adam, with no
    # schedule, weight decay or clipping.
    parameters = [parameter for parameter in tuner.parameters() if parameter.requires_grad]
    adam = Adam(parameters, getattr(tuner, "learning_rate", DEFAULT_TUNER_LEARNING_RATE))
    new_categories = bank.categories[-len(phase.classes) :]

    for epoch in range(1, config.prompt_epochs + 1):
        indices = sample_epoch_indices(len(phase.x), len(phase.x), phase.rng)
        pixel_batches = load_tuner_pixels(backbone, inputs, indices.tolist(), config.batch_size)
        for batch, pixels in zip(indices.split(config.batch_size), pixel_batches, strict=True):
            tuned, tuner_loss = tuner(backbone, pixels, phase.x[batch])
            loss = sample_classification_loss(tuned, phase.y[batch], new_categories, config.scale)
            losses = {"PAT": loss.mean(), "tuner": tuner_loss.mean()}
            total_loss = losses["PAT"] + losses["tuner"]
            if total_loss.requires_grad:
                total_loss.backward(inputs=parameters)
            has_gradient = any(parameter.grad is not None for parameter in parameters)
            require(has_gradient, f"no parameter of the tuner gets a gradient. {TUNER_HINT}")
            adam.step()
            adam.zero_grad()
            log.add_step(losses)
        log.end_epoch(epoch, config.prompt_epochs)
    require(all(p.isfinite().all() for p in parameters), "training gave the tuner NaN or infinity")
    return tuner


def load_tuner_pixels(
    backbone: Backbone | None, inputs: Inputs, indices: Sequence[int], batch_size: int
) -> Iterator[Tensor | None]:
    """Load the `inputs` at `indices` in batches. Without a `backbone`, each batch is None."""
    if backbone is None:
        return repeat(None, math.ceil(len(indices) / batch_size))
    return backbone.batches(select_indices(inputs, indices), batch_size)


# ---- 5 IPT ---------------------------------------------------------------------------------------

MIN_PARALLEL_WORK = 5_000_000  # multiplications for a batch's cosines: 300 classes of ViT-B


class IPT:
    """Learns classes phase by phase, and predicts the class of the nearest category prototype.

    Inputs are embeddings (N, D) from any encoder or, with a `backbone`, paths or PIL images. If you
    already have those images' embeddings, pass them to `learn`, `scores` or `predict` as
    `embeddings=`. Then only a tuner runs the backbone. The default `device` is the backbone's, or
    else a CUDA GPU if there is one.
    """

    def __init__(
        self,
        config: Config | None = None,
        backbone: Backbone | None = None,
        *,
        device: Device = None,
        progress: Progress | None = None,
    ) -> None:
        if not isinstance(config, Config | None):
            raise TypeError(
                f"config must be a {__name__}.Config or None, got {type(config).__name__}. To "
                f"choose a model, pass backbone=Backbone('ViT-B-16'). {OWN_ENCODER_HINT}"
            )
        self.device = resolve_device(device, backbone)
        self.progress = progress
        self.config = config or Config()
        self.backbone = backbone
        self.bank: PrototypeBank | None = None
        self.tuner: Tuner | None = None
        self.losses: list[dict[str, float]] = []  # per epoch of the last phase: stage 2, then 3
        self.notes: dict[str, Any] = {}  # the caller's own plain values, which `save` stores
        if self.config.prompts:
            if backbone is None or backbone.device != self.device:
                raise ValueError(f"config.prompts needs a backbone on the device {self.device}")
            self.tuner = PromptPool(self.config, backbone).to(self.device)

    def learn(
        self,
        inputs: Inputs,
        labels: Labels,
        *,
        text: Text | None = None,
        embeddings: Embeddings | None = None,
    ) -> None:
        """Learn one phase of new classes, in the three stages of section 3.3.

        `labels` are all int or all str. `text` maps each new label to the text embedding of its
        name: pass it in all phases or in none.
        """
        phase = self._make_phase(inputs, labels, text, embeddings)
        config = self.config
        log = LossLog(self.progress)
        with use_default_torch_modes():  # A caller's no_grad or autocast does not apply.
            bank = initialize_prototypes(self.bank, phase, config)  # stage 1
            # More threads gain little on a small step, and all wait for any whose core is busy.
            is_small = config.batch_size * bank.categories.numel() < MIN_PARALLEL_WORK
            with limit_threads(1 if is_small else torch.get_num_threads()):
                bank = train_prototypes(bank, phase, config, log)  # stage 2
            if self.tuner is not None:  # stage 3
                with seed_global_generator(phase.rng.initial_seed() + 1, self.device):
                    tuner = train_tuner(self.tuner, self.backbone, inputs, bank, phase, config, log)
                load_tuner_state(self.tuner, tuner.state_dict(), self.device)

        # The model changes only after training, so an error or an interrupt leaves it as it was.
        self.bank = bank
        self.losses = log.epoch_losses

    def scores(self, inputs: Inputs, *, embeddings: Embeddings | None = None) -> Tensor:
        """Inference (section 3.3): the cosines (N, C) of `inputs` to `classes`, on the CPU."""
        categories = self._get_bank().categories
        with use_default_torch_modes(), torch.no_grad():
            if len(to_indexable(inputs)) == 0:
                return torch.empty(0, len(categories))
            x = self._embed_inputs(inputs, embeddings)
            return similarity(self._apply_tuner(inputs, x), categories).cpu()

    def predict(self, inputs: Inputs, *, embeddings: Embeddings | None = None) -> list[Label]:
        """Label each of `inputs` with the class of its nearest category prototype."""
        best_indices = self.scores(inputs, embeddings=embeddings).argmax(dim=1)
        return [self._get_bank().classes[index] for index in best_indices.tolist()]

    def head(self) -> Head:
        """Copy the classifier into a module from embeddings to `scores`, unchanged by `learn`."""
        if self.tuner is not None and self.backbone is not None:
            raise ValueError("the tuner needs pixels, but a head gets only embeddings: use scores")
        return Head(self._get_bank().categories, self.tuner)

    @property
    def classes(self) -> list[Label]:
        """The labels learned, phase after phase, sorted within a phase."""
        return list(self.bank.classes) if self.bank else []

    @property
    def nbytes(self) -> int:
        """The extra memory (section 4.4): all that the model adds to its backbone, in bytes."""
        tensors: list[Tensor] = []
        if self.bank is not None:
            tensors += [self.bank.categories, self.bank.examples]
        if self.tuner is not None:
            tensors += self.tuner.parameters()
        return sum(tensor.nbytes for tensor in tensors)

    def _make_phase(
        self, inputs: Inputs, labels: Labels, text: Text | None, embeddings: Embeddings | None
    ) -> Phase:
        """Validate the arguments of `learn`, and convert them to tensors on the model's device."""
        if self.bank and self.bank.from_names != (text is not None):  # D2
            raise ValueError("pass text in every phase or in none")
        new_classes, y = check_phase(self.classes, inputs, labels)
        x = self._embed_inputs(inputs, embeddings)
        new_text = None
        if text is not None:
            new_text = select_text_embeddings(text, new_classes, x.shape[1]).to(self.device)

        # Each phase has its own seed, so a loaded model continues exactly as an uninterrupted one.
        seeds = np.random.SeedSequence([self.config.seed, len(self.classes)])
        rng = torch.Generator(self.device).manual_seed(int(seeds.generate_state(1)[0]))
        return Phase(new_classes, x, y.to(self.device), new_text, rng)

    def _embed_inputs(self, inputs: Inputs, embeddings: Embeddings | None) -> Tensor:
        """Phi(x, theta): the L2-normalized untuned embeddings (N, D) of `inputs`."""
        if self.tuner is not None and self.backbone is not None and not are_images(inputs):
            raise ValueError("with a tuner and a backbone, inputs must be images, got embeddings")
        embedding_dim = self.bank.categories.shape[1] if self.bank else None
        x = embed_inputs(inputs, embeddings, self.backbone, embedding_dim, self.progress)
        return x.to(self.device)

    def _apply_tuner(self, inputs: Inputs, x: Tensor) -> Tensor:
        """Phi(x, theta, gamma): the tuned embeddings (N, D) of `inputs`, or `x` if untuned."""
        if self.tuner is None:
            return x
        self.tuner.to(self.device).eval()
        batch_size = self.config.batch_size
        pixel_batches = load_tuner_pixels(self.backbone, inputs, range(len(x)), batch_size)
        tuned_batches = []
        for pixels, x_batch in zip(pixel_batches, x.split(batch_size), strict=True):
            # `x` may be the caller's own tensor, which a tuner could overwrite.
            tuned, _ = self.tuner(self.backbone, pixels, x_batch.clone())
            tuned_batches.append(tuned)
        return torch.cat(tuned_batches).float()

    def _get_bank(self) -> PrototypeBank:
        if self.bank is None:
            raise ValueError(NOT_FITTED_MESSAGE)
        return self.bank

    # Class management and serialization (not part of the paper).

    def rename(self, old: Label, new: Label) -> None:
        """Change the label `old` to `new`, which must not be in use."""
        bank = self._get_bank()
        classes = self.classes
        index = get_class_index(classes, old)
        if to_python_label(new) in classes:
            raise ValueError(f"IPT cannot merge {old!r} into {new!r}: remove both, and learn again")
        classes[index] = new
        self.bank = replace(bank, classes=tuple(to_python_labels(classes)))

    def remove(self, label: Label) -> None:
        """Delete the prototypes of the class `label`. Those of other classes do not change."""
        bank = self._get_bank()
        indices = list(range(len(bank.classes)))
        indices.remove(get_class_index(self.classes, label))
        remaining = PrototypeBank(
            classes=tuple(bank.classes[index] for index in indices),
            categories=bank.categories[indices],
            examples=bank.examples[indices],
            from_names=bank.from_names,
        )
        self.bank = remaining if indices else None

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the bank and the tuner's state, as tensors and plain values."""
        return {
            "bank": None if self.bank is None else asdict(self.bank),
            "tuner": None if self.tuner is None else copy.deepcopy(self.tuner.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, which `state_dict` returned for a model with the same settings."""
        bank = None
        if state["bank"] is not None:
            bank = restore_bank(state["bank"], self.config, self.device)
        if self.tuner is None:
            require(state["tuner"] is None, "the state has a tuner: set model.tuner first")
        else:
            require(state["tuner"] is not None, "the state has no tuner: use a model without one")
            copy.deepcopy(self.tuner).load_state_dict(state["tuner"])  # A mismatch raises here.
            load_tuner_state(self.tuner, state["tuner"], self.device)
        self.bank = bank

    def save(self, path: File) -> None:
        """Write the model to `path` atomically. The file only names the backbone's weights."""
        if not can_rebuild_tuner(self.tuner, self.config):
            raise ValueError("load cannot rebuild a custom tuner: save state_dict() instead")
        state = self.state_dict()
        state["config"] = asdict(self.config)
        state["notes"] = self.notes
        write_model(path, "IPT", state, self.backbone)

    @classmethod
    def load(
        cls,
        path: File,
        backbone: Backbone | None = None,
        *,
        device: Device = None,
        progress: Progress | None = None,
    ) -> IPT:
        """Open the model saved at `path`. Pass `backbone` if its weights have moved."""
        state, backbone = read_model(path, "IPT", backbone, device)
        model = cls(restore_config(state["config"]), backbone, device=device, progress=progress)
        model.load_state_dict(state)
        model.notes = state["notes"]
        return model


class Head(nn.Module):
    """IPT's inference as a module, with copies of `categories` (C, D) and of any `tuner`."""

    categories: Tensor

    def __init__(self, categories: Tensor, tuner: Tuner | None = None) -> None:
        super().__init__()
        with torch.inference_mode(False):  # Copies made in that mode could not be trained through.
            self.register_buffer("categories", categories.clone())
            self.tuner = copy.deepcopy(tuner)
        self.eval()

    def forward(self, embeddings: Tensor) -> Tensor:
        """The cosines (B, C) of `embeddings` (B, D) to the category prototypes."""
        x = embeddings.to(self.categories.dtype)
        if self.tuner is not None:
            x, _ = self.tuner(None, None, F.normalize(x, dim=-1))
        return similarity(x, self.categories)


# ---- 6 Evaluation --------------------------------------------------------------------------------

ICARL_SEED = 1993  # of the class order that iCaRL, UCIR and PyCIL use


class IncrementalModel(Protocol):
    """What `evaluate` needs of a model. It passes `text` and `embeddings` only if it has them."""

    @property
    def classes(self) -> Sequence[Label]: ...
    def learn(self, inputs: Any, labels: Any, /, *args: Any, **kwargs: Any) -> object: ...
    def scores(self, inputs: Any, /, *args: Any, **kwargs: Any) -> Array: ...


@dataclass(frozen=True, eq=False)
class Split:
    """Training or test data. If `inputs` are images, their `embeddings` spare encoding them."""

    inputs: Inputs
    labels: Labels
    embeddings: Embeddings | None = None

    def select_classes(
        self, classes: Iterable[Label]
    ) -> tuple[Inputs, list[Label], dict[str, Any]]:
        """Select the inputs and labels of `classes`, and keyword arguments to pass with them."""
        selected = set(classes)
        labels = to_python_labels(self.labels, self.inputs)
        indices = [index for index, label in enumerate(labels) if label in selected]
        kwargs = {}
        if self.embeddings is not None:
            kwargs["embeddings"] = select_indices(self.embeddings, indices)
        return select_indices(self.inputs, indices), select_indices(labels, indices), kwargs


@dataclass(frozen=True, eq=False)
class PhaseRecord:
    """The predictions after one phase, for the N test samples of all classes seen by then.

    Classes are indexed in the order of the phases.
    """

    y: Tensor  # (N,): each sample's true class
    phase: Tensor  # (N,): the index of the phase that introduced that class
    predicted: Tensor  # (N,): the class with the highest score
    among_first: Tensor  # (N,): the same, among the first phase's classes alone
    n_classes: int  # C


@dataclass(frozen=True)
class Result:
    """The metrics of a run, in percent. After a single phase, every measure of forgetting is 0.

    An accuracy on classes with no test sample is NaN, and the averages exclude it.
    """

    accuracies: tuple[float, ...]  # after each phase, on all the classes seen
    accuracy_matrix: tuple[tuple[float, ...], ...]  # [t][j]: after phase t, on phase j's classes
    average_accuracy: float  # the paper's AIA: the mean of `accuracies`
    final_accuracy: float  # the last of `accuracies`
    drift_rate: float  # the paper's CDR, Eq. (9), after the last phase
    # D10: The paper's forgetting rate is the accuracy that the first phase's classes lose. Its
    # definition is task-agnostic, but its values, near 0, fit only a task-aware test. We give both.
    forgetting_among_all: float  # task-agnostic: among all classes seen
    forgetting_among_own: float  # task-aware: among the first phase's classes alone
    average_forgetting: float  # from other papers: a phase's best accuracy minus its last, averaged
    backward_transfer: float  # from other papers: a phase's last accuracy minus its first, averaged
    extra_bytes: int | None  # the model's `nbytes`, if it has that attribute


def class_order(classes: Iterable[Label], seed: int = ICARL_SEED) -> list[Label]:
    """Sort the distinct labels of `classes`, and then shuffle them with `seed`."""
    sorted_classes = sorted(set(to_python_labels(list(classes))))
    permutation = np.random.RandomState(seed).permutation(len(sorted_classes))
    return [sorted_classes[index] for index in permutation]


def split_classes(order: Labels, protocol: str, phases: int) -> list[list[Label]]:
    """Divide the classes of `order` into phases, under a `protocol` of section 4.1.

    "PNI" (no initialization) has `phases` equal phases. "PHI" (half initialization) has one more
    phase before them, with half of the classes.
    """
    require(protocol in ("PHI", "PNI"), f"protocol must be 'PHI' or 'PNI', got {protocol!r}")
    classes = to_python_labels(order)
    too_few_message = f"{len(classes)} classes cannot fill {protocol} with {phases} phases"
    phase_classes = []
    # D12: The paper's splits are all even. In others, the half rounds down, and the earlier of the
    # equal phases get one class more.
    if protocol == "PHI":
        half = len(classes) // 2
        require(half > 0, too_few_message)
        phase_classes.append(classes[:half])
        classes = classes[half:]
    require(1 <= phases <= len(classes), too_few_message)
    for indices in np.array_split(range(len(classes)), phases):
        phase_classes.append([classes[index] for index in indices])
    return phase_classes


def evaluate(
    model: IncrementalModel,
    train: Split,
    test: Split,
    phases: Iterable[Labels],
    *,
    text: Text | None = None,
) -> Result:
    """Section 3.1: train a new `model` on the classes of each of `phases`, and test after each."""
    require(not model.classes, f"model must be untrained, but has {len(model.classes)} classes")
    records = list(iterate_phases(model, train, test, phases, text))
    return compute_metrics(records, getattr(model, "nbytes", None))


def iterate_phases(
    model: IncrementalModel,
    train: Split,
    test: Split,
    phases: Iterable[Labels],
    text: Text | None = None,
    start: int = 0,
) -> Iterator[PhaseRecord]:
    """Yield the record of each phase of `evaluate`. A resumed `model` has `start` phases done."""
    phase_classes = check_protocol(train, test, phases)
    for t in range(start, len(phase_classes)):
        inputs, labels, kwargs = train.select_classes(phase_classes[t])
        if text is not None:
            kwargs["text"] = text
        model.learn(inputs, labels, **kwargs)
        yield record_predictions(model, test, phase_classes[: t + 1])


def record_predictions(
    model: IncrementalModel, test: Split, phases: list[list[Label]]
) -> PhaseRecord:
    """Classify the `test` samples of all `phases` so far, without telling `model` their phase."""
    seen_classes = [label for phase in phases for label in phase]
    class_indices = {label: c for c, label in enumerate(seen_classes)}
    phase_indices = {label: t for t, phase in enumerate(phases) for label in phase}
    score_indices = {label: index for index, label in enumerate(model.classes)}

    inputs, labels, kwargs = test.select_classes(seen_classes)
    scores = torch.empty(0, len(seen_classes))
    if labels:
        scores = torch.as_tensor(model.scores(inputs, **kwargs)).cpu()
        scores = scores[:, [score_indices[label] for label in seen_classes]]  # (N, C)
        require(not scores.isnan().any(), f"the scores after phase {len(phases)} hold NaN")
    return PhaseRecord(
        y=torch.tensor([class_indices[label] for label in labels]),
        phase=torch.tensor([phase_indices[label] for label in labels]),
        predicted=scores.argmax(dim=1),
        among_first=scores[:, : len(phases[0])].argmax(dim=1),
        n_classes=len(seen_classes),
    )


def compute_metrics(records: Sequence[PhaseRecord], extra_bytes: int | None) -> Result:
    """Reduce the `records` of all phases to the metrics of section 4.1, and two of other papers."""
    accuracies = []
    matrix = []
    task_aware_accuracies = []  # of the first phase's classes
    for t, record in enumerate(records):
        is_correct = record.predicted == record.y
        accuracies.append(to_percent(is_correct))
        matrix.append(tuple(to_percent(is_correct[record.phase == j]) for j in range(t + 1)))
        is_correct_among_first = record.among_first == record.y
        task_aware_accuracies.append(to_percent(is_correct_among_first[record.phase == 0]))

    forgetting = []
    transfer = []
    for j in range(len(records) - 1):
        history = [row[j] for row in matrix[j:]]  # phase j's accuracy, from when it was learned
        forgetting.append(max(history[:-1]) - history[-1])
        transfer.append(history[-1] - history[0])

    last = records[-1]
    return Result(
        accuracies=tuple(accuracies),
        accuracy_matrix=tuple(matrix),
        average_accuracy=average_without_nan(accuracies),
        final_accuracy=accuracies[-1],
        drift_rate=category_drift_rate(last.predicted, last.y, last.n_classes),
        forgetting_among_all=matrix[0][0] - matrix[-1][0],
        forgetting_among_own=task_aware_accuracies[0] - task_aware_accuracies[-1],
        average_forgetting=average_without_nan(forgetting),
        backward_transfer=average_without_nan(transfer),
        extra_bytes=extra_bytes,
    )


def category_drift_rate(predicted: Tensor, y: Tensor, n_classes: int) -> float:
    """CDR, Eq. (9): the percentage of `n_classes` that have drifted onto other classes' samples.

    A class has drifted if most samples `predicted` (N,) as it have another true class `y` (N,).
    """
    prediction_counts = predicted.bincount(minlength=n_classes)  # (C,)
    false_positive_counts = predicted[predicted != y].bincount(minlength=n_classes)  # (C,)
    # D11: A class that is never predicted has not drifted.
    return to_percent(false_positive_counts > prediction_counts / 2)


def to_percent(mask: Tensor) -> float:
    """The percentage of `mask` that is true, or NaN if it is empty."""
    if len(mask) == 0:
        return math.nan
    return 100 * int(mask.sum()) / len(mask)


def average_without_nan(values: Sequence[float]) -> float:
    """The mean of the `values` that are not NaN, or 0 if there are none."""
    numbers = [value for value in values if not math.isnan(value)]
    return sum(numbers) / len(numbers) if numbers else 0.0


# ==== The paper ends here. The rest loads CLIP and images, saves models, and checks inputs. =======

# ---- 7 Backbone ----------------------------------------------------------------------------------

CPU_BATCH_SIZE = 16  # of encoding images
GPU_BATCH_SIZE = 128
TEXT_BATCH_SIZE = 32
MAX_DECODING_THREADS = 8  # More would only wait for the GIL.
PREFETCH_BATCHES = 2
MIN_BFLOAT16_CAPABILITY = (8, 0)  # the first CUDA compute capability with bfloat16 units


class Backbone:
    """The paper's Phi(x, theta): a frozen CLIP model from open_clip.

    Args:
        name: An open_clip model name, or one that begins with "hf-hub:" or "local-dir:".
        weights: An open_clip tag, or the path of a state dict.
        quick_gelu: Whether a state dict was trained with QuickGELU, as OpenAI's weights were.
        device: By default a CUDA GPU if there is one.
        precision: float32 or bfloat16; by default bfloat16 if the device has units for it.
        allow_resize: Accept a checkpoint of another input size, by interpolating its position
            embeddings. That costs accuracy, and serves to open a model that was saved on one.
    """

    def __init__(
        self,
        name: str = "ViT-B-16",
        weights: File = "openai",
        *,
        quick_gelu: bool | None = None,
        device: Device = None,
        precision: torch.dtype | None = None,
        allow_resize: bool = False,
    ) -> None:
        self.device = resolve_device(device)
        self.precision = resolve_precision(precision, self.device)
        self.batch_size = CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE
        kwargs = resolve_clip_kwargs(name, weights, quick_gelu)
        with use_default_torch_modes():
            self.clip, self.transform = load_clip(kwargs, allow_resize)
            self.identity = describe_clip(self.clip, kwargs)  # A model file stores this.
            self.clip.to(self.device)
        # Prompts reach inside the image encoder, so they need open_clip's plain ViT.
        self.vit: Any = self.clip.visual if is_plain_vit(self.clip.visual) else None

    def encode(self, images: Images, *, progress: Progress | None = None) -> Tensor:
        """Embed paths or PIL `images`. The result (N, D) is unnormalized, and on the CPU."""
        images = to_indexable(images)
        message = f"images must be one or more paths or PIL images. {OWN_ENCODER_HINT}"
        require(len(images) > 0 and are_images(images), message)
        with use_default_torch_modes():
            batches = map(self.features, self.batches(images))
            return concatenate_batches(batches, len(images), progress)

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """Embed `texts` such as "a photo of a cat.", in float32 and in the space of `encode`."""
        require(len(to_indexable(texts)) > 0, "texts must be a list of one or more strings")
        try:
            tokenizer = open_clip.get_tokenizer(self.identity["name"])
        except ImportError as error:
            raise ImportError("this model's tokenizer needs: pip install transformers") from error
        tokens = tokenizer(list(texts)).to(self.device)
        with use_default_torch_modes():
            batches = map(self._encode_tokens, tokens.split(TEXT_BATCH_SIZE))
            return concatenate_batches(batches, len(tokens), None)

    def _encode_tokens(self, tokens: Tensor) -> Any:
        """Run the text encoder on one batch. A subclass can override this with a faster one."""
        return self.clip.encode_text(tokens)

    def batches(self, images: Any, batch_size: int | None = None) -> Iterator[Tensor]:
        """Yield the pixels (B, 3, height, width) of `images`, decoding ahead on threads."""

        def preprocess_image(source: File | PILImage) -> Any:
            return self.transform(load_image(source))

        batch_size = batch_size or self.batch_size
        buffer_size = PREFETCH_BATCHES * batch_size
        with ThreadPoolExecutor(MAX_DECODING_THREADS) as threads:
            tensors = threads.map(preprocess_image, to_indexable(images), buffersize=buffer_size)
            for batch in batched(tensors, batch_size, strict=False):
                yield torch.stack(batch).to(self.device, torch.float32)

    def features(self, pixels: Tensor, prompts: Tensor | None = None, offset: float = 0) -> Tensor:
        """Embed one batch of `pixels` as (B, D), with gradients.

        `prompts` (B, any number, W) join each image's tokens, and `offset` is subtracted from each
        attention logit to them (D14).
        """
        vit = self.vit
        if vit is None:
            require(prompts is None, f"prompts need a plain ViT, but got {self.identity['name']}")
            with self.autocast():
                embeddings: Tensor = self.clip.encode_image(pixels)
            return embeddings.float()

        # Most of bfloat16's error would arise in the patch embedding and in the sum of the blocks'
        # outputs, so the tokens stay in float32.
        with torch.autocast(self.device.type, enabled=False):
            patches = vit.conv1(pixels).flatten(2).mT  # (B, patches, W)
            class_token = vit.class_embedding.expand(len(patches), 1, -1)
            tokens = vit.ln_pre(torch.cat([class_token, patches], dim=1) + vit.positional_embedding)
        tokens, mask = append_prompts(tokens, prompts, offset)
        with self.autocast():
            tokens = vit.transformer(tokens, attn_mask=mask)
            return torch.matmul(vit.ln_post(tokens[:, 0]), vit.proj).float()

    def autocast(self) -> torch.autocast:
        """A context in which matrix products run in the backbone's `precision`."""
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == torch.bfloat16)


def append_prompts(
    tokens: Tensor, prompts: Tensor | None, offset: float
) -> tuple[Tensor, Tensor | None]:
    """Join any `prompts` to `tokens`, with a mask that lowers attention to them by `offset`."""
    if prompts is None:
        return tokens, None
    image_token_count = tokens.shape[1]
    tokens = torch.cat([tokens, prompts], dim=1)  # (B, L, W)
    offsets = tokens.new_zeros(tokens.shape[1])
    offsets[image_token_count:] = -offset
    return tokens, offsets.expand(len(offsets), -1)  # (L, L), added to the attention logits


def is_plain_vit(image_encoder: Any) -> bool:
    """Whether `image_encoder` is a ViT like OpenAI's, which is read at its class token."""
    return (
        type(image_encoder).__name__ == "VisionTransformer"
        and type(image_encoder.transformer.resblocks[-1]).__name__ == "ResidualAttentionBlock"
        and image_encoder.pool_type == "tok"
        and image_encoder.attn_pool is None
    )


def resolve_clip_kwargs(name: str, weights: File, quick_gelu: bool | None) -> dict[str, Any]:
    """Find the arguments with which open_clip builds `weights` as they were trained."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, got {type(name).__name__}. {OWN_ENCODER_HINT}")
    if name.startswith(("hf-hub:", "local-dir:")):
        require(weights == "openai", f"{name} has its own weights, but got weights={weights}")
        check_clip_model(name)
        return {"model_name": name, "pretrained": None, "force_quick_gelu": bool(quick_gelu)}

    unknown_message = f"open_clip has no model {name!r}: see open_clip.list_models()"
    name = name.replace("/", "-")  # OpenAI writes ViT-B/32.
    require(name in open_clip.list_models(), f"{unknown_message}. {OTHER_MODEL_HINT}")
    check_clip_model(name)
    tags = open_clip.list_pretrained_tags_by_model(name)
    if weights in tags:
        pretraining = open_clip.get_pretrained_cfg(name, weights)
        if quick_gelu is None:
            quick_gelu = pretraining.get("quick_gelu")
    else:
        weights = os.path.abspath(weights or "")
        if not os.path.isfile(weights):
            raise ValueError(f"weights {weights} are neither a file nor a tag of {name}: {tags}")
        if quick_gelu is None and f"{name}-quickgelu" in open_clip.list_models():
            raise ValueError(f"set quick_gelu: whether {weights} uses QuickGELU, as OpenAI's do")
        # A state dict does not record its preprocessing, so it gets that of the first tag.
        pretraining = open_clip.get_pretrained_cfg(name, tags[0] if tags else "")

    return {
        "model_name": name,
        "pretrained": weights,
        "force_quick_gelu": bool(quick_gelu or open_clip.get_model_config(name).get("quick_gelu")),
        "image_mean": pretraining.get("mean"),
        "image_std": pretraining.get("std"),
        "image_interpolation": pretraining.get("interpolation"),
        "image_resize_mode": pretraining.get("resize_mode"),
    }


def check_clip_model(name: str) -> None:
    """Raise ValueError unless open_clip finds the model `name`, and it embeds images and text."""
    with wrap_load_error(name):
        traits = open_clip.traits_from_config(open_clip.get_model_config(name))
    is_image_text = traits.contrastive and traits.image_input != "none"
    require(is_image_text, f"{name} does not embed both images and text. {OTHER_MODEL_HINT}")


def load_clip(kwargs: Mapping[str, Any], allow_resize: bool) -> tuple[Any, Any]:
    """Load open_clip's model for `kwargs`, frozen and on the CPU, and its image transform."""
    name = kwargs["model_name"]
    weights = kwargs["pretrained"] or ""
    description = f"the {name} weights {weights}".rstrip()
    with wrap_load_error(description), ResizeRecorder() as recorder:
        clip, transform = open_clip.create_model_from_pretrained(**kwargs)
    is_tag = weights and not os.path.isabs(weights)  # open_clip resizes some tags on purpose.
    if recorder.shapes and not (allow_resize or is_tag):
        trained_shape, model_shape = recorder.shapes
        raise ValueError(
            f"{description} have position embeddings for {trained_shape} tokens, but {name} takes "
            f"{model_shape}. Name a model of their input size, such as ViT-L-14-336 or a "
            "'local-dir:'. To open a model that was saved on them, pass allow_resize=True"
        )
    return clip.eval().requires_grad_(False), transform


@contextmanager
def wrap_load_error(description: str) -> Iterator[None]:
    """Raise any error of open_clip, which has many types, as a ValueError about `description`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load {description}: {summarize_error(error)}") from error


class ResizeRecorder(torch.overrides.TorchFunctionMode):
    """Notices when open_clip resizes position embeddings to fit a model, which it does silently."""

    shapes: tuple[list[int], list[int]] | None = None  # before and after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is F.interpolate and output.shape != args[0].shape:
            self.shapes = (list(args[0].shape[2:]), list(output.shape[2:]))
        return output


def describe_clip(clip: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the metadata that reloads `clip`, built from `kwargs`, and identifies it."""
    preprocessing = clip.visual.preprocess_cfg
    statistics = [buffer for key, buffer in clip.visual.named_buffers() if "running" in key]
    normalization = [*preprocessing["mean"], *preprocessing["std"]]
    return {
        "name": kwargs["model_name"],
        "weights": kwargs["pretrained"] or "openai",
        "quick_gelu": kwargs["force_quick_gelu"],
        "sha256": hash_tensors(clip.parameters()),
        "buffers": hash_tensors(statistics),  # those of a ResNet's batch normalization
        "pixels": [*normalization, preprocessing["interpolation"], preprocessing["resize_mode"]],
        "image_size": np.broadcast_to(preprocessing["size"], 2).tolist(),
    }


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """A SHA-256 of the values of `tensors`, which does not depend on their order."""
    digests = [hashlib.sha256(tensor.contiguous().numpy().data).digest() for tensor in tensors]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def resolve_device(device: Device, backbone: Backbone | None = None) -> torch.device:
    """Choose `device`, else that of `backbone`, else any CUDA GPU, and check that it works."""
    # isinstance would reject a `Backbone` from another copy of this file.
    if backbone is not None and not hasattr(backbone, "batches"):
        type_name = type(backbone).__name__
        raise TypeError(f"backbone must be a Backbone or None, got {type_name}. {OWN_ENCODER_HINT}")
    if device is None and backbone is not None:
        device = backbone.device
    elif device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # Filling a tensor runs a kernel, so this fails on a GPU that torch was not built for.
        return torch.ones(1, dtype=torch.float32, device=device).device
    except (AssertionError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot use the device {str(device)!r} (try cpu): {cause}") from error


def resolve_precision(precision: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Choose `precision`, else bfloat16 if `device` has units for it, else float32."""
    if precision not in (None, torch.float32, torch.bfloat16):
        raise ValueError(f"precision must be torch.float32 or torch.bfloat16, got {precision!r}")
    if precision is not None:
        return precision
    has_bfloat16 = False
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= MIN_BFLOAT16_CAPABILITY
    elif device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


@torch.no_grad()
def concatenate_batches(
    batches: Iterable[Tensor], sample_count: int, progress: Progress | None
) -> Tensor:
    """Collect lazily computed `batches` on the CPU, without autograd, and report `progress`."""
    output = torch.empty(0)
    done_count = 0
    for batch in batches:
        if done_count == 0:
            output = batch.new_empty(sample_count, *batch.shape[1:])
        output[done_count : done_count + len(batch)] = batch
        done_count += len(batch)
        if progress:
            progress("encoding", done_count, sample_count)
    return output.cpu()  # One copy at the end lets a GPU run ahead.


# ---- 8 Images ------------------------------------------------------------------------------------

type ColorConverter = Callable[[PILImage, bytes], Any]  # `convert_to_srgb`, or a faster one

MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 50  # A thinner image would grow without bound when its short side is resized.
JPEG_FORMATS = ("JPEG", "MPO")  # An MPO is a JPEG with more frames.
MIN_JPEG_DECODE_SIZE = (1024, 1024)  # A larger JPEG decodes at 1/2 to 1/8 scale, but not below it.
TIFF_SUBFILE_TYPE = 254  # a tag whose lowest bit indicates a thumbnail
TIFF_BITS_PER_SAMPLE = 258  # a tag
MAX_16_BIT_VALUE = 65535
NEARLY_BLACK = 16  # of 255. Twelve bits stored in sixteen never exceed it, even if rounded up.
NEARLY_WHITE = 224
DECODING_LOCK = threading.Lock()  # A caller's image may be still undecoded, and listed twice.


def load_image(source: File | PILImage, to_srgb: ColorConverter | None = None) -> PILImage:
    """Read a path or a PIL image as a viewer shows it: upright, in 8-bit sRGB."""
    name: Any = getattr(source, "filename", None) or source
    try:
        if isinstance(source, Image.Image):
            with DECODING_LOCK:
                check_header(source)
                image = decode_image(source)
        else:
            with open_image(os.fspath(source), MIN_JPEG_DECODE_SIZE) as image_file:
                image = decode_image(image_file)
        return convert_to_rgb(image, to_srgb or convert_to_srgb)
    except UnidentifiedImageError as error:
        cause = "unknown format (for HEIC, install pillow-heif and call its register_heif_opener)"
        raise ValueError(f"cannot read the image {name}: {cause}") from error
    except Image.DecompressionBombError as error:
        advice = "Raise PIL.Image.MAX_IMAGE_PIXELS."
        raise ValueError(f"cannot read the image {name}: {error} {advice}") from error
    except Exception as error:  # Each of Pillow's decoders has its own errors.
        raise ValueError(f"cannot read the image {name}: {error}") from error


@contextmanager
def open_image(file: str | IO[bytes], min_jpeg_size: tuple[int, int]) -> Iterator[PILImage]:
    """Open and check `file` without decoding it. A JPEG shrinks for speed, to `min_jpeg_size`."""
    with Image.open(file) as image:
        if image.format in JPEG_FORMATS:  # On a HEIC, this would select its preview.
            image.draft(None, min_jpeg_size)
        check_header(image)
        yield image


def decode_image(source: PILImage) -> PILImage:
    """Copy `source`, upright and with 8 bits per value."""
    had_high_bit_depth = has_high_bit_depth(source)  # Decoding discards this information.
    image = source.copy()
    with suppress(Exception):  # Damaged EXIF is ignored, as in a viewer.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        bit_depth = getattr(source, "tag_v2", {}).get(TIFF_BITS_PER_SAMPLE, [16])[0]
        image = convert_gray_to_8_bits(image, bit_depth)
    if had_high_bit_depth:
        max_value = np.asarray(image.convert("RGB")).max()
        require(
            max_value > NEARLY_BLACK,
            f"its maximum is {max_value} of 255, and over {NEARLY_BLACK} is expected. If it stores "
            "12-bit values in 16 bits, rescale it",
        )
    return image


def has_high_bit_depth(image: PILImage) -> bool:
    """Whether `image` has over 8 bits per value. Pillow's mode shows that only for gray."""
    if image.mode.startswith("I") or image.info.get("bit_depth", 8) > 8:  # the latter in a HEIC
        return True
    decoder_args = str([tile.args for tile in getattr(image, "tile", [])])
    is_16_bit_ppm = image.format == "PPM" and str(MAX_16_BIT_VALUE) in decoder_args
    return ";16" in decoder_args or is_16_bit_ppm


def check_header(image: PILImage) -> None:
    """Raise ValueError, before any pixel is decoded, if `image` is too large or ambiguous."""
    short_side, long_side = sorted(image.size)
    pixel_count = short_side * long_side
    if pixel_count > MAX_PIXELS or not 0 < long_side <= MAX_ASPECT_RATIO * short_side:
        limits = f"{MAX_PIXELS:,} pixels and {MAX_ASPECT_RATIO} to 1"
        raise ValueError(f"its size {image.size} is past the limits of {limits}")
    if image.format == "AVIF" and 2 * pixel_count > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError("Pillow decodes an AVIF up to half PIL.Image.MAX_IMAGE_PIXELS: raise that")
    if getattr(image, "tag_v2", {}).get(TIFF_SUBFILE_TYPE, 0) & 1:
        raise ValueError("it is a raw file or a thumbnail: export the full image")
    # Pillow's mode "I" means 16 unsigned bits only in these two formats.
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError("signed or 32-bit pixels have no agreed range: use 8 or 16 bits")


def convert_gray_to_8_bits(image: PILImage, bit_depth: int) -> PILImage:
    """Scale the gray `image` from `bit_depth` to 8 bits. Pillow would clip it to white."""
    values = np.asarray(image)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], MAX_16_BIT_VALUE, values)
    gray = Image.fromarray((values >> (bit_depth - 8)).astype(np.uint8))
    gray.info["icc_profile"] = image.info.get("icc_profile")
    return gray


def convert_to_rgb(image: PILImage, to_srgb: ColorConverter) -> PILImage:
    """Apply the color profile and the transparency of `image`, and drop its metadata."""
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
    if image.mode in ("P", "PA"):  # a palette, whose colors may each have their own alpha
        image = image.convert("RGBA")
    if profile:
        if image.mode not in ("L", "RGB", "CMYK"):
            image = image.convert(Image.getmodebase(image.mode))
        with suppress(ImageCms.PyCMSError):  # A damaged profile is ignored, as in a viewer.
            image = to_srgb(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = composite_alpha(image, alpha)
    image.info = {}
    return image


def convert_to_srgb(image: PILImage, profile: bytes) -> Any:
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")


def composite_alpha(image: PILImage, alpha: PILImage) -> PILImage:
    """Blend `image` over white by `alpha`, or over gray if its visible pixels are mostly white."""
    visible_histogram = image.convert("L").histogram(alpha)
    is_light = sum(visible_histogram[NEARLY_WHITE:]) > sum(visible_histogram[:NEARLY_WHITE])
    background = Image.new("RGB", image.size, "gray" if is_light else "white")
    background.paste(image, mask=alpha)
    return background


# ---- 9 Files -------------------------------------------------------------------------------------

# A file is MAGIC, the SHA-256 of the rest, and a torch archive of tensors and plain values.
MAGIC = b"IPT model\n"
CHECKSUM_BYTES = 32
FORMAT = 3
# Formats 1 and 2 lack some fields of `Config`. The defaults fill them, but format 1 used these.
FORMAT_1_SETTINGS: dict[str, Any] = {"prompt_offset": 0.0, "prompt_rate": 0.01}


def write_model(path: File, kind: str, state: Any, backbone: Backbone | None = None) -> None:
    """Write `state` to `path`, with its `kind`, such as "IPT", and the metadata of `backbone`."""
    identity = backbone.identity if backbone else None
    archive = io.BytesIO()
    torch.save({"format": FORMAT, "kind": kind, "backbone": identity, "state": state}, archive)
    data = archive.getvalue()
    unsafe_types = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    if unsafe_types:
        raise ValueError(
            f"cannot save {path}: expected tensors and plain values, got {unsafe_types}"
        )
    write_atomically(path, MAGIC + hashlib.sha256(data).digest() + data)


def write_atomically(path: File, data: bytes) -> None:
    """Write `data` to a temporary file beside `path`, fsync it, and rename it to `path`."""
    target = Path(path).resolve()
    temp_path = target.with_name(f"{get_temp_prefix(target)}-{os.urandom(8).hex()}.tmp")
    try:
        with temp_path.open("wb") as file:
            with suppress(OSError):  # There may be no earlier file, and some mounts reject chmod.
                temp_path.chmod(target.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"cannot save: {error.strerror}", str(path)) from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


def get_temp_prefix(path: Path) -> str:
    """The start of the temporary names for `path`, by which those of a killed save are found."""
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]


def read_model_file(path: File) -> dict[str, Any]:
    """Read the "format", "kind", "backbone" and "state" at `path`. No code in the file runs."""
    with open(path, "rb") as file:
        require(file.read(len(MAGIC)) == MAGIC, f"{path} is damaged, or is not a saved model")
        checksum = file.read(CHECKSUM_BYTES)
        data = file.read()
    require(hashlib.sha256(data).digest() == checksum, f"{path} is damaged: its checksum differs")
    contents: dict[str, Any] = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    require(contents["format"] <= FORMAT, f"{path} has the newer format {contents['format']}")
    return contents


def read_model(
    path: File,
    kind: str,
    backbone: Backbone | None,
    device: Device,
    backbone_class: type[Backbone] = Backbone,
) -> tuple[Any, Backbone | None]:
    """Read the state at `path`, and check `backbone` against it, or load the one that it names."""
    contents = read_model_file(path)
    resolve_device(device, backbone)  # So that an unusable device is not blamed on the file below.
    saved_kind = contents["kind"]
    require(saved_kind == kind, f"{path} holds an {saved_kind} model, not an {kind} one")
    identity = contents["backbone"]
    if identity is None:
        return contents["state"], backbone

    if backbone is None:
        try:
            backbone = backbone_class(**get_backbone_arguments(identity), device=device)
        except ValueError as error:
            raise ValueError(f"{path} needs its backbone, but {error}") from error
    # The name and the path of the weights may have changed. The other metadata must not.
    name = identity.pop("name")
    weights = identity.pop("weights")
    is_same = all(backbone.identity[key] == value for key, value in identity.items())
    require(is_same, f"{path} was trained on other weights or preprocessing: {name}, {weights}")
    return contents["state"], backbone


def get_backbone_arguments(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Backbone` that load the one with this `identity` again."""
    arguments = {key: identity[key] for key in ("name", "weights", "quick_gelu")}
    return arguments | {"allow_resize": True}


def can_rebuild_tuner(tuner: object, config: Config) -> bool:
    """Whether `IPT(config)` has a tuner that computes what `tuner` does, given its state."""
    if not config.prompts:
        return tuner is None
    if type(tuner) is not PromptPool:
        return False
    names = ["pool_size", "prompt_length", "prompts_per_image", "prompt_offset"]
    return all(getattr(tuner.config, name) == getattr(config, name) for name in names)


def restore_config(saved: Mapping[str, Any]) -> Config:
    """Rebuild the `saved` settings. In older files, bools and `rate_drops` may be any numbers."""
    settings = FORMAT_1_SETTINGS | dict(saved)
    for field in fields(Config):
        if field.type is bool and field.name in settings:
            settings[field.name] = bool(settings[field.name])
    # An entry such as 0 or 2.5 matched no epoch, and so never took effect.
    milestones = [epoch for epoch in settings["rate_drops"] if epoch >= 1 and epoch % 1 == 0]
    settings["rate_drops"] = tuple(map(int, milestones))
    return Config(**settings)


def restore_bank(saved: Mapping[str, Any], config: Config, device: torch.device) -> PrototypeBank:
    """Rebuild the `saved` bank on `device`. It must fit the `config` of the next phase."""
    bank = PrototypeBank(**saved)
    count = bank.examples.shape[1]
    if count != config.examples_per_class:
        raise ValueError(
            f"the state has {count} example prototypes per class, but the model has "
            f"{config.examples_per_class}: create it with Config(examples_per_class={count})"
        )
    categories = bank.categories.to(device, copy=True)
    return replace(bank, categories=categories, examples=bank.examples.to(device, copy=True))


# ---- 10 Inputs -----------------------------------------------------------------------------------

OWN_ENCODER_HINT = "With your own encoder, DataLoader or pixels, encode first and pass embeddings"
OTHER_MODEL_HINT = "With any other model, encode first and pass embeddings, or an embeddings file"
NOT_FITTED_MESSAGE = "the model has learned no class yet: call learn first"
UNIT_NORM_TOLERANCE = 1e-6
MAX_REPORTED_INDICES = 5  # in an error
MAX_CAUSE_LENGTH = 200  # characters of a library's message that one of our errors repeats
FIELDS_ALLOWING_INFINITY = {"gradient_ceiling", "prompt_offset"}
FIELDS_ALLOWING_ZERO = {
    "examples_per_class",
    "epochs",
    "momentum",
    "weight_decay",
    "gradient_floor",
    "prompt_offset",
    "key_weight",
    "seed",
}


def require(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` holds."""
    if not condition:
        raise ValueError(message)


def summarize_error(error: BaseException) -> str:
    """The type of a library's `error` and the start of its message, on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:MAX_CAUSE_LENGTH]}"


def check_number(name: str, value: Any, expected_type: type, *, allow_zero: bool = False) -> None:
    """Require the setting `name` to be a positive Python number. A file cannot hold numpy's."""
    if type(value) not in (int, expected_type):
        raise TypeError(f"{name} must be a Python {expected_type.__name__}, got {value!r}")
    if allow_zero:
        require(value >= 0, f"{name} must be at least 0, got {value!r}")
    else:
        require(value > 0, f"{name} must be greater than 0, got {value!r}")
    is_finite = value < math.inf
    require(is_finite or name in FIELDS_ALLOWING_INFINITY, f"{name} must be finite, got {value!r}")


def check_config(config: Config) -> None:
    """Raise TypeError or ValueError if a field of `config` is invalid."""
    for field in fields(Config):
        value = getattr(config, field.name)
        if field.type is bool and type(value) is not bool:
            raise TypeError(f"{field.name} must be True or False, got {value!r}")
        if field.type is int or field.type is float:
            allow_zero = field.name in FIELDS_ALLOWING_ZERO
            check_number(field.name, value, field.type, allow_zero=allow_zero)
    if config.example_batch is not None:
        check_number("example_batch", config.example_batch, int)
    if type(config.rate_drops) is not tuple:
        raise TypeError(f"rate_drops must be a tuple of epochs, got {config.rate_drops!r}")
    for epoch in config.rate_drops:
        check_number("each of rate_drops", epoch, int)

    choices_by_field = {"example_start": ["kmeans", "random"], "similarity": ["max", "average"]}
    for name, choices in choices_by_field.items():
        value = getattr(config, name)
        require(value in choices, f"{name} must be one of {choices}, got {value!r}")
    for name, limit_name in [
        ("gradient_floor", "gradient_ceiling"),
        ("prompts_per_image", "pool_size"),
    ]:
        value = getattr(config, name)
        limit = getattr(config, limit_name)
        require(value <= limit, f"{name} ({value}) must not exceed {limit_name} ({limit})")


class LazySubset(Sequence[Any]):
    """The `indices` of a `column` that builds each item on access, as in a Hugging Face dataset.

    It caches only its first item, which is read early to distinguish images from embeddings.
    """

    def __init__(self, column: Any, indices: Sequence[int]) -> None:
        self.column = column
        self.indices = indices

    @cached_property
    def first_item(self) -> Any:
        return self.column[self.indices[0]]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self.first_item if index == 0 else self.column[self.indices[index]]


def to_indexable(samples: Any) -> Any:
    """Convert inputs or labels to a list, an array or a lazy sequence, indexed by position."""
    message = f"expected a list, an array or a frame, got {type(samples).__name__}"
    if isinstance(samples, nn.Module | DataLoader | Dataset):
        raise TypeError(f"{message}. {OWN_ENCODER_HINT}")
    if isinstance(samples, str | bytes | set | Mapping) or not hasattr(samples, "__len__"):
        raise TypeError(message)
    if hasattr(samples, "to_numpy"):  # A frame's index need not be positional.
        samples = samples.to_numpy()
    if isinstance(samples, list | LazySubset) or getattr(samples, "ndim", 1) > 1:
        return samples
    is_in_memory = isinstance(samples, tuple | range | np.ndarray | Tensor)
    if is_in_memory or not hasattr(samples, "__getitem__"):
        return list(samples)
    return LazySubset(samples, range(len(samples)))


def select_indices(samples: Any, indices: Sequence[int]) -> Any:
    """Select the `samples` at `indices`. A lazy sequence stays lazy."""
    samples = to_indexable(samples)
    if isinstance(samples, LazySubset):
        return LazySubset(samples.column, [samples.indices[index] for index in indices])
    if isinstance(samples, list):
        return [samples[index] for index in indices]
    return samples[indices]


def are_images(inputs: Inputs) -> bool:
    """Whether `inputs` are paths or PIL images, judging by the first."""
    samples = to_indexable(inputs)
    if len(samples) == 0:
        return True
    return isinstance(samples[0], str | os.PathLike) or hasattr(samples[0], "getexif")


def is_gray_image_array(samples: Any) -> bool:
    """Whether `samples` could be a gray image: a 2-D array of unsigned integers."""
    return getattr(samples[0], "ndim", 0) == 1 and "uint" in str(samples[0].dtype)


def embed_inputs(
    inputs: Inputs,
    embeddings: Embeddings | None = None,
    backbone: Backbone | None = None,
    embedding_dim: int | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """L2-normalize the given `embeddings`, else those of the images `inputs`, else `inputs`."""
    samples = to_indexable(inputs)
    if embeddings is None and are_images(samples):
        if backbone is None:
            raise ValueError("the inputs are images, but the model has no backbone: pass one")
        embeddings = backbone.encode(samples, progress=progress)
    elif embeddings is None and backbone is not None and is_gray_image_array(samples):
        raise ValueError(
            "unsigned integers may be a gray image or embeddings: pass an image as "
            "[PIL.Image.fromarray(array)], and embeddings as floats"
        )
    vectors = samples if embeddings is None else embeddings
    x = normalize_embeddings(vectors, "embeddings", embedding_dim)
    require(len(x) == len(samples), f"got {len(samples)} inputs but {len(x)} embeddings")
    return x


def select_text_embeddings(text: Text, classes: list[Label], embedding_dim: int) -> Tensor:
    """Look up `classes` in `text`, and L2-normalize their embeddings (K, embedding_dim)."""
    if not isinstance(text, Mapping):
        raise TypeError(f"text must map labels to text embeddings, got {type(text).__name__}")
    by_label = dict(zip(to_python_labels(list(text)), text.values(), strict=True))
    missing_labels = [label for label in classes if label not in by_label]
    require(not missing_labels, f"text has no embedding for the labels {missing_labels}")
    return normalize_embeddings([by_label[label] for label in classes], "text", embedding_dim)


def normalize_embeddings(
    embeddings: Embeddings, name: str, embedding_dim: int | None = None
) -> Tensor:
    """Validate `embeddings` (N, D), called `name` in errors, and L2-normalize them in float32."""
    x = to_matrix(embeddings, name)
    if embedding_dim not in (None, x.shape[1]):
        raise ValueError(f"{name} must have dimension {embedding_dim}, got {x.shape[1]}")
    max_magnitudes = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)  # (N, 1)
    is_invalid = ~max_magnitudes.isfinite() | (max_magnitudes == 0)
    invalid_indices = is_invalid.nonzero()[:MAX_REPORTED_INDICES, 0].tolist()
    require(not invalid_indices, f"{name}: NaN, infinity or all zeros at indices {invalid_indices}")
    if ((x.norm(dim=1) - 1).abs() < UNIT_NORM_TOLERANCE).all():
        return x.float()
    return F.normalize(x / max_magnitudes).float()  # After the division, every square is finite.


def to_matrix(embeddings: Embeddings, name: str) -> Tensor:
    """Convert `embeddings` to a detached tensor (N, D): in float64 if they were, else float32."""
    vectors = to_indexable(embeddings)
    message = f"{name} must be (n, d) finite numbers, and images must be paths or PIL images"
    if len(vectors) > 0 and getattr(vectors[0], "ndim", 1) > 1:
        shape = (len(vectors), *vectors[0].shape)
        raise ValueError(f"{message}, got the shape {shape}. {OWN_ENCODER_HINT}")
    try:
        if isinstance(vectors, Tensor):
            x = vectors
        elif len(vectors) > 0 and isinstance(vectors[0], Tensor):
            x = torch.stack(list(vectors))
        else:
            array = check_array(vectors, dtype=[np.float64, np.float32])
            x = torch.from_numpy(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{message}. {summarize_error(error)}") from error
    require(x.ndim == 2 and x.shape[1] > 0, f"{message}, got the shape {tuple(x.shape)}")
    return x.detach() if x.dtype == torch.float64 else x.detach().float()


def to_python_labels(labels: Labels, inputs: Inputs | None = None) -> list[Label]:
    """Convert `labels` to all int or all str. With `inputs`, there must be one for each."""
    python_labels = [to_python_label(label) for label in to_indexable(labels)]
    type_names = sorted({type(label).__name__ for label in python_labels})
    if type_names not in ([], ["int"], ["str"]):
        raise TypeError(f"labels must be all int or all str, got {type_names}")
    if inputs is not None:
        input_count = len(to_indexable(inputs))
        label_count = len(python_labels)
        require(input_count == label_count, f"got {input_count} inputs but {label_count} labels")
    return python_labels


def to_python_label(label: Any) -> Any:
    """Unwrap `label` if it is a numpy or torch scalar, a list of one, or an enum."""
    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, list) and len(label) == 1:
        return to_python_label(label[0])
    return getattr(label, "value", label)


def get_class_index(classes: list[Label], label: Label) -> int:
    require(to_python_label(label) in classes, f"the model has no class {label!r}")
    return classes.index(to_python_label(label))


def check_phase(classes: list[Label], inputs: Inputs, labels: Labels) -> tuple[list[Label], Tensor]:
    """Require `labels` to be new to `classes`. Give their sorted set, and y (N,) to index it."""
    inputs = to_indexable(inputs)  # First, so that a DataLoader is reported and not its labels.
    python_labels = to_python_labels(labels, inputs)
    require(python_labels, "the phase is empty")
    to_python_labels(classes[:1] + python_labels[:1])  # Old and new labels must have one type.
    class_indices = {label: k for k, label in enumerate(sorted(set(python_labels)))}
    repeated = [label for label in classes if label in class_indices]
    require(not repeated, f"learned before: {repeated}. Each class is learned in only one phase")
    return list(class_indices), torch.tensor([class_indices[label] for label in python_labels])


def check_protocol(train: Split, test: Split, phases: Iterable[Labels]) -> list[list[Label]]:
    """Convert `phases` to Python labels, and raise now any error that would stop a later phase."""
    phase_classes = [to_python_labels(phase) for phase in phases]
    classes = [label for phase in phase_classes for label in phase]
    require(phase_classes and all(phase_classes), "phases must be one or more, and none empty")
    require(len(set(classes)) == len(classes), "each class must belong to only one phase")
    without_samples = set(classes) - set(to_python_labels(train.labels, train.inputs))
    require(not without_samples, f"no training sample has the labels {sorted(without_samples)}")
    tested_classes = set(classes) & set(to_python_labels(test.labels, test.inputs))
    require(tested_classes, "no test sample has the label of any class in phases")
    return phase_classes


# ---- 11 Runtime ----------------------------------------------------------------------------------


@contextmanager
def use_default_torch_modes() -> Iterator[None]:
    """Run the block with autograd on, autocast off and float32 as the default dtype.

    Autocast's weight cache is off too. It is cleared only when the outermost block exits, so a
    nested autocast would keep using the weights of the first training step.
    """
    with torch.inference_mode(False), ExitStack() as stack:
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Run the block on at most `thread_count` of torch's threads, then restore the count."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, previous_count))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def seed_global_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generator that dropout uses, on the CPU and on `device`, and then restore it."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:  # torch.manual_seed would also seed the devices that are not restored.
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def check_tuner_spares_backbone(tuner: Tuner, backbone: Backbone | None) -> None:
    """Raise ValueError if training `tuner` would change weights or statistics of `backbone`."""
    if backbone is not None:
        frozen = {*backbone.clip.parameters(), *backbone.clip.visual.buffers()}
        changing = {*(p for p in tuner.parameters() if p.requires_grad), *tuner.buffers()}
        require(not frozen & changing, f"the tuner would change the backbone. {TUNER_HINT}")


def load_tuner_state(tuner: Tuner, state: Mapping[str, Any], device: torch.device) -> None:
    """Copy `state` into the user's own `tuner`, and prepare that for inference on `device`."""
    tuner.to(device).eval()
    with torch.inference_mode():  # A tuner that was created in this mode is writable only in it.
        tuner.load_state_dict(state)


class LossLog:
    """Records each epoch's mean losses, stops training that has diverged, and reports progress."""

    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress
        self.epoch_losses: list[dict[str, float]] = []
        self.loss_sums: dict[str, Tensor] = {}  # on the device, so that no step waits for a GPU
        self.step_count = 0

    def add_step(self, losses: Mapping[str, Tensor]) -> None:
        """Add one step's `losses`, by name, to the current epoch."""
        for name, loss in losses.items():
            self.loss_sums[name] = self.loss_sums.get(name, 0) + loss.detach()
        self.step_count += 1

    def end_epoch(self, epoch: int, epoch_count: int) -> None:
        """Record the mean losses of `epoch`, of `epoch_count`. They must be finite."""
        means = {name: float(total) / self.step_count for name, total in self.loss_sums.items()}
        is_finite = all(math.isfinite(mean) for mean in means.values())
        require(is_finite, f"training gave NaN or infinity, {means}: check the learning rate")
        self.epoch_losses.append(means)
        self.loss_sums = {}
        self.step_count = 0
        if self.progress:
            self.progress("training", epoch, epoch_count)
