"""The sufficient statistics of IPT+: counts, means and scatter, which are additive over samples.

The scatter matrix of a class is the sum of (x - mean) (x - mean)^T over its samples x. Each class
stores the R leading principal components of its scatter, which is all of it up to R + 1 samples.
The remainder is pooled over the classes:

    within-class scatter  =  residual_scatter  +  the sum over classes of components^T components

A *factor* of a scatter matrix is any matrix U with scatter = U^T U.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ipt import Label, Progress

COMPONENT_COUNT = 19  # R. With its mean and its text embedding, a class stores 21 vectors.
EIGENVALUE_TOLERANCE = 1e-7  # The resolution of float32, relative to the largest eigenvalue.
PER_CLASS_FIELDS = ("counts", "means", "components", "text_embeddings", "residual_traces")
# The fields of `SufficientStatistics` that have another key in a saved model.
SAVED_KEYS = {
    "components": "directions",
    "text_embeddings": "names",
    "residual_traces": "overflowed",
    "residual_scatter": "overflow",
}


@dataclass(frozen=True, eq=False)
class Moments:
    """The count, mean and scatter of some samples of one class, in float64."""

    count: int
    mean: Tensor  # (D,)
    factor: Tensor  # (any, D): scatter = factor^T factor

    @classmethod
    def from_samples(cls, x: Tensor, intermediate_dim: int) -> Moments:
        x = normalize_feature_blocks(x, intermediate_dim).double()
        mean = x.mean(dim=0)
        return cls(len(x), mean, x - mean)

    def merge(self, other: Moments) -> Moments:
        """Combine these moments with those of `other`, by the update of Chan et al. (1979)."""
        count = self.count + other.count
        delta = other.mean - self.mean
        between = (self.count * other.count / count) ** 0.5 * delta
        factor = torch.cat([self.factor, other.factor, between[None]])
        return Moments(count, self.mean + delta * other.count / count, factor)


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """The learned state, in float32 on the CPU. Every update returns a new instance."""

    classes: tuple[Label, ...]
    counts: Tensor  # (C,): integers, until `apply_effective_sample_size` replaces them
    means: Tensor  # (C, D)
    components: Tensor  # (C, R, D): principal axes times their singular values, largest first
    text_embeddings: Tensor  # (C, embedding_dim): L2-normalized, or zero for an unnamed class
    residual_traces: Tensor  # (C,): each class's contribution to the trace of `residual_scatter`
    residual_scatter: Tensor  # (D, D)

    @classmethod
    def create_empty(cls, feature_dim: int, intermediate_dim: int) -> SufficientStatistics:
        return cls(
            classes=(),
            counts=torch.zeros(0, dtype=torch.int64),
            means=torch.zeros(0, feature_dim),
            components=torch.zeros(0, COMPONENT_COUNT, feature_dim),
            text_embeddings=torch.zeros(0, feature_dim - intermediate_dim),
            residual_traces=torch.zeros(0),
            residual_scatter=torch.zeros(feature_dim, feature_dim),
        )

    @property
    def feature_dim(self) -> int:
        """D: the final embedding's dimensions, followed by any intermediate features."""
        return self.means.shape[1]

    @property
    def embedding_dim(self) -> int:
        return self.text_embeddings.shape[1]

    @property
    def intermediate_dim(self) -> int:
        return self.feature_dim - self.embedding_dim

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of `scatter`: the sample count minus the class count."""
        return float((self.counts - 1).sum())

    @property
    def harmonic_mean_count(self) -> float:
        """The typical class size, which the small classes dominate."""
        return float(1 / (1 / self.counts.double()).mean())

    @property
    def has_variance(self) -> bool:
        """Whether any class has two samples that differ by more than rounding."""
        return bool(self.scatter.trace() > EIGENVALUE_TOLERANCE * self.counts.sum())

    @cached_property
    def scatter(self) -> Tensor:
        """The within-class scatter (D, D) of all classes, in float64."""
        return self.residual_scatter + compute_scatter(self.components.flatten(0, 1))

    def drop_intermediate_features(self) -> SufficientStatistics:
        """Restrict the statistics to the dimensions of the final embedding."""
        dim = self.embedding_dim
        residual = self.residual_scatter
        fraction = residual[:dim, :dim].trace() / residual.trace() if residual.any() else 0
        return replace(
            self,
            means=self.means[:, :dim],
            components=self.components[:, :, :dim],
            residual_traces=self.residual_traces * fraction,
            residual_scatter=residual[:dim, :dim],
        )

    def add_samples(
        self, labels: list[Label], x: Tensor, y: Tensor, progress: Progress | None = None
    ) -> SufficientStatistics:
        """Add the samples `x` (N, D). `y` (N,) indexes `labels`, which may be new or known."""
        updated = self._copy([label for label in labels if label not in self.classes])
        indices_by_label = y.argsort(stable=True).split(y.bincount().tolist())
        for step, (label, indices) in enumerate(zip(labels, indices_by_label, strict=True), 1):
            index = updated.classes.index(label)
            moments = Moments.from_samples(x[indices], self.intermediate_dim)
            if index < len(self.classes):
                moments = self._get_moments(index).merge(moments)
            updated._store_moments(index, moments)
            if progress:
                progress("learning", step, len(labels))
        return updated

    def remove_samples(self, index: int, x: Tensor) -> SufficientStatistics:
        """Subtract the samples `x` (N, D) from the class at `index`, which must contain them."""
        total = self._get_moments(index)
        removed = Moments.from_samples(x, self.intermediate_dim)
        count = total.count - removed.count
        mean = (total.count * total.mean - removed.count * removed.mean) / max(count, 1)
        # This factors the scatter that the removed samples added to that of the remaining ones.
        added_factor = Moments(count, mean, total.factor[:0]).merge(removed).factor
        scatter = compute_scatter(total.factor) - compute_scatter(added_factor)
        factor = factor_scatter(scatter)[: max(count - 1, 0)]

        updated = self._copy()
        if self.residual_traces[index] > 0:  # Part of the added scatter is in the residual.
            change = scatter - compute_scatter(factor)
            traces = updated.residual_traces
            traces[index] = (traces[index] + change.trace()).clamp(min=0)
            # After `remove_class` has scaled the residual down, the sum may be indefinite.
            # Dropping its negative eigenvalues raises the trace, so that is restored.
            residual = compute_scatter(factor_scatter(self.residual_scatter + change))
            updated.residual_scatter.copy_(scale_to_trace(residual, traces.sum()))
        if count == 0:
            return updated.remove_class(index)
        updated._store_moments(index, Moments(count, mean, factor))
        return updated

    def remove_class(self, index: int) -> SufficientStatistics:
        """Remove the class at `index`. It is exact unless it and another class have a residual.

        Their residuals cannot be separated, so the pooled one is then scaled to the trace of the
        remaining classes. That keeps the scatter in proportion to its degrees of freedom.
        """
        updated = self._drop_class(index)
        if self.residual_traces[index] == 0:
            return updated
        residual = scale_to_trace(self.residual_scatter, updated.residual_traces.sum())
        return replace(updated, residual_scatter=residual)

    def merge_classes(self, source: int, target: int) -> SufficientStatistics:
        """Merge the class at index `source` into that at `target`, whose text embedding stays."""
        updated = self._copy()
        updated._store_moments(target, self._get_moments(target).merge(self._get_moments(source)))
        updated.residual_traces[target] += self.residual_traces[source]
        return updated._drop_class(source)

    def state_dict(self) -> dict[str, Any]:
        return {SAVED_KEYS.get(f.name, f.name): getattr(self, f.name) for f in fields(self)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> SufficientStatistics:
        """Rebuild the statistics from `state`, which may be of any file format."""
        if "scatter" in state:
            state = migrate_full_scatter(state)
        return cls(**{f.name: state[SAVED_KEYS.get(f.name, f.name)] for f in fields(cls)})

    def _get_moments(self, index: int) -> Moments:
        factor = drop_zero_rows(self.components[index])
        return Moments(int(self.counts[index]), self.means[index].double(), factor)

    def _store_moments(self, index: int, moments: Moments) -> None:
        """Overwrite the class at `index` with `moments`, in place. Call it only on a `_copy`."""
        rank = moments.count - 1
        components, residual = truncate_to_rank(moments.factor, min(rank, COMPONENT_COUNT))
        self.counts[index] = moments.count
        self.means[index] = moments.mean
        self.components[index] = F.pad(components, (0, 0, 0, COMPONENT_COUNT - len(components)))
        if rank > COMPONENT_COUNT:  # Otherwise the residual is only rounding error.
            self.residual_scatter.add_(compute_scatter(residual))
            self.residual_traces[index] += residual.square().sum()

    def _copy(self, new_classes: Sequence[Label] = ()) -> SufficientStatistics:
        """Copy every tensor, appending zeros for `new_classes`."""
        tensors = {"residual_scatter": self.residual_scatter.clone()}
        for name in PER_CLASS_FIELDS:
            tensor = getattr(self, name)
            padding = tensor.new_zeros(len(new_classes), *tensor.shape[1:])
            tensors[name] = torch.cat([tensor, padding])
        return SufficientStatistics((*self.classes, *new_classes), **tensors)

    def _drop_class(self, index: int) -> SufficientStatistics:
        """Omit the class at `index`, without changing `residual_scatter`."""
        indices = [other for other in range(len(self.classes)) if other != index]
        tensors = {name: getattr(self, name)[indices] for name in PER_CLASS_FIELDS}
        return replace(self, classes=tuple(self.classes[other] for other in indices), **tensors)


def migrate_full_scatter(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `state` from format 1 or 2, which store the full scatter and fewer components.

    The residual is that scatter minus the components. Its trace is divided among the classes in
    proportion to the components that they lack.
    """
    ranks = state["counts"] - 1
    components = state["directions"]
    scatter = state["scatter"].double()
    low_rank_scatter = compute_scatter(components.flatten(0, 1))
    missing_ranks = (ranks - components.any(dim=2).sum(dim=1)).clamp(min=0)  # (C,)

    # In format 2, a removed class left some of its scatter and its degrees of freedom behind.
    total_rank = int(ranks.sum())
    valid_fraction = total_rank / max(state.get("freedom", total_rank), total_rank, 1)
    trace = (valid_fraction * scatter.trace() - low_rank_scatter.trace()).clamp(min=0)
    traces = trace * missing_ranks / missing_ranks.sum().clamp(min=1)
    residual = compute_scatter(factor_scatter(scatter - low_rank_scatter))
    residual = scale_to_trace(residual, traces.sum())
    return {**state, "overflowed": traces.float(), "overflow": residual.float()}


