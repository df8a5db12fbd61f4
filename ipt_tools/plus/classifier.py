"""The classifier of IPT+, computed from the sufficient statistics. Class c is a Gaussian:

    x | c  ~  N(m_c,  S + O_c + (RADIAL_VARIANCE / n_c) m_c m_c^T)

    x     a sample, centered and with weighted features    `compute_center`, `compute_weights`
    S     the shared covariance, with a ridge              `estimate_shared_covariance`
    m_c   the class mean, shrunk towards similar classes   `shrink_means`
    O_c   the class's own low-rank covariance              `compute_class_factors`
    n_c   the class's effective sample size                effective_sample_size.py

The last term models the uncertain norm of a mean of few samples. The prior over the classes is
uniform, so the logits are the log-densities. zero_shot.py adds the logits of the class names, and
calibration.py converts the sum to probabilities.

In the *whitened* space, S is the identity. `mahalanobis` is the expected squared distance there
between a new sample and the true mean of its class.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ipt_tools.plus.calibration import Calibrator, InlierDetector
from ipt_tools.plus.effective_sample_size import apply_effective_sample_size
from ipt_tools.plus.statistics import COMPONENT_COUNT, SufficientStatistics
from ipt_tools.plus.zero_shot import fit_zero_shot_head

# These were fitted on held-out training data. A weight n / (n + HALF_COUNT) is one half at
# n = HALF_COUNT.
CENTER_HALF_COUNT = 30  # Sets the weight of a class mean in the center.
INTERMEDIATE_HALF_COUNT = 2.0  # Sets the intermediate features' squared weight, from n - 1.
RIDGE_SCALE = 6.0  # ridge = RIDGE_SCALE * effective rank / sample size
MIN_RIDGE = 0.001  # The ridge and both of its bounds are in units of the mean variance.
MAX_RIDGE = 3.0
MIN_GCV_DIVISOR = 0.3  # Limits the correction in `estimate_mahalanobis`.
MEAN_ERROR = 3.0  # a mean's squared error = MEAN_ERROR * `mahalanobis` / n
MEAN_PRIOR_VARIANCE = 0.1  # a true mean's independent variance = this * `mahalanobis`
SAMPLES_PER_COMPONENT = 4  # A class uses one component per this many samples after its first.
CLASS_COVARIANCE_WEIGHT = 0.3  # The weight of a class's sample covariance in O_c, at large n.
CLASS_COVARIANCE_HALF_COUNT = 60  # That weight is halved at this n.
RADIAL_VARIANCE = 0.5

# These are numerical safeguards, and were not fitted.
EPSILON = 1e-12  # Keeps a variance positive.
MIN_RELATIVE_ERROR = 1e-9  # Keeps the error of a mean positive, since it is a divisor.


class Classifier:
    """Fits `statistics` in float64 on the CPU, and scores in float32 on `device`."""

    def __init__(self, statistics: SufficientStatistics, device: torch.device) -> None:
        # The factors use raw counts, since near-duplicates also show the directions of variation.
        class_factors = compute_class_factors(statistics)
        statistics = apply_effective_sample_size(statistics)
        counts = statistics.counts.double()
        dof = statistics.degrees_of_freedom
        center = compute_center(statistics)
        weights = compute_weights(statistics)
        means = (statistics.means - center) * weights
        scatter = statistics.scatter * weights.outer(weights)

        empirical, shared = estimate_shared_covariance(scatter, means, dof, weights)
        whitening = compute_whitening(shared)
        mahalanobis = estimate_mahalanobis(empirical, whitening, dof)
        # An error common to all means favors no class, so only the excess over it is corrected.
        errors = MEAN_ERROR * mahalanobis * (1 / counts - 1 / counts.max() + MIN_RELATIVE_ERROR)
        whitened_means = shrink_means(means @ whitening, errors, MEAN_PRIOR_VARIANCE * mahalanobis)

        radial_factors = (RADIAL_VARIANCE / counts[:, None]).sqrt() * whitened_means  # (C, D)
        factors = torch.cat([(class_factors * weights) @ whitening, radial_factors[:, None]], dim=1)

        dim = statistics.embedding_dim  # Text embeddings match only the final embedding.
        text = statistics.text_embeddings.double()
        self.zero_shot = fit_zero_shot_head(
            text, means[:, :dim], counts, shared[:dim, :dim], device
        )
        zero_shot_scale = self.zero_shot.scale if self.zero_shot else 0.0

        self.center = center.to(device, torch.float32)
        self.whitening = (weights[:, None] * whitening).to(device, torch.float32)
        self.gaussians = LowRankGaussians.from_factors(whitened_means, factors).to(device)
        self.calibrator = Calibrator.from_statistics(statistics, weights, zero_shot_scale)
        self.detector = InlierDetector(statistics, weights, whitened_means, mahalanobis, device)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Classify `x` (N, D), as log-probabilities (N, C) and inlier probabilities (N,)."""
        centered = x - self.center
        whitened = centered @ self.whitening
        logits = self.gaussians.compute_logits(whitened)
        if self.zero_shot:
            logits = self.zero_shot.add_logits(logits, centered)
        log_probabilities = self.calibrator(logits)
        return log_probabilities, self.detector(x, whitened, log_probabilities)


