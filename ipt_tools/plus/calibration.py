"""Calibrated class probabilities, and the probability that a sample is of any known class.

n is the effective sample size of a class.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ipt_tools.plus.statistics import SufficientStatistics

# The constants of `Calibrator` were fitted on held-out training data.
TEMPERATURE = 1.4
TEMPERATURE_EXPONENT = 0.09  # The temperature grows with this power of the harmonic mean of n.
REFERENCE_DIM = 512  # The feature dimension at which TEMPERATURE was fitted.
ZERO_SHOT_TEMPERATURE = 0.14  # temperature += ZERO_SHOT_TEMPERATURE * zero-shot scale
TAIL_POWER = 1.5
TAIL_POWER_EXPONENT = 0.12  # tail power = TAIL_POWER * class count ** TAIL_POWER_EXPONENT

# Those of `InlierDetector` were fitted on held-out training data by logistic regression. The biases
# were then shifted so that a model of a few classes accepts about 85% of in-distribution images.
DISTANCE_WEIGHT = -6.7
# The distance's weight is multiplied by this power of the class count, since among many class means
# even an outlier is near one.
DISTANCE_EXPONENT = -0.3
PROJECTION_WEIGHT = 2.0
MAX_PROJECTION = 1.3
PROBABILITY_WEIGHT = 4.0
BIAS = -3.15
SINGLE_CLASS_BIAS = 2.3
# A mean's squared error is variance * MEAN_ERROR / n. A model of one class uses the theoretical 1.
MEAN_ERROR = 1.6
MEAN_NORM_HALF_COUNT = 3  # The n at which at most half of a mean's squared norm is error.
PRIOR_VARIANCE = 0.3  # The prior within-class variance, as a fraction of a sample's squared norm.
PRIOR_DEGREES_OF_FREEDOM = 0.5  # The weight of PRIOR_VARIANCE.

EPSILON = 1e-12  # This is not fitted. It keeps a divisor or a logarithm's argument positive.


@dataclass(frozen=True)
class Calibrator:
    """Temperature scaling with the polynomial tail of Student's t. It preserves the ranking.

    Gaussians in hundreds of dimensions are overconfident, and their tails are too light.
    """

    temperature: float
    tail_power: float

    @classmethod
    def from_statistics(
        cls, statistics: SufficientStatistics, weights: Tensor, zero_shot_scale: float
    ) -> Calibrator:
        """Derive the calibration from `statistics`, feature `weights` and `zero_shot_scale`."""
        n = statistics.harmonic_mean_count
        # With one sample per class no covariance is known, and the logits grow with the dimension.
        relative_dim = float(weights.square().sum()) / REFERENCE_DIM
        temperature = TEMPERATURE * n**TEMPERATURE_EXPONENT * relative_dim ** (1 / n)
        temperature += ZERO_SHOT_TEMPERATURE * zero_shot_scale
        return cls(temperature, TAIL_POWER * len(statistics.classes) ** TAIL_POWER_EXPONENT)

    def __call__(self, logits: Tensor) -> Tensor:
        """Convert `logits` (N, C) to calibrated log-probabilities (N, C)."""
        margins = (logits.amax(dim=1, keepdim=True) - logits) / self.temperature
        return F.log_softmax(-self.tail_power * torch.log1p(margins / self.tail_power), dim=1)


class InlierDetector:
    """Open-set recognition: logistic regression on three predictors of a sample's top class.

        distance      the log of its squared distance from the mean, over the expected value
        projection    its projection on the whitened mean, which is 0 at the center and 1 in
                      expectation for an inlier
        probability   the probability of that class, among the known classes

    A model of one class has only the distance.
    """

    def __init__(
        self,
        statistics: SufficientStatistics,
        weights: Tensor,
        whitened_means: Tensor,
        mahalanobis: float,
        device: torch.device,
    ) -> None:
        """`weights` (D,), `whitened_means` (C, D) and `mahalanobis` are those of `Classifier`."""
        counts = statistics.counts.double()
        class_count = len(counts)
        # The error in a mean of few samples adds to a new sample's distance from it.
        mean_error = MEAN_ERROR if class_count > 1 else 1
        distances = estimate_class_variance(statistics, weights) * (1 + mean_error / counts)
        # That error also adds to the mean's norm, but not to a new sample's product with it.
        squared_norms = whitened_means.square().sum(dim=1)
        errors = mahalanobis / counts * (1 - 1 / class_count)
        min_products = squared_norms * counts / (counts + MEAN_NORM_HALF_COUNT)
        products = torch.maximum(squared_norms - errors, min_products).clamp(min=EPSILON)

        self.weights = weights.to(device, torch.float32)  # (D,)
        self.means = statistics.means.to(device)  # (C, D)
        self.expected_distances = distances.to(device, torch.float32)  # (C,), squared
        self.axes = (whitened_means / products[:, None]).to(device, torch.float32)  # (C, D)
        self.distance_weight: float = DISTANCE_WEIGHT * class_count**DISTANCE_EXPONENT
        # With one sample per class the variance is only the prior, so the other predictors decide.
        if statistics.degrees_of_freedom == 0 and class_count > 1:
            self.distance_weight = 0

    def __call__(self, x: Tensor, whitened: Tensor, log_probabilities: Tensor) -> Tensor:
        """The probability (N,) that each sample belongs to a known class.

        The samples `x` and their `whitened` form are (N, D); `log_probabilities` is (N, C).
        """
        log_probability, top_class = log_probabilities.max(dim=1)
        squared_distance = ((x - self.means[top_class]) * self.weights).square().sum(dim=1)
        distance = torch.log(squared_distance / self.expected_distances[top_class] + EPSILON)
        log_odds = self.distance_weight * distance
        if len(self.means) == 1:
            return torch.sigmoid(log_odds + SINGLE_CLASS_BIAS)
        projection = (whitened * self.axes[top_class]).sum(dim=1).clamp(max=MAX_PROJECTION)
        log_odds += PROJECTION_WEIGHT * projection
        return torch.sigmoid(log_odds + PROBABILITY_WEIGHT * log_probability.exp() + BIAS)


def estimate_class_variance(statistics: SufficientStatistics, weights: Tensor) -> float:
    """The expected squared distance of a sample from its true class mean, under `weights`.

    A few samples in `statistics` estimate it poorly, so its logarithm is shrunk towards a prior.
    """
    squared_norm = 1 + float(weights[-1]) ** 2 if statistics.intermediate_dim else 1
    prior = PRIOR_VARIANCE * squared_norm
    dof = statistics.degrees_of_freedom
    if dof == 0:
        return prior
    empirical = float(statistics.scatter.diagonal() @ weights**2) / dof
    weight = dof / (dof + PRIOR_DEGREES_OF_FREEDOM)
    return math.exp(weight * math.log(empirical + EPSILON) + (1 - weight) * math.log(prior))