def normalize_feature_blocks(x: Tensor, intermediate_dim: int) -> Tensor:
    """L2-normalize the embedding in `x` and its last `intermediate_dim` features separately."""
    if intermediate_dim == 0:
        return x
    blocks = x.tensor_split([-intermediate_dim], dim=1)
    return torch.cat([F.normalize(block) for block in blocks], dim=1)


def drop_zero_rows(factor: Tensor) -> Tensor:
    """Select the nonzero rows of `factor`, in float64. Their scatter is the same."""
    return factor[factor.any(dim=1)].double()


def compute_scatter(factor: Tensor) -> Tensor:
    """Expand `factor` to its scatter matrix (D, D), `factor`^T `factor`, in float64."""
    factor = drop_zero_rows(factor)
    return factor.T @ factor


def scale_to_trace(scatter: Tensor, trace: Tensor) -> Tensor:
    """Scale `scatter` (D, D) to the given `trace`. A zero matrix stays zero."""
    return scatter * (trace / scatter.trace()) if scatter.any() else scatter


def factor_scatter(scatter: Tensor) -> Tensor:
    """Factor `scatter` (D, D) as U^T U, largest row first, ignoring negative eigenvalues."""
    eigenvalues, eigenvectors = torch.linalg.eigh(scatter)
    factor: Tensor = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).T.flip(0)
    return factor[eigenvalues.flip(0) > EIGENVALUE_TOLERANCE * eigenvalues.abs().max()]


def truncate_to_rank(factor: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Split `factor` into its `rank` leading principal components and a factor of the residual."""
    factor = drop_zero_rows(factor)
    if len(factor) > 2 * factor.shape[1]:
        factor = torch.linalg.qr(factor, "r").R  # R has the same scatter, in fewer rows.
    # The Gram matrix gives the left singular vectors faster than an SVD does.
    vectors = torch.linalg.eigh(factor @ factor.T).eigenvectors.flip(1)[:, :rank]
    components = vectors.T @ factor
    return components, factor - vectors @ components