def compute_center(statistics: SufficientStatistics) -> Tensor:
    """Average the class means in `statistics` into a center (D,), weighting small classes less."""
    counts = statistics.counts.double()
    class_weights = counts / (counts + CENTER_HALF_COUNT)
    return class_weights @ statistics.means.double() / class_weights.sum()


def compute_weights(statistics: SufficientStatistics) -> Tensor:
    """The weight (D,) of each feature: 1 in the final embedding, 0 to 1 in the intermediate ones.

    The intermediate features help only once `statistics` has enough samples for their covariance.
    """
    count = max(statistics.harmonic_mean_count - 1, 0)
    weights = torch.ones(statistics.feature_dim, dtype=torch.float64)
    weights[statistics.embedding_dim :] = (count / (count + INTERMEDIATE_HALF_COUNT)) ** 0.5
    return weights


def estimate_shared_covariance(
    scatter: Tensor, means: Tensor, degrees_of_freedom: float, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Estimate the within-class covariance (D, D): the empirical one, and S, which adds a ridge.

    Args:
        scatter: The within-class scatter (D, D).
        means: The centered class means (C, D).
        degrees_of_freedom: The number of samples in `scatter` minus the number of classes.
        weights: The feature weights (D,) that `scatter` and `means` already include, if any.
    """
    squared_weights = torch.ones_like(means[0]) if weights is None else weights**2
    # The between-class variance counts as one more sample, in case no class has two.
    between_variance = means.square().sum(dim=1).mean() + EPSILON
    prior_scatter = torch.diag(between_variance * squared_weights / squared_weights.sum())
    sample_size = degrees_of_freedom + 1
    empirical = (scatter + prior_scatter) / sample_size

    effective_rank = empirical.trace() ** 2 / empirical.square().sum()
    mean_variance = empirical.trace() / squared_weights.sum()
    ridge = mean_variance * (RIDGE_SCALE * effective_rank / sample_size).clamp(MIN_RIDGE, MAX_RIDGE)
    return empirical, empirical + ridge * torch.eye(len(scatter))


def compute_whitening(covariance: Tensor) -> Tensor:
    """The matrix W (D, D) that maps samples to the whitened space: W^T `covariance` W = I."""
    cholesky = torch.linalg.cholesky(covariance)
    identity = torch.eye(len(cholesky), dtype=cholesky.dtype)
    whitening: Tensor = torch.linalg.solve_triangular(cholesky.T, identity, upper=True)
    return whitening


def estimate_mahalanobis(empirical: Tensor, whitening: Tensor, degrees_of_freedom: float) -> float:
    """The expected squared Mahalanobis distance of a new sample from its class mean.

    The training samples, whose covariance is `empirical`, lie closer, since `whitening` was fitted
    to them. Generalized cross-validation (GCV) corrects that by the `degrees_of_freedom` it used.
    """
    training_value = float((empirical @ whitening * whitening).sum())
    if degrees_of_freedom == 0:
        return training_value
    return training_value / max(1 - training_value / (degrees_of_freedom + 1), MIN_GCV_DIVISOR)


def shrink_means(means: Tensor, errors: Tensor, prior_variance: float) -> Tensor:
    """Shrink the whitened `means` (C, D) to their posterior, given their squared `errors` (C,).

    Without shrinkage, the error in a mean of few samples costs that class most of its recall.
    The model is a Gaussian process over the classes, with the prior covariance (C, C)

        F F^T  +  `prior_variance` I

    F F^T is the Gram matrix of `means` minus diag(`errors`), with negative eigenvalues set to 0.
    F has at most D columns, so Woodbury's identity makes the cost linear in C.
    """
    scale = errors.sqrt()[:, None]
    vectors, singular_values, _ = torch.linalg.svd(means / scale, full_matrices=False)
    factor = scale * vectors * (singular_values**2 - 1).clamp(min=0).sqrt()  # (C, min(C, D)): F
    precisions = 1 / (prior_variance + errors[:, None])
    capacitance = torch.eye(factor.shape[1]) + factor.T @ (precisions * factor)
    coefficients = torch.linalg.solve(capacitance, factor.T @ (precisions * means))
    residuals: Tensor = precisions * (means - factor @ coefficients)
    return means - errors[:, None] * residuals


def compute_class_factors(statistics: SufficientStatistics) -> Tensor:
    """Factor each class's own covariance as O_c = U_c^T U_c, where U is (C, at most R, D).

    U is made of the components in `statistics`. Smaller ones are noisier, so each is weighted by
    its norm relative to the largest.
    """
    counts = statistics.counts[:, None]
    is_used = torch.arange(COMPONENT_COUNT) < (counts - 1) // SAMPLES_PER_COMPONENT  # (C, R)
    norms = statistics.components.double().norm(dim=2)  # (C, R)
    relative_norms = is_used * (norms / norms[:, :1].clamp(min=EPSILON))
    weights = relative_norms * CLASS_COVARIANCE_WEIGHT / (counts + CLASS_COVARIANCE_HALF_COUNT)
    factors: Tensor = statistics.components * weights.sqrt()[:, :, None]
    return factors[:, is_used.any(dim=0)]


@dataclass(frozen=True, eq=False)
class LowRankGaussians:
    """One Gaussian per class in the whitened space, with mean m and covariance I + U^T U.

    By Woodbury's identity the inverse is I - A^T A, where A = L^-1 U and L L^T = I + U U^T. Up to
    terms that all classes share, the log-density of z is then

        z . m  -  |m|^2 / 2  -  log det L  +  |A z - A m|^2 / 2
    """

    means: Tensor  # (C, D): m
    biases: Tensor  # (C,): the second and third terms
    axes: Tensor  # (C, R, D): A
    offsets: Tensor  # (C, R): A m

    @classmethod
    def from_factors(cls, means: Tensor, factors: Tensor) -> LowRankGaussians:
        """Precompute the log-density's terms from `means` m (C, D) and `factors` U (C, R, D)."""
        cholesky = torch.linalg.cholesky(torch.eye(factors.shape[1]) + factors @ factors.mT)  # L
        axes = torch.linalg.solve_triangular(cholesky, factors, upper=False)
        log_determinants = cholesky.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        biases = -means.square().sum(dim=1) / 2 - log_determinants
        return cls(means, biases, axes, torch.einsum("crd,cd->cr", axes, means))

    def to(self, device: torch.device) -> LowRankGaussians:
        tensors = (tensor.to(device, torch.float32).contiguous() for tensor in vars(self).values())
        return LowRankGaussians(*tensors)

    def compute_logits(self, whitened: Tensor) -> Tensor:
        """The log-densities (N, C) of `whitened` (N, D), up to terms that all classes share."""
        projections = torch.einsum("nd,crd->ncr", whitened, self.axes) - self.offsets
        return F.linear(whitened, self.means, self.biases) + projections.square().sum(dim=2) / 2
