"""The optimizer and the learning rate schedule that the fine-tuning baselines share."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import ipt

WARMUP_FRACTION = 0.1  # The learning rate rises during this fraction of the steps.
MAX_GRADIENT_NORM = 1.0


def run_optimizer(
    groups: Sequence[tuple[Iterable[nn.Parameter], float]],
    losses: Iterable[Tensor],
    step_count: int,
    progress: ipt.Progress | None = None,
) -> None:
    """Take an AdamW step for each of the `step_count` lazily computed `losses`.

    Each of `groups` pairs parameters with their peak learning rate. Frozen parameters are skipped.
    """
    parameters = []
    parameter_groups = []
    for group, learning_rate in groups:
        trainable = [parameter for parameter in group if parameter.requires_grad]
        parameters += trainable
        parameter_groups.append({"params": trainable, "lr": learning_rate})
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    scheduler = LambdaLR(optimizer, partial(compute_lr_factor, step_count=step_count))

    for step, loss in enumerate(losses, start=1):
        loss.backward(inputs=parameters)
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if progress:
            progress("training", step, step_count)
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise ValueError("training gave NaN or infinite weights: lower the learning rate")


def compute_lr_factor(step: int, step_count: int) -> float:
    """The fraction of the peak learning rate at 0-based `step`: linear warm-up, cosine decay."""
    warmup_count = math.ceil(WARMUP_FRACTION * step_count)
    if step < warmup_count:
        return (step + 1) / warmup_count
    angle = math.pi * (step + 1 - warmup_count) / (step_count + 1 - warmup_count)
    return (1 + math.cos(angle)) / 2
