"""iCaRL: Incremental Classifier and Representation Learning (Rebuffi et al., CVPR 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

import ipt

from .base import FineTuningBaseline, Phase
from .network import Network


def icarl_loss(logits: Tensor, teacher_logits: Tensor, y: Tensor) -> Tensor:
    """Classification of the new classes and distillation of the old, in one loss.

    It is the mean binary cross-entropy of `logits` (B, C). The new classes' targets are one-hot
    `y`. The old classes' are the sigmoids of `teacher_logits` (B, old), for exemplars too.
    """
    old_count = teacher_logits.shape[1]
    one_hot = torch.zeros_like(logits).scatter(1, y[:, None], 1.0)
    targets = torch.cat([teacher_logits.sigmoid(), one_hot[:, old_count:]], dim=1)
    return F.binary_cross_entropy_with_logits(logits, targets)


def compute_class_mean(features: Tensor) -> Tensor:
    """The mean direction (D,) of one class's `features` (N, D), L2-normalized before and after."""
    return F.normalize(F.normalize(features, dim=-1).mean(dim=0), dim=-1)


class MeanNetwork(Network):
    """The sigmoid head only trains the encoder. The exemplars' class `means` (C, D) classify."""

    means: Tensor

    def __init__(self, backbone: ipt.Backbone) -> None:
        super().__init__(backbone)
        self.register_buffer("means", torch.zeros(0, self.tower.output_dim, device=self.device))

    def add_classes(self, class_count: int) -> None:
        super().add_classes(class_count)
        self.means = F.pad(self.means, (0, 0, 0, class_count))


class ICaRL(FineTuningBaseline[MeanNetwork]):
    """Sigmoid distillation, herded exemplars, and nearest-mean-of-exemplars classification."""

    network_type = MeanNetwork

    def train(self, phase: Phase[MeanNetwork]) -> None:
        def compute_loss(x: Tensor, teacher_x: Tensor, y: Tensor) -> Tensor:
            if phase.old_count:
                teacher_logits = phase.teacher.compute_logits(teacher_x).detach()
            else:
                teacher_logits = x.new_empty(len(x), 0)
            return icarl_loss(self.network.compute_logits(x), teacher_logits, y)

        self.initialize_heads(phase, compute_loss)
        self.fine_tune(phase, compute_loss, use_teacher=True)
        self.select_exemplars(phase, self.network)
        self.update_means()

    def update_means(self) -> None:
        """Recompute every class mean with the new encoder, from the exemplars and their flips."""
        network = self.network

        def encode_with_flip(pixels: Tensor) -> Tensor:
            return torch.stack([network(pixels), network(pixels.flip(-1))], dim=1)  # (B, 2, D)

        x = self.map_images(encode_with_flip, self.exemplars.images)
        counts = torch.tensor(self.exemplars.class_indices).bincount().tolist()
        means = [compute_class_mean(features.flatten(0, 1)) for features in x.split(counts)]
        network.means = torch.stack(means).to(network.device)

    def classify(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) @ self.network.means.T
