"""DyTox: Transformers for Continual Learning with Dynamic Token Expansion (Douillard et al., 2022).

All blocks of the ViT but the last are the shared encoder. The last is the task-attention block.
Shapes  B images, L tokens per image, W token width, T phases, C classes seen, K of them new.
"""

from copy import deepcopy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ipt
from ipt_tools.acceleration.vit import run_vit_body, run_vit_last_block

from .base import FineTuningBaseline, Phase
from .network import Network, make_zero_linear

DIVERGENCE_WEIGHT = 0.1  # the authors' value
BALANCED_LR_SCALE = 0.1  # the authors' value, for the balanced fine-tuning
TOKEN_IMAGE_COUNT = 32  # ours: a task token starts at the mean class token of this many images


def classification_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Each of `logits` (B, C) must tell if its class is `y`: the mean binary cross-entropy."""
    one_hot = torch.zeros_like(logits).scatter(1, y[:, None], 1.0)
    return F.binary_cross_entropy_with_logits(logits, one_hot)


def dytox_loss(
    logits: Tensor, teacher_logits: Tensor, divergence_logits: Tensor, y: Tensor
) -> Tensor:
    """DyTox's loss: classify `y`, match the teacher, and make the new task token differ.

    It is the weighted sum of the classification, distillation and divergence losses.

    Args:
        logits: The outputs (B, C) of all heads.
        teacher_logits: The teacher's outputs (B, C - K). As in the authors' code, the distillation
            averages over both dimensions.
        divergence_logits: The divergence head's outputs (B, 1 + K), from the newest token. Index 0
            stands for any old class.
        y: The class indices (B,).
    """
    old_count = teacher_logits.shape[1]
    student = logits[:, :old_count].log_softmax(dim=1)
    teacher = teacher_logits.log_softmax(dim=1)
    distillation = (teacher.exp() * (teacher - student)).mean()
    divergence_targets = (y - old_count + 1).clamp(min=0)
    divergence = classification_loss(divergence_logits, divergence_targets)
    old_fraction = old_count / logits.shape[1]
    return (
        (1 - old_fraction) * classification_loss(logits, y)
        + old_fraction * distillation
        + DIVERGENCE_WEIGHT * divergence
    )


class TaskNetwork(Network):
    """A task token and a head for each phase. Head t reads only the output of token t."""

    def __init__(self, backbone: ipt.Backbone) -> None:
        super().__init__(backbone)
        self.tokens = nn.ParameterList()

    def make_head(self, class_count: int) -> nn.Module:
        """Build a head: a copy of CLIP's last layer norm, then a linear map to `class_count`."""
        linear = make_zero_linear(len(self.tower.class_embedding), class_count, self.device)
        return nn.Sequential(deepcopy(self.tower.ln_post), linear)

    def add_classes(self, class_count: int) -> None:
        self.tokens.append(torch.zeros_like(self.tower.class_embedding))
        self.heads.append(self.make_head(class_count))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Compute task features (B, T, W). A task token attends only to `tokens` and itself."""
        task_tokens = torch.stack(list(self.tokens)).to(tokens.dtype)  # (T, W)
        task_count = len(task_tokens)
        task_mask = task_tokens.new_full((task_count, task_count), -torch.inf).fill_diagonal_(0)
        mask = F.pad(task_mask, (0, tokens.shape[1]))  # (T, T + L), added to the attention logits
        all_tokens = torch.cat([task_tokens.expand(len(tokens), -1, -1), tokens], dim=1)
        return run_vit_last_block(self.tower, all_tokens, task_count, mask)

    def compute_logits(self, features: Tensor) -> Tensor:
        return torch.cat([head(features[:, t]) for t, head in enumerate(self.heads)], dim=1)


class DyTox(FineTuningBaseline[TaskNetwork]):
    """Task tokens with their own heads, a divergence loss, and balanced fine-tuning."""

    network_type = TaskNetwork

    def train(self, phase: Phase[TaskNetwork]) -> None:
        self.initialize_token(phase)
        if phase.old_count:
            self.train_new_task(phase)
        else:
            self.initialize_heads(phase, self.supervised_loss)
            self.fine_tune(phase, self.supervised_loss, use_teacher=False)
        # Herding uses the features of all task tokens, concatenated.
        self.select_exemplars(phase, lambda pixels: self.network(pixels).flatten(1))
        if phase.old_count:
            self.fine_tune_balanced(phase)

    def supervised_loss(self, x: Tensor, teacher_x: Tensor, y: Tensor) -> Tensor:
        """The classification loss of the features `x`, as a `Loss` that ignores `teacher_x`."""
        return classification_loss(self.network.compute_logits(x), y)

    @torch.no_grad()
    def initialize_token(self, phase: Phase[TaskNetwork]) -> None:
        """Set the new token to the query that CLIP's last block expects: a mean class token."""

        def compute_class_tokens(pixels: Tensor) -> Tensor:
            tokens, _ = run_vit_body(self.network.tower, pixels)
            return tokens[:, 0]

        new_images = phase.images[phase.exemplar_count :]
        indices = phase.rng.permutation(len(new_images))[:TOKEN_IMAGE_COUNT]
        class_tokens = self.map_images(compute_class_tokens, [new_images[i] for i in indices])
        self.network.tokens[-1].copy_(class_tokens.mean(dim=0))

    def train_new_task(self, phase: Phase[TaskNetwork]) -> None:
        """Run the main stage on `phase`, with the old tokens and heads frozen."""
        network = self.network
        network.heads[:-1].requires_grad_(False)
        network.tokens[:-1].requires_grad_(False)
        # The divergence head trains as one more head, and is dropped after this stage.
        heads = list(network.heads)
        divergence_head = network.make_head(1 + phase.new_count)
        network.heads.append(divergence_head)

        def compute_loss(x: Tensor, teacher_x: Tensor, y: Tensor) -> Tensor:
            logits = torch.cat([head(x[:, t]) for t, head in enumerate(heads)], dim=1)
            teacher_logits = phase.teacher.compute_logits(teacher_x).detach()
            return dytox_loss(logits, teacher_logits, divergence_head(x[:, -1]), y)

        self.initialize_heads(phase, compute_loss)
        self.fine_tune(phase, compute_loss, use_teacher=True)
        del network.heads[-1]

    def fine_tune_balanced(self, phase: Phase[TaskNetwork]) -> None:
        """Train the task-attention block and all tokens and heads, on the exemplars alone."""
        network = self.network
        network.requires_grad_()
        network.tower.requires_grad_(False)
        network.tower.transformer.resblocks[-1].requires_grad_()
        y = torch.tensor(self.exemplars.class_indices)
        balanced = replace(phase, images=list(self.exemplars.images), y=y)
        # Only this stage trains the old heads to reject the new classes. If it has too few steps
        # for that, a fit of the heads compensates. Otherwise that fit would cost accuracy.
        if self.count_fine_tuning_steps(balanced) < self.settings.fit_steps:
            self.fit_heads(network.heads, balanced, self.supervised_loss, BALANCED_LR_SCALE)
        self.fine_tune(
            balanced, self.supervised_loss, use_teacher=False, lr_scale=BALANCED_LR_SCALE
        )
