"""Zero-shot logits from the class names that the training images validate.

A class's text embedding is that of "a photo of a {name}.". The name may be meaningless or wrong,
so it is valid only if the class mean projects further on it than other means project on names.

Here D is the dimension of the final embedding, K the number of classes considered, and n a class's
effective sample size. Projections are in standard deviations of the images.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# These were fitted on held-out training data.
ZERO_SHOT_WEIGHT = 8.0  # weight of the zero-shot logits = ZERO_SHOT_WEIGHT / sqrt(n)
# If most names are valid, each name gains the log-odds of that fraction, times this over sqrt(n).
WEAK_NAME_PRIOR_WEIGHT = 8.0
MAX_LOGIT_SCALE = 3.0  # Upper bound on the fitted scale of the zero-shot logits.
PROJECTION_HALF_COUNT = 4.0  # The n at which a class's own projection and the average weigh alike.

# These are numerical settings, and were not fitted.
GRID_SIZE = 20  # Candidate values for each parameter of a grid search.
MAX_SAMPLED_MEANS = 1024  # Only these are projected on every name, since all would cost K^2.
EPSILON = 1e-12  # Keeps a divisor positive.


@dataclass(frozen=True, eq=False)
class ZeroShotHead:
    """A linear classifier over the classes whose names are valid."""

    class_indices: Tensor  # (K,): among all C classes
    weights: Tensor  # (K, D)
    biases: Tensor  # (K,)
    scale: float  # already included in `weights` and `biases`

    def add_logits(self, logits: Tensor, centered: Tensor) -> Tensor:
        """Add the zero-shot logits of the `centered` samples to `logits` (N, C), out of place.

        The sums are shifted so that the maximum over the K classes is unchanged. Names therefore
        only rerank those classes, and never override a prediction of a class without a valid name.
        """
        embeddings = centered[:, : self.weights.shape[1]]
        before = logits[:, self.class_indices]  # (N, K)
        after = before + F.linear(embeddings, self.weights, self.biases)
        shift = after.amax(dim=1, keepdim=True) - before.amax(dim=1, keepdim=True)
        return logits.index_copy(1, self.class_indices, after - shift)


@dataclass(frozen=True, eq=False)
class Projections:
    """Projections of the centered class means on the axes of the names."""

    own: Tensor  # (K,): each mean's projection on its own name
    sampled: Tensor  # (M, K): the projections of at most MAX_SAMPLED_MEANS means on every name
    indices: Tensor  # (M,): the class index of each of those means


def fit_zero_shot_head(
    text: Tensor, means: Tensor, counts: Tensor, covariance: Tensor, device: torch.device
) -> ZeroShotHead | None:
    """Fit a head to the valid names. Fewer than two cannot be compared, and give None.

    Args:
        text: The text embeddings (C, D), zero for an unnamed class.
        means: The centered class means (C, D).
        counts: The effective sample sizes (C,).
        covariance: The shared covariance (D, D).
        device: The device of the head.
    """
    named = text.any(dim=1).nonzero().flatten()
    if len(named) < 2:
        return None
    axes = text[named] - text[named].mean(dim=0)
    axes = axes / (axes @ covariance * axes).sum(dim=1, keepdim=True).sqrt().clamp(min=EPSILON)

    is_valid = detect_valid_names(project_means(means[named], axes), counts[named])
    valid = named[is_valid]
    if len(valid) < 2:
        return None
    axes = axes[is_valid]
    n = counts[valid]
    projections = project_means(means[valid], axes)

    scale = ZERO_SHOT_WEIGHT * fit_logit_scale(projections) * float((1 / n).mean().sqrt())
    # A logit is 0 halfway between the center and the expected projection of its class.
    expected = torch.lerp(projections.own.mean(), projections.own, n / (n + PROJECTION_HALF_COUNT))
    midpoints = axes @ means[valid].mean(dim=0) + expected / 2
    weights = (scale * axes).to(device, torch.float32)
    biases = (-scale * midpoints).to(device, torch.float32)
    return ZeroShotHead(valid.to(device), weights, biases, scale)


def project_means(means: Tensor, axes: Tensor) -> Projections:
    """Center the `means` (K, D), and project them on the `axes` (K, D) of their names."""
    means = means - means.mean(dim=0)
    own = torch.linalg.vecdot(means, axes)
    # The sample is evenly spaced quantiles of `own`, so that it does not depend on the class order.
    stride = math.ceil(len(means) / MAX_SAMPLED_MEANS)
    indices = own.argsort()[stride // 2 :: stride]
    return Projections(own, means[indices] @ axes.T, indices)


def detect_valid_names(projections: Projections, counts: Tensor) -> Tensor:
    """Whether each name (K,) is valid, given the classes' `projections` and `counts`.

    Let z be a mean's projection on its own name, over the root mean square of the projections on
    other names. It follows a mixture: N(0, 1) for an invalid name, N(shift, 1) for a valid one. The
    shift and the fraction of valid names are fitted by maximum likelihood, on all names at once.
    """
    others = projections.sampled[projections.indices[:, None] != torch.arange(len(counts))]
    z = projections.own / others.square().mean().sqrt().clamp(min=EPSILON)  # (K,)
    grid = torch.arange(1, GRID_SIZE + 1) / GRID_SIZE
    shifts = (z.abs().max() * grid)[:, None]
    fractions = (grid - 0.5 / GRID_SIZE)[:, None, None]

    # These are joint log-probabilities, relative to the density of N(0, 1).
    log_valid = fractions.log() + shifts * z - shifts**2 / 2  # (fraction, shift, K)
    log_invalid = (1 - fractions).log()
    log_likelihoods = torch.logaddexp(log_valid, log_invalid).sum(dim=2)  # (fraction, shift)
    fraction_index, shift_index = divmod(int(log_likelihoods.argmax()), GRID_SIZE)
    # The threshold grows with K, as does the likelihood ratio that invalid names reach by chance.
    is_significant = log_likelihoods.max() > math.log(len(z) / 2)

    log_odds = log_valid[fraction_index, shift_index] - log_invalid[fraction_index, 0]
    # If most names are valid, rejecting a valid one costs more than accepting an invalid one.
    prior_log_odds = fractions[fraction_index, 0].logit().clamp(min=0)
    return is_significant & (log_odds + WEAK_NAME_PRIOR_WEIGHT * prior_log_odds / counts.sqrt() > 0)


def fit_logit_scale(projections: Projections) -> float:
    """Search for the scale of `projections` with the lowest cross-entropy, up to MAX_LOGIT_SCALE.

    For Gaussian projections the optimum is the mean of `projections.own`. The grid spans twice it.
    """
    max_scale = 2 * projections.own.mean().clamp(min=0)
    scales = max_scale * torch.arange(GRID_SIZE, 0, -1) / GRID_SIZE  # The largest wins a tie.
    losses = [F.cross_entropy(scale * projections.sampled, projections.indices) for scale in scales]
    return min(float(scales[torch.stack(losses).argmin()]), MAX_LOGIT_SCALE)
