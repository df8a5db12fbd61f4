"""BiC: Large Scale Incremental Learning (Wu et al., CVPR 2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import FineTuningBaseline, Phase
from .network import Network

# All three values are the BiC authors'.
TEMPERATURE = 2.0
SHIFT_PENALTY = 0.05
EXEMPLARS_PER_VALIDATION_IMAGE = 10


def bic_loss(logits: Tensor, teacher_logits: Tensor, y: Tensor) -> Tensor:
    """Stage 1's loss: match the teacher on the old classes, and classify each sample as `y`.

    The terms are the distillation of `teacher_logits` (B, old) and the cross-entropy of `logits`
    (B, C). The first is weighted by the fraction of old classes, the second by that of new ones.
    """
    old_count = teacher_logits.shape[1]
    targets = (teacher_logits / TEMPERATURE).softmax(dim=1)
    distillation = F.cross_entropy(logits[:, :old_count] / TEMPERATURE, targets)
    old_fraction = old_count / logits.shape[1]
    return old_fraction * distillation + (1 - old_fraction) * F.cross_entropy(logits, y)


def bias_loss(logits: Tensor, y: Tensor, old_count: int, scale: Tensor, shift: Tensor) -> Tensor:
    """Stage 2's loss: `scale` and `shift` must remove the bias of `logits` towards new classes.

    It is the cross-entropy on `y` after they are applied to the new classes' logits, plus an L2
    penalty on `shift`.
    """
    corrected = torch.cat([logits[:, :old_count], scale * logits[:, old_count:] + shift], dim=1)
    return F.cross_entropy(corrected, y) + SHIFT_PENALTY * shift**2


def split_validation(
    phase: Phase[Network], images_per_class: int
) -> tuple[Phase[Network], Phase[Network], dict[int, list[Any]]]:
    """Split `phase` into training and validation data, and list the held-out images by class.

    A new class holds out `images_per_class` at random. They then come first among its exemplars,
    so that no later phase trains on them either. A class's only image is in both splits.
    """
    training_indices = []
    validation_indices = []
    held_out_images = {}
    for class_index in range(phase.old_count + phase.new_count):
        indices = phase.find_samples(class_index)
        if class_index >= phase.old_count:
            indices = phase.rng.permutation(indices).tolist()
        held_out_count = min(images_per_class, len(indices) - 1)
        training_indices += indices[held_out_count:]
        validation_indices += indices[: max(held_out_count, 1)]
        held_out_images[class_index] = [phase.images[index] for index in indices[:held_out_count]]
    training = phase.select_samples(training_indices)
    validation = phase.select_samples(validation_indices)
    return training, validation, held_out_images


class BiC(FineTuningBaseline[Network]):
    """Distillation, then two scalars that correct the bias towards the new classes."""

    network_type = Network

    def train(self, phase: Phase[Network]) -> None:
        network = self.network

        def compute_loss(x: Tensor, teacher_x: Tensor, y: Tensor) -> Tensor:
            logits = network.compute_logits(x)
            if not phase.old_count:
                return F.cross_entropy(logits, y)
            return bic_loss(logits, phase.teacher.compute_logits(teacher_x).detach(), y)

        validation_count = self.settings.exemplars_per_class // EXEMPLARS_PER_VALIDATION_IMAGE
        training, validation, held_out_images = split_validation(phase, max(1, validation_count))
        self.initialize_heads(training, compute_loss)
        self.fine_tune(training, compute_loss, use_teacher=True)
        if phase.old_count:
            self.correct_bias(validation)
        self.select_exemplars(training, network, held_out_images)

    def correct_bias(self, validation: Phase[Network]) -> None:
        """Fit the two scalars on `validation`, and fold them into the newest head."""
        scale = nn.Parameter(torch.tensor(1.0, device=self.network.device))
        shift = nn.Parameter(torch.tensor(0.0, device=self.network.device))

        def compute_loss(logits: Tensor, y: Tensor) -> Tensor:
            return bias_loss(logits, y, validation.old_count, scale, shift)

        logits = self.map_images(self.score_pixels, validation.images)
        scalars = nn.ParameterList([scale, shift])
        self.fit_module(scalars, compute_loss, logits, validation.y, validation.rng)
        weight, bias = self.network.heads[-1].parameters()
        with torch.no_grad():
            weight.mul_(scale)
            bias.mul_(scale).add_(shift)
