"""Four linear classifiers on frozen embeddings (N, D), as baselines for IPT."""

from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from sklearn.linear_model import LogisticRegression

import ipt
from ipt import Inputs, Label, Labels, Text
from ipt_tools.learner import Learner
from ipt_tools.plus.classifier import estimate_shared_covariance

type Statistics = dict[str, Tensor]

# These configure the logistic regression of `JointLogistic`.
MAX_ITERATIONS = 1000
MIN_STD = 1e-6  # Keeps identical samples from causing a division by zero.
# The penalty is added to the summed loss, on features of variance 1. Held-out data chose its value.
L2_PENALTY = 30.0


class EmbeddingBaseline(Learner):
    """A subclass defines the statistics that it stores, on the CPU, and may define its scores.

    Args:
        inner: Ignored. Given IPT+'s concatenated features, a baseline treats all of them alike.
        **options: The keyword arguments of `Learner`.
    """

    def __init__(self, inner: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.labels: list[Label] = []
        self.statistics: Statistics = {}  # After the first phase, it has "vectors" (C, D).

    @property
    def classes(self) -> list[Label]:
        return list(self.labels)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.statistics.values())

    @ipt.use_default_torch_modes()
    def learn(self, inputs: Inputs, labels: Labels, *, text: Text | None = None) -> None:
        """Learn one phase of new classes. Only `ZeroShot` reads `text`."""
        new_classes, y = ipt.check_phase(self.classes, inputs, labels)
        x = self._normalize_inputs(inputs)
        self.statistics = self._update_statistics(x, y, new_classes, text)
        self.labels += new_classes

    @abstractmethod
    def _update_statistics(
        self, x: Tensor, y: Tensor, new_classes: list[Label], text: Text | None
    ) -> Statistics:
        """Compute the statistics after a phase of `x` (N, D), whose `y` index `new_classes`."""

    def _scores(self, inputs: Inputs) -> Tensor:
        x = self._normalize_inputs(inputs)
        return F.linear(x, self.statistics["vectors"], self.statistics.get("bias"))

    def _normalize_inputs(self, inputs: Inputs) -> Tensor:
        embedding_dim = self.statistics["vectors"].shape[1] if self.statistics else None
        return ipt.embed_inputs(inputs, embedding_dim=embedding_dim).cpu()

    def _append_classes(self, key: str, new_values: Tensor) -> Tensor:
        """Concatenate the old classes' statistic `key` with the new classes' `new_values`."""
        return torch.cat([self.statistics[key], new_values]) if self.statistics else new_values


def compute_class_means(x: Tensor, y: Tensor) -> Tensor:
    """Average the samples `x` (N, D) by their class index `y`, into means (K, D)."""
    counts = y.bincount()
    sums = x.new_zeros(len(counts), x.shape[1]).index_add(0, y, x)
    return sums / counts[:, None]


class ZeroShot(EmbeddingBaseline):
    """The cosine to each class's text embedding. It learns nothing from the images."""

    def _update_statistics(
        self, x: Tensor, y: Tensor, new_classes: list[Label], text: Text | None
    ) -> Statistics:
        vectors = ipt.select_text_embeddings(text or {}, new_classes, x.shape[1]).cpu()
        return {"vectors": self._append_classes("vectors", vectors)}


class NearestMean(EmbeddingBaseline):
    """Nearest class mean (NCM): the cosine to each class's mean."""

    def _update_statistics(
        self, x: Tensor, y: Tensor, new_classes: list[Label], text: Text | None
    ) -> Statistics:
        vectors = F.normalize(compute_class_means(x, y), dim=1)
        return {"vectors": self._append_classes("vectors", vectors)}


class LinearDiscriminant(EmbeddingBaseline):
    """LDA with a uniform prior. The shared covariance has the same shrinkage as IPT+'s."""

    def _update_statistics(
        self, x: Tensor, y: Tensor, new_classes: list[Label], text: Text | None
    ) -> Statistics:
        means = compute_class_means(x, y)
        deviations = x - means[y]
        return {
            "vectors": self._append_classes("vectors", means),
            "counts": self._append_classes("counts", y.bincount()),
            "scatter": self.statistics.get("scatter", 0) + deviations.T @ deviations,
        }

    def _scores(self, inputs: Inputs) -> Tensor:
        """The Gaussian log-densities (N, C) of `inputs`, up to a term that all classes share.

        For a sample x and a class mean m, both centered on the average of the means, that is
        x S^-1 m - m S^-1 m / 2, where S is the shared covariance.
        """
        x = self._normalize_inputs(inputs)
        center = self.statistics["vectors"].double().mean(dim=0)
        means = self.statistics["vectors"] - center
        degrees_of_freedom = float((self.statistics["counts"] - 1).sum())
        scatter = self.statistics["scatter"].double()
        _, covariance = estimate_shared_covariance(scatter, means, degrees_of_freedom)
        weights = torch.linalg.solve(covariance, means.T).T
        bias = -(weights * means).sum(dim=1) / 2
        return F.linear(x - center, weights, bias)


class JointLogistic(EmbeddingBaseline):
    """A linear probe: logistic regression on all classes at once, as an upper bound."""

    def _update_statistics(
        self, x: Tensor, y: Tensor, new_classes: list[Label], text: Text | None
    ) -> Statistics:
        ipt.require(not self.classes, "joint training takes all its classes in one phase")
        center = x.mean(dim=0)
        std = x.var(dim=0, correction=0).mean().sqrt().clamp(min=MIN_STD)
        weights = x.new_zeros(len(new_classes), x.shape[1])
        bias = x.new_zeros(len(new_classes))
        if len(new_classes) > 1:
            regression = LogisticRegression(alpha=L2_PENALTY, max_iter=MAX_ITERATIONS)
            regression.fit((x - center).div_(std).numpy(), y.numpy())
            fitted_count = len(regression.coef_)  # With two classes, the first has the logit 0.
            weights[-fitted_count:] = torch.from_numpy(regression.coef_)
            bias[-fitted_count:] = torch.from_numpy(regression.intercept_)
        # The standardization is folded into the weights, so that `_scores` need not repeat it.
        vectors = weights / std
        return {"vectors": vectors, "bias": bias - vectors @ center}
