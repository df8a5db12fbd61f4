"""`IPTPlus`: input validation, incremental updates, prediction and serialization."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import ipt
from ipt import (
    Backbone,
    Device,
    Embeddings,
    File,
    Inputs,
    Label,
    Labels,
    Progress,
    Text,
    require,
)
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.learner import Learner
from ipt_tools.plus.classifier import Classifier
from ipt_tools.plus.features import extract_features, get_intermediate_dim
from ipt_tools.plus.statistics import (
    COMPONENT_COUNT,
    SufficientStatistics,
    normalize_feature_blocks,
)

SCORING_BATCH_SIZE = 256  # Scoring takes memory for each sample, class and component.
MIN_PARALLEL_WORK = 10**10  # This many multiplications take about half a second on one core.


class IPTPlus(Learner):
    """Learns new classes, and more samples of known ones, in any order. Updates are atomic.

    Inputs are embeddings (N, D) or, with a backbone, paths or PIL images. Methods that take
    `embeddings` use those instead of encoding the images.

    Args:
        backbone: The frozen image encoder. Without one, inputs must be embeddings.
        inner: The number of trailing dimensions that are intermediate features, if the first
            `learn` gets feature vectors. If it gets images, the model adds the backbone's
            intermediate features to the final embedding, unless `inner` is 0.
        device: The device for scoring. By default the backbone's, or else CUDA if available.
        progress: Called with the name of a stage, its completed steps and its total steps.
    """

    def __init__(
        self,
        backbone: Backbone | None = None,
        *,
        inner: int | None = None,
        device: Device = None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(backbone, device=device, progress=progress)
        self.backbone = backbone
        self.intermediate_dim = inner
        self.statistics: SufficientStatistics | None = None
        self.notes: dict[str, Any] = {}  # The caller's plain values, which `save` includes.
        self._classifiers: dict[int, Classifier] = {}  # Fitted classifiers, by feature dimension.

    @property
    def classes(self) -> list[Label]:
        return list(self.statistics.classes) if self.statistics else []

    @property
    def trusted(self) -> list[Label]:
        """The classes whose names the training images validate. Any update may change them."""
        head = self.statistics and self._get_classifier(self.statistics.feature_dim).zero_shot
        return list(ipt.select_indices(self.classes, head.class_indices.tolist())) if head else []

    @property
    def nbytes(self) -> int:
        """The size of `statistics`, which is all the state kept between phases."""
        values = self.statistics.state_dict().values() if self.statistics else ()
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    @ipt.use_default_torch_modes()
    def learn(
        self,
        inputs: Inputs,
        labels: Labels,
        *,
        text: Text | None = None,
        embeddings: Embeddings | None = None,
    ) -> None:
        """Add `inputs` to the classes in `labels`, new or known. A repeated sample counts again.

        `text` maps any of these labels to the text embedding of its name, which may be wrong.

        Raises:
            ValueError: An input is unreadable or not finite, or its dimension or its label's type
                differs from the model's.
        """
        inputs = ipt.to_indexable(inputs)
        phase_classes, y = ipt.check_phase([], inputs, labels)
        ipt.to_python_labels(self.classes[:1] + phase_classes[:1])  # Checks that the types match.
        x, intermediate_dim = self._extract_training_features(inputs, embeddings)
        with limit_threads_if_small(len(x) * x.shape[1] ** 2):
            statistics = self.statistics or SufficientStatistics.create_empty(
                x.shape[1], intermediate_dim
            )
            statistics = statistics.add_samples(phase_classes, x, y, self.progress)
            self._set_statistics(with_text_embeddings(statistics, phase_classes, text))

    @ipt.use_default_torch_modes()
    def unlearn(self, inputs: Inputs, label: Label) -> None:
        """Subtract `inputs` from the class `label`. The model cannot check that it learned them."""
        statistics = self._require_statistics()
        index = ipt.get_class_index(self.classes, label)
        x, _ = self._extract_training_features(ipt.to_indexable(inputs), None)
        count = statistics.counts[index]
        require(len(x) <= count, f"got {len(x)} inputs, but the class {label!r} has only {count}")
        with limit_threads_if_small(x.shape[1] ** 3):
            self._set_statistics(statistics.remove_samples(index, x))

    @ipt.use_default_torch_modes()
    def rename(self, old: Label, new: Label, *, text: Text | None = None) -> None:
        """Rename the class `old`, or merge it if `new` exists. `text` is as in `learn`."""
        old, new = ipt.to_python_labels([old, new])
        index = ipt.get_class_index(self.classes, old)
        statistics = self._require_statistics()
        if new != old and new in statistics.classes:
            with limit_threads_if_small(COMPONENT_COUNT * statistics.feature_dim**2):
                statistics = statistics.merge_classes(index, statistics.classes.index(new))
        classes = tuple(new if label == old else label for label in statistics.classes)
        statistics = replace(statistics, classes=classes)
        self._set_statistics(with_text_embeddings(statistics, [new], text))

    @ipt.use_default_torch_modes()
    def remove(self, label: Label) -> None:
        """Remove the class `label`. With over 20 samples, it may still affect the covariance."""
        index = ipt.get_class_index(self.classes, label)
        self._set_statistics(self._require_statistics().remove_class(index))

    def score_open_set(
        self, inputs: Inputs, *, embeddings: Embeddings | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute `scores` (N, C) and `known` (N,), encoding `inputs` only once."""
        statistics = self._require_statistics()
        if len(statistics.classes) == 1 and not statistics.has_variance:
            raise ValueError(
                f"the model's only class, {self.classes[0]!r}, has one distinct image, which "
                "cannot show how far its other images lie: learn more images, or another class"
            )
        if len(ipt.to_indexable(inputs)) == 0:
            return torch.empty(0, len(self.classes)), torch.empty(0)
        return self._classify(inputs, embeddings)

    def known(self, inputs: Inputs, *, embeddings: Embeddings | None = None) -> Tensor:
        """The probability (N,) that each of `inputs` belongs to any known class.

        Raises:
            ValueError: The model has no class, or only one class of one distinct image.
        """
        return self.score_open_set(inputs, embeddings=embeddings)[1]

    def _scores(self, inputs: Inputs, *, embeddings: Embeddings | None = None) -> Tensor:
        """The log-probabilities (N, C) of `inputs` among the known classes."""
        return self._classify(inputs, embeddings)[0]

    @ipt.use_default_torch_modes()
    def _classify(self, inputs: Inputs, embeddings: Embeddings | None) -> tuple[Tensor, Tensor]:
        """Run the classifier on one or more `inputs`, for `scores` (N, C) and `known` (N,)."""
        x, intermediate_dim = self._extract_features(ipt.to_indexable(inputs), embeddings)
        classifier = self._get_classifier(x.shape[1])
        batches = x.split(SCORING_BATCH_SIZE)
        with limit_threads_if_small(len(x) * self._count_parameters(x.shape[1])):
            normalized = (
                normalize_feature_blocks(b.to(self.device), intermediate_dim) for b in batches
            )
            scores, known = zip(*map(classifier, normalized), strict=True)
        return torch.cat(scores).cpu(), torch.cat(known).cpu()

    def _extract_features(
        self, inputs: Inputs, embeddings: Embeddings | None
    ) -> tuple[Tensor, int]:
        """Compute L2-normalized features of `inputs` on the CPU, and their `intermediate_dim`."""
        statistics = self.statistics
        backbone = self.backbone
        intermediate_dim = statistics.intermediate_dim if statistics else self.intermediate_dim
        if embeddings is None and backbone and ipt.are_images(inputs):
            if intermediate_dim == 0:
                embeddings = backbone.encode(ipt.to_indexable(inputs), progress=self.progress)
            else:
                parts = (extract_features(backbone, pixels) for pixels in backbone.batches(inputs))
                embeddings = ipt.concatenate_batches(parts, len(inputs), self.progress)
                intermediate_dim = get_intermediate_dim(backbone)
        with ipt.limit_threads(1):  # Validation is a small part of any step.
            x = ipt.embed_inputs(inputs, embeddings, backbone, None, self.progress).cpu()
        dim = x.shape[1]
        if statistics and dim == statistics.embedding_dim:  # Any model can score final embeddings.
            return x, 0
        intermediate_dim = intermediate_dim or 0
        expected = statistics.feature_dim if statistics else dim
        require(dim == expected, f"embeddings must have dimension {expected}, got {dim}")
        require(
            0 <= intermediate_dim < dim,
            f"inner must be in [0, {dim}) for these features, got {intermediate_dim}",
        )
        return x, intermediate_dim

    def _extract_training_features(
        self, inputs: Inputs, embeddings: Embeddings | None
    ) -> tuple[Tensor, int]:
        """As `_extract_features`, but encode `inputs` if `embeddings` lack some of the features."""
        x, intermediate_dim = self._extract_features(inputs, embeddings)
        if self.statistics is None or intermediate_dim == self.statistics.intermediate_dim:
            return x, intermediate_dim
        require(
            self.backbone and ipt.are_images(inputs),
            "the model uses intermediate features, so it cannot learn from final embeddings: "
            "pass images, or create the model with IPTPlus(inner=0)",
        )
        return self._extract_features(inputs, None)

    def _require_statistics(self) -> SufficientStatistics:
        if self.statistics is None:
            raise ValueError(ipt.NOT_FITTED_MESSAGE)
        return self.statistics

    def _set_statistics(self, statistics: SufficientStatistics | None) -> None:
        """Replace the learned state by `statistics`. No other method changes it."""
        self._classifiers = {}
        self.statistics = statistics if statistics and statistics.classes else None

    @ipt.use_default_torch_modes()
    def _get_classifier(self, feature_dim: int) -> Classifier:
        """The cached classifier for `feature_dim`, fitted at its first use after an update."""
        if feature_dim not in self._classifiers:
            statistics = self._require_statistics()
            if feature_dim != statistics.feature_dim:
                statistics = statistics.drop_intermediate_features()
            with limit_threads_if_small(feature_dim * self._count_parameters(feature_dim)):
                self._classifiers[feature_dim] = Classifier(statistics, self.device)
        return self._classifiers[feature_dim]

    def _count_parameters(self, feature_dim: int) -> int:
        """Approximate the classifier's size for `feature_dim`, as a measure of its cost."""
        return (len(self.classes) * COMPONENT_COUNT + feature_dim) * feature_dim

    def state_dict(self) -> dict[str, Any]:
        """The learned state, as tensors and plain values, under the stored key "memory"."""
        return {"memory": self.statistics.state_dict() if self.statistics else None}

    @ipt.use_default_torch_modes()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the learned state by `state`, from the `state_dict` of any release."""
        saved = state["memory"]
        self._set_statistics(SufficientStatistics.from_state_dict(saved) if saved else None)

    def save(self, path: File) -> None:
        """Write the model to `path`. The file identifies the backbone, but omits its weights."""
        ipt.write_model(path, "IPT+", self.state_dict() | {"notes": self.notes}, self.backbone)

    @classmethod
    def load(cls, path: File, backbone: Backbone | None = None, **options: Any) -> IPTPlus:
        """Open the model saved at `path`, passing `options` to the constructor.

        Pass `backbone` if its weights have moved.
        """
        device = options.get("device")
        state, backbone = ipt.read_model(path, "IPT+", backbone, device, FastBackbone)
        model = cls(backbone, **options)
        model.load_state_dict(state)
        model.notes = state["notes"]
        return model


def with_text_embeddings(
    statistics: SufficientStatistics, labels: list[Label], text: Text | None
) -> SufficientStatistics:
    """Copy `statistics`, setting the text embedding of each of `labels` that is in `text`."""
    if text is None:
        return statistics
    if not isinstance(text, Mapping):
        raise TypeError(f"text must map labels to text embeddings, got {type(text).__name__}")
    named_labels = set(ipt.to_python_labels(list(text)))
    labels = [label for label in labels if label in named_labels]
    if not labels:
        return statistics
    embeddings = statistics.text_embeddings.clone()
    indices = [statistics.classes.index(label) for label in labels]
    embeddings[indices] = ipt.select_text_embeddings(text, labels, statistics.embedding_dim).cpu()
    return replace(statistics, text_embeddings=embeddings)


def limit_threads_if_small(multiplication_count: int) -> AbstractContextManager[None]:
    """A context that runs torch on one thread if `multiplication_count` is small.

    More threads gain little on a small step, and they all wait for any whose core is busy.
    """
    is_small = multiplication_count < MIN_PARALLEL_WORK
    return ipt.limit_threads(1 if is_small else torch.get_num_threads())


def load(path: File, backbone: Backbone | None = None, **options: Any) -> ipt.IPT | IPTPlus:
    """Open the IPT or IPT+ model saved at `path`. The arguments are as in its class's `load`."""
    if ipt.read_model_file(path)["kind"] != "IPT":
        return IPTPlus.load(path, backbone, **options)
    if backbone is None:  # `IPT.load` would load the slower `ipt.Backbone`.
        _, backbone = ipt.read_model(path, "IPT", None, options.get("device"), FastBackbone)
    return ipt.IPT.load(path, backbone, **options)
