"""UCIR: Learning a Unified Classifier Incrementally via Rebalancing (Hou et al., CVPR 2019)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ipt

from .base import FineTuningBaseline, Phase
from .network import Network

LESS_FORGET_WEIGHT = 5.0  # the authors' base weight on CIFAR-100
MARGIN = 0.5  # the authors' m
HARD_NEGATIVE_COUNT = 2  # the authors' K
INITIAL_SIGMA = 20.0  # ours: theirs starts at 1, and needs a long schedule to grow


def less_forget_loss(x: Tensor, teacher_x: Tensor, old_count: int, new_count: int) -> Tensor:
    """Each feature in `x` (B, D) must keep the direction that it has in `teacher_x`.

    This is their mean cosine distance, with a weight that grows as sqrt(`old_count` / `new_count`).
    """
    weight = LESS_FORGET_WEIGHT * math.sqrt(old_count / new_count)
    return weight * (1 - F.cosine_similarity(x, teacher_x)).mean()


def margin_ranking_loss(cosines: Tensor, y: Tensor, old_count: int) -> Tensor:
    """Each exemplar must be nearer to its class `y` than to the nearest new classes, by MARGIN.

    This is a hinge loss on `cosines` (B, C), averaged over the batch's exemplars, or 0 without any.
    """
    new_cosines = cosines[:, old_count:]
    hard_negatives = new_cosines.topk(min(HARD_NEGATIVE_COUNT, new_cosines.shape[1])).values
    positives = cosines.gather(1, y[:, None])  # (B, 1)
    losses = (MARGIN - positives + hard_negatives).relu().mean(dim=1)  # (B,)
    is_exemplar = y < old_count
    return (losses * is_exemplar).sum() / is_exemplar.sum().clamp(min=1)


class CosineHead(nn.Module):
    """Cosines to the `weight` vectors (K, D) of one phase's classes."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) @ F.normalize(self.weight, dim=-1).T


class CosineNetwork(Network):
    """A logit is a cosine times the learned scalar `sigma`."""

    centre: Tensor  # The mean embedding of the first phase. The name is a saved key.

    def __init__(self, backbone: ipt.Backbone) -> None:
        super().__init__(backbone)
        self.sigma = nn.Parameter(torch.tensor(INITIAL_SIGMA, device=self.device))
        self.register_buffer("centre", torch.zeros(self.tower.output_dim, device=self.device))

    def add_classes(self, class_count: int) -> None:
        weight = torch.zeros(class_count, self.tower.output_dim, device=self.device)
        self.heads.append(CosineHead(weight))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Center CLIP's embeddings, which otherwise lie in a cone too narrow for the margin."""
        return super().pool_tokens(tokens).float() - self.centre

    def compute_cosines(self, features: Tensor) -> Tensor:
        """The cosines (B, C) of `features` to all class weights: the logits before `sigma`."""
        return super().compute_logits(features)

    def compute_logits(self, features: Tensor) -> Tensor:
        return self.sigma * self.compute_cosines(features)


class UCIR(FineTuningBaseline[CosineNetwork]):
    """A cosine head with imprinted weights, the less-forget loss and margin ranking."""

    network_type = CosineNetwork

    def train(self, phase: Phase[CosineNetwork]) -> None:
        network = self.network

        def compute_loss(x: Tensor, teacher_x: Tensor, y: Tensor) -> Tensor:
            cosines = network.compute_cosines(x)
            loss = F.cross_entropy(network.sigma * cosines, y)
            if phase.old_count:
                loss = loss + less_forget_loss(x, teacher_x, phase.old_count, phase.new_count)
                loss = loss + margin_ranking_loss(cosines, y, phase.old_count)
            return loss

        new_x = self.imprint_weights(phase)
        network.heads[:-1].requires_grad_(False)
        self.initialize_heads(phase, compute_loss, new_x)
        self.fine_tune(phase, compute_loss, use_teacher=True)
        self.select_exemplars(phase, network)

    @torch.no_grad()
    def imprint_weights(self, phase: Phase[CosineNetwork]) -> Tensor:
        """Set each new weight to its class's mean direction, at the old weights' mean norm.

        Returns the features of the new classes' images.
        """
        network = self.network
        x = self.map_images(network, phase.images[phase.exemplar_count :])
        y = phase.y[phase.exemplar_count :] - phase.old_count
        *old_weights, new_weight = network.heads.parameters()
        # A single class that is centered on itself would have no direction.
        if not old_weights and phase.new_count > 1:
            network.centre.copy_(x.mean(dim=0))
            x = x - x.mean(dim=0)
        class_sums = torch.zeros(new_weight.shape).index_add(0, y, F.normalize(x, dim=-1))  # (K, D)
        norm = torch.cat([*old_weights]).norm(dim=-1).mean() if old_weights else 1.0
        new_weight.copy_(norm * F.normalize(class_sums, dim=-1).to(new_weight.device))
        return x
