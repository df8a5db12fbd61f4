"""What the fine-tuning baselines share: their settings, their interface and their training."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ipt
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.learner import Learner

from .exemplars import ExemplarBuffer, select_by_herding
from .images import load_source, sample_crops
from .network import ENCODER_PREFIX, Network
from .optimization import run_optimizer

# A method's loss, given the network's features, the teacher's features and the class indices.
type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

ENCODER_LEARNING_RATE = 3e-6  # search.py chose this, as docs/rivals.md reports.
HEAD_LEARNING_RATE = 1e-3  # A method's added parameters use this while the encoder trains.
FIT_LEARNING_RATE = 1e-2  # The three FIT constants apply to a fit on frozen features.
FIT_BATCH_SIZE = 256
MAX_FIT_IMAGES = 8192


@dataclass(frozen=True)
class Settings:
    """The baselines' hyperparameters. The IPT paper gives none, so all are ours."""

    epochs: int = 10  # in each stage of a phase that trains the encoder
    exemplars_per_class: int = 20
    batch_size: int = 32
    learning_rate: float | None = None  # of the encoder; None is ENCODER_LEARNING_RATE
    fit_steps: int = 300  # of each fit to frozen features: a new head's, and BiC's bias correction
    seed: int = 0

    def __post_init__(self) -> None:
        ipt.check_number("epochs", self.epochs, int)
        ipt.check_number("exemplars_per_class", self.exemplars_per_class, int)
        ipt.check_number("batch_size", self.batch_size, int)
        ipt.check_number("fit_steps", self.fit_steps, int)
        ipt.check_number("seed", self.seed, int, allow_zero=True)
        if self.learning_rate is not None:
            ipt.check_number("learning_rate", self.learning_rate, float)


@dataclass(frozen=True, eq=False)
class Phase[N: Network]:
    """A phase's training data: the old classes' exemplars, then the new classes' images."""

    images: list[Any]
    y: Tensor  # each image's index among all classes, on the CPU
    old_count: int  # the number of old classes
    new_count: int  # the number of new classes
    teacher: N  # the network after the previous phase
    rng: np.random.Generator

    @property
    def exemplar_count(self) -> int:
        """The number of exemplars, which is also the index of the first new image."""
        return int((self.y < self.old_count).sum())

    def find_samples(self, class_index: int) -> list[int]:
        """The indices into `images` of the class `class_index`."""
        return (self.y == class_index).nonzero().flatten().tolist()

    def select_samples(self, indices: list[int]) -> Phase[N]:
        """Copy this phase with only the images at `indices`, in that order."""
        return replace(self, images=ipt.select_indices(self.images, indices), y=self.y[indices])


