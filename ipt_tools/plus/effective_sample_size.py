"""The effective sample size of a class: how many independent images its samples amount to.

Near-duplicates, such as video frames, understate the variance of a class, so that its new images
would be rejected as out-of-distribution. The classifier therefore replaces each count n by

    k  =  min(n,  1 + 1 / (1 / r - 1 / d),  1 / (1 - v / s))

    r   the effective rank of the class's scatter A: trace(A)^2 / trace(A^2)
    d   the effective rank of a population of independent images
    v   the class's variance: the mean squared distance of its samples from their mean
    s   the variance of that population                         `estimate_population_variances`

However often each is repeated, k independent images have about 1 / r = 1 / (k - 1) + 1 / d, and
v = s (1 - 1 / k). The two bounds are these, solved for k. The first does not apply if r >= d, nor
the second if v >= s. An error in k only changes the regularization: the statistics are not edited.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ipt_tools.plus.statistics import SufficientStatistics, scale_to_trace

# These were fitted on held-out training data.
POPULATION_RANK = 15.0  # d
RANK_NOISE_THRESHOLD = 0.6  # A rank bound above this fraction of n may be sampling error.
TRACE_FRACTION = 0.8  # s, as a fraction of the largest value that the class's scatter allows.
MIN_GAP_FRACTION = 0.4  # Bounds on s, as fractions of the squared distance to the nearest mean.
MAX_GAP_FRACTION = 0.6
MAX_VARIANCE = 0.36  # Upper bound on s, as a fraction of a sample's squared norm.

# This is not fitted. Below it, counts are not corrected: tabular data and raw pixels have a low
# rank even without duplicates.
MIN_FEATURE_DIM = 256
EPSILON = 1e-12  # Keeps a divisor positive.


def apply_effective_sample_size(statistics: SufficientStatistics) -> SufficientStatistics:
    """Replace the counts in `statistics` by effective sample sizes, keeping class variances."""
    sizes = estimate_effective_sample_size(statistics)
    fractions = (sizes / statistics.counts).float()  # (C,)
    residual_traces = statistics.residual_traces * fractions
    return replace(
        statistics,
        counts=sizes,
        components=statistics.components * fractions.sqrt()[:, None, None],
        residual_traces=residual_traces,
        residual_scatter=scale_to_trace(statistics.residual_scatter, residual_traces.sum()),
    )


def estimate_effective_sample_size(statistics: SufficientStatistics) -> Tensor:
    """The effective sample size k (C,) of each class, in [1, `statistics.counts`]."""
    counts = statistics.counts.double()
    # A single class has no neighbor by which to judge its variance, so it counts in full.
    if statistics.feature_dim < MIN_FEATURE_DIM or len(counts) == 1:
        return counts
    gram = (statistics.components @ statistics.components.mT).double()  # (C, R, R)
    traces = gram.diagonal(dim1=1, dim2=2).sum(dim=1) + statistics.residual_traces
    # The residual's eigenvalues are small, so they are left out of trace(A^2).
    ranks = traces**2 / gram.square().sum(dim=(1, 2)).clamp(min=EPSILON)
    rank_bounds = 1 + 1 / (1 / ranks - 1 / POPULATION_RANK).clamp(min=EPSILON)
    noise_allowance = (rank_bounds - RANK_NOISE_THRESHOLD * counts).clamp(min=0)
    rank_bounds = torch.minimum(rank_bounds + noise_allowance, counts)

    population_variances = estimate_population_variances(statistics, traces, rank_bounds)
    variance_bounds = 1 / (1 - traces / counts / population_variances).clamp(min=EPSILON)
    return torch.minimum(rank_bounds, variance_bounds)


def estimate_population_variances(
    statistics: SufficientStatistics, traces: Tensor, rank_bounds: Tensor
) -> Tensor:
    """The variance s (C,) that each class would have if its images were independent.

    `traces` has the trace of each class's scatter, and `rank_bounds` its k. Each of k distinct
    images occurs at least once, so s <= trace / (k - 1). Near-duplicates can inflate k and an
    outlier the trace, so s is also clamped relative to the *gap*, the squared distance to the
    nearest other mean. A fixed camera's classes have a small gap, so their frames keep their
    counts.
    """
    variances = TRACE_FRACTION * traces / (rank_bounds - 1).clamp(min=EPSILON)
    squared_norm = 2 if statistics.intermediate_dim else 1  # Each feature block has norm 1.
    # A tight class far from the others is ordinary, so the gap applies only to a class whose rank
    # indicates near-duplicates, and raises s in proportion to their fraction of the class.
    duplicate_fractions = 1 - rank_bounds / statistics.counts
    indices = duplicate_fractions.nonzero().flatten()
    means = statistics.means.double()
    distances = torch.cdist(means[indices], means)
    gaps = distances.topk(2, largest=False).values[:, 1].square()  # The nearest mean is its own.
    minimum = MIN_GAP_FRACTION * gaps * duplicate_fractions[indices]
    variances[indices] = variances[indices].clamp(minimum, MAX_GAP_FRACTION * gaps)
    return variances.clamp(EPSILON, MAX_VARIANCE * squared_norm)