class FineTuningBaseline[N: Network](Learner):
    """Learns classes phase by phase, from paths or PIL images, on a copy of the image encoder.

    Args:
        backbone: The pre-trained plain ViT, which is not modified.
        settings: The hyperparameters.
        **options: The keyword arguments of `Learner`.
    """

    network_type: type[N]

    @ipt.use_default_torch_modes()
    def __init__(
        self, backbone: ipt.Backbone, settings: Settings | None = None, **options: Any
    ) -> None:
        super().__init__(backbone, **options)
        self.backbone = FastBackbone.wrap(backbone)  # Its `batches` can load crops and exemplars.
        self.settings = settings or Settings()
        self.network = self.network_type(backbone)
        self.exemplars = ExemplarBuffer()
        self.phases: list[list[ipt.Label]] = []

    @property
    def classes(self) -> list[ipt.Label]:
        return [label for phase in self.phases for label in phase]

    @property
    def nbytes(self) -> int:
        """The bytes that the method stores beyond one image encoder."""
        total = self.exemplars.nbytes
        for name, tensor in self.network.state_dict().items():
            if not name.startswith(ENCODER_PREFIX):
                total += tensor.nbytes
        return total

    @ipt.use_default_torch_modes()
    def learn(self, images: ipt.Inputs, labels: ipt.Labels) -> None:
        """Learn one phase of new classes. An error or an interrupt leaves the model unchanged."""
        new_classes, y = ipt.check_phase(self.classes, images, labels)
        old_count = len(self.classes)
        exemplars = self.exemplars
        phase = Phase(
            images=[*exemplars.images, *to_image_list(images)],
            y=torch.tensor([*exemplars.class_indices, *(old_count + y).tolist()]),
            old_count=old_count,
            new_count=len(new_classes),
            teacher=self.network,
            # Each phase has its own seed, so a resumed run equals an uninterrupted one.
            rng=np.random.default_rng([self.settings.seed, old_count]),
        )
        try:
            self.network = deepcopy(phase.teacher).requires_grad_()
            self.network.add_classes(len(new_classes))
            self.train(phase)
        except BaseException:
            self.network = phase.teacher
            self.exemplars = exemplars
            raise
        self.phases.append(new_classes)

    @abstractmethod
    def train(self, phase: Phase[N]) -> None:
        """Train `network`, which already has the new head, on `phase`, and extend `exemplars`."""

    def classify(self, features: Tensor) -> Tensor:
        """Score the network's `features` as (B, C): by its logits, unless a method overrides it."""
        return self.network.compute_logits(features)

    def score_pixels(self, pixels: Tensor) -> Tensor:
        """Encode and classify a batch of `pixels`, as scores (B, C)."""
        return self.classify(self.network(pixels))

    def _scores(self, images: ipt.Inputs) -> Tensor:
        return self.map_images(self.score_pixels, to_image_list(images))

    def state_dict(self) -> dict[str, Any]:
        """The learned state, as tensors and plain values. Its keys are stored in checkpoints."""
        images = tuple(map(torch.from_numpy, self.exemplars.images))
        return {
            "phases": deepcopy(self.phases),
            "network": self.network.state_dict(),
            "memory": {"images": images, "columns": self.exemplars.class_indices},
        }

    @ipt.use_default_torch_modes()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, which `state_dict` returned."""
        network = self.network_type(self.backbone)
        for phase in state["phases"]:
            network.add_classes(len(phase))
        network.load_state_dict(state["network"])
        images = tuple(image.cpu().numpy() for image in state["memory"]["images"])
        self.exemplars = ExemplarBuffer(images, state["memory"]["columns"])
        self.network = network
        self.phases = deepcopy(state["phases"])

    # ---- The steps from which the methods are composed -------------------------------------------

    def map_images(self, function: Callable[[Tensor], Tensor], images: Sequence[Any]) -> Tensor:
        """Apply `function` to unaugmented batches of `images`, and concatenate on the CPU."""
        batches = self.backbone.batches(images, load=load_source)
        return ipt.concatenate_batches(map(function, batches), len(images), self.progress)

    def select_exemplars(
        self,
        phase: Phase[N],
        compute_features: Callable[[Tensor], Tensor],
        reserved: Mapping[int, list[Any]] | None = None,
    ) -> None:
        """Add exemplars of the new classes of `phase`, by herding on `compute_features`.

        `reserved` maps a class index to images that come first among that class's exemplars.
        """
        max_side = max(self.network.tower.image_size)
        x = self.map_images(compute_features, phase.images[phase.exemplar_count :])
        for class_index in range(phase.old_count, phase.old_count + phase.new_count):
            indices = phase.find_samples(class_index)
            reserved_images = reserved[class_index] if reserved else []
            herding_count = self.settings.exemplars_per_class - len(reserved_images)
            class_x = x[torch.tensor(indices) - phase.exemplar_count]
            herded = [phase.images[indices[i]] for i in select_by_herding(class_x, herding_count)]
            self.exemplars = self.exemplars.with_class(reserved_images + herded, max_side)

    def initialize_heads(self, phase: Phase[N], loss: Loss, new_x: Tensor | None = None) -> None:
        """Call `fit_heads` on the heads that `phase` has added.

        An untrained head would send large gradients into the encoder and undo its pre-training.
        The old heads are excluded, since this fit's high learning rate would make them forget.
        """
        self.fit_heads(self.network.heads[len(self.phases) :], phase, loss, new_x=new_x)

    def fit_heads(
        self,
        heads: nn.Module,
        phase: Phase[N],
        loss: Loss,
        lr_scale: float = 1.0,
        new_x: Tensor | None = None,
    ) -> None:
        """Minimize `loss` over `heads`, on the frozen features of a sample of `phase`.

        `new_x` holds the features of the new classes' images, if they are already computed.
        """
        indices = phase.rng.permutation(len(phase.images))[:MAX_FIT_IMAGES].tolist()
        features_by_index = {}
        if new_x is not None:
            features_by_index = dict(enumerate(new_x, start=phase.exemplar_count))
        missing = [index for index in indices if index not in features_by_index]
        missing_x = self.map_images(self.network, ipt.select_indices(phase.images, missing))
        features_by_index.update(zip(missing, missing_x, strict=True))

        def frozen_feature_loss(x: Tensor, y: Tensor) -> Tensor:
            # The encoder has not changed yet, so the teacher's features are x.
            return loss(x, x, y)

        sample_x = torch.stack([features_by_index[index] for index in indices])
        self.fit_module(heads, frozen_feature_loss, sample_x, phase.y[indices], phase.rng, lr_scale)

    def fine_tune(
        self, phase: Phase[N], loss: Loss, *, use_teacher: bool, lr_scale: float = 1.0
    ) -> None:
        """Minimize `loss` over all unfrozen parameters, on the augmented images of `phase`.

        With `use_teacher`, `loss` gets the teacher's features of the same pixels; without, the
        network's own again. `lr_scale` multiplies the learning rates.
        """
        network = self.network
        settings = self.settings
        forward = self.prepare_forward(network)
        teacher_forward = self.prepare_forward(phase.teacher)

        def generate_losses() -> Iterator[Tensor]:
            for _ in range(settings.epochs):
                epoch = phase.select_samples(phase.rng.permutation(len(phase.images)).tolist())
                crops = sample_crops(epoch.images, network.tower.image_size, phase.rng)
                pixel_batches = self.backbone.batches(crops, settings.batch_size, load_source)
                y_batches = epoch.y.to(self.backbone.device).split(settings.batch_size)
                for pixels, y in zip(pixel_batches, y_batches, strict=True):
                    x = forward(pixels)
                    with torch.no_grad():
                        teacher_x = (
                            teacher_forward(pixels) if use_teacher and phase.old_count else x
                        )
                    yield loss(x, teacher_x, y)

        encoder_learning_rate = settings.learning_rate or ENCODER_LEARNING_RATE
        groups: list[tuple[Iterable[nn.Parameter], float]] = [
            (network.tower.parameters(), lr_scale * encoder_learning_rate),
            (network.list_added_parameters(), lr_scale * HEAD_LEARNING_RATE),
        ]
        run_optimizer(groups, generate_losses(), self.count_fine_tuning_steps(phase), self.progress)

    def prepare_forward(self, network: N) -> Callable[[Tensor], Tensor]:
        """The forward pass of `network`, as a CUDA graph if the backbone is accelerated."""
        # `CudaBackbone` imports this package, so it cannot be imported here.
        capture_network = getattr(self.backbone, "capture_network", None)
        return capture_network(network, self.settings.batch_size) if capture_network else network

    def count_fine_tuning_steps(self, phase: Phase[N]) -> int:
        """The number of optimizer steps that `fine_tune` takes on `phase`."""
        return self.settings.epochs * math.ceil(len(phase.images) / self.settings.batch_size)

    def fit_module(
        self,
        module: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        x: Tensor,
        y: Tensor,
        rng: np.random.Generator,
        lr_scale: float = 1.0,
    ) -> None:
        """Minimize `loss` over `module` alone, on batches of fixed `x` (N, ...) and `y` (N,)."""
        x = x.to(self.backbone.device)
        y = y.to(self.backbone.device)
        step_count = self.settings.fit_steps

        def generate_losses() -> Iterator[Tensor]:
            for _ in range(step_count):
                indices = torch.from_numpy(rng.permutation(len(x))[:FIT_BATCH_SIZE])
                yield loss(x[indices], y[indices])

        groups = [(module.parameters(), lr_scale * FIT_LEARNING_RATE)]
        run_optimizer(groups, generate_losses(), step_count)


def to_image_list(images: ipt.Inputs) -> list[Any]:
    """Convert `images` to a list, or raise ValueError if they are embeddings."""
    ipt.require(ipt.are_images(images), "inputs must be paths or PIL images, got embeddings")
    return list(ipt.to_indexable(images))
